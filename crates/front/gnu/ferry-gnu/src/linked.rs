//! Copies `link` variables when their map clauses say so.
//!
//! GCC's host code uses such a variable directly, so its storage is the one in the device's copy of the program, and is in
//! the table for good. Its clauses would never copy. This keeps the count that tells when they should.

use std::sync::Mutex;

use ferry_device::DeviceNum;
use ferry_model::{ConstructKind, HostRange, Item, MapFlags, Role};
use ferry_sys::unpoisoned;

use crate::program::Program;

struct Section {
    device: DeviceNum,
    range: HostRange,
    /// The dynamic count, and OpenACC's structured one.
    counts: [u32; 2],
}

static SECTIONS: Mutex<Vec<Section>> = Mutex::new(Vec::new());

impl Section {
    fn overlaps(&self, device: DeviceNum, range: HostRange) -> bool {
        self.device == device && !range.clipped(self.range).is_empty()
    }
}

/// Counts a construct, and makes those of its items `always` whose section it maps or unmaps.
pub fn count(kind: ConstructKind, device: DeviceNum, items: &mut [Item], program: &Program) {
    let is_linked = |item: &Item| item.role == Role::Storage && program.is_linked(item.begin);
    if kind == ConstructKind::Update || !items.iter().any(is_linked) {
        return;
    }
    let mut sections = unpoisoned(SECTIONS.lock());
    let (earlier, mut counted) = (sections.len(), Vec::new());
    for item in items.iter_mut().filter(|item| is_linked(item)) {
        let place = match sections.iter().position(|section| section.overlaps(device, item.range())) {
            Some(place) => place,
            None if kind == ConstructKind::Exit => continue,
            None => {
                sections.push(Section { device, range: item.range(), counts: [0; 2] });
                sections.len() - 1
            }
        };
        let count = &mut sections[place].counts[usize::from(item.flags.contains(MapFlags::HOLD))];
        *count = match kind {
            _ if item.flags.contains(MapFlags::DELETE) => 0,
            _ if counted.contains(&place) => *count,
            ConstructKind::Enter => count.saturating_add(1),
            ConstructKind::Exit => count.saturating_sub(1),
            _ => *count,
        };
        counted.push(place);
        if place >= earlier || sections[place].counts == [0; 2] {
            item.flags |= MapFlags::ALWAYS;
        }
    }
    sections.retain(|section| section.counts != [0; 2]);
}
