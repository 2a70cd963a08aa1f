//! Host addresses and ranges.

use std::fmt;
use std::ops::Add;

/// An address in the host's memory. It says nothing about whether that memory can be read.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct HostAddr(pub usize);

impl HostAddr {
    pub const NULL: Self = Self(0);

    pub fn of<T: ?Sized>(pointer: *const T) -> Self {
        Self(pointer.cast::<u8>().expose_provenance())
    }

    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Whether this lies above the first page, which only null pointers and their offsets point into.
    #[inline]
    pub fn is_readable(self) -> bool {
        self.0 >= 4096
    }

    /// The distance from `origin`, which wraps when `origin` is the higher address.
    pub fn since(self, origin: Self) -> usize {
        self.0.wrapping_sub(origin.0)
    }

    /// Asks the processor to fetch the cache line, so that a later access waits less.
    #[inline(always)]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(self.as_ptr());
        }
    }

    /// Reads the pointer that is stored here.
    ///
    /// # Safety
    /// A pointer's worth of bytes must be readable at this address.
    pub unsafe fn read_pointer(self) -> Self {
        // SAFETY: the bytes are readable, and any bits are an address. Members of packed structs may be misaligned.
        unsafe { self.as_ptr::<Self>().read_unaligned() }
    }
}

impl Add<usize> for HostAddr {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Display for HostAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for HostAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {self}")
    }
}

/// The host bytes from `begin` up to, and without, `end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct HostRange {
    pub begin: HostAddr,
    pub end: HostAddr,
}

impl HostRange {
    /// A range that would wrap ends at the top of the address space.
    pub fn new(begin: HostAddr, len: usize) -> Self {
        Self { begin, end: HostAddr(begin.0.saturating_add(len)) }
    }

    pub fn len(self) -> usize {
        self.end.since(self.begin)
    }

    pub fn is_empty(self) -> bool {
        self.begin == self.end
    }

    pub fn holds(self, address: HostAddr) -> bool {
        self.begin <= address && address < self.end
    }

    pub fn covers(self, other: Self) -> bool {
        self.begin <= other.begin && other.end <= self.end
    }

    /// The part of this range that lies in `bounds`, which may be empty.
    pub fn clipped(self, bounds: Self) -> Self {
        let begin = self.begin.max(bounds.begin);
        Self { begin, end: self.end.min(bounds.end).max(begin) }
    }
}

impl fmt::Display for HostRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {}", self.len(), self.begin)
    }
}
