//! A capped pool of device memory for every size.
//!
//! Small blocks are slots in slabs, and a large block is a slab of one slot. A slab that falls empty goes to a
//! cache that all sizes share. The cache gives up its oldest memory when it passes its limit, when keeping it would
//! lift the pool far above the most that the program has ever used, and when the device runs out.

#![deny(unsafe_code)]

mod cache;
mod classes;
mod loans;
mod slab;

use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use ferry_model::HostRange;
use spin::mutex::{SpinMutex, SpinMutexGuard};
use spin::relax::Yield;

use crate::{Device, DeviceAddr, DeviceError, Result};
use cache::Cache;
use loans::{Loan, Loans, spare_class};
pub use slab::Block;
use slab::Slab;

/// The greatest alignment that a block can ask for.
pub const MAX_ALIGN: usize = 4096;
const MAX_SLOT: usize = 64 << 10;
const MIN_SLAB: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// Above this, a size class would waste too much, so lengths are only rounded to huge pages.
const MAX_ROUNDED: usize = 16 << 20;
/// What the pool may hold beyond one and a quarter times the program's peak.
const SLACK: usize = 32 << 20;
const RELIEF_ATTEMPTS: u32 = 100;
const RELIEF_PAUSE: std::time::Duration = std::time::Duration::from_micros(100);

#[derive(Debug, Clone, Copy, Default)]
pub struct PoolLimits {
    /// Larger blocks come straight from the device and go straight back. `None` pools every size.
    pub largest: Option<usize>,
    /// The most unused memory to keep. `None` means a sixteenth of the device's.
    pub idle: Option<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct Allocation {
    pub address: DeviceAddr,
    /// At least what was asked for.
    pub len: usize,
    pub block: Block,
}

pub struct Pool {
    device: Arc<dyn Device>,
    largest: usize,
    idle_limit: AtomicUsize,
    /// Whether that follows the memory which the device may use.
    follows_device: bool,
    /// Spares count as used, so a pool with limits of the user's keeps none.
    longest_spare: usize,
    /// It is held for nanoseconds, and a lock that can sleep would cost a second atomic operation each time.
    state: SpinMutex<State, Yield>,
    relief: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct State {
    slabs: Vec<Slab>,
    vacant: Vec<u32>,
    classes: Vec<Class>,
    cache: Cache,
    /// The bytes of all slabs that are not in the cache, and the most that there have been.
    active: usize,
    peak: usize,
    /// Slabs to hand back to the device once the lock is released: that can wait for a running kernel.
    evicted: Vec<Slab>,
    lent: Loans,
}

#[derive(Default, Clone)]
struct Class {
    with_room: Vec<u32>,
    bytes: usize,
}

/// By default, no more than this part of a device's memory is kept unused.
const IDLE_PART: usize = 16;

impl Pool {
    pub fn new(device: Arc<dyn Device>, limits: PoolLimits) -> Self {
        let limits = if device.allows_pool() { limits } else { PoolLimits { largest: Some(0), idle: Some(0) } };
        let idle_limit = AtomicUsize::new(limits.idle.unwrap_or(device.info().memory / IDLE_PART));
        let longest_spare = if limits.largest.is_none() && limits.idle.is_none() { loans::MAX_SPARE } else { 0 };
        Self {
            device,
            largest: limits.largest.unwrap_or(usize::MAX),
            idle_limit,
            follows_device: limits.idle.is_none(),
            longest_spare,
            state: SpinMutex::default(),
            relief: OnceLock::new(),
        }
    }

    /// `relieve` frees memory elsewhere when the device has run out. It is called with this pool's lock held.
    pub fn set_relief(&self, relieve: impl Fn() + Send + Sync + 'static) {
        self.relief.get_or_init(|| Box::new(relieve));
    }

    /// Gives unused memory back for another pool's sake. It gives up on a lock that stays taken, since that one's holder
    /// may have run out too, and be waiting for the caller's.
    pub fn relieve(&self) {
        for _ in 0..RELIEF_ATTEMPTS {
            if let state @ Some(_) = self.state.try_lock() {
                return PoolGuard { pool: self, state }.trim();
            }
            std::thread::sleep(RELIEF_PAUSE);
        }
    }

    /// Takes the pool's lock, so that all the blocks of a construct cost one acquisition.
    #[inline]
    pub fn lock(&self) -> PoolGuard<'_> {
        PoolGuard { pool: self, state: Some(self.state.lock()) }
    }

