//! Device addresses and device numbers.

use std::fmt;
use std::ops::Add;

use ferry_model::HostAddr;

/// An address in a device's memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DeviceAddr(pub u64);

impl DeviceAddr {
    pub const NULL: Self = Self(0);

    /// For memory that has one address on both sides.
    #[inline(always)]
    pub fn from_host(address: HostAddr) -> Self {
        Self(address.0 as u64)
    }

    /// For memory that has one address on both sides.
    #[inline(always)]
    pub fn to_host(self) -> HostAddr {
        HostAddr(self.0 as usize)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Fetches the cache line if the device's memory is the process's own, and otherwise does no harm.
    #[inline(always)]
    pub fn prefetch(self) {
        self.to_host().prefetch();
    }

    pub fn since(self, origin: Self) -> usize {
        self.0.wrapping_sub(origin.0) as usize
    }
}

/// Wraps, so that adding the wrapped distance to a lower address subtracts.
impl Add<usize> for DeviceAddr {
    type Output = Self;

    fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Display for DeviceAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for DeviceAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {self}")
    }
}

/// The number under which a program knows a device other than the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceNum(pub u32);

impl DeviceNum {
    /// The most devices that a process can have.
    pub const LIMIT: usize = 256;

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for DeviceNum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
