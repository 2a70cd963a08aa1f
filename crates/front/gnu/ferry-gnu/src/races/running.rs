//! The task that a thread of libgomp's is running.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::iter::StepBy;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferry_model::HostAddr;
use ferry_sys::sanitizer::Clock;
use ferry_teams::Dependence;
use ferry_teams::races::{ChildOrder, FiberGroup, TaskKind};

use crate::libgomp::Region;

pub struct Running {
    pub team: Option<Arc<FiberGroup>>,
    /// The barriers that it has passed.
    pub generation: u32,
    pub is_on_device: bool,
    /// The sections that are its own, while it is in such a construct.
    pub sections: Option<StepBy<RangeInclusive<u32>>>,
    /// The region that it has launched, and its words, until it meets `teams`.
    pub launched: Option<(Region, *mut HostAddr)>,
    children: Option<Box<ChildOrder>>,
    /// Each task that ends releases the clock of its `taskgroup`, or else that of its implicit task. Innermost last.
    groups: Vec<Arc<Clock>>,
}

thread_local! {
    /// It has no destructor, so that exit handlers still find it.
    static CURRENT: RefCell<ManuallyDrop<Running>> = const { RefCell::new(ManuallyDrop::new(Running::new(None, false))) };
}

impl Running {
    pub const fn new(team: Option<Arc<FiberGroup>>, is_on_device: bool) -> Self {
        Self { team, generation: 0, is_on_device, sections: None, launched: None, children: None, groups: Vec::new() }
    }

    pub fn of_region(launched: Option<(Region, *mut HostAddr)>) -> Self {
        Self { launched, ..Self::new(None, true) }
    }

    /// No code of the program's may run inside `body`.
    pub fn with<T>(body: impl FnOnce(&mut Self) -> T) -> T {
        CURRENT.with_borrow_mut(|current| body(current))
    }

    /// Makes this implicit task the current one while `body` runs.
    pub fn scope(self, body: impl FnOnce()) {
        self.run(|| {
            body();
            join_descendants();
        });
    }

    /// Returns this task as `body` has left it.
    fn run(self, body: impl FnOnce()) -> Self {
        let outer = Self::with(|current| std::mem::replace(current, self));
        body();
        Self::with(|current| std::mem::replace(current, outer))
    }

    fn group(&mut self) -> Arc<Clock> {
        if self.groups.is_empty() {
            self.groups.push(Arc::default());
        }
        Arc::clone(&self.groups[self.groups.len() - 1])
    }
}

/// Runs a child at once, and on a fiber, so that it races with whatever it has no dependence on.
pub fn run_child(kind: TaskKind, dependences: Vec<Dependence>, job: impl FnOnce()) {
    let (order, is_on_device, group) = Running::with(|it| (it.children.take(), it.is_on_device, it.group()));
    let (mut order, mut job) = (order.unwrap_or_else(ChildOrder::new), Some(job));
    order.run_now(kind, dependences.into_iter(), &mut || {
        let child = Running { groups: vec![Arc::clone(&group)], ..Running::new(None, is_on_device) };
        // A task does not wait for its own children, and neither does its parent's `taskwait`.
        child.run(|| job.take().into_iter().for_each(|job| job())).children.inspect(|order| order.abandon());
        group.release();
    });
    Running::with(|current| current.children = Some(order));
}

pub fn follow_children(dependences: Vec<Dependence>) {
    Running::with(|current| current.children.as_mut().map(|order| order.follow(dependences.into_iter())));
}

pub fn join_children() {
    Running::with(|current| current.children.take()).inspect(|order| order.join());
}

pub fn join_descendants() {
    join_children();
    Running::with(|current| current.groups.iter().for_each(|group| group.acquire()));
}

pub fn start_group() {
    Running::with(|current| current.groups.push(Arc::default()));
}

pub fn end_group() {
    join_children();
    Running::with(|current| current.groups.pop()).inspect(|group| group.acquire());
}