    #[cold]
    #[allow(unsafe_code)]
    fn hand_back(&self, slabs: Vec<Slab>) {
        for slab in slabs.into_iter().filter(|slab| slab.len != 0) {
            // SAFETY: the slab came from this device, and has left the pool with no slot in use.
            unsafe { self.device.release(slab.base, slab.len, slab.align) };
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let slabs = std::mem::take(&mut self.lock().state().slabs);
        self.hand_back(slabs);
    }
}

pub struct PoolGuard<'a> {
    pool: &'a Pool,
    state: Option<SpinMutexGuard<'a, State>>,
}

impl Drop for PoolGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.state().evicted.is_empty() {
            self.unlock_and_hand_back();
        }
    }
}

impl PoolGuard<'_> {
    #[cold]
    fn unlock_and_hand_back(&mut self) {
        let evicted = std::mem::take(&mut self.state().evicted);
        self.state = None;
        self.pool.hand_back(evicted);
    }

    #[inline]
    fn state(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held until the guard drops")
    }

    /// A block that is free again after `owners` calls of [`release`](Self::release).
    #[inline]
    pub fn allocate(&mut self, len: usize, align: usize, owners: u32) -> Result<Allocation> {
        self.allocate_block(len, align, owners, None)
    }

    /// A block with one owner, that ends with the copy of `host`.
    #[inline]
    pub fn allocate_for(&mut self, host: &HostRange, len: usize, align: usize) -> Result<Allocation> {
        self.allocate_block(len, align, 1, Some(host))
    }

    #[inline(always)]
    fn allocate_block(
        &mut self,
        len: usize,
        align: usize,
        owners: u32,
        host: Option<&HostRange>,
    ) -> Result<Allocation> {
        if len > isize::MAX as usize - HUGE_PAGE {
            return Err(DeviceError::OutOfMemory);
        }
        let rounded = (len.max(1) + align - 1) & !(align - 1);
        let id = match rounded {
            _ if len > self.pool.largest => self.unpooled(len, align, host.copied())?,
            ..=MAX_SLOT => self.slab_with_room(rounded)?,
            _ => self.single(rounded)?,
        };
        let state = self.state();
        let slab = &mut state.slabs[id as usize];
        let slot = slab.take(owners);
        if let Some(class) = slab.class.filter(|_| slab.is_full()) {
            state.classes[usize::from(class)].with_room.pop();
        }
        let address = slab.base + slot as usize * slab.slot_len;
        Ok(Allocation { address, len: slab.slot_len, block: Block { slab: id, slot } })
    }

    #[inline]
    pub fn release(&mut self, block: Block) {
        if block == Block::NONE {
            return;
        }
        let (largest, idle_limit) = (self.pool.largest, self.pool.idle_limit.load(Relaxed));
        let state = self.state();
        let slab = &mut state.slabs[block.slab as usize];
        let was_full = slab.is_full();
        if !slab.give(block.slot) {
            return;
        }
        if let Some(class) = slab.class {
            let class = &mut state.classes[usize::from(class)];
            if was_full {
                slab.listed_at = class.with_room.len() as u32;
                class.with_room.push(block.slab);
            }
            // A class keeps one small slab, so that mapping and unmapping in turn stays off the cache.
            if slab.used != 0 || (class.with_room.len() == 1 && slab.len <= 8 * MAX_SLOT) {
                return;
            }
        }
        state.retire(block.slab, largest, idle_limit);
    }

    /// Gives all unused memory back to the device.
    pub fn trim(&mut self) {
        self.release_spares();
        let state = self.state();
        for id in 0..state.slabs.len() as u32 {
            let slab = &state.slabs[id as usize];
            if slab.class.is_some() && slab.used == 0 {
                state.retire(id, usize::MAX, 0);
            }
        }
        state.shrink_cache(0);
    }

    #[inline]
    fn slab_with_room(&mut self, len: usize) -> Result<u32> {
        let class = classes::of(len);
        match self.state().classes.get(class).and_then(|class| class.with_room.last()) {
            Some(&id) => Ok(id),
            None => self.add_slab(class),
        }
    }

    /// Slabs grow with their class: a small program stays small, and a large one gets huge pages.
    #[cold]
    fn add_slab(&mut self, class: usize) -> Result<u32> {
        let slot_len = classes::size(class);
        let state = self.state();
        state.classes.resize(classes::of(MAX_SLOT) + 1, Class::default());
        let len = state.classes[class].bytes.max(4 * slot_len).next_power_of_two().clamp(MIN_SLAB, HUGE_PAGE);
        let id = self.obtain(len)?;
        let state = self.state();
        let slab = &mut state.slabs[id as usize];
        slab.cut(slot_len, Some(class as u8));
        let class = &mut state.classes[class];
        slab.listed_at = class.with_room.len() as u32;
        class.bytes += slab.len;
        class.with_room.push(id);
        Ok(id)
    }

    fn single(&mut self, len: usize) -> Result<u32> {
        let id = match len {
            ..=MAX_ROUNDED => self.obtain(classes::size(classes::of(len)))?,
            _ => self.obtain(len.next_multiple_of(HUGE_PAGE))?,
        };
        let slab = &mut self.state().slabs[id as usize];
        slab.cut(len, None);
        Ok(id)
    }

    /// It has the exact length, so that a tool can guard its end.
    #[cold]
    fn unpooled(&mut self, len: usize, align: usize, host: Option<HostRange>) -> Result<u32> {
        let id = self.fresh(len, align, host)?;
        self.state().slabs[id as usize].cut(len, None);
        Ok(id)
    }

    fn obtain(&mut self, len: usize) -> Result<u32> {
        let state = self.state();
        let Some(id) = state.cache.take(len) else { return self.fresh(len, MAX_ALIGN, None) };
        state.activate(state.slabs[id as usize].len);
        Ok(id)
    }

    #[cold]
    fn fresh(&mut self, len: usize, align: usize, host: Option<HostRange>) -> Result<u32> {
        let pool = self.pool;
        if pool.follows_device && len >= HUGE_PAGE {
            pool.idle_limit.store(pool.device.usable_memory() / IDLE_PART, Relaxed);
        }
        let allocate = || match host {
            Some(host) => pool.device.allocate_for(host, len, align),
            None => pool.device.allocate(len, align),
        };
        let base = allocate().or_else(|error| {
            if error != DeviceError::OutOfMemory {
                return Err(error);
            }
            self.trim();
            pool.hand_back(std::mem::take(&mut self.state().evicted));
            pool.relief.get().inspect(|relieve| relieve());
            allocate()
        })?;
        let state = self.state();
        state.activate(len);
        state.shrink_cache(state.peak + state.peak / 4 + SLACK - state.active);
        let id = state.vacant.pop().unwrap_or_else(|| {
            state.slabs.push(Slab::default());
            state.slabs.len() as u32 - 1
        });
        let slab = &mut state.slabs[id as usize];
        (slab.base, slab.len, slab.align) = (base, len, align);
        Ok(id)
    }
}

