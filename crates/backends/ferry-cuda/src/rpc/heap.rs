//! The memory from which the `malloc` of LLVM 19's GPU C library is served. Later ones leave `malloc` to the driver.
//!
//! It is set aside beforehand, since the driver's own allocation may wait for the kernel that is asking.

#![forbid(unsafe_code)]

use ferry_device::DeviceAddr;
use range_alloc::RangeAllocator;

pub const DEFAULT_BYTES: usize = 64 << 20;
/// That of `max_align_t`.
const ALIGNMENT: u64 = 16;

pub struct Heap {
    free: RangeAllocator<u64>,
    /// The end of each block that is in use.
    ends: foldhash::HashMap<u64, u64>,
}

impl Heap {
    pub fn new(begin: DeviceAddr, len: usize) -> Self {
        Self { free: RangeAllocator::new(begin.0..(begin + len).0), ends: Default::default() }
    }

    pub fn allocate(&mut self, len: u64) -> Option<DeviceAddr> {
        let block = self.free.allocate_range(len.max(1).checked_next_multiple_of(ALIGNMENT)?).ok()?;
        self.ends.insert(block.start, block.end);
        Some(DeviceAddr(block.start))
    }

    pub fn release(&mut self, DeviceAddr(begin): DeviceAddr) {
        if let Some(end) = self.ends.remove(&begin) {
            self.free.free_range(begin..end);
        }
    }
}
