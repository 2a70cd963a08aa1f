//! Decides a construct as a whole against the table. Nothing here changes the table, copies or launches.
//!
//! A [`Plan`] is filled in steps, one module each:
//!
//! 1. [`place`] finds each item's mapping. Every mapping that the construct uses gets one [`MappingUse`].
//! 2. [`layout`] gives device storage to the mappings that are new, and to private items.
//! 3. [`attach`] lists the pointers whose device values must change.
//! 4. [`copies`] lists what moves, and [`arguments`] what the kernel is passed. [`update`] does all this for an update.
//!
//! Deciding for the whole construct gives these rules:
//!
//! - A mapping's counts change at most once, however many items touch it.
//! - Copies follow from whether a mapping is new or at its end, so the order of clauses does not matter.
//! - Membership comes from addresses.
//! - A copy never writes an attached pointer.

#![forbid(unsafe_code)]

mod arguments;
mod attach;
mod copies;
mod layout;
mod place;
mod rules;
mod update;
mod uses;

use ferry_device::pool::Block;
use ferry_device::{DeviceAddr, Op, Rect};
use ferry_model::{Construct, HostAddr, HostRange, Role};
pub use rules::{Motion, Refcount, Rules, Stop};
pub use uses::{MappingUse, Mark, UseId, Uses};

use crate::error::Error;
use crate::table::{Attached, Cursor, MappingView, Stamp, Table};

/// A section that no mapping overlaps.
#[derive(Clone, Copy)]
struct Absent {
    range: HostRange,
    item: u32,
}

/// An item whose device storage lives for one kernel.
#[derive(Clone, Copy)]
struct Private {
    item: u32,
    copy: DeviceAddr,
}

/// A pointer whose device value is set.
#[derive(Clone, Copy)]
pub struct Attachment {
    pub holder: UseId,
    pub slot: HostAddr,
    pub value: u64,
    /// How it has been attached so far, and how it is from now on. Copies spare a pointer that is attached.
    pub before: Option<Attached>,
    pub after: Option<Attached>,
}

/// A Fortran descriptor whose first word is attached. Its other fields are copied.
#[derive(Clone, Copy)]
struct Descriptor {
    item: u32,
    holder: UseId,
}

/// An event that waits in the plan, since no observer may run under the table's lock. It names its item by index.
pub enum Note {
    Created(MappingView),
    Found(MappingView),
    Removed(MappingView),
    Absent(usize),
    Copy { motion: Motion, item: usize, host: HostAddr, device: DeviceAddr, len: usize },
    Attached { slot: HostAddr, value: DeviceAddr },
    Warning(Error),
}

/// The two ends of a construct. An update has only the first.
#[derive(Clone, Copy)]
pub enum Phase {
    Entry,
    Exit,
}

/// What moves at one end of a construct.
#[derive(Default)]
pub struct Copies {
    pub ops: Vec<Op>,
    pub rects: Vec<Rect>,
    /// The bytes to copy, plus a charge for each step.
    pub cost: usize,
}

impl Copies {
    #[inline]
    pub fn clear(&mut self) {
        self.ops.clear();
        self.rects.clear();
        self.cost = 0;
    }

    fn copy_from(&mut self, other: &Self) {
        self.ops.clone_from(&other.ops);
        self.rects.clone_from(&other.rects);
        self.cost = other.cost;
    }
}

/// What has been decided for one construct. The vectors are reused, so in steady state nothing is allocated.
#[derive(Default)]
pub struct Plan {
    pub rules: Rules,
    /// The table that the plan holds for.
    pub stamp: Stamp,
    /// Whether the plan would serve the same construct again, on a table like that one.
    pub repeatable: bool,
    /// Where in the table an item, the holder of a pointer, and an attached pointer were last sought.
    pub item_cursor: Cursor,
    holder_cursor: Cursor,
    pointer_cursor: Cursor,

    pub uses: Uses,
    /// For each item, the use of its mapping.
    places: Vec<UseId>,
    absent: Vec<Absent>,
    attachments: Vec<Attachment>,
    descriptors: Vec<Descriptor>,
    /// Under zero copy, the items whose new mappings an earlier attempt has found to need storage of their own.
    separate: Vec<u32>,
    privates: Vec<Private>,
    private_block: Option<Block>,
    /// Whether an item is copied back even if its mapping lives on.
    always_copies_back: bool,

