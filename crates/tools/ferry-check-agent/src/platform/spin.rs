//! A lock for short sections. Unlike `Mutex` it can live in shared memory, and be released without its guard.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::gate;

/// All zeroes is unlocked.
#[repr(transparent)]
pub struct SpinLock(AtomicBool);

impl SpinLock {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    pub fn acquire(&self) {
        while self.0.swap(true, Acquire) {
            // SAFETY: the call has no arguments.
            unsafe { gate::call(libc::SYS_sched_yield, &[]) };
        }
    }

    pub fn release(&self) {
        self.0.store(false, Release);
    }

    pub fn hold<T>(&self, body: impl FnOnce() -> T) -> T {
        self.acquire();
        let result = body();
        self.release();
        result
    }
}
