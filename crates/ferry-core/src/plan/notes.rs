//! Events that wait in the plan, since no observer may run under the table's lock.

use ferry_abi::{HostAddr, Role};
use ferry_device::DeviceAddr;

use super::{Plan, Touch, TouchId};
use crate::table::Table;
use crate::{Construct, Environment, Error, Event, MappingView, Motion};

/// An [`Event`] that names its item by index.
pub enum Note {
    Created(MappingView),
    Found(MappingView),
    Removed(MappingView),
    Absent(usize),
    Copy { motion: Motion, item: usize, host: HostAddr, device: DeviceAddr, len: usize },
    Attached { slot: HostAddr, value: DeviceAddr },
    Warning(Error),
}

impl Plan {
    #[inline]
    pub fn has_notes(&self) -> bool {
        !self.notes.is_empty()
    }

    #[cold]
    pub fn note_entry(&mut self, table: &Table, construct: &Construct<'_>) {
        let note = |touch: &Touch| if touch.new { Note::Created } else { Note::Found }(table.view(touch.id));
        self.notes.extend(self.touches.iter().map(note));
        self.note_absent(construct);
    }

    #[cold]
    pub fn note_absent(&mut self, construct: &Construct<'_>) {
        let absent = |&index: &usize| {
            matches!(construct.items[index].role, Role::Storage | Role::Pointer) && self.places[index] == TouchId::NONE
        };
        self.notes.extend((0..construct.items.len()).filter(absent).map(Note::Absent));
    }

    /// Passes the notes on to the observers. No lock may be held.
    #[inline]
    pub fn tell_notes(&mut self, environment: &Environment, construct: &Construct<'_>) {
        if self.has_notes() {
            self.tell_each_note(environment, construct);
        }
    }

    #[cold]
    fn tell_each_note(&mut self, environment: &Environment, construct: &Construct<'_>) {
        for note in self.notes.drain(..) {
            let warning;
            let event = match note {
                Note::Created(view) => Event::Created(view),
                Note::Found(view) => Event::Found(view),
                Note::Removed(view) => Event::Removed(view),
                Note::Absent(item) => Event::Absent(&construct.items[item]),
                Note::Copy { motion, item, host, device, len } => {
                    Event::Copy { motion, item: &construct.items[item], host, device, len }
                }
                Note::Attached { slot, value } => Event::Attached { slot, value },
                Note::Warning(error) => {
                    warning = error.on(environment.number).at(construct.location);
                    Event::Warning(&warning)
                }
            };
            environment.audience.tell(environment.number, construct.location, event);
        }
    }
}
