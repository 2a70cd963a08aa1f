//! How a thread waits for the other side before it sleeps: it spins, and then yields its core.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// Enough for a round trip between two cores.
const SPINS: u32 = 64;
/// Longer than waking a thread takes, or two sides that had both fallen asleep would never catch each other awake.
const YIELD_TIME: Duration = Duration::from_micros(200);
/// A yield that takes this long has given a whole time slice away. A sleeper would have been woken sooner.
const SLOW_YIELD: Duration = Duration::from_micros(700);
/// The waits that do without yielding after that.
const WAITS_AFTER_SLOW_YIELD: u32 = 100;

#[derive(Default)]
pub struct Backoff {
    waits_without_yield: u32,
}

impl Backoff {
    /// Spins, then offers the core to others for a while. Says whether `ready` came true in that time.
    #[inline]
    pub fn poll(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        for _ in 0..SPINS {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if self.waits_without_yield > 0 {
            self.waits_without_yield -= 1;
            return false;
        }
        let (start, mut before) = (Instant::now(), Duration::ZERO);
        while before < YIELD_TIME {
            std::thread::yield_now();
            let now = start.elapsed();
            if now - before > SLOW_YIELD {
                self.waits_without_yield = WAITS_AFTER_SLOW_YIELD;
            }
            if ready() {
                return true;
            }
            before = now;
        }
        false
    }
}
