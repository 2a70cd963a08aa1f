//! Lists what a construct copies, in steps that spare attached pointers.
//!
//! For a struct at 0x100..0x118 whose pointer at 0x108 is attached, a copy is 0x100..0x108 and 0x110..0x118.

use ferry_abi::{Dimension, HostRange, MapType, Role, Strided};
use ferry_device::{DeviceAddr, Op, Place, Rect, Side};

use super::{Attachment, Descriptor, Note, Plan, Touch, TouchId};
use crate::table::{POINTER_LEN, Table};
use crate::{Construct, Motion};

/// What one step costs beyond its bytes, so that many small ones do not count as cheap.
const STEP_COST: usize = 32;

impl Plan {
    /// The copies of an entry: `to` items that are new or `always`, then the descriptors and pointers to attach.
    #[inline(always)]
    pub fn plan_uploads(&mut self, table: &Table, construct: &Construct<'_>) {
        if self.touches.creates_any() || construct.items.any(MapType::ALWAYS) {
            for (index, item) in construct.items.iter().enumerate() {
                if item.role == Role::Storage
                    && item.flags.contains(MapType::TO)
                    && self.touch_of(index).is_some_and(|touch| touch.new || item.flags.contains(MapType::ALWAYS))
                {
                    self.copy(table, self.places[index], item.range(), Motion::ToDevice, index);
                }
            }
        }
        if !self.descriptors.is_empty() || self.attaches_pointers() {
            self.plan_pointer_uploads(table, construct);
        }
    }

    #[inline(never)]
    fn plan_pointer_uploads(&mut self, table: &Table, construct: &Construct<'_>) {
        for number in 0..self.descriptors.len() {
            let Descriptor { item: index, holder } = self.descriptors[number];
            let item = &construct.items[index as usize];
            let fields = HostRange::new(item.slot + POINTER_LEN, item.len - POINTER_LEN);
            self.copy(table, holder, fields, Motion::ToDevice, index as usize);
        }
        for number in 0..self.attachments.len() {
            let Attachment { holder, slot, value, .. } = self.attachments[number];
            if self.touches[holder].is_in_place() {
                continue;
            }
            self.push(Op::Store { to: self.touches[holder].translate(slot), word: value }, POINTER_LEN);
            if self.rules.listening {
                self.notes.push(Note::Attached { slot, value: DeviceAddr(value) });
            }
        }
    }

    /// The copies of an exit, from the mappings that `wanted` picks: `from` items that end or are `always`.
    #[inline(always)]
    pub fn plan_downloads(&mut self, table: &Table, construct: &Construct<'_>, wanted: impl Fn(&Touch) -> bool) {
        for (index, item) in construct.items.iter().enumerate() {
            if item.role == Role::Storage
                && item.flags.contains(MapType::FROM)
                && self
                    .touch_of(index)
                    .is_some_and(|it| wanted(it) && (it.last || item.flags.contains(MapType::ALWAYS)))
            {
                self.copy(table, self.places[index], item.range(), Motion::FromDevice, index);
            }
        }
    }

    /// The copies of an exit that has not come yet, on the assumption that it ends exactly the new mappings.
    pub fn plan_downloads_ahead(&mut self, table: &Table, construct: &Construct<'_>, wanted: impl Fn(&Touch) -> bool) {
        self.touches.created_mut().iter_mut().for_each(|touch| touch.last = true);
        self.plan_downloads(table, construct, wanted);
        self.touches.created_mut().iter_mut().for_each(|touch| touch.last = false);
    }

    #[inline]
    pub(super) fn push(&mut self, op: Op, len: usize) {
        self.cost = self.cost.saturating_add(len).saturating_add(STEP_COST);
        self.ops.push(op);
    }

    /// Copies the part of `range` that lies in the mapping at `place`, on behalf of the item at `item`.
    #[inline(always)]
    pub(super) fn copy(&mut self, table: &Table, place: TouchId, range: HostRange, motion: Motion, item: usize) {
        let touch = &mut self.touches[place];
        let range = range.clipped(touch.host);
        if range.is_empty() || touch.is_in_place() {
            return;
        }
        touch.copied = true;
        let (id, device) = (touch.id, touch.translate(range.begin));
        if self.rules.listening {
            self.notes.push(Note::Copy { motion, item, host: range.begin, device, len: range.len() });
        }
        if table[id].attached == 0 {
            self.copy_whole(range, device, motion)
        } else {
            self.copy_around_pointers(table, place, range, motion)
        }
    }

    #[inline(always)]
    fn copy_whole(&mut self, range: HostRange, device: DeviceAddr, motion: Motion) {
        let (host, len) = (range.begin, range.len());
        let op = match motion {
            Motion::ToDevice => Op::Upload { to: device, from: host, len },
            Motion::FromDevice => Op::Download { to: host, from: device, len },
        };
        self.push(op, len);
    }

    #[inline(never)]
    fn copy_around_pointers(&mut self, table: &Table, place: TouchId, mut rest: HostRange, motion: Motion) {
        let touch = self.touches[place];
        while !rest.is_empty()
            && let Some((pointer, word)) = table.first_pointer_in(rest, &mut self.pointer_finger)
        {
            if rest.begin < pointer.begin {
                self.copy_whole(HostRange { end: pointer.begin, ..rest }, touch.translate(rest.begin), motion);
            }
            if self.rules.hints && motion == Motion::ToDevice {
                self.ops.push(Op::Holds { at: touch.translate(pointer.begin), word });
            }
            rest.begin = pointer.end.min(rest.end);
        }
        if !rest.is_empty() {
            self.copy_whole(rest, touch.translate(rest.begin), motion);
        }
    }

    /// Copies a strided section that lies inside the mapping at `place`, and holds no attached pointer.
    pub(super) fn copy_strided(&mut self, place: TouchId, shape: &Strided, motion: Motion, item: usize) {
        if self.touches[place].is_in_place() {
            return;
        }
        let dimension = |index| shape.dimensions().get(index).copied().unwrap_or(Dimension { count: 1, stride: 0 });
        let (rows, planes) = (dimension(0), dimension(1));
        self.touches[place].copied = true;
        let touch = self.touches[place];
        let mut len = 0;
        for start in shape.starts(2) {
            let side = |first| Side { first, row_pitch: rows.stride, plane_pitch: planes.stride };
            let (host, device) = (side(Place::Host(start)), side(Place::Device(touch.translate(start))));
            let (to, from) = if motion == Motion::ToDevice { (device, host) } else { (host, device) };
            let rect = Rect { to, from, width: shape.run, rows: rows.count, planes: planes.count };
            self.cost += rect.bytes() + STEP_COST * rect.rows * rect.planes;
            len += rect.bytes();
            self.rects.push(rect);
        }
        if self.rules.listening {
            self.notes.push(Note::Copy { motion, item, host: shape.first, device: touch.translate(shape.first), len });
        }
    }
}
