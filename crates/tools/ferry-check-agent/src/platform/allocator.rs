//! The agent's own memory. It takes no lock, so a signal handler may allocate whatever it has interrupted, and it
//! shares no page with the program's data, so it is never guarded.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use ferry_check_wire::Span;

use super::memory::{self, address_of, pointer};

const LARGEST: usize = 32 << 10;
const REFILL: usize = 128 << 10;
/// A list's head holds an address below this bit, and above it a count of changes that defeats ABA races.
const COUNT: usize = 1 << 47;

/// One list of free blocks for each power of two. A free block starts with the address of the next.
pub struct Allocator([AtomicUsize; LARGEST.ilog2() as usize + 1]);

fn size(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(16).next_power_of_two()
}

impl Allocator {
    pub const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; _])
    }

    fn link(block: usize) -> &'static AtomicUsize {
        // SAFETY: small blocks are aligned, and never unmapped.
        unsafe { AtomicUsize::from_ptr(pointer(block)) }
    }

    fn push(&self, size: usize, block: usize) {
        _ = self.0[size.ilog2() as usize].fetch_update(AcqRel, Acquire, |head| {
            Self::link(block).store(head % COUNT, Relaxed);
            Some((head - head % COUNT).wrapping_add(COUNT) | block)
        });
    }

    fn pop(&self, size: usize) -> Option<usize> {
        let head = self.0[size.ilog2() as usize].fetch_update(AcqRel, Acquire, |head| {
            let block = Some(head % COUNT).filter(|&block| block != 0)?;
            Some((head - block).wrapping_add(COUNT) | (Self::link(block).load(Relaxed) % COUNT))
        });
        head.ok().map(|head| head % COUNT)
    }

    fn refill(&self, size: usize) -> Option<usize> {
        let first = memory::map_anonymous(REFILL)?;
        (first + size..first + REFILL).step_by(size).for_each(|block| self.push(size, block));
        Some(first)
    }
}

// SAFETY: a layout alone says where its block came from, and no type of ours is aligned to more than a page.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = match size(layout) {
            size @ ..=LARGEST => self.pop(size).or_else(|| self.refill(size)),
            _ => memory::map_anonymous(layout.size()),
        };
        pointer(block.unwrap_or(0))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match size(layout) {
            size @ ..=LARGEST => self.push(size, address_of(block)),
            // SAFETY: the caller has finished with the block.
            _ => unsafe { memory::unmap(Span::new(address_of(block), layout.size())) },
        }
    }
}
