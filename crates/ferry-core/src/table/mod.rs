//! The present table of one device: which host ranges have a device copy, and which pointers are attached.
//!
//! Mappings never overlap. An attached pointer always lies inside a mapping, and goes with it.

#![forbid(unsafe_code)]

mod mapping;
mod range_map;

use ferry_device::DeviceAddr;
use ferry_device::pool::Block;
use ferry_model::{HostAddr, HostRange, MapFlags, Name};
pub use mapping::{Counts, Lifetime, Mapping, MappingView, Origin, Storage};
pub use range_map::Cursor;
use range_map::RangeMap;

use crate::sync::Deferring;

pub const POINTER_LEN: usize = size_of::<HostAddr>();

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct MappingId(u32);

/// Counts that a construct has on a mapping.
#[derive(Clone, Copy)]
pub struct Claim {
    pub id: MappingId,
    pub counts: Counts,
}

/// What a new mapping starts with.
#[derive(Clone, Copy)]
pub struct NewMapping {
    pub host: HostRange,
    pub base: HostAddr,
    pub device: DeviceAddr,
    pub block: Block,
    pub lifetime: Lifetime,
    pub origin: Origin,
}

impl NewMapping {
    /// A mapping that no construct makes or ends, onto storage that is not the pool's.
    pub fn uncounted(host: HostRange, device: DeviceAddr, lifetime: Lifetime, name: Name) -> Self {
        let origin = Origin { name, ..Origin::default() };
        Self { host, base: host.begin, device, block: Block::NONE, lifetime, origin }
    }
}

/// An attached pointer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Attached {
    /// What it is on the device.
    pub value: u64,
    /// The mapping that it was made to point to, which may have ended since.
    pub pointee: MappingId,
    /// How many counted attachments have not been undone.
    pub count: u32,
}

/// Tells how much the table has changed between two moments.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    /// Changes with the mappings, with the attached pointers, and when a mapping becomes busy.
    pub version: u64,
    /// Changes with the attached pointers.
    pub pointers: u64,
    /// Changes when no earlier decision may be used again, whatever is mapped.
    pub epoch: u64,
}

#[derive(Default)]
pub struct Table {
    index: RangeMap<MappingId>,
    mappings: Vec<Mapping>,
    origins: Vec<Origin>,
    vacant: Vec<MappingId>,
    /// By their host addresses.
    pointers: RangeMap<Attached>,
    pointer_cursor: Cursor,
    extended: Extended,
    stamp: Stamp,
}

/// The mappings whose base lies outside their bytes.
#[derive(Default)]
struct Extended {
    index: RangeMap<MappingId>,
    cursor: Cursor,
    count: usize,
    /// No base lies further from its bytes.
    reach: usize,
}

impl Extended {
    #[inline(never)]
    fn insert(&mut self, id: MappingId, host: HostRange, base: HostAddr) {
        self.index.insert(host, id, &mut self.cursor);
        self.reach = base.0.abs_diff(host.begin.0).max(if self.count == 0 { 0 } else { self.reach });
        self.count += 1;
    }

    #[inline(never)]
    fn remove(&mut self, host: HostRange) {
        self.index.remove(host, &mut self.cursor);
        self.count -= 1;
    }
}

/// Only a writer can end a mapping, so counts that a reader will take back need not be applied until a writer comes.
impl Deferring for Table {
    type Change = Claim;

    fn apply(&mut self, claim: Claim) {
        self[claim.id].raise(claim.counts);
    }
}

impl std::ops::Index<MappingId> for Table {
    type Output = Mapping;

    #[inline]
    fn index(&self, id: MappingId) -> &Mapping {
        &self.mappings[id.0 as usize]
    }
}

impl std::ops::IndexMut<MappingId> for Table {
    #[inline]
    fn index_mut(&mut self, id: MappingId) -> &mut Mapping {
        &mut self.mappings[id.0 as usize]
    }
}

impl Table {
    #[inline]
    pub fn version(&self) -> u64 {
        self.stamp.version
    }

    #[inline]
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Has every cached plan checked against the table before its next use.
    #[inline]
    pub fn change_version(&mut self) {
        self.stamp.version += 1;
    }

    /// Makes every cached plan out of date.
    pub fn change_epoch(&mut self) {
        self.stamp.epoch += 1;
        self.change_version();
    }

    /// `range` must not be empty.
    #[inline(always)]
    pub fn overlapping(&self, range: HostRange) -> impl Iterator<Item = (HostRange, MappingId)> {
        self.index.overlapping(range)
    }

    /// The first of [`overlapping`](Self::overlapping).
    #[inline(always)]
    pub fn first_overlapping(&self, range: HostRange, cursor: &mut Cursor) -> Option<(HostRange, MappingId)> {
        self.index.first_above(range.begin, cursor).filter(|(found, _)| found.begin < range.end)
    }

    pub fn ids(&self) -> impl Iterator<Item = MappingId> {
        self.index.from(HostAddr::NULL).map(|(_, id)| id)
    }

