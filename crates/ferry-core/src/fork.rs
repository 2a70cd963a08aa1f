//! Holds every lock across `fork`, so that the child gets none of the data half-way through a change.

#![forbid(unsafe_code)]

use std::sync::MutexGuard;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_device::pool::PoolGuard;
use ferry_sys::unpoisoned;

use crate::environment::{Environment, ThreadQueue, discard};
use crate::registry::State;
use crate::runtime::Runtime;
use crate::sync::{self, WriteGuard};
use crate::table::{Counts, MappingId, Table};

/// The locks of a runtime. The parent releases them by dropping this.
pub struct Frozen<'a> {
    environments: Vec<FrozenEnvironment<'a>>,
    registry: MutexGuard<'a, State>,
}

impl Runtime {
    pub fn freeze(&self) -> Frozen<'_> {
        let registry = self.registry.lock();
        Frozen { environments: self.environments().map(FrozenEnvironment::new).collect(), registry }
    }
}

impl Frozen<'_> {
    /// Releases the locks in the child, where only the thread that forked exists.
    pub fn thaw_in_child(mut self) {
        self.registry.forget_other_threads();
        self.environments.iter_mut().for_each(FrozenEnvironment::forget_other_threads);
    }
}

struct FrozenEnvironment<'a> {
    table: WriteGuard<'a, Table>,
    pool: PoolGuard<'a>,
    _gate: sync::MutexGuard<'a, ()>,
    _queues: MutexGuard<'a, Vec<ThreadQueue>>,
    splits: &'a AtomicUsize,
}

impl<'a> FrozenEnvironment<'a> {
    fn new(environment: &'a Environment) -> Self {
        environment.await_splits();
        Self {
            table: environment.table.write(),
            pool: environment.pool.lock(),
            _gate: environment.gate.lock(),
            _queues: unpoisoned(environment.idle_queues.lock()),
            splits: &environment.splits,
        }
    }

    /// The constructs of other threads will never end in the child, so their half-made and temporary mappings go.
    fn forget_other_threads(&mut self) {
        self.table.forget_readers();
        self.splits.store(0, Relaxed);
        let table = &mut *self.table;
        let orphaned = |&id: &MappingId| table[id].is_temporary() || table[id].ends_after(Counts::ZERO);
        let orphans: Vec<_> = table.ids().filter(orphaned).collect();
        let copying: Vec<_> = table.ids().filter(|&id| table[id].is_being_copied()).collect();
        copying.into_iter().for_each(|id| table[id].forget_transfers());
        discard(table, &mut self.pool, orphans);
    }
}
