//! One device's data environment, and the per-thread state that constructs run with.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use ferry_abi::{HostAddr, HostRange, Retainer};
use ferry_device::pool::{PoolGuard, PoolLimits};
use ferry_device::{Device, DeviceError, DeviceInfo, DeviceNum, Pool, Queue};

use crate::plan::{Plan, Rules};
use crate::recipe::Recipes;
use crate::registry::KernelCache;
use crate::sync::{Gate, ReadMostly, Reader, WriteGuard, unpoisoned};
use crate::table::{Finger, MappingId, Table};
use crate::watched::Watched;
use crate::{Audience, Error, Fault, Interest, MappingView, Result};

/// The most bytes that are copied while the table's lock is held.
const MAX_LOCKED_BYTES: usize = 32 << 10;

/// How often a construct counts a mapping that several of its items touch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Refcount {
    /// Once, as OpenMP says.
    #[default]
    PerConstruct,
    /// Once for each item that is not a struct member, as LLVM does.
    PerItem,
}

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
    pub(crate) audience: Arc<Audience>,
    /// Whether the program requires unified shared memory.
    pub(crate) unified: AtomicBool,
    /// The generation of the registry whose images are all loaded here.
    pub(crate) loaded: AtomicU64,
    /// Whether a thread has ever had to wait for another's transfer.
    pub(crate) contended: AtomicBool,
    /// The split transfers that are under way.
    pub(crate) splits: AtomicUsize,
    watched_queues: AtomicU32,
    // These are written often, and so stay off the cache lines that every construct reads.
    pub(crate) table: CachePadded<ReadMostly<Table>>,
    pub(crate) gate: CachePadded<Gate>,
    pub(crate) pool: CachePadded<Pool>,
    #[allow(clippy::vec_box, reason = "lanes move between threads in their boxes")]
    pub(crate) idle_lanes: Mutex<Vec<Box<Lane>>>,
}

/// A queue of the device, and the scratch space that keeps a construct from allocating. It serves one construct at a
/// time, and only the environment that made it.
pub struct Lane {
    pub(crate) reader: Reader<Table>,
    pub(crate) queue: Box<dyn Queue>,
    pub(crate) plan: Plan,
    pub(crate) recipes: Recipes,
    pub(crate) kernels: KernelCache,
    /// Where in the table a routine last searched.
    pub(crate) finger: Finger,
}

impl Lane {
    pub fn queue(&mut self) -> &mut dyn Queue {
        &mut *self.queue
    }
}

impl Environment {
    pub fn new(number: DeviceNum, device: Arc<dyn Device>, options: Options, audience: Arc<Audience>) -> Self {
        Self {
            number,
            info: device.info().clone(),
            pool: CachePadded::new(Pool::new(Arc::clone(&device), options.pool)),
            device,
            options,
            audience,
            unified: AtomicBool::new(false),
            loaded: AtomicU64::new(0),
            contended: AtomicBool::new(false),
            splits: AtomicUsize::new(0),
            watched_queues: AtomicU32::new(0),
            table: CachePadded::new(ReadMostly::new(Table::default())),
            gate: CachePadded::new(Gate::default()),
            idle_lanes: Mutex::default(),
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

    pub fn lane(&self) -> Result<Box<Lane>> {
        if let Some(lane) = unpoisoned(self.idle_lanes.lock()).pop() {
            return Ok(lane);
        }
        let mut queue = self.device.queue().map_err(|error| self.fail(error))?;
        let watched = self.is_watched();
        if watched {
            queue = Box::new(Watched::new(queue, Arc::clone(&self.audience), self.number, &self.watched_queues));
        }
        let copies_at_once = self.info.synchronous && !self.info.watches_mappings && !watched;
        let rules = Rules {
            refcount: self.options.refcount,
            always_attach: self.options.always_attach,
            zero_copy: self.info.zero_copy,
            hints: !self.info.synchronous,
            max_locked_cost: if copies_at_once { MAX_LOCKED_BYTES } else { 0 },
            ..Rules::default()
        };
        Ok(Box::new(Lane {
            reader: self.table.reader(),
            queue,
            plan: Plan::new(rules),
            recipes: Recipes::default(),
            kernels: KernelCache::default(),
            finger: Finger::default(),
        }))
    }

    /// Whether observers follow the work of queues. None may then run under a lock, or after its construct's end.
    pub(crate) fn is_watched(&self) -> bool {
        self.audience.is_listening() && self.audience.interest() >= Interest::Work
    }

    /// Keeps a lane for the next thread that needs one.
    pub fn recycle(&self, mut lane: Box<Lane>) {
        if lane.recipes.holds_memory() {
            lane.recipes.release_memory(&mut self.pool.lock());
        }
        unpoisoned(self.idle_lanes.lock()).push(lane);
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
            if !table.overlapping(range).any(|(_, id)| table[id].is_in_transfer()) {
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
        ids.extend(globals.iter().filter_map(|&address| table.holding(address, &mut Finger::default())));
        discard(&mut table, &mut self.pool.lock(), ids);
        for id in table.ids().collect::<Vec<_>>() {
            let origin = table.origin_mut(id);
            texts.rescue(&mut origin.name, &mut origin.location, extent);
        }
    }

    /// Queues some work, and waits for it.
    pub(crate) fn with_queue(&self, work: impl FnOnce(&mut dyn Queue) -> Result<(), DeviceError>) -> Result<()> {
        self.await_splits();
        let mut lane = self.lane()?;
        let result = work(lane.queue()).and(lane.queue.finish());
        self.recycle(lane);
        result.map_err(|error| self.fail(error))
    }

    #[cold]
    pub(crate) fn fail(&self, fault: impl Into<Fault>) -> Error {
        Error::from(fault).on(self.number)
    }
}

/// Removes mappings whatever their counts, and frees their storage.
pub(crate) fn discard(table: &mut Table, pool: &mut PoolGuard<'_>, ids: impl IntoIterator<Item = MappingId>) {
    let finger = &mut Finger::default();
    for id in ids {
        if table[id].lifetime.is_counted() {
            pool.release(table[id].block);
        }
        table.remove(id, finger);
    }
}
