//! Shows a tool where a thread's target tasks lie between its waits.
//!
//! To make that the same in every run, a task is given time to complete before its thread goes on. One that takes
//! longer may be waiting for that thread, and is left running.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use ferry_model::TaskEvent;

const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const LEAST_PATIENCE: Duration = Duration::from_millis(20);

static OBSERVER: OnceLock<fn(TaskEvent)> = OnceLock::new();

thread_local! {
    static PATIENCE: Cell<Duration> = const { Cell::new(FIRST_PATIENCE) };
    /// Whether the observer has been told of a task since the thread last waited.
    static HAS_TASKS: Cell<bool> = const { Cell::new(false) };
}

pub type Body = Box<dyn FnOnce() + Send>;

/// Only tasks that are made outside parallel regions, and beside no unfinished host task, are shown.
pub fn observe_tasks(observer: fn(TaskEvent)) {
    OBSERVER.get_or_init(|| observer);
}

/// Gives `body` to `submit`, and returns when the observer has seen enough.
pub fn submit(body: Body, submit: impl FnOnce(Body)) {
    static NUMBERS: AtomicU64 = AtomicU64::new(1);
    let Some(&tell) = OBSERVER.get() else { return submit(body) };
    let (number, (done, completion)) = (NUMBERS.fetch_add(1, Relaxed), mpsc::sync_channel(0));
    submit(Box::new(move || {
        tell(TaskEvent::Running(number));
        body();
        let is_awaited = done.send(()).is_ok();
        tell(TaskEvent::Ended { number, is_awaited });
    }));
    if completion.recv_timeout(PATIENCE.get()).is_err() {
        PATIENCE.set(LEAST_PATIENCE.max(PATIENCE.get() / 2));
    }
    HAS_TASKS.set(true);
    tell(TaskEvent::Deferred(number));
}

/// The calling thread waits for some or all of its tasks, or makes a host task that may.
#[inline]
pub fn note_wait() {
    if let Some(tell) = OBSERVER.get().filter(|_| HAS_TASKS.take()) {
        tell(TaskEvent::Waiting);
    }
}