    /// By [`Phase`].
    copies: [Copies; 2],
    /// An [`Op::Undefined`] for each new block, if the rules ask for hints.
    undefined: Vec<Op>,
    /// The kernel's arguments, between two words of room for a launch environment.
    pub arguments: Vec<u64>,
    pub notes: Vec<Note>,
}

impl Plan {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Forgets an earlier construct.
    #[inline(always)]
    pub fn begin(&mut self, listening: bool, unified: bool) {
        (self.rules.listening, self.rules.unified) = (listening, unified);
        self.separate.clear();
    }

    /// Forgets an earlier attempt.
    #[inline(always)]
    fn reset(&mut self, table: &Table) {
        (self.stamp, self.repeatable, self.always_copies_back) = (table.stamp(), true, false);
        self.uses.clear();
        self.places.clear();
        self.absent.clear();
        self.attachments.clear();
        self.descriptors.clear();
        self.privates.clear();
        self.undefined.clear();
        self.copies.iter_mut().for_each(Copies::clear);
        if !self.notes.is_empty() {
            self.notes.clear();
        }
    }

    /// Becomes a plan that `other` was made into, and takes its private block.
    pub fn take_over(&mut self, other: &mut Self) {
        (self.rules, self.stamp, self.repeatable) = (other.rules, other.stamp, other.repeatable);
        (self.private_block, self.always_copies_back) = (other.private_block.take(), other.always_copies_back);
        self.uses.copy_from(&other.uses);
        self.places.clone_from(&other.places);
        self.privates.clone_from(&other.privates);
        self.arguments.clone_from(&other.arguments);
        self.copies.iter_mut().zip(&other.copies).for_each(|(own, other)| own.copy_from(other));
    }

    /// A mapper makes thousands of items, and vectors that doubled their way there would fault in twice the pages.
    #[cold]
    fn make_room(&mut self, items: usize) {
        self.uses.reserve(items);
        self.places.reserve(items);
        self.absent.reserve(items);
        self.attachments.reserve(items);
        // A copy and an attachment.
        self.copies_mut(Phase::Entry).ops.reserve(2 * items);
    }

    #[inline(always)]
    pub fn copies(&self, phase: Phase) -> &Copies {
        &self.copies[phase as usize]
    }

    #[inline(always)]
    pub fn copies_mut(&mut self, phase: Phase) -> &mut Copies {
        &mut self.copies[phase as usize]
    }

    /// Whether the copies of a phase are so cheap that marking their mappings would cost more than running them.
    #[inline(always)]
    pub fn copies_under_lock(&self, phase: Phase) -> bool {
        self.rules.max_locked_cost.is_some_and(|most| self.copies(phase).cost <= most)
    }

    /// Tells the queue which blocks are new, along with the entry's copies. It is for before the kernel only.
    #[inline]
    pub fn add_hints(&mut self) {
        if !self.undefined.is_empty() && self.copies(Phase::Entry).cost != 0 {
            self.copies[Phase::Entry as usize].ops.append(&mut self.undefined);
        }
    }

    /// Whether the construct's end may be only a matter of counts.
    #[inline(always)]
    pub fn may_only_count(&self) -> bool {
        !self.uses.creates_any() && !self.always_copies_back && !self.rules.listening
    }

    /// The use of the mapping that the item at `index` has, if it has one.
    #[inline]
    pub fn use_of(&self, index: usize) -> Option<&MappingUse> {
        self.uses.get(self.places[index])
    }

    #[inline]
    pub fn creates_mappings(&self) -> bool {
        !self.absent.is_empty()
    }

    #[inline]
    pub fn attachments(&self) -> &[Attachment] {
        &self.attachments
    }

    #[inline]
    pub fn has_privates(&self) -> bool {
        !self.privates.is_empty()
    }

    #[cold]
    fn warn(&mut self, warning: impl Into<Error>) {
        self.notes.push(Note::Warning(warning.into()));
        self.repeatable = false;
    }

    #[cold]
    pub fn note_entry(&mut self, table: &Table, construct: &Construct<'_>) {
        let note = |used: &MappingUse| if used.new { Note::Created } else { Note::Found }(table.view(used.id));
        self.notes.extend(self.uses.iter().map(note));
        self.note_absent(construct);
    }

    #[cold]
    pub fn note_absent(&mut self, construct: &Construct<'_>) {
        let absent = |&index: &usize| {
            matches!(construct.items[index].role, Role::Storage | Role::Pointer) && self.places[index] == UseId::NONE
        };
        self.notes.extend((0..construct.items.len()).filter(absent).map(Note::Absent));
    }
}
