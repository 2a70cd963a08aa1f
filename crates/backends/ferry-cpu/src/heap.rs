//! Aligned blocks from `malloc`. glibc's own `memalign` cannot reuse a freed block for the same request, so a pool that
//! takes and returns slabs would fragment the heap without end.

const HEADER: usize = size_of::<*mut u8>();

/// `len` bytes at a multiple of `align`, or null. Both are below a huge page.
pub fn allocate(len: usize, align: usize) -> *mut u8 {
    let align = align.max(HEADER);
    // SAFETY: `malloc` aligns to more than a header, so the header and the block both fit in what it has given.
    unsafe {
        let given = libc::malloc(len + align).cast::<u8>();
        if given.is_null() {
            return given;
        }
        let block = given.add(align - given.addr() % align);
        block.cast::<*mut u8>().sub(1).write(given);
        block
    }
}

/// # Safety
/// `block` must come from [`allocate`], and nothing may use it any more.
pub unsafe fn release(block: *mut u8) {
    // SAFETY: the block is live and came from `allocate`, so its header holds what `malloc` gave.
    unsafe { libc::free(block.cast::<*mut u8>().sub(1).read().cast()) }
}
