//! Worksharing loops. Compilers pass inclusive bounds in one of four integer types, and the engine counts iterations.

use std::ffi::c_int;

use ferry_libomp::Loc;
use ferry_teams::{Iterations, Schedule, ScheduleKind, Share, Thread};

use crate::parallel::zero;

crate::entries! {
    __kmpc_for_static_init_4 => static_init::<i32>, __kmpc_for_static_init_4u => static_init::<u32>,
    __kmpc_for_static_init_8 => static_init::<i64>, __kmpc_for_static_init_8u => static_init::<u64>,
    __kmpc_dist_for_static_init_4 => combined_init::<i32>, __kmpc_dist_for_static_init_4u => combined_init::<u32>,
    __kmpc_dist_for_static_init_8 => combined_init::<i64>, __kmpc_dist_for_static_init_8u => combined_init::<u64>,
    __kmpc_dispatch_init_4 => dispatch_init::<i32>, __kmpc_dispatch_init_4u => dispatch_init::<u32>,
    __kmpc_dispatch_init_8 => dispatch_init::<i64>, __kmpc_dispatch_init_8u => dispatch_init::<u64>,
    __kmpc_dispatch_next_4 => dispatch_next::<i32>, __kmpc_dispatch_next_4u => dispatch_next::<u32>,
    __kmpc_dispatch_next_8 => dispatch_next::<i64>, __kmpc_dispatch_next_8u => dispatch_next::<u64>,
    __kmpc_dispatch_fini_4 => end_iteration, __kmpc_dispatch_fini_4u => end_iteration,
    __kmpc_dispatch_fini_8 => end_iteration, __kmpc_dispatch_fini_8u => end_iteration,
    __kmpc_for_static_fini => zero, __kmpc_dispatch_deinit => zero, __kmpc_ordered, __kmpc_end_ordered,
    __kmpc_doacross_init, __kmpc_doacross_wait, __kmpc_doacross_post, __kmpc_doacross_fini,
}

// libomp's numbers for schedules.
pub const STATIC_CHUNKED: c_int = 33;
pub const STATIC: c_int = 34;
pub const DYNAMIC: c_int = 35;
const RUNTIME: c_int = 37;
/// `simd: static`, whose chunk may be rounded up.
pub const STATIC_SIMD: c_int = 45;
const RUNTIME_SIMD: c_int = 47;
/// Added to one of the first few in a loop with an `ordered` clause.
pub const ORDERED: c_int = 32;
pub const DISTRIBUTE_CHUNKED: c_int = 91;
pub const DISTRIBUTE: c_int = 92;
/// `monotonic` and `nonmonotonic`.
const MODIFIERS: c_int = 3 << 29;

/// The type of a loop's counter.
pub trait Index: Copy + Ord {
    /// The signed type of the same width.
    type Step: Index + Into<i64>;
    const MIN: Self;
    const MAX: Self;
    fn bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;

    /// The whole steps from here to `bound`, unless it lies behind.
    #[inline(always)]
    fn steps_to(self, bound: Self, step: i64) -> Option<u64> {
        let (low, high) = if step < 0 { (bound, self) } else { (self, bound) };
        let distance = (low <= high).then(|| high.bits().wrapping_sub(low.bits()))?;
        if step == 1 { Some(distance) } else { distance.checked_div(step.unsigned_abs()) }
    }

    #[inline(always)]
    fn through(self, last: Self, step: i64) -> Iterations {
        Iterations { start: self.bits(), step, count: self.steps_to(last, step).map_or(0, |it| it.saturating_add(1)) }
    }
}

