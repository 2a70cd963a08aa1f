//! Gives new mappings and private items their device storage.
//!
//! Compilers pass no alignment, so an object gets that of its host address. For `struct S { char c; double d; } s`
//! at 0x1040 with only `s.d` mapped, the device's `s` would be 16-aligned, and the copy lies 8 bytes after that.

use ferry_device::pool::{Allocation, Block, MAX_ALIGN, PoolGuard};
use ferry_device::{DeviceAddr, DeviceError, DeviceInfo, Op, Pool};
use ferry_model::{Construct, ConstructKind, HostAddr, HostRange};

use super::Plan;
use super::uses::MappingUse;
use crate::error::{Error, Fault, Result, Subject};

/// A section that lies further than this from its base is taken for part of an array, not of a struct.
const MAX_STRUCT_GAP: usize = 64 << 10;
/// The widest vector that a compiler may assume to be aligned.
const VECTOR_ALIGN: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Footprint {
    align: usize,
    /// The bytes between the aligned start and the object.
    padding: usize,
    len: usize,
}

impl Footprint {
    #[inline]
    fn of(range: HostRange, base: HostAddr, least: usize) -> Self {
        let alignment = |address: HostAddr| 1_usize << (address.0 | MAX_ALIGN).trailing_zeros();
        let needed = |reach: usize| reach.min(MAX_ALIGN).next_power_of_two();
        if base == range.begin {
            return Self { align: alignment(base).min(needed(range.len())).max(least), padding: 0, len: range.len() };
        }
        let anchor = if alignment(range.begin) > alignment(base) { range.begin } else { base };
        let reach = match base.0.abs_diff(range.begin.0) {
            gap @ ..MAX_STRUCT_GAP => gap.saturating_add(range.len()),
            _ => range.len().max(VECTOR_ALIGN),
        };
        let align = alignment(anchor).min(needed(reach)).max(least);
        let padding = range.begin.since(anchor) & (align - 1);
        Self { align, padding, len: range.len().saturating_add(padding) }
    }
}

/// The objects that share one block, while their offsets are worked out.
#[derive(Default)]
struct Pack {
    /// The longest mapping that is packed.
    limit: usize,
    len: usize,
    align: usize,
    /// Each mapping releases the block once, and so do the private items together.
    owners: u32,
}

impl Pack {
    #[inline]
    fn takes(&self, used: &MappingUse) -> bool {
        used.host.len() <= self.limit && !used.is_in_place()
    }

    /// Gives back the blocks of the mappings that have their own.
    #[cold]
    fn release_others(&self, pool: &mut PoolGuard<'_>, uses: &[MappingUse]) {
        uses.iter().filter(|used| !self.takes(used)).for_each(|used| pool.release(used.block));
    }

    /// Returns the object's offset.
    #[inline]
    fn add(&mut self, footprint: Footprint) -> DeviceAddr {
        let start = self.len.saturating_add(footprint.align - 1) & !(footprint.align - 1);
        (self.len, self.align) = (start.saturating_add(footprint.len), self.align.max(footprint.align));
        DeviceAddr(start.wrapping_add(footprint.padding) as u64)
    }
}

impl Plan {
    /// The small mappings of a `target` share a block with its private items, so that one upload serves them all.
    #[inline]
    pub fn allocate(&mut self, pool: &mut PoolGuard<'_>, info: &DeviceInfo, construct: &Construct<'_>) -> Result<()> {
        let limit = if construct.kind == ConstructKind::Target { info.pack_limit } else { 0 };
        let mut pack = Pack { limit, owners: self.has_privates().into(), ..Pack::default() };
        for private in &mut self.privates {
            let item = &construct.items[private.item as usize];
            let start = item.private_source();
            private.copy = pack.add(Footprint::of(HostRange::new(start, item.len), start, info.alignment));
        }
        let created = self.uses.created_mut();
        for (position, used) in created.iter_mut().enumerate() {
            let item = &construct.items[used.item as usize];
            if self.rules.zero_copy && !item.is_null() && self.separate.binary_search(&used.item).is_err() {
                (used.device, used.block) = (DeviceAddr::from_host(used.host.begin), Block::NONE);
                continue;
            }
            let footprint = Footprint::of(used.host, item.base, info.alignment);
            if pack.takes(used) {
                used.device = pack.add(footprint);
                pack.owners += 1;
                continue;
            }
            match pool.allocate_for(&used.host, footprint.len, footprint.align) {
                Ok(allocation) => {
                    (used.device, used.block) = (allocation.address + footprint.padding, allocation.block);
                    self.undefined.extend(self.rules.hints.then(|| undefined(allocation)));
                }
                Err(error) => {
                    let error = no_memory(error, construct, used.item, used.host.len());
                    pack.release_others(pool, &created[..position]);
                    return Err(error);
                }
            }
        }
        if pack.owners == 0 { Ok(()) } else { self.allocate_pack(pool, construct, pack) }
    }

