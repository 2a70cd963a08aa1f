//! Lists what a construct copies, in steps that spare attached pointers.
//!
//! For a struct at 0x100..0x118 whose pointer at 0x108 is attached, a copy is 0x100..0x108 and 0x110..0x118.

use ferry_device::{DeviceAddr, Op, Place, Rect, Side};
use ferry_model::{Construct, Dimension, HostRange, MapFlags, Role, Strided};

use super::rules::Motion;
use super::uses::{MappingUse, UseId};
use super::{Attachment, Descriptor, Note, Phase, Plan};
use crate::table::{POINTER_LEN, Table};

/// What one step costs beyond its bytes, so that many small ones do not count as cheap.
const STEP_COST: usize = 32;

/// When a copy runs, and in which direction.
pub(super) type Way = (Phase, Motion);

impl Plan {
    /// The copies of an entry: `to` items that are new or `always`, then the descriptors and pointers to attach.
    #[inline(always)]
    pub fn plan_uploads(&mut self, table: &Table, construct: &Construct<'_>) {
        if self.uses.creates_any() || construct.items.any(MapFlags::ALWAYS) {
            self.copy_sections(table, construct, (Phase::Entry, Motion::ToDevice), |used| Some(used.new));
        }
        if !self.descriptors.is_empty() || !self.attachments.is_empty() {
            self.plan_pointer_uploads(table, construct);
        }
    }

    #[inline(never)]
    fn plan_pointer_uploads(&mut self, table: &Table, construct: &Construct<'_>) {
        for number in 0..self.descriptors.len() {
            let Descriptor { item: index, holder } = self.descriptors[number];
            let item = &construct.items[index as usize];
            let fields = HostRange::new(item.slot + POINTER_LEN, item.len - POINTER_LEN);
            self.copy(table, holder, fields, (Phase::Entry, Motion::ToDevice), index as usize);
        }
        for number in 0..self.attachments.len() {
            let Attachment { holder, slot, value, .. } = self.attachments[number];
            if self.uses[holder].is_in_place() {
                continue;
            }
            self.push(Phase::Entry, Op::Store { to: self.uses[holder].translate(slot), word: value }, POINTER_LEN);
            if self.rules.listening {
                self.notes.push(Note::Attached { slot, value: DeviceAddr(value) });
            }
        }
    }

    /// The copies of an exit, from the mappings that `wanted` picks: `from` items that end or are `always`.
    #[inline(always)]
    pub fn plan_downloads(&mut self, table: &Table, construct: &Construct<'_>, wanted: impl Fn(&MappingUse) -> bool) {
        self.copies_mut(Phase::Exit).clear();
        self.copy_sections(table, construct, (Phase::Exit, Motion::FromDevice), |used| {
            wanted(used).then_some(used.last)
        });
    }

    /// The copies back from the new mappings, before an exit that is sure to end them.
    pub fn plan_downloads_ahead(&mut self, table: &Table, construct: &Construct<'_>) {
        self.copy_sections(table, construct, (Phase::Exit, Motion::FromDevice), |used| used.new.then_some(true));
    }

    /// `at_edge` says whether a mapping is new or at its end, or with `None` that it is left out.
    #[inline(always)]
    fn copy_sections(
        &mut self,
        table: &Table,
        construct: &Construct<'_>,
        way @ (_, motion): Way,
        at_edge: impl Fn(&MappingUse) -> Option<bool>,
    ) {
        for (index, item) in construct.items.iter().enumerate() {
            if item.role == Role::Storage
                && self.use_of(index).and_then(&at_edge).is_some_and(|at_edge| motion.applies(item.flags, at_edge))
            {
                self.copy(table, self.places[index], item.range(), way, index);
            }
        }
    }

    #[inline]
    pub(super) fn push(&mut self, phase: Phase, op: Op, len: usize) {
        let copies = self.copies_mut(phase);
        copies.cost = copies.cost.saturating_add(len).saturating_add(STEP_COST);
        copies.ops.push(op);
    }

    /// Copies the part of `range` that lies in the mapping at `place`, on behalf of the item at `item`.
    #[inline(always)]
    pub(super) fn copy(&mut self, table: &Table, place: UseId, range: HostRange, way @ (_, motion): Way, item: usize) {
        let used = &mut self.uses[place];
        let range = range.clipped(used.host);
        if range.is_empty() || used.is_in_place() {
            return;
        }
        used.copied = true;
        let (id, device) = (used.id, used.translate(range.begin));
        if self.rules.listening {
            self.notes.push(Note::Copy { motion, item, host: range.begin, device, len: range.len() });
        }
        if table[id].attached == 0 {
            self.copy_whole(range, device, way)
        } else {
            self.copy_around_pointers(table, place, range, way)
        }
    }

    #[inline(always)]
    fn copy_whole(&mut self, range: HostRange, device: DeviceAddr, (phase, motion): Way) {
        let (host, len) = (range.begin, range.len());
        let op = match motion {
            Motion::ToDevice => Op::Upload { to: device, from: host, len },
            Motion::FromDevice => Op::Download { to: host, from: device, len },
        };
        self.push(phase, op, len);
    }

    #[inline(never)]
    fn copy_around_pointers(&mut self, table: &Table, place: UseId, mut rest: HostRange, way @ (phase, motion): Way) {
        let used = self.uses[place];
        while !rest.is_empty()
            && let Some((pointer, attached)) = table.first_pointer_in(rest, &mut self.pointer_cursor)
        {
            if rest.begin < pointer.begin {
                self.copy_whole(HostRange { end: pointer.begin, ..rest }, used.translate(rest.begin), way);
            }
            if self.rules.hints && motion == Motion::ToDevice {
                self.copies_mut(phase).ops.push(Op::Holds { at: used.translate(pointer.begin), word: attached.value });
            }
            rest.begin = pointer.end.min(rest.end);
        }
        if !rest.is_empty() {
            self.copy_whole(rest, used.translate(rest.begin), way);
        }
    }

    /// Copies a strided section that lies inside the mapping at `place`, and holds no attached pointer.
    pub(super) fn copy_strided(&mut self, place: UseId, shape: &Strided, motion: Motion, item: usize) {
        if self.uses[place].is_in_place() {
            return;
        }
        let dimension = |index| shape.dimensions().get(index).copied().unwrap_or(Dimension { count: 1, stride: 0 });
        let (rows, planes) = (dimension(0), dimension(1));
        self.uses[place].copied = true;
        let used = self.uses[place];
        let mut len = 0;
        for start in shape.starts(2) {
            let side = |first| Side { first, row_pitch: rows.stride, plane_pitch: planes.stride };
            let (host, device) = (side(Place::Host(start)), side(Place::Device(used.translate(start))));
            let (to, from) = if motion == Motion::ToDevice { (device, host) } else { (host, device) };
            let rect = Rect { to, from, width: shape.run, rows: rows.count, planes: planes.count };
            let copies = self.copies_mut(Phase::Entry);
            copies.cost += rect.bytes() + STEP_COST * rect.rows * rect.planes;
            len += rect.bytes();
            copies.rects.push(rect);
        }
        if self.rules.listening {
            self.notes.push(Note::Copy { motion, item, host: shape.first, device: used.translate(shape.first), len });
        }
    }
}
