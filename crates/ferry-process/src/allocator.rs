//! Puts the runtime's large vectors on huge pages, and grows them without copying.
//!
//! A table of a million mappings is searched at random, and on small pages most of that time goes to TLB misses.

use std::alloc::{GlobalAlloc, Layout, System};

use ferry_sys::pages::{self, HUGE};

/// The TLB covers smaller blocks on small pages, which need no zeroes beyond what is used.
const LARGE: usize = 2 * HUGE;

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: a block's size alone says where it came from, and a huge page is aligned enough for any type of ours.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` is never asked for an empty block.
        if layout.size() >= LARGE { pages::map(layout.size()) } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live, and its size says which of the two it came from.
        unsafe {
            if layout.size() >= LARGE { pages::unmap(block, layout.size()) } else { System.dealloc(block, layout) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block is live, and its size says which of the two it came from.
        unsafe {
            match (layout.size() >= LARGE, size >= LARGE) {
                (false, false) => System.realloc(block, layout, size),
                (true, true) => pages::remap(block, layout.size(), size),
                _ => {
                    let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !new.is_null() {
                        new.copy_from_nonoverlapping(block, layout.size().min(size));
                        self.dealloc(block, layout);
                    }
                    new
                }
            }
        }
    }
}
