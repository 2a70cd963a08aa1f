//! Worksharing loops.
//!
//! Static schedules are worked out here: `distribute`, and `for` too, since its shares are plain arithmetic and some
//! builds of libomp format a trace message for each. The other schedules are libomp's.

use std::ffi::c_int;

use ferry_libomp::Loc;

use super::{libomp, replacements, with_context};

pub fn replacement(name: &[u8]) -> Option<usize> {
    replacements! { name;
        b"__kmpc_for_static_init_4" => __kmpc_for_static_init_4,
        b"__kmpc_for_static_init_4u" => __kmpc_for_static_init_4u,
        b"__kmpc_for_static_init_8" => __kmpc_for_static_init_8,
        b"__kmpc_for_static_init_8u" => __kmpc_for_static_init_8u,
        b"__kmpc_for_static_fini" => static_fini,
        b"__kmpc_dispatch_init_4" => __kmpc_dispatch_init_4,
        b"__kmpc_dispatch_init_4u" => __kmpc_dispatch_init_4u,
        b"__kmpc_dispatch_init_8" => __kmpc_dispatch_init_8,
        b"__kmpc_dispatch_init_8u" => __kmpc_dispatch_init_8u,
    }
}

// libomp's numbers for schedules.
const CHUNKED: c_int = 33;
const DYNAMIC: c_int = 35;
/// One block for each thread, in multiples of the chunk, which is the `simd` width.
const SIMD: c_int = 45;
const DISTRIBUTE_CHUNKED: c_int = 91;
const DISTRIBUTE: c_int = 92;
const MONOTONIC: c_int = 1 << 29;
const NONMONOTONIC: c_int = 1 << 30;
const MODIFIERS: c_int = MONOTONIC | NONMONOTONIC;

/// The caller's part of a loop, as a team or as a thread.
fn share(schedule: c_int, iterations: u64, chunk: u64) -> Share {
    let schedule = schedule & !MODIFIERS;
    let (number, count) = with_context(|context| match schedule {
        DISTRIBUTE | DISTRIBUTE_CHUNKED => (context.team.get().number, context.team.get().count),
        _ => (libomp!(omp_get_thread_num()), libomp!(omp_get_num_threads())),
    });
    let chunk = match schedule {
        CHUNKED | DISTRIBUTE_CHUNKED => Some(chunk),
        SIMD => Some(iterations.div_ceil(count as u64).next_multiple_of(chunk)),
        _ => None,
    };
    Share::of(number as u64, count as u64, iterations, chunk)
}

extern "C" fn static_fini(_: Loc, _thread: c_int) {}

/// One part of a loop. A thread's is worked out as a team's is.
#[derive(Debug, PartialEq, Eq)]
struct Share {
    /// The first iteration and the number of iterations of its first chunk.
    first: u64,
    len: u64,
    /// The iterations from one of its chunks to the next.
    stride: u64,
    has_last: bool,
}

impl Share {
    fn of(team: u64, teams: u64, iterations: u64, chunk: Option<u64>) -> Self {
        let Some(chunk) = chunk.map(|chunk| chunk.clamp(1, iterations.max(1))) else {
            let (each, extra) = (iterations / teams, iterations % teams);
            let (first, len) = (team * each + team.min(extra), each + u64::from(team < extra));
            return Self { first, len, stride: iterations, has_last: len != 0 && first + len == iterations };
        };
        let chunks = iterations.div_ceil(chunk);
        let (first, len) = if team < chunks { (team * chunk, chunk) } else { (iterations, 0) };
        Self { first, len, stride: chunk * teams.min(chunks), has_last: chunks != 0 && team == (chunks - 1) % teams }
    }
}

macro_rules! static_init {
    ($($name:ident: $index:ty, $step:ty;)*) => {$(
        #[allow(clippy::too_many_arguments, reason = "libomp's signature")]
        unsafe extern "C" fn $name(
            _: Loc,
            _thread: c_int,
            schedule: c_int,
            last: *mut c_int,
            lower: &mut $index,
            upper: &mut $index,
            stride: &mut $step,
            step: $step,
            chunk: $step,
        ) {
            let (start, step) = (i128::from(*lower), i128::from(step));
            let distance = (i128::from(*upper) - start) * step.signum();
            let iterations = u64::try_from(distance).map_or(0, |distance| distance / step.unsigned_abs() as u64 + 1);
            let share = share(schedule, iterations, chunk.max(1) as u64);
            if iterations != 0 {
                let index = |iteration: i128| (start + iteration * step).clamp(<$index>::MIN.into(), <$index>::MAX.into());
                *lower = index(share.first.into()) as $index;
                *upper = index(i128::from(share.first) + i128::from(share.len) - 1) as $index;
            }
            *stride = (i128::from(share.stride) * step) as $step;
            // SAFETY: the compiler passes a variable or null.
            if let Some(last) = unsafe { last.as_mut() } {
                *last = share.has_last.into();
            }
        }
    )*};
}

static_init! {
    __kmpc_for_static_init_4: i32, i32;
    __kmpc_for_static_init_4u: u32, i32;
    __kmpc_for_static_init_8: i64, i64;
    __kmpc_for_static_init_8u: u64, i64;
}

/// In a nonmonotonic dynamic loop, libomp lets a thread that has run the last chunk steal earlier ones, and the value
/// of a `lastprivate` variable is then lost. The call does not say whether there is one, so no loop is run that way.
macro_rules! dispatch_init {
    ($($name:ident: $index:ty, $step:ty;)*) => {$(
        unsafe extern "C" fn $name(
            location: Loc,
            thread: c_int,
            schedule: c_int,
            lower: $index,
            upper: $index,
            step: $step,
            chunk: $step,
        ) {
            let schedule = if schedule & !MODIFIERS == DYNAMIC { DYNAMIC | MONOTONIC } else { schedule };
            // SAFETY: the image's own call, with a schedule that is always allowed in place of its own.
            unsafe { libomp!($name(location, thread, schedule, lower, upper, step, chunk)) }
        }
    )*};
}

dispatch_init! {
    __kmpc_dispatch_init_4: i32, i32;
    __kmpc_dispatch_init_4u: u32, i32;
    __kmpc_dispatch_init_8: i64, i64;
    __kmpc_dispatch_init_8u: u64, i64;
}

#[test]
fn every_iteration_goes_to_one_team() {
    for (teams, iterations) in (1..9).flat_map(|teams| (1..30).map(move |iterations| (teams, iterations))) {
        for chunk in [None, Some(1), Some(4), Some(100)] {
            let mut owners = vec![Vec::new(); iterations as usize];
            for team in 0..teams {
                let share = Share::of(team, teams, iterations, chunk);
                for start in (share.first..iterations).step_by(share.stride as usize) {
                    (start..iterations.min(start + share.len)).for_each(|index| owners[index as usize].push(team));
                }
                assert_eq!(share.has_last, owners.last().unwrap().contains(&team));
            }
            assert!(owners.iter().all(|owners| owners.len() == 1), "{teams} teams, {iterations} by {chunk:?}");
        }
    }
}
