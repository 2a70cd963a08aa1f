//! A reader-writer lock whose readers share no written cache line.
//!
//! Each reader raises a flag of its own and then looks for a writer; a writer announces itself and then waits for
//! every flag to fall. Both sides are sequentially consistent, so at least one of them sees the other.
//!
//! A reader that has met no writer for a long time leaves its fence out. The next writer then fences all threads
//! through the kernel, and puts that reader back to fencing for itself.
//!
//! A reader may defer a change by leaving it beside its flag, and may take it back. A writer first applies all such changes.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::compiler_fence;

use crossbeam_utils::CachePadded;
use ferry_sys::{membarrier, unpoisoned};

use super::primitives::atomic::AtomicBool;
use super::primitives::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::primitives::{Mutex, MutexGuard, spin_until, yield_now};

/// Enough reads for their fences to have cost more than one fence of all threads.
const READS_BEFORE_UNFENCED: u32 = 4096;

/// A value whose readers can defer changes to it.
pub trait Deferring {
    type Change: Send;

    fn apply(&mut self, change: Self::Change);
}

/// What writers see of one reader. It has two cache lines to itself, because processors fetch them in pairs.
#[repr(align(128))]
struct Slot<T: Deferring> {
    reading: AtomicBool,
    unfenced: AtomicBool,
    deferred: UnsafeCell<Vec<T::Change>>,
}

// SAFETY: the deferred changes are used only by their reader while it reads, and by a writer while it writes.
unsafe impl<T: Deferring> Sync for Slot<T> {}

pub struct ReadMostly<T: Deferring> {
    /// Its address also identifies the lock to its readers.
    writing: Arc<CachePadded<AtomicBool>>,
    readers: Mutex<Vec<Arc<Slot<T>>>>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives `&mut T` to one thread or `&T` to many, as `RwLock` does.
unsafe impl<T: Deferring + Send + Sync> Sync for ReadMostly<T> {}

/// One thread's right to read.
pub struct Reader<T: Deferring> {
    slot: Arc<Slot<T>>,
    writing: Arc<CachePadded<AtomicBool>>,
    fenced_reads: u32,
}

impl<T: Deferring> ReadMostly<T> {
    pub fn new(value: T) -> Self {
        Self { writing: Arc::default(), readers: Mutex::default(), value: UnsafeCell::new(value) }
    }

    pub fn reader(&self) -> Reader<T> {
        let (reading, unfenced, deferred) = Default::default();
        let slot = Arc::new(Slot { reading, unfenced, deferred });
        let mut readers = unpoisoned(self.readers.lock());
        readers.retain(|slot| Arc::strong_count(slot) > 1);
        readers.push(Arc::clone(&slot));
        Reader { slot, writing: Arc::clone(&self.writing), fenced_reads: 0 }
    }

    #[inline(always)]
    pub fn read<'a>(&'a self, reader: &'a mut Reader<T>) -> ReadGuard<'a, T> {
        assert!(Arc::ptr_eq(&reader.writing, &self.writing), "a reader belongs to one lock");
        let (slot, writing) = (&*reader.slot, &**reader.writing);
        slot.reading.store(true, Relaxed);
        compiler_fence(SeqCst);
        if writing.load(Acquire) || !slot.unfenced.load(Relaxed) {
            self.read_with_fence(slot, &mut reader.fenced_reads);
        }
        // SAFETY: the flag is up and no writer is at work, so none will start before the guard drops.
        ReadGuard { value: unsafe { &*self.value.get() }, slot }
    }

    #[inline(never)]
    fn read_with_fence(&self, slot: &Slot<T>, fenced_reads: &mut u32) {
        *fenced_reads += 1;
        if *fenced_reads == READS_BEFORE_UNFENCED {
            *fenced_reads = 0;
            slot.unfenced.store(!cfg!(feature = "shuttle") && membarrier::is_available(), SeqCst);
        }
        slot.reading.store(true, SeqCst);
        if self.writing.load(SeqCst) {
            *fenced_reads = 0;
            self.read_after_writer(&slot.reading);
        }
    }

    #[cold]
    fn read_after_writer(&self, reading: &AtomicBool) {
        reading.store(false, Release);
        if spin_until(|| !self.writing.load(Relaxed)) {
            reading.store(true, SeqCst);
            if !self.writing.load(SeqCst) {
                return;
            }
            reading.store(false, Release);
        }
        let _no_writer = unpoisoned(self.readers.lock());
        reading.store(true, SeqCst);
    }

    #[inline]
    pub fn write(&self) -> WriteGuard<'_, T> {
        let readers = unpoisoned(self.readers.lock());
        self.writing.store(true, SeqCst);
        // SAFETY: each slot's changes are looked at only after its reader has been seen outside, and fenced.
        let is_idle = |slot: &Arc<Slot<T>>| unsafe {
            !slot.unfenced.load(SeqCst) && !slot.reading.load(SeqCst) && (*slot.deferred.get()).is_empty()
        };
        if !readers.iter().all(is_idle) {
            self.wait_for_readers(&readers);
        }
        WriteGuard { lock: self, readers }
    }

    #[cold]
    fn wait_for_readers(&self, slots: &[Arc<Slot<T>>]) {
        if slots.iter().filter(|slot| slot.unfenced.swap(false, SeqCst)).count() != 0 {
            membarrier::fence_all_threads();
        }
        for slot in slots {
            while !spin_until(|| !slot.reading.load(SeqCst)) {
                yield_now();
            }
        }
        for slot in slots {
            // SAFETY: every reader has left, and the caller's mutex keeps other writers out.
            unsafe { (*slot.deferred.get()).drain(..).for_each(|change| (*self.value.get()).apply(change)) };
        }
    }
}

pub struct ReadGuard<'a, T: Deferring> {
    value: &'a T,
    slot: &'a Slot<T>,
}

impl<T: Deferring> ReadGuard<'_, T> {
    /// This reader's changes that no writer has applied yet.
    #[inline(always)]
    pub fn deferred(&mut self) -> &mut Vec<T::Change> {
        // SAFETY: no writer is at work, and the guard has its reader borrowed mutably.
        unsafe { &mut *self.slot.deferred.get() }
    }
}

impl<T: Deferring> Deref for ReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T: Deferring> Drop for ReadGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.slot.reading.store(false, Release);
    }
}

pub struct WriteGuard<'a, T: Deferring> {
    lock: &'a ReadMostly<T>,
    readers: MutexGuard<'a, Vec<Arc<Slot<T>>>>,
}

impl<T: Deferring> WriteGuard<'_, T> {
    /// After `fork`: a reader that was about to back off no longer exists to lower its flag.
    pub fn forget_readers(&mut self) {
        self.readers.iter().for_each(|slot| slot.reading.store(false, Relaxed));
    }
}

impl<T: Deferring> Deref for WriteGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: every reader has left, and the mutex keeps other writers out.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T: Deferring> DerefMut for WriteGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: every reader has left, and the guard is borrowed mutably.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T: Deferring> Drop for WriteGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.writing.store(false, Release);
    }
}
