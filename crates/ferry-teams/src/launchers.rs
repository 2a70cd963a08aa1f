//! Counts the threads of the program that launch parallel kernels at one time, so that they can divide the cores.
//!
//! Each writes only a cache line of its own, and reads the others' now and then.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::wait::{MICROSECOND, now};

/// How long a thread counts as launching after its latest kernel, and how long a count of them stays good.
const RECENT: u64 = 100 * MICROSECOND;

#[repr(align(128))]
struct BusyUntil(AtomicU64);

static LAUNCHERS: [BusyUntil; 256] = [const { BusyUntil(AtomicU64::new(0)) }; _];
static LAUNCHER_COUNT: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub struct Launcher(&'static BusyUntil);

thread_local! {
    static OWN: Cell<Option<Launcher>> = const { Cell::new(None) };
    /// The latest count, and when it was taken.
    static ACTIVE: Cell<(u32, u64)> = const { Cell::new((1, 0)) };
}

impl Launcher {
    #[inline]
    pub fn current() -> Self {
        OWN.get().unwrap_or_else(|| {
            let launcher = Self(&LAUNCHERS[LAUNCHER_COUNT.fetch_add(1, Relaxed) as usize % LAUNCHERS.len()]);
            OWN.set(Some(launcher));
            launcher
        })
    }

    /// Makes a worker launch in this one's name.
    pub fn act_as(self) {
        OWN.set(Some(self));
    }

    #[inline]
    pub fn begin(self) {
        self.0.0.store(u64::MAX, Relaxed);
    }

    #[inline]
    pub fn end(self) {
        self.0.0.store(now() + RECENT, Relaxed);
    }

    /// How many are launching at about `time`, this one included.
    #[inline]
    pub fn active(self, time: u64) -> u32 {
        let (mut count, taken) = ACTIVE.get();
        if time.wrapping_sub(taken) > RECENT {
            let others = LAUNCHERS.iter().take(LAUNCHER_COUNT.load(Relaxed) as usize);
            count = 1 + others.filter(|it| !std::ptr::eq(*it, self.0) && it.0.load(Relaxed) > time).count() as u32;
            ACTIVE.set((count, time));
        }
        count
    }
}
