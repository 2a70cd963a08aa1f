//! The order that `depend` clauses put on sibling tasks.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::wait::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dependence {
    In(usize),
    /// Also `inout`. `mutexinoutset` and `inoutset` allow this order among others.
    Out(usize),
    AllMemory,
}

/// A task that waits for others.
pub struct Node<T> {
    pub task: T,
    /// Its unfinished predecessors, and one more until its creator lets it go.
    blockers: AtomicU32,
    finished: AtomicBool,
    successors: Mutex<Vec<Arc<Self>>>,
}

impl<T> Node<T> {
    pub fn new(task: T) -> Arc<Self> {
        Arc::new(Self {
            task,
            blockers: AtomicU32::new(1),
            finished: AtomicBool::new(false),
            successors: Mutex::default(),
        })
    }

    /// Says whether the task is now ready.
    pub fn unblock(&self) -> bool {
        self.blockers.fetch_sub(1, AcqRel) == 1
    }

    pub fn is_finished(&self) -> bool {
        self.finished.load(Acquire)
    }

    /// Returns the successors that are now ready. The iterator must be used up.
    pub fn finish(&self) -> impl Iterator<Item = Arc<Self>> + use<T> {
        let mut successors = lock(&self.successors);
        self.finished.store(true, Release);
        std::mem::take(&mut *successors).into_iter().filter(|successor| successor.unblock())
    }

    fn precede(&self, later: &Arc<Self>) {
        let mut successors = lock(&self.successors);
        if !self.is_finished() && !successors.last().is_some_and(|last| Arc::ptr_eq(last, later)) {
            later.blockers.fetch_add(1, AcqRel);
            successors.push(Arc::clone(later));
        }
    }
}

/// The latest task to write one address, and those that have read it since.
struct Accesses<T> {
    writer: Option<Arc<Node<T>>>,
    readers: Vec<Arc<Node<T>>>,
}

impl<T> Accesses<T> {
    fn all(&self) -> impl Iterator<Item = &Arc<Node<T>>> {
        self.writer.iter().chain(&self.readers)
    }
}

pub struct Graph<T> {
    by_address: foldhash::HashMap<usize, Accesses<T>>,
    all_memory: Option<Arc<Node<T>>>,
}

impl<T> Default for Graph<T> {
    fn default() -> Self {
        Self { by_address: foldhash::HashMap::default(), all_memory: None }
    }
}

impl<T> Graph<T> {
    /// The unfinished tasks that one with `dependences` would have to wait for.
    pub fn predecessors(&self, dependences: impl Iterator<Item = Dependence>) -> Vec<Arc<Node<T>>> {
        let mut found = Vec::new();
        self.visit_predecessors(dependences, |node| found.push(Arc::clone(node)));
        found
    }

    fn visit_predecessors(&self, dependences: impl Iterator<Item = Dependence>, mut visit: impl FnMut(&Arc<Node<T>>)) {
        let mut visit = |node: &Arc<Node<T>>| _ = (!node.is_finished()).then(|| visit(node));
        for dependence in dependences {
            self.all_memory.iter().for_each(&mut visit);
            match dependence {
                Dependence::In(address) => {
                    self.by_address.get(&address).iter().flat_map(|it| &it.writer).for_each(&mut visit)
                }
                Dependence::Out(address) => {
                    self.by_address.get(&address).iter().flat_map(|it| it.all()).for_each(&mut visit)
                }
                Dependence::AllMemory => self.by_address.values().flat_map(Accesses::all).for_each(&mut visit),
            }
        }
    }

    /// Finished tasks are forgotten whenever a list would have to grow, so memory follows the unfinished ones.
    pub fn add(&mut self, node: &Arc<Node<T>>, dependences: impl Iterator<Item = Dependence> + Clone) {
        self.visit_predecessors(dependences.clone(), |earlier| earlier.precede(node));
        for dependence in dependences {
            let (Dependence::In(address) | Dependence::Out(address)) = dependence else {
                self.by_address.clear();
                self.all_memory = Some(Arc::clone(node));
                continue;
            };
            if self.by_address.len() == self.by_address.capacity() {
                self.by_address.retain(|_, accesses| accesses.all().any(|it| !it.is_finished()));
                self.by_address.reserve(self.by_address.len());
            }
            let accesses = self.by_address.entry(address).or_insert(Accesses { writer: None, readers: Vec::new() });
            if let Dependence::Out(_) = dependence {
                accesses.readers.clear();
                accesses.writer = Some(Arc::clone(node));
                continue;
            }
            if accesses.readers.len() == accesses.readers.capacity() {
                accesses.readers.retain(|reader| !reader.is_finished());
                accesses.readers.reserve(accesses.readers.len());
            }
            accesses.readers.push(Arc::clone(node));
        }
    }

    pub fn clear(&mut self) {
        self.by_address.clear();
        self.all_memory = None;
    }
}
