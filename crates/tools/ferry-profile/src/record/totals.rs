//! The sums that a profile reports.

use serde::{Deserialize, Serialize};

use super::names::SiteId;

/// Some copies or allocations.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
    #[serde(rename = "nanoseconds")]
    pub nanos: u64,
}

impl Tally {
    pub fn one(bytes: usize, nanos: u64) -> Self {
        Self { count: 1, bytes: bytes as u64, nanos }
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.nanos = self.nanos.saturating_add(other.nanos);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
    /// A fill, or a copy within or between devices.
    Within,
}

pub struct Kernel {
    pub symbol: String,
    pub site: SiteId,
    /// What its variables suggest, for a launch that has no line.
    pub file: Option<String>,
    pub launches: u64,
    pub nanos: u64,
}
