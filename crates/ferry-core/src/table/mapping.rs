//! One row of the table.

use ferry_device::DeviceAddr;
use ferry_device::pool::Block;
use ferry_model::{HostAddr, HostRange, Location, MapFlags, Name};

use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// A mapping's two reference counts, or a change to them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Counts {
    pub dynamic: u32,
    /// The count of `ompx_hold`, which `delete` does not touch.
    pub hold: u32,
}

impl Counts {
    pub const ZERO: Self = Self { dynamic: 0, hold: 0 };
    /// The dynamic count stops about here. A program may enter the same data for ever, and `delete` it once.
    const MAX_DYNAMIC: u32 = 1 << 31;

    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.hold) << 32 | u64::from(self.dynamic)
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self { dynamic: word as u32, hold: (word >> 32) as u32 }
    }

    #[inline]
    fn less(self, other: Self) -> Self {
        Self { dynamic: self.dynamic.saturating_sub(other.dynamic), hold: self.hold.saturating_sub(other.hold) }
    }
}

/// Whose memory a mapping's device addresses lie in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Pool,
    /// An image's variable, or memory that the program has associated.
    User,
    /// Zero copy: the mapped bytes themselves.
    Host,
}

/// What made a mapping, and so what ends it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Lifetime {
    /// Made by a `target` construct.
    #[default]
    Region,
    /// Made by `target data` or `target enter data`.
    Data,
    /// A `declare target` variable or function, mapped until its library is unloaded.
    Global,
    /// Made by `omp_target_associate_ptr`.
    Associated,
}

impl Lifetime {
    /// Whether the mapping ends when its counts reach zero.
    #[inline]
    pub fn is_counted(self) -> bool {
        matches!(self, Self::Region | Self::Data)
    }
}

/// One cache line, so that threads which count different mappings do not disturb each other.
#[derive(Default)]
#[repr(align(64))]
pub struct Mapping {
    pub host: HostRange,
    pub device: DeviceAddr,
    /// A pointer between here and the mapped bytes is translated too.
    pub base: HostAddr,
    pub block: Block,
    counts: AtomicU64,
    /// Tells this mapping from earlier ones in the same place of the table.
    pub serial: u32,
    /// The copies that run with no lock held. The mapping cannot go before they end.
    transfers: AtomicU32,
    /// The number of attached pointers inside.
    pub attached: u32,
    /// One construct is filling or emptying the mapping, and all others must wait.
    busy: AtomicBool,
    pub lifetime: Lifetime,
    /// Under zero copy: the program has been given the device address, which therefore cannot change.
    revealed: AtomicBool,
    /// A data directive has raised its count, so it may outlive the region that made it.
    entered: AtomicBool,
}

#[cfg(not(feature = "shuttle"))]
const _: () = assert!(size_of::<Mapping>() == 64);

impl Mapping {
    #[inline]
    pub fn storage(&self) -> Storage {
        match self.block {
            Block::NONE if self.lifetime.is_counted() => Storage::Host,
            Block::NONE => Storage::User,
            _ => Storage::Pool,
        }
    }

    /// Whether only `target` constructs that are under way hold it.
    pub fn is_temporary(&self) -> bool {
        self.lifetime == Lifetime::Region && !self.entered.load(Relaxed)
    }

    #[inline]
    pub fn set_entered(&self, entered: bool) {
        self.entered.store(entered, Relaxed);
    }

    pub fn is_revealed(&self) -> bool {
        self.revealed.load(Relaxed)
    }

    #[inline]
    pub fn set_revealed(&self, revealed: bool) {
        self.revealed.store(revealed, Relaxed);
    }

    #[inline]
    pub fn counts(&self) -> Counts {
        Counts::unpack(self.counts.load(Relaxed))
    }

    #[inline]
    pub(super) fn set_counts(&mut self, counts: Counts) {
        self.counts = AtomicU64::new(counts.pack());
    }

    #[inline]
    pub fn raise(&mut self, change: Counts) {
        let Counts { dynamic, hold } = self.counts();
        self.set_counts(Counts {
            dynamic: (dynamic + change.dynamic).min(Counts::MAX_DYNAMIC),
            hold: hold + change.hold,
        });
    }

    /// As [`raise`](Self::raise), for a holder of the read lock.
    #[inline]
    pub fn raise_shared(&self, change: Counts) {
        if change != Counts::ZERO
            && Counts::unpack(self.counts.fetch_add(change.pack(), Relaxed)).dynamic >= Counts::MAX_DYNAMIC
        {
            self.counts.fetch_sub(change.dynamic.into(), Relaxed);
        }
    }

    /// Returns what was really taken.
    #[inline]
    pub fn lower(&mut self, change: Counts) -> Counts {
        let (before, after) = (self.counts(), self.counts().less(change));
        self.set_counts(after);
        before.less(after)
    }

    /// Lowers the counts unless that would end the mapping, which takes the table's write lock.
    #[inline]
    pub fn try_lower(&self, change: Counts) -> bool {
        let lowered = |word| Some(Counts::unpack(word).less(change)).filter(|&left| !self.ends_at(left));
        self.counts.fetch_update(AcqRel, Relaxed, |word| lowered(word).map(Counts::pack)).is_ok()
    }

    /// Whether the mapping goes if `change` is taken from its counts.
    #[inline]
    pub fn ends_after(&self, change: Counts) -> bool {
        self.ends_at(self.counts().less(change))
    }

    #[inline]
    fn ends_at(&self, counts: Counts) -> bool {
        counts == Counts::ZERO && self.lifetime.is_counted()
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy.load(Acquire)
    }

    #[inline]
    pub fn set_busy(&self, busy: bool) {
        self.busy.store(busy, Release);
    }

    #[inline]
    pub fn is_in_transfer(&self) -> bool {
        self.transfers.load(Acquire) != 0
    }

    pub fn is_being_copied(&self) -> bool {
        self.is_busy() || self.is_in_transfer()
    }

    pub fn begin_transfer(&self) {
        self.transfers.fetch_add(1, Relaxed);
    }

    pub fn end_transfer(&self) {
        self.transfers.fetch_sub(1, Release);
    }

    /// After `fork`: the threads that were copying do not exist in the child.
    pub fn forget_transfers(&mut self) {
        (self.busy, self.transfers) = Default::default();
    }

    #[inline]
    pub fn is_extended(&self) -> bool {
        !self.host.holds(self.base)
    }
}

/// The list item and the directive that made a mapping. Only reports read it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Origin {
    pub name: Name,
    pub location: Location,
    pub flags: MapFlags,
}

/// A copy of one row of the table.
#[derive(Debug, Clone, Copy)]
pub struct MappingView {
    pub host: HostRange,
    pub device: DeviceAddr,
    pub counts: Counts,
    pub lifetime: Lifetime,
    /// `TO` and `FROM` of the clause that made it.
    pub motion: MapFlags,
    pub name: Name,
    pub location: Location,
}

#[cfg(not(feature = "shuttle"))]
#[test]
fn delete_ends_a_mapping_however_often_it_was_entered() {
    let (mut mapping, delete) = (Mapping::default(), Counts { dynamic: u32::MAX, hold: 0 });
    let many = Counts { dynamic: 1 << 29, hold: 0 };
    (0..20).for_each(|_| mapping.raise_shared(many));
    assert!(mapping.ends_after(delete) && !mapping.ends_after(many));
    (0..20).for_each(|_| mapping.raise(many));
    assert!(mapping.ends_after(delete) && !mapping.ends_after(many));
}
