//! The copies and allocations of one list item or call, and how often its data is worth reading from the device.

use foldhash::HashMap;

use super::Tally;
use super::names::SubjectId;

/// A subject's first doubts are all looked into, and after them one in this many.
const LOOKS: u64 = 8;

/// What one subject has done, and how much of that was needless.
#[derive(Default)]
pub struct Account {
    pub uploads: Tally,
    pub downloads: Tally,
    pub allocations: Tally,
    pub duplicate_uploads: Tally,
    /// Duplicates, unless it turns out that the kernels of the subject that sent the bytes before overwrite them.
    pub resent: HashMap<SubjectId, Tally>,
    pub duplicate_downloads: Tally,
    /// Uploads of what a download had just brought, and the subject of that download.
    pub sent_back: Tally,
    pub fetched_by: Option<SubjectId>,
    /// Downloads of what an upload had just sent.
    pub came_back: Tally,
    pub repeated_allocations: Tally,
    pub unused_uploads: Tally,
    pub unused_allocations: Tally,
    /// Whether some upload brought the device news of a range that it had had before.
    pub refreshes: bool,
    /// Whether an audit has found its upload overwritten.
    pub overwritten: bool,
    /// Whether its uploads are to be audited.
    pub(super) audited: bool,
    /// How often its data has been in doubt.
    doubts: u64,
    /// What the latest look at a destination found. It stands for those that are skipped.
    pub(super) found_changed: bool,
}

impl Account {
    /// Counts a doubt, and says whether to settle it.
    pub(super) fn deserves_look(&mut self) -> bool {
        self.doubts += 1;
        self.doubts <= LOOKS || self.doubts.is_multiple_of(LOOKS)
    }

    /// As `deserves_look`, for a copy that may turn out to need no look. Such a one does not use up the first looks.
    pub(super) fn may_deserve_look(&mut self) -> bool {
        self.doubts < LOOKS || self.deserves_look()
    }

    /// The destination of such a copy has been looked at.
    pub(super) fn looked(&mut self, intact: bool) {
        self.found_changed = !intact;
        self.doubts += u64::from(self.doubts < LOOKS);
    }
}