    /// Turns the offsets of the packed objects into addresses.
    #[inline]
    fn allocate_pack(&mut self, pool: &mut PoolGuard<'_>, construct: &Construct<'_>, pack: Pack) -> Result<()> {
        let allocation = pool.allocate(pack.len, pack.align, pack.owners).map_err(|error| {
            pack.release_others(pool, self.uses.created());
            let privates = self.privates.iter().map(|private| private.item);
            let items = privates.chain(self.uses.created().iter().map(|used| used.item));
            let largest = items.max_by_key(|&item| construct.items[item as usize].len).unwrap_or_default();
            no_memory(error, construct, largest, pack.len)
        })?;
        for used in self.uses.created_mut().iter_mut().filter(|used| pack.takes(used)) {
            (used.device, used.block) = (allocation.address + used.device.0 as usize, allocation.block);
        }
        self.privates.iter_mut().for_each(|private| private.copy = allocation.address + private.copy.0 as usize);
        self.private_block = self.has_privates().then_some(allocation.block);
        self.undefined.extend(self.rules.hints.then(|| undefined(allocation)));
        Ok(())
    }

    /// Undoes [`allocate`](Self::allocate).
    #[cold]
    pub fn deallocate(&mut self, pool: &mut PoolGuard<'_>) {
        let blocks = self.uses.created().iter().map(|used| used.block);
        blocks.chain(self.private_block.take()).for_each(|block| pool.release(block));
    }

    #[inline]
    pub fn has_private_block(&self) -> bool {
        self.private_block.is_some()
    }

    /// Gives back the storage of the private items, and of the mappings that have ended. The order is the reverse of
    /// [`allocate`](Self::allocate)'s, so the next construct of this shape gets the same addresses.
    #[inline]
    pub fn free(&mut self, pool: &Pool) {
        if self.private_block.is_some() || self.uses.iter().any(|used| used.last) {
            let mut pool = pool.lock();
            self.private_block.take().inspect(|&block| pool.release(block));
            for used in self.uses.iter_mut().rev().filter(|used| used.last) {
                pool.release(used.block);
                used.last = false;
            }
        }
    }

    /// About how much [`allocate`](Self::allocate) has asked for.
    pub fn allocated_bytes(&self, info: &DeviceInfo, construct: &Construct<'_>) -> usize {
        let privates = self.privates.iter().map(|private| construct.items[private.item as usize].len);
        let sizes = self.uses.created().iter().map(|used| if used.is_in_place() { 0 } else { used.host.len() });
        let sizes = sizes.chain(privates);
        sizes.fold(0_usize, |sum, len| sum.saturating_add(len).saturating_add(info.alignment))
    }
}

#[inline]
fn undefined(allocation: Allocation) -> Op {
    Op::Undefined { at: allocation.address, len: allocation.len }
}

#[cold]
fn no_memory(error: DeviceError, construct: &Construct<'_>, item: u32, bytes: usize) -> Error {
    match error {
        DeviceError::OutOfMemory => {
            Fault::NoMemory { item: Some(Subject::in_construct(&construct.items[item as usize], construct)), bytes }
                .into()
        }
        error => error.into(),
    }
}

#[test]
fn an_object_keeps_the_alignment_that_it_can_need() {
    let of = |base, begin, len| {
        let Footprint { align, padding, .. } = Footprint::of(HostRange::new(HostAddr(begin), len), HostAddr(base), 16);
        (align, padding)
    };
    assert_eq!(of(0x1004, 0x1004, 4), (16, 0));
    assert_eq!(of(0x1040, 0x1040, 800), (64, 0));
    assert_eq!(of(0x8000, 0x8000, 4), (16, 0));
    assert_eq!(of(0x8000, 0x8000, 1 << 20), (4096, 0));
    assert_eq!(of(0x1040, 0x1048, 8), (16, 8));
    assert_eq!(of(0x1100, 0x11c4, 4), (256, 0xc4));
    assert_eq!(of(0x10_0000, 0x20_0f48, 8), (64, 8));
    assert_eq!(of(0x1080, 0x1038, 8), (128, 0x38));
}
