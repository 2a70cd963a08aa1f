//! What a kernel is given: its arguments, and the contents of its private items.

use ferry_abi::{HostAddr, MapType, Role};
use ferry_device::{DeviceAddr, Op};

use super::{Note, Plan, Private};
use crate::table::POINTER_LEN;
use crate::{Construct, Motion};

impl Plan {
    /// An item is passed as the device address that stands for its base, or as it is if it has no mapping.
    #[inline(always)]
    pub fn collect_arguments(&mut self, construct: &Construct<'_>) {
        let Self { arguments, places, touches, privates, .. } = self;
        arguments.clear();
        arguments.push(0);
        let mut privates = privates.iter();
        for (item, &place) in construct.items.iter().zip(&*places) {
            let mut private = || privates.next().map_or(DeviceAddr::NULL, |private| private.copy);
            let argument = match item.role {
                Role::Private => (private() + item.base.since(item.begin)).0,
                Role::PrivatePointer => private().0,
                _ => touches.get(place).map_or(item.base.0 as u64, |touch| touch.translate(item.base).0),
            };
            if item.flags.contains(MapType::TARGET_PARAM) {
                arguments.push(argument);
            }
        }
    }

    /// Plans the copies to the private items, which have their storage.
    #[inline(never)]
    pub fn plan_private_uploads(&mut self, construct: &Construct<'_>) {
        for number in 0..self.privates.len() {
            let Private { item: index, copy: to } = self.privates[number];
            let (index, item) = (index as usize, &construct.items[index as usize]);
            let (from, len) = (item.private_source(), item.len);
            if len != 0 && item.flags.intersects(MapType::TO | MapType::ATTACH) {
                self.push(Op::Upload { to, from, len }, len);
                if self.rules.listening {
                    self.notes.push(Note::Copy { motion: Motion::ToDevice, item: index, host: from, device: to, len });
                }
            }
            if let Some(pointee) = self.touch_of(index) {
                self.push(Op::Store { to, word: pointee.translate(item.base).0 }, POINTER_LEN);
            }
        }
        for (index, capture) in construct.items.iter().enumerate().filter(|(_, item)| item.role == Role::Capture) {
            if let (Some(target), Some(closure)) = (self.touch_of(index), self.private_holding(construct, capture.slot))
            {
                let to = closure.copy + capture.slot.since(construct.items[closure.item as usize].begin);
                self.push(Op::Store { to, word: target.translate(capture.begin).0 }, POINTER_LEN);
            }
        }
    }

    pub(super) fn private_holding(&self, construct: &Construct<'_>, address: HostAddr) -> Option<Private> {
        self.privates.iter().copied().find(|private| construct.items[private.item as usize].range().holds(address))
    }
}
