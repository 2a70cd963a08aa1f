//! The stacks of threads and fibers that are alive. A later one may lie at the same address, and has nothing to do with
//! the earlier one.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{stack, unpoisoned};

/// No two stacks of a process get the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StackId(u64);

/// Each stack's end and identity, by its start.
static STACKS: Mutex<BTreeMap<usize, (usize, StackId)>> = Mutex::new(BTreeMap::new());

/// The stack is known until this is dropped.
pub struct LiveStack(usize);

impl LiveStack {
    pub fn new(extent: Range<usize>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        unpoisoned(STACKS.lock()).insert(extent.start, (extent.end, StackId(COUNT.fetch_add(1, Relaxed))));
        Self(extent.start)
    }
}

impl Drop for LiveStack {
    fn drop(&mut self) {
        unpoisoned(STACKS.lock()).remove(&self.0);
    }
}

/// Makes the calling thread's stack known until the thread ends.
pub fn note_thread() {
    thread_local!(static OWN: LiveStack = LiveStack::new(stack::of_thread()));
    _ = OWN.try_with(|_| ());
}

pub fn at(address: usize) -> Option<StackId> {
    let stacks = unpoisoned(STACKS.lock());
    stacks.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(_, &(_, id))| id)
}

/// For `fork`.
pub fn lock() -> impl Sized {
    STACKS.lock()
}
