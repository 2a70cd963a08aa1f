//! Device memory comes from the sanitizer's heap, one block for each allocation.

use ferry_device::{DeviceError, Result};

pub fn allocate(len: usize, align: usize) -> Result<usize> {
    let mut block = std::ptr::null_mut();
    // A sanitizer would end the program for a request that is plainly too large.
    // SAFETY: the alignment is a power of two, and at least a word.
    let has_failed = len > ferry_sys::pages::physical_memory()
        || unsafe { libc::posix_memalign(&mut block, align.max(size_of::<usize>()), len) } != 0;
    if has_failed { Err(DeviceError::OutOfMemory) } else { Ok(block.expose_provenance()) }
}

/// # Safety
/// The block must come from [`allocate`], and nothing may use it any more.
pub unsafe fn free(block: usize) {
    // SAFETY: it is a live block of `posix_memalign`'s.
    unsafe { libc::free(std::ptr::with_exposed_provenance_mut(block)) }
}
