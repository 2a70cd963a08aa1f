//! A queue that tells observers of its work. It wraps the device's own only when one of them asks.
//!
//! Each piece of work is waited for before the next starts. That costs a GPU some overlap, and in return every piece
//! has a time of its own, and observers see the data as it was just before and just after.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use ferry_device::{DeviceNum, Foreign, Launch, Op, Queue, Rect, Result};
use ferry_model::Location;

use crate::event::{Event, Interest, Job, Observers, Timing, Work};

/// Shorter copies stay in their batch, where the back end can merge them.
const ALONE_BYTES: usize = 16 << 10;

pub(crate) struct Watched {
    inner: RefCell<Box<dyn Queue>>,
    observers: Arc<Observers>,
    device: DeviceNum,
    id: u32,
    each_step: bool,
    /// The steps of a batch that stay together.
    rest: Vec<Op>,
}

impl Watched {
    pub fn new(inner: Box<dyn Queue>, observers: Arc<Observers>, device: DeviceNum, queues: &AtomicU32) -> Self {
        let each_step = observers.interest() >= Interest::Steps;
        Self {
            inner: RefCell::new(inner),
            observers,
            device,
            id: queues.fetch_add(1, Relaxed),
            each_step,
            rest: Vec::new(),
        }
    }

    fn watch(&mut self, job: Job<'_>, submit: impl FnOnce(&mut dyn Queue) -> Result<()>) -> Result<()> {
        let work = Work { job, queue: self.id, inner: &self.inner };
        self.observers.emit(self.device, Location::default(), Event::Starting(&work));
        let mut queue = self.inner.borrow_mut();
        let began = Instant::now();
        let submitted = queue.start_timer().and_then(|()| submit(&mut **queue));
        let measured = submitted.and(queue.finish_timed());
        let ended = Instant::now();
        let teams = if let Job::Kernel(geometry) = job { queue.granted_teams(geometry) } else { 0 };
        let timing = Timing { began, ended, measured: *measured.as_ref().unwrap_or(&None), teams };
        drop(queue);
        self.observers.emit(self.device, Location::default(), Event::Finished(&work, timing));
        measured.map(drop)
    }
}

fn goes_alone(op: &Op, each_step: bool) -> bool {
    match *op {
        Op::Upload { len, .. } | Op::Download { len, .. } | Op::Move { len, .. } | Op::Fill { len, .. } => {
            each_step || len >= ALONE_BYTES
        }
        Op::Store { .. } => each_step,
        Op::Holds { .. } | Op::Undefined { .. } => false,
    }
}

impl Queue for Watched {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        let (mut rest, each_step) = (std::mem::take(&mut self.rest), self.each_step);
        rest.clear();
        rest.extend(batch.iter().filter(|op| !goes_alone(op, each_step)));
        if rest.len() != batch.len() {
            // The bytes that were undefined will have been written by then.
            rest.retain(|op| !matches!(op, Op::Undefined { .. }));
        }
        let is_hint = |op: &Op| matches!(op, Op::Holds { .. } | Op::Undefined { .. });
        let alone = batch.chunks(1).filter(|piece| goes_alone(&piece[0], each_step));
        let pieces = alone.chain([&rest[..]]).filter(|piece| !piece.iter().all(is_hint));
        // SAFETY: each piece is a part of the batch, whose ranges are valid, and `watch` waits for it.
        let result = { pieces }.try_for_each(|it| self.watch(Job::Transfer(it), |queue| unsafe { queue.transfer(it) }));
        self.rest = rest;
        result
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        // SAFETY: the inner queue is asked for the same copy, and `watch` waits for it.
        self.watch(Job::Rect(rect), |queue| unsafe { queue.copy_rect(rect) })
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the inner queue is asked for the same launch, and `watch` waits for it.
        self.watch(Job::Kernel(launch.geometry), |queue| unsafe { queue.launch(launch) })
    }

    fn finish(&mut self) -> Result<()> {
        self.inner.get_mut().finish()
    }

    fn foreign(&mut self) -> Option<Foreign> {
        self.inner.get_mut().foreign()
    }
}