impl PoolGuard<'_> {
    /// A block for the program itself, which gives it back by its address.
    #[inline(always)]
    pub fn lend(&mut self, len: usize, align: usize) -> Result<DeviceAddr> {
        let class = spare_class(len, align, self.pool.longest_spare);
        let loan = match self.state().lent.spare(class).and_then(Option::take) {
            Some(spare) => spare,
            None => self.new_loan(len, align, class)?,
        };
        self.state().lent.insert(loan);
        Ok(loan.address)
    }

    #[inline(never)]
    fn new_loan(&mut self, len: usize, align: usize, class: NonZero<usize>) -> Result<Loan> {
        self.allocate(len, align, 1).map(|Allocation { address, block, .. }| Loan { address, block, class })
    }

    /// Says whether `address` was on loan.
    #[inline(always)]
    pub fn take_back(&mut self, address: DeviceAddr) -> bool {
        let lent = &mut self.state().lent;
        let Some(loan) = lent.remove(address) else { return false };
        match lent.spare(loan.class) {
            Some(vacant @ None) => *vacant = Some(loan),
            _ => self.end_loan(loan.block),
        }
        true
    }

    #[inline(never)]
    fn end_loan(&mut self, block: Block) {
        self.release(block);
    }

    pub fn has_lent(&mut self, address: DeviceAddr) -> bool {
        self.state().lent.contains(address)
    }

    fn release_spares(&mut self) {
        let spares = self.state().lent.take_spares();
        spares.for_each(|spare| self.release(spare.block));
    }
}

impl State {
    fn activate(&mut self, len: usize) {
        self.active += len;
        self.peak = self.peak.max(self.active);
    }

    /// Takes an empty slab out of use.
    fn retire(&mut self, id: u32, largest: usize, idle_limit: usize) {
        let slab = &mut self.slabs[id as usize];
        let (len, listed_at) = (slab.len, slab.listed_at);
        let reusable = slab.class.is_some() || (slab.slot_len <= largest && slab.align == MAX_ALIGN);
        if let Some(class) = slab.class.take() {
            let class = &mut self.classes[usize::from(class)];
            class.bytes -= len;
            class.with_room.swap_remove(listed_at as usize);
            if let Some(&moved) = class.with_room.get(listed_at as usize) {
                self.slabs[moved as usize].listed_at = listed_at;
            }
        }
        self.active -= len;
        if reusable && len <= idle_limit {
            self.cache.put(id, len);
            self.shrink_cache(idle_limit);
        } else {
            self.evict(id);
        }
    }

    fn shrink_cache(&mut self, limit: usize) {
        while self.cache.bytes > limit
            && let Some(id) = self.cache.take_oldest()
        {
            self.evict(id);
        }
    }

    fn evict(&mut self, id: u32) {
        self.evicted.push(std::mem::take(&mut self.slabs[id as usize]));
        self.vacant.push(id);
    }
}
