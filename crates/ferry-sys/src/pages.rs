//! Large blocks straight from the kernel, on huge pages where it grants them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const HUGE: usize = 2 << 20;
const PAGE: usize = 4096;

pub fn physical_memory() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).unwrap_or(0) * PAGE
}

/// `len` zeroed bytes that start on a huge page, or null.
pub fn map(len: usize) -> *mut u8 {
    let Some(padded) = len.checked_add(HUGE + PAGE) else { return std::ptr::null_mut() };
    let (len, padded) = (len.next_multiple_of(PAGE), padded / PAGE * PAGE);
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and only the parts of it that lie outside the result are unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), padded, access, kind, -1, 0);
        if start == libc::MAP_FAILED {
            return std::ptr::null_mut();
        }
        let lead = start.addr().next_multiple_of(HUGE) - start.addr();
        let block = start.add(lead);
        if lead != 0 {
            libc::munmap(start, lead);
        }
        libc::munmap(block.add(len), padded - lead - len);
        libc::madvise(block, len, libc::MADV_HUGEPAGE);
        block.cast()
    }
}

/// # Safety
/// The arguments must be those of a live block from [`map`] that nothing uses any more.
pub unsafe fn unmap(block: *mut u8, len: usize) {
    // SAFETY: the range is a whole mapping of ours that nothing uses.
    unsafe { libc::munmap(block.cast(), len) };
}

/// Moves a block into a new one of `new_len` bytes without copying it, or returns null and leaves it as it is.
///
/// # Safety
/// `block` and `len` must be those of a live block from [`map`].
pub unsafe fn remap(block: *mut u8, len: usize, new_len: usize) -> *mut u8 {
    let place = map(new_len);
    if place.is_null() {
        return place;
    }
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the block is a whole mapping of ours, and the new place is ours to replace.
    unsafe {
        if libc::mremap(block.cast(), len, new_len, flags, place) == libc::MAP_FAILED {
            unmap(place, new_len);
            return std::ptr::null_mut();
        }
        // It changes nothing, but Valgrind takes the grown part for inaccessible without it.
        libc::mprotect(place.cast(), new_len, libc::PROT_READ | libc::PROT_WRITE);
    }
    place
}

/// Like [`map`], but successive blocks start a few pages apart. Arrays that all began on a huge page would compete for
/// the same cache sets, element for element.
pub fn map_staggered(len: usize) -> *mut u8 {
    static BLOCKS: AtomicUsize = AtomicUsize::new(0);
    let lead = if len > HUGE { BLOCKS.fetch_add(3, Relaxed) % 32 * PAGE } else { 0 };
    let block = map(len.saturating_add(lead));
    if block.is_null() { block } else { block.wrapping_add(lead) }
}

/// # Safety
/// The arguments must be those of a live block from [`map_staggered`] that nothing uses any more.
pub unsafe fn unmap_staggered(block: *mut u8, len: usize) {
    let lead = block.addr() % HUGE;
    // SAFETY: the block is unused, and its mapping began on the huge page before the block.
    unsafe { unmap(block.sub(lead), len + lead) }
}
