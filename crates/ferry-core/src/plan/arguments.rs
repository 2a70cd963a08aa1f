//! What a kernel is given: its arguments, and the contents of its private items.

use ferry_device::{DeviceAddr, Op};
use ferry_model::{Construct, HostAddr, Items, MapFlags, Role};

use super::rules::Motion;
use super::{Note, Phase, Plan, Private};
use crate::table::POINTER_LEN;

impl Plan {
    /// An item is passed as the device address that stands for its base, or as it is if it has no mapping.
    #[inline(always)]
    pub fn collect_arguments(&mut self, construct: &Construct<'_>) {
        let Self { arguments, places, uses, privates, .. } = self;
        arguments.clear();
        arguments.push(0);
        let mut privates = privates.iter();
        for (item, &place) in construct.items.iter().zip(&*places) {
            let mut private = || privates.next().map_or(DeviceAddr::NULL, |private| private.copy);
            let argument = match item.role {
                Role::Private => (private() + item.base.since(item.begin)).0,
                Role::PrivatePointer => private().0,
                _ => uses.get(place).map_or(item.base.0 as u64, |used| used.translate(item.base).0),
            };
            if item.flags.contains(MapFlags::ARGUMENT) {
                arguments.push(argument);
            }
        }
        arguments.push(0);
    }

    /// Translates the arguments again, after mappings have moved. The values of literals stay.
    pub fn retranslate_arguments(&mut self, items: &Items) {
        let passed = items.iter().zip(&self.places).filter(|(item, _)| item.flags.contains(MapFlags::ARGUMENT));
        for ((item, &place), argument) in passed.zip(&mut self.arguments[1..]) {
            if let Some(used) = self.uses.get(place) {
                *argument = used.translate(item.base).0;
            }
        }
    }

    /// The answers to `use_device_ptr` and `use_device_addr`, each with its item's own index. What is not mapped keeps
    /// its host address.
    pub fn device_addresses(&self, construct: &Construct<'_>) -> impl Iterator<Item = (u32, DeviceAddr)> {
        let asking = construct.items.iter().enumerate().filter(|(_, item)| item.flags.contains(MapFlags::USE_DEVICE));
        asking.map(|(index, item)| {
            let unmapped = if item.flags.contains(MapFlags::OR_NULL) { HostAddr::NULL } else { item.base };
            (item.index, self.use_of(index).map_or(DeviceAddr::from_host(unmapped), |used| used.translate(item.base)))
        })
    }

    /// Plans the copies to the private items, which have their storage.
    #[inline(never)]
    pub fn plan_private_uploads(&mut self, construct: &Construct<'_>) {
        for number in 0..self.privates.len() {
            let Private { item: index, copy: to } = self.privates[number];
            let (index, item) = (index as usize, &construct.items[index as usize]);
            let (from, len) = (item.private_source(), item.len);
            if len != 0 && item.flags.intersects(MapFlags::TO | MapFlags::ATTACH) {
                self.push(Phase::Entry, Op::Upload { to, from, len }, len);
                if self.rules.listening {
                    self.notes.push(Note::Copy { motion: Motion::ToDevice, item: index, host: from, device: to, len });
                }
            }
            if let Some(pointee) = self.use_of(index) {
                self.push(Phase::Entry, Op::Store { to, word: pointee.translate(item.base).0 }, POINTER_LEN);
            }
        }
        for (index, capture) in construct.items.iter().enumerate().filter(|(_, item)| item.role == Role::Capture) {
            if let (Some(target), Some(closure)) = (self.use_of(index), self.private_holding(construct, capture.slot)) {
                let to = closure.copy + capture.slot.since(construct.items[closure.item as usize].begin);
                self.push(Phase::Entry, Op::Store { to, word: target.translate(capture.begin).0 }, POINTER_LEN);
            }
        }
    }

    pub(super) fn private_holding(&self, construct: &Construct<'_>, address: HostAddr) -> Option<Private> {
        self.privates.iter().copied().find(|private| construct.items[private.item as usize].range().holds(address))
    }
}
