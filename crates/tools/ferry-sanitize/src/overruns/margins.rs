//! Device memory under AddressSanitizer: blocks with poisoned margins.
//!
//! The sanitizer's own margins are at most 2 KiB, and an index that is wrong by a row lands far beyond that. It keeps a
//! block out of use for a while after its end.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferry_device::Result;
use ferry_sys::{sanitizer, unpoisoned};

use crate::heap;

/// A margin is never touched, so it costs only its shadow, which is an eighth of it.
const LEAST_MARGIN: usize = 256;
const MOST_MARGIN: usize = 32 << 20;
/// The margin before a section, as multiples of its length. GCC does not say how far into its array a section starts.
const LEAST_LEAD: usize = 3;
const MOST_LEAD: usize = 8;
/// The shadow of a heap block's margin, by which the sanitizer names a fault `heap-buffer-overflow`.
const HEAP_MARGIN: u8 = 0xfa;

/// The start of each heap block, by the address that was handed out.
static STARTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// For `fork`.
pub fn lock() -> impl Sized {
    STARTS.lock()
}

/// The first `padding` bytes are poisoned too. An index that lacks the section's `offset` is to hit the margin.
pub fn allocate(len: usize, align: usize, padding: usize, offset: usize) -> Result<usize> {
    let before = offset.clamp(len.saturating_mul(LEAST_LEAD), len.saturating_mul(MOST_LEAD));
    let [before, after] = [before, len].map(|it| it.clamp(LEAST_MARGIN, MOST_MARGIN).next_multiple_of(align.max(8)));
    let whole = (len.saturating_add(before + after).saturating_add(7)) & !7;
    let start = heap::allocate(whole, align)?;
    // SAFETY: both margins lie in the new block, and outside the bytes that are used.
    unsafe {
        poison(start, start + before + padding);
        poison(start + before + len, start + whole);
    }
    unpoisoned(STARTS.lock()).insert(start + before, start);
    Ok(start + before)
}

/// # Safety
/// The bytes must lie in a heap block of the caller's, and be unused.
unsafe fn poison(begin: usize, end: usize) {
    let (mut scale, mut shadow) = (0, 0);
    sanitizer!(__asan_get_shadow_mapping(&mut scale, &mut shadow));
    // SAFETY: the caller owns the bytes, and with them the shadow of each whole granule among them.
    unsafe {
        sanitizer!(__asan_poison_memory_region(begin, end - begin));
        let granules = begin.div_ceil(1 << scale)..end >> scale;
        // The sanitizer's `memset` refuses shadow memory.
        std::arch::asm!(
            "rep stosb",
            inout("rdi") shadow + granules.start => _,
            inout("rcx") granules.len() => _,
            in("al") HEAP_MARGIN,
            options(nostack, preserves_flags),
        );
    }
}

/// The start of the heap block of the allocation that holds `address`, which must be one's.
pub fn block_of(address: usize) -> Option<usize> {
    unpoisoned(STARTS.lock()).range(..=address).next_back().map(|(_, &start)| start)
}

/// # Safety
/// Nothing may use the allocation any more.
pub unsafe fn release(address: usize) {
    let start = unpoisoned(STARTS.lock()).remove(&address);
    // SAFETY: the block is from `allocate`, and has just left the table.
    start.inspect(|&start| unsafe { heap::free(start) });
}
