//! What orders tasks: their creation, their dependences, and the constructs that wait for them.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::iter::empty;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_sys::sanitizer::Clock;

use super::context::{FiberGroup, Moment, Role};
use super::dependences::{Dependences, Edges};
use crate::depend::Dependence;
use crate::wait::lock;

type Body = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
pub enum TaskKind {
    Target,
    Explicit,
}

impl TaskKind {
    /// Each kind is numbered through the process.
    fn next_role(self) -> Role {
        static COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];
        let number = COUNTS[self as usize].fetch_add(1, Relaxed) + 1;
        match self {
            Self::Target => Role::TargetTask(number),
            Self::Explicit => Role::Task(number),
        }
    }
}

/// An explicit or implicit task inside a region.
pub struct TaskOrder {
    /// The team's generation of barriers when it was made. It must finish before that ends.
    pub generation: u32,
    created: Clock,
    spawned: OnceLock<(Moment, Edges)>,
    /// Released by each child that completes.
    pub children: Clock,
    siblings: Mutex<Dependences>,
}

impl TaskOrder {
    #[cold]
    pub fn new(generation: u32) -> Box<Self> {
        let (created, spawned, children, siblings) = Default::default();
        Box::new(Self { generation, created, spawned, children, siblings })
    }

    pub fn spawn(&self, parent: &Self, dependences: impl Iterator<Item = Dependence>) {
        self.spawned.get_or_init(|| (Moment::now(), lock(&parent.siblings).edges(dependences)));
        self.created.release();
    }

    /// `team` is `None` if the task cannot overlap with any other.
    pub fn run(&self, team: Option<&Arc<FiberGroup>>, body: &mut dyn FnMut()) {
        let Some((made, edges)) = self.spawned.get() else { return body() };
        let mut ordered = || {
            self.created.acquire();
            edges.acquire();
            body();
        };
        match team {
            Some(team) => team.run(TaskKind::Explicit.next_role(), *made, &mut ordered),
            None => ordered(),
        }
    }

    pub fn release_successors(&self) {
        self.spawned.get().inspect(|(_, edges)| edges.release());
    }

    /// For a parent that has waited for the children that these `dependences` name.
    pub fn follow(&self, dependences: impl Iterator<Item = Dependence>) {
        lock(&self.siblings).edges(dependences).acquire();
    }
}

struct Child {
    fibers: Arc<FiberGroup>,
    role: Role,
    made: Moment,
    created: Arc<Clock>,
    edges: Edges,
}

impl Child {
    fn run(&self, body: &mut dyn FnMut()) {
        self.fibers.run(self.role, self.made, &mut || {
            self.created.acquire();
            self.edges.acquire();
            body();
            self.edges.release();
        });
    }

    fn with(self, body: Body) -> Body {
        let mut body = Some(body);
        Box::new(move || self.run(&mut || body.take().into_iter().for_each(|body| body())))
    }
}

/// The children that a task of the host has made since it last waited for all.
pub struct ChildOrder {
    fibers: Arc<FiberGroup>,
    dependences: Dependences,
}

impl ChildOrder {
    #[cold]
    pub fn new() -> Box<Self> {
        Box::new(Self { fibers: FiberGroup::start(), dependences: Dependences::default() })
    }

    fn create(&mut self, kind: TaskKind, dependences: impl Iterator<Item = Dependence>) -> Child {
        let (fibers, edges) = (Arc::clone(&self.fibers), self.dependences.edges(dependences));
        let (role, made, created) = (kind.next_role(), Moment::now(), Arc::new(Clock::default()));
        created.release();
        Child { fibers, role, made, created, edges }
    }

    /// Makes `body` a target task that is created now.
    pub(crate) fn add(&mut self, dependences: impl Iterator<Item = Dependence>, body: Body) -> Body {
        self.create(TaskKind::Target, dependences).with(body)
    }

    /// Runs a task at once. To the sanitizer it is deferred all the same.
    pub fn run_now(&mut self, kind: TaskKind, dependences: impl Iterator<Item = Dependence>, body: &mut dyn FnMut()) {
        self.create(kind, dependences).run(body);
    }

    pub(crate) fn may_precede(&self, mut dependences: impl Iterator<Item = Dependence>) -> bool {
        dependences.any(|dependence| self.dependences.knows(dependence))
    }

    pub fn follow(&mut self, dependences: impl Iterator<Item = Dependence>) {
        self.dependences.edges(dependences).acquire();
    }

    pub fn join(&self) {
        self.fibers.join();
    }

    pub fn abandon(&self) {
        self.fibers.abandon();
    }
}

/// Makes `body` a target task that the host's runtime orders and waits for. It follows what is released to the clock.
#[cold]
pub fn apart(body: Body) -> (Arc<Clock>, Body) {
    thread_local!(static UNJOINED: RefCell<Box<ChildOrder>> = RefCell::new(ChildOrder::new()));
    let task = UNJOINED.try_with(|order| order.borrow_mut().create(TaskKind::Target, empty()));
    let task = task.unwrap_or_else(|_| ChildOrder::new().create(TaskKind::Target, empty()));
    (Arc::clone(&task.created), task.with(body))
}
