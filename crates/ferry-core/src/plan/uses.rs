//! The mappings that one construct uses, each of them once, however many of its items lie in it.

use std::ops::{Index, IndexMut, Range};
use std::slice;

use ferry_device::DeviceAddr;
use ferry_device::pool::Block;
use ferry_model::{Construct, ConstructKind, HostAddr, HostRange, Item, MapFlags};

use super::rules::{Refcount, Stop};
use crate::table::{Claim, Counts, Lifetime, MappingId, NewMapping, Origin, Table};

/// Up to this many uses, searching them beats hashing.
const FEW: usize = 16;

/// How a construct keeps a mapping safe while its copies run with no lock held.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mark {
    #[default]
    None,
    /// Others may use the mapping, but not end it.
    InTransfer,
    /// Others must wait.
    Busy,
}

/// One mapping, and what the construct does to it.
#[derive(Clone, Copy, Default)]
pub struct MappingUse {
    pub id: MappingId,
    /// If the table's row has another serial, someone else has ended this mapping.
    pub serial: u32,
    pub host: HostRange,
    pub device: DeviceAddr,
    pub block: Block,
    /// What the construct adds to the counts, or takes from them.
    pub change: Counts,
    /// For a new mapping, the item that it is named after.
    pub item: u32,
    /// Whether the mapping has a dynamic count, which variables and associations have not.
    pub counted: bool,
    /// Whether it held attached pointers when the construct came.
    pub has_pointers: bool,
    /// The construct makes the mapping.
    pub new: bool,
    /// The construct ends the mapping.
    pub last: bool,
    /// The construct has nothing more to release here.
    pub released: bool,
    /// A copy to or from the mapping is planned.
    pub copied: bool,
    /// A pointer inside the mapping changes.
    pub repointed: bool,
    pub mark: Mark,
}

impl MappingUse {
    #[inline]
    pub fn translate(&self, host: HostAddr) -> DeviceAddr {
        self.device + host.since(self.host.begin)
    }

    /// Whether the mapping's storage is the host's own.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.counted && self.block == Block::NONE
    }

    #[inline]
    pub fn claim(&self) -> Claim {
        Claim { id: self.id, counts: self.change }
    }

    /// Adds an item's share to the change of the counts.
    #[inline]
    pub(super) fn tally(&mut self, item: &Item, refcount: Refcount) {
        let count = match item.flags.contains(MapFlags::HOLD) {
            true => &mut self.change.hold,
            false if self.counted => &mut self.change.dynamic,
            false => return,
        };
        *count = match refcount {
            _ if item.flags.contains(MapFlags::DELETE) => u32::MAX,
            Refcount::PerItem if !item.is_member() && !item.from_mapper => count.saturating_add(1),
            _ => (*count).max(1),
        };
    }

    /// The table's row for a new mapping that has its storage.
    #[inline(always)]
    pub fn new_mapping(&self, construct: &Construct<'_>) -> NewMapping {
        let (item, Self { host, device, block, .. }) = (&construct.items[self.item as usize], *self);
        let lifetime = if construct.kind == ConstructKind::Target { Lifetime::Region } else { Lifetime::Data };
        let origin = Origin { name: item.name, location: construct.location, flags: item.flags };
        NewMapping { host, base: item.base, device, block, lifetime, origin }
    }
}

/// The position of a use among its construct's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UseId(u32);

impl UseId {
    /// For an item that has no mapping.
    pub const NONE: Self = Self(u32::MAX);
}

#[derive(Default)]
pub struct Uses {
    list: Vec<MappingUse>,
    /// The new mappings, which lie together and in rising order of address.
    created: Range<usize>,
    /// Filled only once there are many.
    by_mapping: foldhash::HashMap<MappingId, UseId>,
    /// Whether the copies of a phase wait for the table's lock to be released, with these mappings marked.
    pub marked: bool,
}

impl Uses {
    #[inline]
    pub fn clear(&mut self) {
        self.list.clear();
        (self.created, self.marked) = (0..0, false);
        if !self.by_mapping.is_empty() {
            self.by_mapping.clear();
        }
    }

    pub(super) fn reserve(&mut self, more: usize) {
        self.list.reserve(more);
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.clear();
        self.list.extend_from_slice(&other.list);
        self.created = other.created.clone();
    }

    #[inline]
    pub fn get(&self, id: UseId) -> Option<&MappingUse> {
        self.list.get(id.0 as usize)
    }

    #[inline]
    pub fn iter(&self) -> slice::Iter<'_, MappingUse> {
        self.list.iter()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> slice::IterMut<'_, MappingUse> {
        self.list.iter_mut()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    #[inline]
    pub fn creates_any(&self) -> bool {
        !self.created.is_empty()
    }

    #[inline]
    pub fn created(&self) -> &[MappingUse] {
        &self.list[self.created.clone()]
    }

    #[inline]
    pub fn created_mut(&mut self) -> &mut [MappingUse] {
        &mut self.list[self.created.clone()]
    }

    /// Adds a new mapping, named after the item at `item`. No other use may have been added since the last new one.
    #[inline]
    pub(super) fn create(&mut self, host: HostRange, item: u32) -> UseId {
        let position = self.list.len();
        self.created = if self.creates_any() { self.created.start } else { position }..position + 1;
        self.list.push(MappingUse { host, item, counted: true, new: true, ..MappingUse::default() });
        UseId(position as u32)
    }

    /// The use of the mapping `id`, which is added if this is its first use.
    #[inline(always)]
    pub(super) fn find_or_add(&mut self, table: &Table, id: MappingId) -> Result<UseId, Stop> {
        let known = match self.list.len() {
            ..=FEW => self.iter().position(|used| used.id == id).map(|position| UseId(position as u32)),
            _ => self.find_among_many(id),
        };
        if let Some(known) = known {
            return Ok(known);
        }
        let mapping = &table[id];
        if mapping.is_busy() {
            return Err(Stop::Busy);
        }
        let (serial, host, device) = (mapping.serial, mapping.host, mapping.device);
        let (counted, has_pointers) = (mapping.lifetime.is_counted(), mapping.attached != 0);
        self.list.push(MappingUse {
            id,
            serial,
            host,
            device,
            counted,
            has_pointers,
            block: mapping.block,
            ..MappingUse::default()
        });
        Ok(UseId(self.list.len() as u32 - 1))
    }

    #[inline(never)]
    fn find_among_many(&mut self, id: MappingId) -> Option<UseId> {
        let indexed = self.by_mapping.len();
        self.by_mapping.extend(self.list[indexed..].iter().map(|used| used.id).zip((indexed as u32..).map(UseId)));
        self.by_mapping.get(&id).copied()
    }
}

impl Index<UseId> for Uses {
    type Output = MappingUse;

    #[inline]
    fn index(&self, id: UseId) -> &MappingUse {
        &self.list[id.0 as usize]
    }
}

impl IndexMut<UseId> for Uses {
    #[inline]
    fn index_mut(&mut self, id: UseId) -> &mut MappingUse {
        &mut self.list[id.0 as usize]
    }
}
