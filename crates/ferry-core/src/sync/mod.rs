//! The two primitives that the table is built on, over either the standard library or the model checker.

pub mod barrier;
mod gate;
mod read_mostly;

pub use gate::Gate;
pub use read_mostly::{Deferring, ReadMostly, Reader, WriteGuard};
#[cfg(feature = "shuttle")]
pub use shuttle::{
    sync::{Condvar, Mutex, MutexGuard, atomic},
    thread::yield_now,
};
#[cfg(not(feature = "shuttle"))]
pub use std::{
    sync::{Condvar, Mutex, MutexGuard, atomic},
    thread::yield_now,
};

/// How often a waiter looks again before it gives up its core.
const SPINS: u32 = if cfg!(feature = "shuttle") { 0 } else { 200 };

/// A panic aborts the process, so a poisoned lock is only ever seen by a test that has already failed.
pub fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Spins briefly, and says whether `done` came true.
#[allow(clippy::reversed_empty_ranges, reason = "the model checker does not spin")]
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    done()
}