    #[inline(always)]
    pub fn holding(&self, address: HostAddr, cursor: &mut Cursor) -> Option<MappingId> {
        self.index.first_above(address, cursor).filter(|(range, _)| range.begin <= address).map(|(_, id)| id)
    }

    /// The mapping that a pointer refers to: the one that holds it, or else one whose extended range does.
    #[inline(always)]
    pub fn pointee(&self, pointer: HostAddr, cursor: &mut Cursor) -> Option<MappingId> {
        let extending = || if self.extended.count == 0 { None } else { self.extending_to(pointer) };
        self.holding(pointer, cursor).or_else(extending)
    }

    #[inline(never)]
    fn extending_to(&self, pointer: HostAddr) -> Option<MappingId> {
        let Extended { index, reach, .. } = &self.extended;
        let is_near = |(host, _): &(HostRange, MappingId)| host.begin.0.abs_diff(pointer.0) <= *reach;
        let above = index.from(pointer).take_while(is_near).filter(|&(_, id)| self[id].base <= pointer);
        let below = index.below(pointer).take_while(is_near).filter(|&(_, id)| self[id].base >= pointer);
        above.chain(below).next().filter(|_| !pointer.is_null()).map(|(_, id)| id)
    }

    /// The new mapping has no counts yet. Its range must overlap no other.
    #[inline(always)]
    pub fn insert(&mut self, new: NewMapping, cursor: &mut Cursor) -> MappingId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.mappings.push(Mapping::default());
            self.origins.push(Origin::default());
            MappingId(self.mappings.len() as u32 - 1)
        });
        let mapping = &mut self[id];
        (mapping.host, mapping.base, mapping.device, mapping.block) = (new.host, new.base, new.device, new.block);
        mapping.lifetime = new.lifetime;
        mapping.set_revealed(false);
        mapping.set_entered(false);
        mapping.set_counts(Counts::ZERO);
        if mapping.is_extended() {
            self.extended.insert(id, new.host, new.base);
        }
        self.origins[id.0 as usize] = new.origin;
        self.index.insert(new.host, id, cursor);
        self.change_version();
        id
    }

    /// The caller gives the mapping's block back to the pool.
    #[inline(always)]
    pub fn remove(&mut self, id: MappingId, cursor: &mut Cursor) {
        let mapping = &mut self.mappings[id.0 as usize];
        if mapping.attached != 0 {
            self.pointers.remove_from(mapping.host.begin, std::mem::take(&mut mapping.attached));
            self.stamp.pointers += 1;
        }
        mapping.serial = mapping.serial.wrapping_add(1);
        mapping.set_busy(false);
        if mapping.is_extended() {
            self.extended.remove(mapping.host);
        }
        self.index.remove(mapping.host, cursor);
        self.vacant.push(id);
        self.change_version();
    }

    /// The first attached pointer that shares a byte with `range`.
    #[inline]
    pub fn first_pointer_in(&self, range: HostRange, cursor: &mut Cursor) -> Option<(HostRange, Attached)> {
        self.pointers.first_above(range.begin, cursor).filter(|(found, _)| found.begin < range.end)
    }

    /// The pointer at `slot` in the mapping `holder`, if it is attached.
    #[inline]
    pub fn attached(&self, holder: MappingId, slot: HostAddr) -> Option<Attached> {
        let slot = HostRange::new(slot, POINTER_LEN);
        let found = (self[holder].attached != 0).then(|| self.first_pointer_in(slot, &mut Cursor::default()))?;
        found.filter(|&(range, _)| range == slot).map(|(_, value)| value)
    }

    /// Records the pointer at `slot` as attached, or as not attached.
    pub fn set_attached(&mut self, holder: MappingId, slot: HostAddr, value: Option<Attached>) {
        self.stamp.pointers += 1;
        self.change_version();
        let slot = HostRange::new(slot, POINTER_LEN);
        let attached = &mut self.mappings[holder.0 as usize].attached;
        while *attached != 0 {
            let next = self.pointers.first_above(slot.begin, &mut self.pointer_cursor);
            let Some((old, _)) = next.filter(|(old, _)| old.begin < slot.end) else { break };
            self.pointers.remove(old, &mut self.pointer_cursor);
            *attached -= 1;
        }
        if let Some(value) = value {
            self.pointers.insert(slot, value, &mut self.pointer_cursor);
            *attached += 1;
        }
    }

    pub fn attached_pointers(&self) -> impl Iterator<Item = (HostAddr, Attached)> {
        self.pointers.from(HostAddr::NULL).map(|(slot, attached)| (slot.begin, attached))
    }

    pub fn origin_mut(&mut self, id: MappingId) -> &mut Origin {
        &mut self.origins[id.0 as usize]
    }

    pub fn view(&self, id: MappingId) -> MappingView {
        let (mapping, Origin { name, location, flags }) = (&self[id], self.origins[id.0 as usize]);
        MappingView {
            host: mapping.host,
            device: mapping.device,
            counts: mapping.counts(),
            lifetime: mapping.lifetime,
            motion: flags & (MapFlags::TO | MapFlags::FROM),
            name,
            location,
        }
    }
}
