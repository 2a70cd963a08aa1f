//! A running construct's list items and mappings: which item a copy belongs to, and what a kernel can reach.

use std::cmp::Reverse;
use std::ffi::CString;

use ferry_core::Construct;
use ferry_device::DeviceAddr;
use ferry_model::{HostAddr, HostRange, Item, MapFlags, Position, Role};

use super::names::Names;

/// How many items that begin at or below an address are tried. Only mappers make constructs with more.
const NEARBY: usize = 64;
const MAX_SEARCHED: usize = 1024;
/// Of an array with 15 dimensions and a derived type.
const MAX_DESCRIPTOR: usize = 400;

#[derive(Clone, Copy)]
pub struct Mapping {
    pub host: HostRange,
    pub device: DeviceAddr,
}

#[derive(Default)]
pub struct Items {
    items: Vec<Item>,
    sorted: bool,
    /// The mappings that the construct has made or found.
    pub mappings: Vec<Mapping>,
}

impl Items {
    /// A routine has no construct, and no items.
    pub fn reset(&mut self, construct: Option<&Construct<'_>>) {
        self.items.clear();
        self.mappings.clear();
        self.sorted = false;
        let Some(Construct { items, .. }) = construct else { return };
        self.items.extend(items.iter().filter(|item| item.role != Role::Literal).map(|item| match item.role {
            Role::Strided => Item { len: items.strided(item).extent().len(), ..*item },
            _ => *item,
        }));
    }

    /// The innermost item that covers `range`, and if possible has one of `flags`.
    pub fn covering(&mut self, names: &mut Names, range: HostRange, flags: MapFlags) -> Option<&Item> {
        if !std::mem::replace(&mut self.sorted, true) {
            self.share_names(names);
            self.items.sort_unstable_by_key(|item| (item.begin, Reverse(item.len)));
        }
        let below = &self.items[..self.items.partition_point(|item| item.begin <= range.begin)];
        let has_bytes = |item: &&Item| matches!(item.role, Role::Storage | Role::Private | Role::Strided);
        let mut covering = below.iter().rev().take(NEARBY).filter(has_bytes).filter(|item| item.range().covers(range));
        covering.clone().find(|item| item.flags.intersects(flags)).or_else(|| covering.next())
    }

    pub fn file_of(&self, kernel: &str) -> Option<String> {
        Position::of_kernel(&CString::new(kernel).ok()?, self.items.iter().map(|item| item.name)).map(|it| it.file)
    }

    /// The data of the Fortran descriptor that `item` is a part of, or else the item itself.
    pub fn described_by<'a>(&'a self, item: &'a Item) -> &'a Item {
        let items = if self.items.len() <= MAX_SEARCHED { &self.items[..] } else { &[] };
        // A descriptor starts with the address of its data, and its second part follows that.
        let is_its_data = |data: &&Item| [data.slot, data.slot + size_of::<usize>()].contains(&item.begin);
        let mut pointees = items.iter().filter(|data| data.role == Role::Storage && !data.slot.is_null());
        pointees.find(is_its_data).filter(|_| item.len <= MAX_DESCRIPTOR).unwrap_or(item)
    }

    /// Flang names an array's descriptor and not its data; clang names a struct's members and not the struct.
    fn share_names(&mut self, names: &mut Names) {
        for index in 1..self.items.len() {
            let [first, member] = &mut self.items[index - 1..=index] else { continue };
            if member.flags.intersects(MapFlags::MEMBER) {
                match (names.item(first.name), names.item(member.name)) {
                    (Some(_), None) => member.name = first.name,
                    (None, Some(_)) => first.name = member.name,
                    _ => {}
                }
            }
        }
    }

    /// Whether the kernel can reach a mapping of its construct. It cannot if one clause maps it, the region does not
    /// mention that variable, and no other item points into it.
    pub fn kernel_refers_to(&self, mapping: HostRange) -> bool {
        let mut items = self.items.iter().filter(|item| item.role != Role::Attach);
        let idle = |item: &&Item| {
            item.role == Role::Storage
                && !item.flags.intersects(MapFlags::ARGUMENT | MapFlags::MEMBER)
                && item.slot.is_null()
                && !item.from_mapper
                && mapping.holds(item.begin)
        };
        let Some(idle) = (self.items.len() <= NEARBY).then(|| items.clone().find(idle)).flatten() else { return true };
        items.any(|item| !std::ptr::eq(item, idle) && (mapping.holds(item.begin) || item.base == idle.base))
    }

    /// For each pointer that the construct may have attached: the device copy that holds it, and that of its target,
    /// unless that is not among the mappings.
    pub fn attachments(&mut self) -> impl Iterator<Item = (DeviceAddr, Option<DeviceAddr>)> {
        self.mappings.sort_unstable_by_key(|mapping| mapping.host.begin);
        let mappings = &self.mappings;
        let copy_of = move |address: HostAddr| {
            let below = &mappings[..mappings.partition_point(|mapping| mapping.host.begin <= address)];
            below.last().filter(|mapping| mapping.host.holds(address)).map(|mapping| mapping.device)
        };
        let pointers = self.items.iter().filter(|item| !item.slot.is_null() && !item.begin.is_null());
        pointers.filter_map(move |item| Some((copy_of(item.slot)?, copy_of(item.begin))))
    }
}
