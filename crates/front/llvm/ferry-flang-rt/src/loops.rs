//! `distribute` and `do`. The body is a function of the iteration's number, which counts from zero.
//!
//! Flang 22 passes on no schedule: its chunk arguments, which follow the ones read here, are always zero. So each team
//! and thread takes one run of iterations, in order, as suits a CPU's caches.
//!
//! The `ferry_*` functions also serve `inline/loops.ll`.

use core::ffi::{c_int, c_void};

use crate::imports::*;

// libomp's numbers for one block for each thread, and one for each team.
const STATIC: c_int = 34;
const DISTRIBUTE: c_int = 92;

/// The iterations from `start` up to `end`.
#[repr(C)]
struct Share {
    start: u64,
    end: u64,
}

impl Share {
    /// The part that falls to the calling team or thread.
    fn part(self, schedule: c_int) -> Self {
        // These bounds are inclusive, so an empty loop is `1..=0`.
        let (mut lower, mut upper) = if self.start < self.end { (self.start, self.end - 1) } else { (1, 0) };
        // SAFETY: these are the calls that a compiler makes for a loop with this schedule.
        unsafe {
            let (location, thread) = (core::ptr::null(), __kmpc_global_thread_num(core::ptr::null()));
            __kmpc_for_static_init_8u(location, thread, schedule, &mut 0, &mut lower, &mut upper, &mut 0, 1, 1);
        }
        if lower <= upper { Self { start: lower, end: upper + 1 } } else { Self { start: 0, end: 0 } }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_distribute(trips: u64) -> Share {
    Share { start: 0, end: trips }.part(DISTRIBUTE)
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_distribute_do(trips: u64) -> Share {
    ferry_begin_distribute(trips).part(STATIC)
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_do(trips: u64) -> Share {
    Share { start: 0, end: trips }.part(STATIC)
}

/// Flang leaves out the barrier that ends a loop, with or without `nowait`, so every loop gets one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferry_end_do(location: Location) {
    // SAFETY: every thread of the team comes here.
    unsafe { __kmpc_barrier(location, __kmpc_global_thread_num(location)) }
}

macro_rules! loops {
    ($($name:ident($index:ty): $begin:ident $(, $end:ident)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            _location: Location,
            body: unsafe extern "C" fn($index, *mut c_void),
            captured: *mut c_void,
            trips: $index,
        ) {
            let Share { start, end } = $begin(trips.into());
            // SAFETY: the compiler's own arguments.
            unsafe {
                (start..end).for_each(|iteration| body(iteration as $index, captured));
                $($end(_location);)?
            }
        }
    )*};
}

loops! {
    __kmpc_distribute_static_loop_4u(u32): ferry_begin_distribute;
    __kmpc_distribute_static_loop_8u(u64): ferry_begin_distribute;
    __kmpc_distribute_for_static_loop_4u(u32): ferry_begin_distribute_do;
    __kmpc_distribute_for_static_loop_8u(u64): ferry_begin_distribute_do;
    __kmpc_for_static_loop_4u(u32): ferry_begin_do, ferry_end_do;
    __kmpc_for_static_loop_8u(u64): ferry_begin_do, ferry_end_do;
}
