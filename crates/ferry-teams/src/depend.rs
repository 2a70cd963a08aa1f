//! The order that `depend` clauses put on sibling tasks.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::wait::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dependence {
    In(usize),
    /// Also `inout`, and `mutexinoutset`, which allows this order among others.
    Out(usize),
    InOutSet(usize),
    AllMemory,
}

impl Dependence {
    pub fn address(self) -> Option<usize> {
        match self {
            Self::In(address) | Self::Out(address) | Self::InOutSet(address) => Some(address),
            Self::AllMemory => None,
        }
    }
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

    pub fn precede(&self, later: &Arc<Self>) {
        let mut successors = lock(&self.successors);
        if !self.is_finished() && !successors.last().is_some_and(|last| Arc::ptr_eq(last, later)) {
            later.blockers.fetch_add(1, AcqRel);
            successors.push(Arc::clone(later));
        }
    }
}

/// The latest tasks to use one address, which may run together, and those that they follow.
struct Accesses<T> {
    kind: Dependence,
    latest: Vec<Arc<Node<T>>>,
    earlier: Vec<Arc<Node<T>>>,
}

impl<T> Accesses<T> {
    fn is_joined_by(&self, dependence: Dependence) -> bool {
        dependence == self.kind && !matches!(dependence, Dependence::Out(_))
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
            match dependence.address().map(|address| self.by_address.get(&address)) {
                Some(Some(it)) if it.is_joined_by(dependence) => it.earlier.iter().for_each(&mut visit),
                Some(Some(it)) => it.latest.iter().for_each(&mut visit),
                Some(None) => {}
                None => self.by_address.values().flat_map(|it| &it.latest).for_each(&mut visit),
            }
        }
    }

    /// Finished tasks are forgotten whenever a list would have to grow, so memory follows the unfinished ones.
    pub fn add(&mut self, node: &Arc<Node<T>>, dependences: impl Iterator<Item = Dependence> + Clone) {
        self.visit_predecessors(dependences.clone(), |earlier| earlier.precede(node));
        for dependence in dependences {
            let Some(address) = dependence.address() else {
                self.by_address.clear();
                self.all_memory = Some(Arc::clone(node));
                continue;
            };
            if self.by_address.len() == self.by_address.capacity() {
                self.by_address.retain(|_, accesses| accesses.latest.iter().any(|it| !it.is_finished()));
                self.by_address.reserve(self.by_address.len());
            }
            let new = Accesses { kind: dependence, latest: Vec::new(), earlier: Vec::new() };
            let accesses = self.by_address.entry(address).or_insert(new);
            if !accesses.is_joined_by(dependence) {
                std::mem::swap(&mut accesses.earlier, &mut accesses.latest);
                accesses.latest.clear();
                accesses.kind = dependence;
            } else if accesses.latest.len() == accesses.latest.capacity() {
                accesses.latest.retain(|task| !task.is_finished());
                accesses.latest.reserve(accesses.latest.len());
            }
            accesses.latest.push(Arc::clone(node));
        }
    }

    pub fn clear(&mut self) {
        self.by_address.clear();
        self.all_memory = None;
    }
}
