//! One device's data environment, and the per-thread state that constructs run with.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, RwLock};

use crossbeam_utils::CachePadded;
use ferry_device::pool::{PoolGuard, PoolLimits};
use ferry_device::{Device, DeviceError, DeviceInfo, DeviceNum, Pool, Queue};
use ferry_model::{HostAddr, HostRange, Items, Location, Retainer};
use ferry_sys::unpoisoned;

use crate::cache::PlanCache;
use crate::error::{Error, Fault, Result};
use crate::event::{DeviceView, Event, Interest, Observers};
use crate::plan::{Plan, Refcount, Rules, Stop};
use crate::sync::{Gate, ReadMostly, Reader, WriteGuard};
use crate::table::{Cursor, MappingId, MappingView, Table};
use crate::watched::Watched;

/// The most bytes that are copied while the table's lock is held.
const MAX_LOCKED_BYTES: usize = 32 << 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    pub refcount: Refcount,
    pub pool: PoolLimits,
    /// Attach a pointer even when neither it nor its target is new.
    pub always_attach: bool,
}

pub struct Environment {
    pub(crate) number: DeviceNum,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) info: DeviceInfo,
    pub(crate) options: Options,
    pub(crate) observers: Arc<Observers>,
    /// Whether the program requires unified shared memory.
    pub(crate) unified: AtomicBool,
    /// The generation of the registry whose images are all loaded here.
    pub(crate) loaded: AtomicU64,
    /// Whether a region lets other threads at its new mappings while its kernel runs.
    pub(crate) contended: AtomicBool,
    /// The threads that are bound to the device.
    pub(crate) bindings: AtomicUsize,
    /// The split transfers that are under way.
    pub(crate) splits: AtomicUsize,
    watched_queues: AtomicU32,
    // These are written often, and so stay off the cache lines that every construct reads.
    pub(crate) table: CachePadded<ReadMostly<Table>>,
    pub(crate) gate: CachePadded<Gate>,
    pub(crate) pool: CachePadded<Pool>,
    /// Under zero copy, constructs hold this for reading, and whoever moves a mapping for writing.
    pub(crate) in_place: CachePadded<RwLock<()>>,
    pub(crate) idle_queues: Mutex<Vec<ThreadQueue>>,
}

/// A queue of the device, and the scratch space that keeps a construct from allocating. It serves one construct at a
/// time, and only the environment that made it.
pub(crate) struct ThreadQueue {
    pub reader: Reader<Table>,
    pub queue: Box<dyn Queue>,
    pub caches_plans: bool,
    pub cache: PlanCache,
    pub items: Items,
    pub plan: Plan,
}

impl Environment {
    pub fn new(number: DeviceNum, device: Arc<dyn Device>, options: Options, observers: Arc<Observers>) -> Self {
        Self {
            number,
            info: device.info().clone(),
            pool: CachePadded::new(Pool::new(Arc::clone(&device), options.pool)),
            contended: AtomicBool::new(device.waits_cheaply()),
            device,
            options,
            observers,
            unified: AtomicBool::new(false),
            loaded: AtomicU64::new(0),
            bindings: AtomicUsize::new(0),
            splits: AtomicUsize::new(0),
            watched_queues: AtomicU32::new(0),
            table: CachePadded::new(ReadMostly::new(Table::default())),
            gate: CachePadded::new(Gate::default()),
            in_place: CachePadded::default(),
            idle_queues: Mutex::default(),
        }
    }

    pub fn number(&self) -> DeviceNum {
        self.number
    }

