//! `distribute` and `do`. The body is a function of the iteration's number, which counts from zero.
//!
//! Flang 22 passes on no schedule: its chunk arguments, which follow the ones read here, are always zero. So each team
//! and thread takes one run of iterations, in order, as suits a CPU's caches.
//!
//! The `ferry_*` functions also serve `inline/loops.ll`.

use core::ffi::{c_int, c_void};
use core::num::NonZeroU64;

use crate::imports::*;
use crate::ordered;

/// The iterations from `start` up to `end`.
#[repr(C)]
struct Share {
    start: u64,
    end: u64,
}

impl Share {
    /// The part that falls to number `index` of `count`.
    fn part(self, index: c_int, count: c_int) -> Self {
        let (index, count) = (index as u64, NonZeroU64::new(count as u64).unwrap_or(NonZeroU64::MIN));
        let (each, extra) = ((self.end - self.start) / count, (self.end - self.start) % count);
        let start = self.start + index * each + index.min(extra);
        Self { start, end: start + each + u64::from(index < extra) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_distribute(trips: u64) -> Share {
    Share { start: 0, end: trips }.part(omp_get_team_num(), omp_get_num_teams())
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_distribute_do(trips: u64) -> Share {
    ferry_begin_distribute(trips).part(omp_get_thread_num(), omp_get_num_threads())
}

#[unsafe(no_mangle)]
extern "C" fn ferry_begin_do(trips: u64) -> Share {
    ordered::begin_loop();
    Share { start: 0, end: trips }.part(omp_get_thread_num(), omp_get_num_threads())
}

/// Flang leaves out the barrier that ends a loop, with or without `nowait`, so every loop gets one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ferry_end_do(location: Location) {
    ordered::end_loop();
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
