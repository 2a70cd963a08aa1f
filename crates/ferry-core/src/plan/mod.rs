//! Decides a construct as a whole against the table. Nothing here copies or launches.
//!
//! A [`Plan`] is filled in steps, one module each:
//!
//! 1. [`place`] finds each item's mapping. Every mapping that the construct uses gets one [`Touch`].
//! 2. [`layout`] gives device storage to the mappings that are new, and to private items.
//! 3. [`attach`] lists the pointers whose device values must change.
//! 4. [`apply`] changes the table: mappings, counts, attached pointers and marks.
//! 5. [`copies`] lists what moves, and [`arguments`] what the kernel is passed. [`update`] does all this for an update.
//!
//! Deciding for the whole construct gives these rules:
//!
//! - A mapping's counts change at most once, however many items touch it.
//! - Copies follow from whether a mapping is new or at its end, so the order of clauses does not matter.
//! - Membership comes from addresses.
//! - A copy never writes an attached pointer.

#![forbid(unsafe_code)]

mod apply;
mod arguments;
mod attach;
mod copies;
mod layout;
mod notes;
mod place;
mod touch;
mod update;

use attach::{Attachment, Descriptor};
use ferry_abi::HostRange;
use ferry_device::pool::Block;
use ferry_device::{DeviceAddr, Op, Rect};
use notes::Note;
pub use touch::{Mark, Touch, TouchId, Touches};

use crate::table::Finger;
use crate::{Error, Refcount};

/// Why an attempt at a construct ended early. It has changed nothing.
pub enum Stop {
    /// Another thread's transfer is in the way.
    Busy,
    /// The attempt can be repeated at once: the table changed between two locks, or the write lock is needed.
    Again,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    #[cold]
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What deciding depends on, besides the construct and the table.
#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub refcount: Refcount,
    pub always_attach: bool,
    /// Unified shared memory: an item without a mapping uses its host address.
    pub unified: bool,
    /// New mappings use the host's storage.
    pub zero_copy: bool,
    /// Whether the queue has a use for [`Op::Holds`] and [`Op::Undefined`].
    pub hints: bool,
    /// The highest [`Plan::cost`] that is paid while the table's lock is held.
    pub max_locked_cost: usize,
    /// Whether observers want to hear the decisions.
    pub listening: bool,
}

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

/// The table's versions around an entry whose only change was to add its new mappings.
#[derive(Clone, Copy)]
struct Extension {
    before: u64,
    after: u64,
}

/// What has been decided for one construct. The vectors are reused, so in steady state nothing is allocated.
#[derive(Default)]
pub struct Plan {
    pub rules: Rules,
    /// The table's version when the construct came.
    pub version: u64,
    extension: Option<Extension>,
    /// Where in the table an item, the holder of a pointer, and an attached pointer were last sought.
    item_finger: Finger,
    holder_finger: Finger,
    pointer_finger: Finger,

    pub touches: Touches,
    /// For each item, the touch of its mapping.
    pub places: Vec<TouchId>,
    absent: Vec<Absent>,
    attachments: Vec<Attachment>,
    descriptors: Vec<Descriptor>,
    /// Under zero copy, the items whose new mappings an earlier attempt has found to need storage of their own.
    pub separate: Vec<u32>,
    privates: Vec<Private>,
    pub private_block: Option<Block>,
    /// Whether any touch has a mark.
    pub marked: bool,

    pub ops: Vec<Op>,
    pub rects: Vec<Rect>,
    /// An [`Op::Undefined`] for each new block, if the rules ask for hints.
    pub undefined: Vec<Op>,
    /// The bytes to copy, plus a charge for each step.
    pub cost: usize,
    /// The kernel's arguments, after one word of room for a launch environment.
    pub arguments: Vec<u64>,
    notes: Vec<Note>,
}

impl Plan {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Forgets an earlier construct or attempt.
    #[inline(always)]
    pub fn reset(&mut self) {
        self.touches.clear();
        self.places.clear();
        self.absent.clear();
        self.attachments.clear();
        self.descriptors.clear();
        self.privates.clear();
        self.undefined.clear();
        self.drop_copies();
        self.extension = None;
        self.marked = false;
        if !self.notes.is_empty() {
            self.notes.clear();
        }
    }

    /// A mapper makes thousands of items, and vectors that doubled their way there would fault in twice the pages.
    #[cold]
    fn make_room(&mut self, items: usize) {
        self.touches.reserve(items);
        self.places.reserve(items);
        self.absent.reserve(items);
        self.attachments.reserve(items);
        // A copy and an attachment.
        self.ops.reserve(2 * items);
    }

    #[inline]
    pub fn drop_copies(&mut self) {
        self.ops.clear();
        self.rects.clear();
        self.cost = 0;
    }

    /// The touch of the mapping that the item at `index` has, if it has one.
    #[inline]
    pub fn touch_of(&self, index: usize) -> Option<&Touch> {
        self.touches.get(self.places[index])
    }

    #[inline]
    pub fn creates_mappings(&self) -> bool {
        !self.absent.is_empty()
    }

    #[inline]
    pub fn attaches_pointers(&self) -> bool {
        !self.attachments.is_empty()
    }

    #[inline]
    pub fn has_privates(&self) -> bool {
        !self.privates.is_empty()
    }
}
