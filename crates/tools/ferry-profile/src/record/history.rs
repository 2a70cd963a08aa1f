//! Each host array from one mapping to the next: who maps it, called from where, and who changes it.
//!
//! A report finds the loops in this, and works out the data region that each of them wants.

use std::collections::BTreeMap;

use ferry_core::ConstructKind;
use ferry_device::DeviceNum;
use ferry_model::HostAddr;
use foldhash::HashMap;

use super::memory::Fingerprint;
use super::names::{SiteId, SubjectId};
use super::program::Holder;
use super::totals::Tally;

/// A chain of calls that ends in a directive.
pub type PathId = u32;

#[derive(Default)]
pub struct History {
    /// For each path, the file and line of each call, outermost first.
    pub paths: Vec<Vec<Option<(String, u32)>>>,
    pub arrays: BTreeMap<(DeviceNum, HostAddr, usize), Array>,
    pub(super) numbers: HashMap<Vec<usize>, PathId>,
}

#[derive(Default)]
pub struct Array {
    pub uses: Vec<Use>,
    /// Whether it has had more uses than are kept.
    pub is_partial: bool,
    /// Of the latest copy, and the use that made it.
    pub(super) latest: Option<(Fingerprint, usize)>,
    /// Whether an `update to` has found it absent since then.
    pub(super) announced: bool,
}

/// One directive, reached by one path.
pub struct Use {
    pub path: PathId,
    pub site: SiteId,
    /// `None` for an `update` that has never found the array.
    pub subject: Option<SubjectId>,
    pub kind: ConstructKind,
    pub nowait: bool,
    /// For each call of the path.
    pub holders: Vec<Option<Holder>>,
    /// Whether the array has been more than one of the directive's items, as when pointers are swapped.
    pub changes_role: bool,
    pub mappings: u64,
    pub uploads: Tally,
    pub downloads: Tally,
    /// Whether a download has brought news.
    pub fetches_changes: bool,
    /// The copies of an `update` that a data region would bring to life.
    pub idle: [Tally; 2],
    /// For each use that has copied the array last before an upload of this one: how often the host changed it in
    /// between, with no `update` to say so.
    pub follows: BTreeMap<usize, u64>,
}

impl History {
    pub fn forget_addresses(&mut self) {
        self.numbers.clear();
    }
}
