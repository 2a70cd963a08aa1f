//! Blocks with more alignment than a GPU's driver promises.

use ferry_device::{DeviceAddr, Result};

/// What CUDA promises of every block. AMD's driver gives whole pages.
const PROMISED: usize = 256;
/// Smaller blocks share the driver's pages.
const OWN_PAGES: usize = 1 << 20;

/// A block from `take` that holds `len` bytes from its first multiple of `align`. `free` is given only a new block.
pub fn with_room_to_align(
    len: usize,
    align: usize,
    take: impl Fn(usize) -> Result<DeviceAddr>,
    free: impl FnOnce(DeviceAddr) -> Result<()>,
) -> Result<DeviceAddr> {
    // Padding would cost a large block a whole page of 2 MiB. A small one is padded at once, since freeing waits for kernels.
    if align <= PROMISED || len >= OWN_PAGES {
        let given = take(len)?;
        if given.0.is_multiple_of(align as u64) {
            return Ok(given);
        }
        free(given)?;
    }
    take(len.saturating_add(align))
}
