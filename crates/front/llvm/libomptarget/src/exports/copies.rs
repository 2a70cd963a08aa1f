//! The `_async` copies, which are libomp's tasks.

use std::ffi::c_int;

use ferry_libomp::Dependence;
use ferry_process::copies::{Defer, End, memcpy, memcpy_rect, memset};
pub use ferry_process::copies::{omp_target_memcpy, omp_target_memcpy_rect, omp_target_memset};

use crate::task::{self, Dependences};

type DependObjects = *const *const Dependence;

fn after(dependences: Dependences) -> Option<Defer> {
    Some(Box::new(|copy| task::defer(dependences, copy)))
}

pub unsafe extern "C" fn omp_target_memcpy_async(
    to: usize,
    from: usize,
    len: usize,
    to_offset: usize,
    from_offset: usize,
    to_device: c_int,
    from_device: c_int,
    count: c_int,
    objects: DependObjects,
) -> c_int {
    let (to, from) = (End::new(to, to_offset, to_device), End::new(from, from_offset, from_device));
    // SAFETY: the program's own arguments.
    unsafe { memcpy("omp_target_memcpy_async", after(Dependences::of_objects(count, objects)), to, from, len) }
}

pub unsafe extern "C" fn omp_target_memcpy_rect_async(
    to: usize,
    from: usize,
    element: usize,
    rank: c_int,
    volume: *const usize,
    to_offsets: *const usize,
    from_offsets: *const usize,
    to_dimensions: *const usize,
    from_dimensions: *const usize,
    to_device: c_int,
    from_device: c_int,
    count: c_int,
    objects: DependObjects,
) -> c_int {
    let ends = [End::new(to, 0, to_device), End::new(from, 0, from_device)];
    let arrays = [volume, to_offsets, from_offsets, to_dimensions, from_dimensions];
    // SAFETY: the program's own arguments.
    unsafe {
        let dependences = after(Dependences::of_objects(count, objects));
        memcpy_rect("omp_target_memcpy_rect_async", dependences, ends, element, rank, arrays)
    }
}

pub unsafe extern "C" fn omp_target_memset_async(
    to: usize,
    value: c_int,
    len: usize,
    device: c_int,
    count: c_int,
    objects: DependObjects,
) -> usize {
    // SAFETY: the program's own arguments.
    unsafe {
        memset("omp_target_memset_async", after(Dependences::of_objects(count, objects)), to, value as u8, len, device)
    }
}