macro_rules! indices {
    ($($index:ty: $step:ty),*) => {$(
        impl Index for $index {
            type Step = $step;
            const MIN: Self = <$index>::MIN;
            const MAX: Self = <$index>::MAX;

            #[inline(always)]
            fn bits(self) -> u64 {
                self as u64
            }

            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

indices!(i32: i32, u32: i32, i64: i64, u64: i64);

#[allow(clippy::too_many_arguments, reason = "libomp's signature")]
pub extern "C" fn static_init<I: Index>(
    _: Loc,
    _: c_int,
    schedule: c_int,
    last: Option<&mut c_int>,
    lower: &mut I,
    upper: &mut I,
    stride: &mut I::Step,
    step: I::Step,
    chunk: I::Step,
) {
    let (step, chunk) = (step.into(), chunk.into().max(1) as u64);
    let iterations = lower.through(*upper, step);
    let (count, reach) = (iterations.count, lower.steps_to(if step < 0 { I::MIN } else { I::MAX }, step).unwrap_or(0));
    let Share { first, len, stride: distance, has_last } = Thread::with(|thread| match schedule & !MODIFIERS {
        DISTRIBUTE => thread.distribute(count, 0, reach),
        DISTRIBUTE_CHUNKED => thread.distribute(count, chunk, reach),
        STATIC_CHUNKED => thread.static_loop(count, chunk, reach),
        // Code for a chunk of one may take a single iteration for each stride, so that one is never rounded up.
        STATIC_SIMD if chunk == 1 => thread.static_loop(count, 1, reach),
        STATIC_SIMD => {
            let block = count.div_ceil(thread.worksharing_threads().into());
            thread.static_loop(count, block.checked_next_multiple_of(chunk).unwrap_or(0), reach)
        }
        _ => thread.static_loop(count, 0, reach),
    });
    if count != 0 {
        // An empty share starts after the loop's end, or, where no value lies there, ends before its own start.
        let first = if first > reach { 1 } else { first };
        *lower = I::from_bits(iterations.value(first));
        *upper = I::from_bits(iterations.value((first + len).wrapping_sub(1)));
    }
    *stride = Index::from_bits(distance.wrapping_mul(step as u64));
    if let Some(last) = last {
        *last = has_last.into();
    }
}

/// `distribute parallel do` in one call.
#[allow(clippy::too_many_arguments, reason = "libomp's signature")]
extern "C" fn combined_init<I: Index>(
    at: Loc,
    _: c_int,
    schedule: c_int,
    last: Option<&mut c_int>,
    lower: &mut I,
    upper: &mut I,
    team_upper: &mut I,
    stride: &mut I::Step,
    step: I::Step,
    chunk: I::Step,
) {
    let (mut team_has_last, mut thread_has_last) = (0, 0);
    static_init(at, 0, DISTRIBUTE, Some(&mut team_has_last), lower, upper, stride, step, chunk);
    *team_upper = *upper;
    static_init(at, 0, schedule, Some(&mut thread_has_last), lower, upper, stride, step, chunk);
    if let Some(last) = last {
        *last = team_has_last & thread_has_last;
    }
}

pub extern "C" fn dispatch_init<I: Index>(
    _: Loc,
    _: c_int,
    kind: c_int,
    lower: I,
    upper: I,
    step: I::Step,
    chunk: I::Step,
) {
    let (kind, chunk) = (kind & !MODIFIERS, chunk.into().max(1) as u64);
    let is_ordered = kind >= STATIC_CHUNKED + ORDERED;
    Thread::with(|thread| {
        let schedule = match if is_ordered { kind - ORDERED } else { kind } {
            STATIC => Schedule::default(),
            STATIC_CHUNKED | STATIC_SIMD => Schedule::new(ScheduleKind::Static, chunk),
            DYNAMIC => Schedule::new(ScheduleKind::Dynamic, chunk),
            RUNTIME | RUNTIME_SIMD => thread.schedule(),
            _ => Schedule::new(ScheduleKind::Guided, chunk),
        };
        thread.begin_loop(lower.through(upper, step.into()), schedule, is_ordered);
    });
}

pub extern "C" fn dispatch_next<I: Index>(
    _: Loc,
    _: c_int,
    last: Option<&mut c_int>,
    lower: &mut I,
    upper: &mut I,
    step: Option<&mut I::Step>,
) -> c_int {
    let Some((iterations, chunk)) = Thread::with(|thread| thread.next_chunk()) else { return 0 };
    (*lower, *upper) = (I::from_bits(iterations.value(chunk.start)), I::from_bits(iterations.value(chunk.end - 1)));
    if let Some(step) = step {
        *step = Index::from_bits(iterations.step as u64);
    }
    if let Some(last) = last {
        *last = (chunk.end == iterations.count).into();
    }
    1
}

pub extern "C" fn end_iteration() {
    Thread::with(|thread| thread.end_iteration());
}

pub extern "C" fn __kmpc_ordered() {
    Thread::with(|thread| thread.begin_ordered());
}

pub extern "C" fn __kmpc_end_ordered() {
    Thread::with(|thread| thread.end_ordered());
}

/// Each dimension is a lower bound, an upper bound and a step.
unsafe extern "C" fn __kmpc_doacross_init(_: Loc, _: c_int, depth: c_int, dimensions: *const [i64; 3]) {
    // SAFETY: the compiler passes `depth` dimensions.
    let nest = unsafe { std::slice::from_raw_parts(dimensions, depth as usize) };
    Thread::with(|thread| {
        thread.begin_doacross(nest.iter().map(|&[lower, upper, step]| lower.through(upper, step)).collect())
    });
}

unsafe extern "C" fn __kmpc_doacross_wait(_: Loc, _: c_int, values: *const i64) {
    // SAFETY: the compiler passes a value for each dimension of the nest.
    Thread::with(|thread| thread.await_iteration(|depth| unsafe { *values.add(depth) }));
}

unsafe extern "C" fn __kmpc_doacross_post(_: Loc, _: c_int, values: *const i64) {
    // SAFETY: the compiler passes a value for each dimension of the nest.
    Thread::with(|thread| thread.post_iteration(|depth| unsafe { *values.add(depth) }));
}

extern "C" fn __kmpc_doacross_fini() {
    Thread::with(|thread| thread.end_doacross());
}

#[cfg(test)]
mod tests;
