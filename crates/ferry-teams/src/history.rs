//! What earlier runs of a construct have shown. It only steers choices that OpenMP leaves to the runtime, so an entry
//! may be lost or be another construct's at no cost but speed.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::wait::hash;

/// A construct in the program: the address of its outlined body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Site(pub usize);

#[derive(Default)]
#[repr(align(32))]
pub struct History {
    site: AtomicUsize,
    /// One thread's ticks for each iteration, scaled by [`SCALE`]; zero before the first run.
    cost: AtomicU64,
    /// For `teams`: its code has asked for its team's number. For `parallel`: it has shared a loop or asked for the
    /// team's size.
    asks: AtomicBool,
    /// For `teams`: the most stack that a team has had at a reduction, which is where its private arrays lie.
    private_bytes: AtomicU32,
}

const SCALE: u32 = 10;

static TABLE: [History; 4096] = [const {
    History {
        site: AtomicUsize::new(0),
        cost: AtomicU64::new(0),
        asks: AtomicBool::new(false),
        private_bytes: AtomicU32::new(0),
    }
}; _];

/// For when code has been unloaded, and other code may take its addresses.
pub fn forget_sites() {
    TABLE.iter().filter(|history| history.site.load(Relaxed) != 0).for_each(|history| history.site.store(0, Relaxed));
}

impl History {
    #[inline]
    pub fn of(site: Site) -> &'static Self {
        let history = &TABLE[hash(site.0, TABLE.len())];
        if history.site.load(Relaxed) != site.0 {
            history.cost.store(0, Relaxed);
            history.asks.store(false, Relaxed);
            history.private_bytes.store(0, Relaxed);
            history.site.store(site.0, Relaxed);
        }
        history
    }

    /// The ticks that one thread would need for `iterations`.
    #[inline]
    pub fn estimate(&self, iterations: u64) -> Option<u64> {
        let cost = self.cost.load(Relaxed);
        (cost != 0).then(|| cost.saturating_mul(iterations) >> SCALE)
    }

    /// One slow run may be an interrupt or a cold cache, so it raises the estimate by a step. The entry is written only
    /// for a real change, since every launching thread reads it.
    #[inline]
    pub fn record(&self, iterations: u64, ticks: u64) {
        let (old, new) = (self.cost.load(Relaxed), (ticks.saturating_mul(1 << SCALE) / iterations).max(1));
        if old == 0 || new < old - old / 4 {
            self.cost.store(new, Relaxed);
        } else if new > old.saturating_add(old / 4) {
            self.cost.store(new.min(old.saturating_add(old / 4).max(new / 16) + 1), Relaxed);
        }
    }

    #[inline]
    pub fn private_bytes(&self) -> u64 {
        self.private_bytes.load(Relaxed).into()
    }

    #[inline]
    pub fn note_private_bytes(&self, bytes: usize) {
        if bytes as u64 > self.private_bytes() {
            self.private_bytes.store(bytes.try_into().unwrap_or(u32::MAX), Relaxed);
        }
    }

    #[inline]
    pub fn asks(&self) -> bool {
        self.asks.load(Relaxed)
    }

    #[inline]
    pub fn note_asking(&self) {
        if !self.asks() {
            self.asks.store(true, Relaxed);
        }
    }
}