    /// The runtime's generation whose images are all loaded here.
    #[inline]
    pub fn loaded_generation(&self) -> u64 {
        self.loaded.load(Acquire)
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// Whether kernels may use host addresses: the device can, and the program has asked for it.
    pub fn shares_host_memory(&self) -> bool {
        self.info.reaches_host && self.unified.load(Relaxed)
    }

    /// A queue for the program's own use, as by `interop`.
    pub fn new_queue(&self) -> Result<Box<dyn Queue>> {
        let queue = self.device.queue().map_err(|error| self.fail(error))?;
        let watched = |queue| Watched::new(queue, Arc::clone(&self.observers), self.number, &self.watched_queues);
        Ok(if self.is_watched() { Box::new(watched(queue)) } else { queue })
    }

    pub(crate) fn thread_queue(&self) -> Result<ThreadQueue> {
        if let Some(idle) = unpoisoned(self.idle_queues.lock()).pop() {
            return Ok(idle);
        }
        let (queue, watches_mappings) = (self.new_queue()?, self.info.watches_mappings);
        let copies_at_once = self.info.synchronous && !watches_mappings && !self.is_watched();
        let rules = Rules {
            refcount: self.options.refcount,
            always_attach: self.options.always_attach,
            zero_copy: self.info.zero_copy,
            hints: !self.info.synchronous,
            max_locked_cost: (!watches_mappings).then_some(if copies_at_once { MAX_LOCKED_BYTES } else { 0 }),
            ..Rules::default()
        };
        let (reader, (cache, items)) = (self.table.reader(), Default::default());
        Ok(ThreadQueue { reader, queue, caches_plans: copies_at_once, cache, items, plan: Plan::new(rules) })
    }

    /// The longest block that may stay out of the pool while nothing uses it.
    pub(crate) fn longest_kept_block(&self) -> usize {
        self.options.pool.largest.into_iter().chain(self.options.pool.idle).min().unwrap_or(usize::MAX)
    }

    /// Whether observers follow the work of queues. None may then run under a lock, or after its construct's end.
    pub(crate) fn is_watched(&self) -> bool {
        self.observers.is_listening() && self.observers.interest() >= Interest::Work
    }

    /// Keeps a queue for the next thread that needs one.
    pub(crate) fn recycle(&self, mut thread: ThreadQueue) {
        thread.cache.release_memory(&self.pool);
        unpoisoned(self.idle_queues.lock()).push(thread);
    }

    /// Reports something that happens outside any construct.
    #[inline]
    pub fn emit(&self, event: Event<'_>) {
        if self.observers.is_listening() {
            self.observers.emit(self.number, Location::default(), event);
        }
    }

    /// Repeats `attempt` until no other thread is in its way.
    #[inline(always)]
    pub(crate) fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Stop>) -> Result<T> {
        loop {
            let epoch = self.gate.epoch();
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Stop::Busy) => self.wait_for_others(epoch),
                Err(Stop::Again) => {}
                Err(Stop::Failed(error)) => return Err(error),
            }
        }
    }

    /// The whole table, in order of host address.
    pub fn mappings(&self) -> Vec<MappingView> {
        let table = self.table.write();
        table.ids().map(|id| table.view(id)).collect()
    }

    /// Gives unused memory back to the device. Mappings stay.
    pub fn trim(&self) {
        self.pool.lock().trim();
        self.device.trim();
    }

    #[cold]
    pub(crate) fn wait_for_others(&self, epoch: u32) {
        self.contended.store(true, Relaxed);
        self.gate.wait_past(epoch);
    }

    /// Waits for split transfers, on behalf of a routine that names device memory directly.
    #[inline]
    pub(crate) fn await_splits(&self) {
        loop {
            let epoch = self.gate.epoch();
            if self.splits.load(Acquire) == 0 {
                return;
            }
            self.gate.wait_past(epoch);
        }
    }

    /// Takes the write lock at a moment when nothing in `range` is being copied.
    pub(crate) fn lock_when_quiet(&self, range: HostRange) -> WriteGuard<'_, Table> {
        loop {
            let epoch = self.gate.epoch();
            let table = self.table.write();
            if !table.overlapping(range).any(|(_, id)| table[id].is_being_copied()) {
                return table;
            }
            drop(table);
            self.wait_for_others(epoch);
        }
    }

    /// Forgets a library that is being unloaded: the mappings of its `globals`, every mapping of its storage, and
    /// every reference to its names.
    pub(crate) fn forget_library(&self, extent: HostRange, globals: &[HostAddr], texts: &mut Retainer) {
        let mut table = self.lock_when_quiet(extent);
        let mut ids: foldhash::HashSet<_> = table.overlapping(extent).map(|(_, id)| id).collect();
        ids.extend(globals.iter().filter_map(|&address| table.holding(address, &mut Cursor::default())));
        discard(&mut table, &mut self.pool.lock(), ids);
        table.change_epoch();
        for id in table.ids().collect::<Vec<_>>() {
            let origin = table.origin_mut(id);
            texts.rescue(&mut origin.name, &mut origin.location, extent);
        }
    }

    /// Queues some work, and waits until none of it is running, whether or not it failed.
    pub fn with_queue(&self, work: impl FnOnce(&mut dyn Queue) -> Result<(), DeviceError>) -> Result<()> {
        self.await_splits();
        let mut thread = self.thread_queue()?;
        let result = work(&mut *thread.queue).and(thread.queue.finish());
        self.recycle(thread);
        result.map_err(|error| self.fail(error))
    }

    #[cold]
    pub(crate) fn fail(&self, fault: impl Into<Fault>) -> Error {
        Error::from(fault).on(self.number)
    }
}

impl DeviceView for Environment {
    fn number(&self) -> DeviceNum {
        self.number
    }

    fn device(&self) -> &dyn Device {
        &*self.device
    }

    fn mappings(&self) -> Vec<MappingView> {
        self.mappings()
    }
}

/// Removes mappings whatever their counts, and frees their storage.
pub(crate) fn discard(table: &mut Table, pool: &mut PoolGuard<'_>, ids: impl IntoIterator<Item = MappingId>) {
    let cursor = &mut Cursor::default();
    for id in ids {
        pool.release(table[id].block);
        table.remove(id, cursor);
    }
}
