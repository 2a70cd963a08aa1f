//! Runs regions on `ferry-teams`, whose workers last from one region to the next. libgomp would start new threads for each.
//!
//! GCC writes static loops and reductions inline, so most programs call only the few functions here. Regions of a program
//! that calls any other, even outside them, are left to libgomp: the two cannot share a team.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};

use ferry_model::HostAddr;
use ferry_teams::{DeviceIcvs, Icvs, ParallelClauses, ProcBind, Region, Site, TeamsClauses, Thread};

use crate::libgomp;

thread_local! {
    /// The region that this thread has launched, and its words, until it meets `teams`.
    static LAUNCHED: Cell<Option<(libgomp::Region, HostAddr)>> = const { Cell::new(None) };
}

/// # Safety
/// `words` must be the region's arguments.
pub unsafe fn run(device: &DeviceIcvs, function: libgomp::Region, words: *mut HostAddr, thread_limit: u32) {
    LAUNCHED.set(Some((function, HostAddr::of(words))));
    let region = Region { device, trip_count: 0, threads: thread_limit, thread_limit: Some(thread_limit) };
    // SAFETY: they are.
    region.run(|_| unsafe { function(words) });
    LAUNCHED.set(None);
}

/// Says whether the caller is to run a team. A region's function is nothing but a loop on this, so the first call starts
/// the function again for each team, as a GPU would.
extern "C" fn teams(least: c_uint, most: c_uint, thread_limit: c_uint, is_first: bool) -> bool {
    let Some((function, words)) = LAUNCHED.take() else { return is_first };
    let clauses = TeamsClauses { num_teams: if least == 0 { most } else { least }, thread_limit };
    // SAFETY: these are the function and the words that the launch has begun with.
    Thread::with(|thread| thread.teams(Site(function as usize), clauses, &|_| unsafe { function(words.as_ptr()) }));
    false
}

unsafe extern "C" fn parallel(
    body: unsafe extern "C" fn(HostAddr),
    shared: HostAddr,
    num_threads: c_uint,
    flags: c_uint,
) {
    let proc_bind = match flags & 7 {
        2 => Some(ProcBind::Primary),
        3 => Some(ProcBind::Close),
        4 => Some(ProcBind::Spread),
        _ => None,
    };
    let clauses = ParallelClauses { num_threads, proc_bind, ..ParallelClauses::default() };
    // SAFETY: the compiler has made the body for this argument.
    Thread::with(|thread| thread.parallel(Site(body as usize), clauses, &|_| unsafe { body(shared) }));
}

extern "C" fn set_num_threads(count: c_int) {
    Thread::with(|thread| thread.icvs.set(Icvs { threads: Some(count.max(1) as u32), ..thread.icvs.get() }));
}

extern "C" fn set_num_threads_fortran(count: &c_int) {
    set_num_threads(*count);
}

/// The function that serves `name` in a region.
pub fn replacement(name: &[u8]) -> Option<usize> {
    macro_rules! of_thread {
        ($body:expr) => {{
            extern "C" fn function() -> u32 {
                Thread::with($body)
            }
            function as *const ()
        }};
    }
    let function = match name {
        b"GOMP_teams4" => teams as *const (),
        b"GOMP_parallel" => parallel as *const (),
        b"GOMP_barrier" => of_thread!(|thread| thread.barrier().into()),
        b"GOMP_single_start" => of_thread!(|thread| thread.single().into()),
        // A program that is served here makes no tasks in its regions.
        b"GOMP_taskwait" => crate::exports::do_nothing as *const (),
        b"omp_set_num_threads" => set_num_threads as *const (),
        b"omp_set_num_threads_" => set_num_threads_fortran as *const (),
        _ => match name.strip_suffix(b"_").unwrap_or(name) {
            b"omp_get_thread_num" => of_thread!(|thread| thread.number()),
            b"omp_get_num_threads" => of_thread!(|thread| thread.team_size()),
            b"omp_get_max_threads" => of_thread!(|thread| thread.max_threads()),
            b"omp_get_thread_limit" => of_thread!(|thread| thread.thread_limit()),
            b"omp_get_team_num" => of_thread!(|thread| thread.team_number()),
            b"omp_get_num_teams" => of_thread!(|thread| thread.team_count()),
            b"omp_get_level" => of_thread!(|thread| thread.level()),
            b"omp_in_parallel" => of_thread!(|thread| (thread.active_level() > 0).into()),
            _ => return None,
        },
    };
    Some(function.expose_provenance())
}

/// Whether a file that imports `name` can have its regions run here.
pub fn allows(name: &[u8]) -> bool {
    /// The starts of the names that have no team in mind.
    const TEAMLESS: [&[u8]; 14] = [
        b"GOMP_target",
        b"GOMP_offload",
        b"GOMP_atomic",
        b"GOMP_critical",
        b"omp_target",
        b"omp_get_w",
        b"omp_get_num_procs",
        b"omp_get_num_devices",
        b"omp_get_device_num",
        b"omp_get_default_device",
        b"omp_set_default_device",
        b"omp_get_initial_device",
        b"omp_get_mapped_ptr",
        b"omp_is_initial_device",
    ];
    let is_openmp = name.starts_with(b"GOMP_") || name.starts_with(b"omp_");
    let is_teamless = TEAMLESS.iter().any(|start| name.starts_with(start));
    !is_openmp || is_teamless || replacement(name).is_some()
}
