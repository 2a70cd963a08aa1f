//! The task that a thread of libgomp's is running.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::iter::StepBy;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferry_model::HostAddr;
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
}

thread_local! {
    /// It has no destructor, so that exit handlers still find it.
    static CURRENT: RefCell<ManuallyDrop<Running>> = const { RefCell::new(ManuallyDrop::new(Running::new(None, false))) };
}

impl Running {
    pub const fn new(team: Option<Arc<FiberGroup>>, is_on_device: bool) -> Self {
        Self { team, generation: 0, is_on_device, sections: None, launched: None, children: None }
    }

    pub fn of_region(launched: Option<(Region, *mut HostAddr)>) -> Self {
        Self { launched, ..Self::new(None, true) }
    }

    /// No code of the program's may run inside `body`.
    pub fn with<T>(body: impl FnOnce(&mut Self) -> T) -> T {
        CURRENT.with_borrow_mut(|current| body(current))
    }

    /// Makes this the current one while `body` runs.
    pub fn scope(self, body: impl FnOnce()) {
        let outer = Self::with(|current| std::mem::replace(current, self));
        body();
        join_children();
        Self::with(|current| *current = outer);
    }
}

/// Runs a child at once, and on a fiber, so that it races with whatever it has no dependence on.
pub fn run_child(kind: TaskKind, dependences: Vec<Dependence>, job: impl FnOnce()) {
    let (order, is_on_device) = Running::with(|it| (it.children.take(), it.is_on_device));
    let (mut order, mut job) = (order.unwrap_or_else(ChildOrder::new), Some(job));
    order.run_now(kind, dependences.into_iter(), &mut || {
        Running::new(None, is_on_device).scope(|| job.take().into_iter().for_each(|job| job()))
    });
    Running::with(|current| current.children = Some(order));
}

pub fn follow_children(dependences: Vec<Dependence>) {
    Running::with(|current| current.children.as_mut().map(|order| order.follow(dependences.into_iter())));
}

pub fn join_children() {
    Running::with(|current| current.children.take()).inspect(|order| order.join());
}
