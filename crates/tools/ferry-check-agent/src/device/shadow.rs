//! The memory of a device's process. Each byte has its mark at a fixed distance, which is the base of `gs`; so an
//! instruction's own operand, with that prefix, names the marks of its bytes.
//!
//! Device memory has the arena's marks there. Stacks and heaps have private ones, which never forbid anything.

use ferry_check_wire::Span;

use crate::arena::Arena;
use crate::marks;
use crate::platform::{gate, memory};
use crate::protocol::DEVICE_SPACE;

/// AMD's first cache cannot hold two lines whose addresses have the same low 28 bits.
const DISTANCE: usize = 0x2d00_0053_7000;
/// The process has its mappings between the start of this and the device's memory.
const COVERED: Span = Span { begin: 0x2a00_0000_0000, end: DEVICE_SPACE.end };
const ARCH_SET_GS: usize = 0x1001;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

fn of(span: Span) -> Span {
    Span::new(span.begin + DISTANCE, span.len())
}

/// For the first thread, before it starts any other.
pub fn reserve() -> bool {
    // SAFETY: the mapping replaces nothing, and neither the C library nor compiled code uses `gs`.
    unsafe {
        blank(of(COVERED), libc::MAP_FIXED_NOREPLACE) && gate::call(libc::SYS_arch_prctl, &[ARCH_SET_GS, DISTANCE]) == 0
    }
}

/// # Safety
/// With `MAP_FIXED`, nothing may use what is at `pages` now.
unsafe fn blank(pages: Span, placing: i32) -> bool {
    // SAFETY: nothing uses the pages. A core dump would fill their holes.
    unsafe {
        let is_mapped = memory::map(pages, PRIVATE | placing, -1, 0) == Some(pages.begin);
        gate::call(libc::SYS_madvise, &[pages.begin, pages.len(), libc::MADV_DONTDUMP as usize]);
        is_mapped
    }
}

/// Whether `address` is that of a mark. A host pointer can be, and is no more valid for that.
pub fn holds(address: usize) -> bool {
    of(COVERED).holds(address)
}

pub fn marks(span: Span) -> Option<&'static mut [u8]> {
    // SAFETY: the marks of all covered addresses stay mapped.
    COVERED.covers(span).then(|| unsafe { memory::bytes_mut(of(span)) })
}

pub fn map(arena: Arena, pages: Span, offset: usize, is_image: bool) -> bool {
    // SAFETY: an image's pages are replaced by their own contents, and any others are new to the program.
    unsafe {
        if is_image {
            arena.data(Span::new(offset, pages.len())).copy_from_slice(memory::bytes(pages));
        }
        COVERED.covers(pages) && arena.show_data(pages, offset) && arena.show_marks(of(pages), offset)
    }
}

/// An image goes on using its pages until it is unloaded.
pub fn unmap(pages: Span, is_image: bool) {
    // SAFETY: the program has given the block up.
    unsafe {
        blank(of(pages), libc::MAP_FIXED);
        if !is_image {
            memory::unmap(pages);
        }
    }
}

/// Lets a kernel that has strayed to `page` go on. Any access there is still a defect.
pub fn tolerate(page: Span) -> bool {
    // SAFETY: the page replaces nothing.
    if unsafe { memory::map(page, PRIVATE | libc::MAP_FIXED_NOREPLACE, -1, 0) }.is_some() {
        marks(page).into_iter().for_each(|marks| marks.fill(marks::OUTSIDE));
    }
    memory::is_mapped(page)
}
