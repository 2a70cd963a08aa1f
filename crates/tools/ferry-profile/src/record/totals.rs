//! The sums that a profile reports.

use serde::Serialize;

use super::names::SiteId;

/// Some copies or allocations.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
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
        self.count += other.count;
        self.bytes += other.bytes;
        self.nanos += other.nanos;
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
    pub launches: u64,
    pub nanos: u64,
}
