//! Where a thread waits for another's transfer. It reads the epoch, looks, and if it must, waits for the next one.

use ferry_sys::unpoisoned;

use super::primitives::atomic::{AtomicU32, Ordering::SeqCst};
use super::primitives::{Condvar, Mutex, MutexGuard, spin_until};

#[derive(Default)]
pub struct Gate {
    epoch: AtomicU32,
    sleepers: AtomicU32,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Gate {
    #[inline]
    pub fn epoch(&self) -> u32 {
        self.epoch.load(SeqCst)
    }

    #[cold]
    pub fn wait_past(&self, epoch: u32) {
        if spin_until(|| self.epoch() != epoch) {
            return;
        }
        let mut guard = self.lock();
        self.sleepers.fetch_add(1, SeqCst);
        while self.epoch() == epoch {
            guard = unpoisoned(self.changed.wait(guard));
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn open(&self) {
        self.epoch.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) != 0 {
            drop(self.lock());
            self.changed.notify_all();
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, ()> {
        unpoisoned(self.lock.lock())
    }
}
