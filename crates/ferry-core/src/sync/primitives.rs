//! Locks and atomics, from either the standard library or the model checker.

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

/// Spins briefly, and says whether `done` came true.
#[allow(clippy::reversed_empty_ranges, reason = "the model checker does not spin")]
pub fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    done()
}
