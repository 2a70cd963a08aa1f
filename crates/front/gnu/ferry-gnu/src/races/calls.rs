//! The entry points of libgomp that order threads, each wrapped so that ThreadSanitizer hears of it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ferry_model::HostAddr;
use ferry_sys::sanitizer::{Clock, hide_accesses, seeks_races, show_accesses};
use ferry_sys::unpoisoned;
use ferry_teams::Thread;
use ferry_teams::races::{self, FiberGroup};

use super::running::{Running, end_group, join_children, join_descendants, start_group};
use super::tasks;
use crate::libgomp::{self, Original, Words};

type Function =
    unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize) -> usize;

macro_rules! wrapped {
    ($($wrapper:expr => $($name:literal)*;)*) => {
        /// Each function once, with the place of its original.
        static WRAPPED: &[(&CStr, Function, &AtomicUsize)] = &[$($({
            static ORIGINAL: AtomicUsize = AtomicUsize::new(0);
            #[allow(clippy::too_many_arguments, reason = "libgomp's signatures")]
            unsafe extern "C" fn entry(
                a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
                g: usize, h: usize, i: usize, j: usize, k: usize, l: usize,
            ) -> usize {
                let wrapper: unsafe fn(Words, Original<'_>) -> usize = $wrapper;
                // SAFETY: the entry is handed out only once its original is known, and its wrapper is for its name.
                unsafe {
                    let original = std::mem::transmute::<usize, Function>(ORIGINAL.load(Relaxed));
                    let call = |[a, b, c, d, e, f, g, h, i, j, k, l]: Words| original(a, b, c, d, e, f, g, h, i, j, k, l);
                    wrapper([a, b, c, d, e, f, g, h, i, j, k, l], &call)
                }
            }
            ($name, entry, &ORIGINAL)
        },)*)*];
    };
}

wrapped! {
    parallel => c"GOMP_parallel" c"GOMP_parallel_loop_static" c"GOMP_parallel_loop_runtime"
        c"GOMP_parallel_loop_nonmonotonic_runtime"
        c"GOMP_parallel_loop_maybe_nonmonotonic_runtime";
    parallel_sections => c"GOMP_parallel_sections";
    parallel_with_reductions => c"GOMP_parallel_reductions";
    teams => c"GOMP_teams4";
    |words, call| barrier(words, call, |_| true) => c"GOMP_barrier" c"GOMP_barrier_cancel" c"GOMP_loop_end"
        c"GOMP_loop_end_cancel" c"GOMP_sections_end" c"GOMP_sections_end_cancel" c"GOMP_single_copy_end"
        c"GOMP_workshare_task_reduction_unregister";
    // The thread that gets null runs the construct, and meets the others at its end.
    |words, call| barrier(words, call, |result| result != 0) => c"GOMP_single_copy_start";

    |words, call| lock(CRITICAL, call(words)) => c"GOMP_critical_start";
    |words, call| unlock(CRITICAL, words, call) => c"GOMP_critical_end";
    // These stand for one atomic operation, which orders nothing.
    |words, call| (call(words), hide_accesses()).0 => c"GOMP_atomic_start";
    |words, call| (show_accesses(), call(words)).1 => c"GOMP_atomic_end";
    |words, call| lock(words[0], call(words)) => c"GOMP_critical_name_start" c"omp_set_lock" c"omp_set_lock_"
        c"omp_set_nest_lock" c"omp_set_nest_lock_";
    |words, call| Some(call(words)).filter(|&depth| depth as u32 != 0).map_or(0, |depth| lock(words[0], depth)) =>
        c"omp_test_lock" c"omp_test_lock_" c"omp_test_nest_lock" c"omp_test_nest_lock_";
    |words, call| unlock(words[0], words, call) => c"GOMP_critical_name_end" c"omp_unset_lock" c"omp_unset_lock_"
        c"omp_unset_nest_lock" c"omp_unset_nest_lock_";
    |words, call| (call(words), in_order(Clock::acquire)).0 => c"GOMP_ordered_start" c"GOMP_doacross_wait"
        c"GOMP_doacross_ull_wait";
    |words, call| (in_order(Clock::release), call(words)).1 => c"GOMP_ordered_end" c"GOMP_doacross_post"
        c"GOMP_doacross_ull_post";

    tasks::task => c"GOMP_task";
    tasks::taskloop => c"GOMP_taskloop" c"GOMP_taskloop_ull";
    tasks::taskwait_depend => c"GOMP_taskwait_depend" c"GOMP_taskwait_depend_nowait";
    |words, call| (call(words), join_children()).0 => c"GOMP_taskwait";
    |words, call| (start_group(), call(words)).1 => c"GOMP_taskgroup_start";
    |words, call| (call(words), end_group()).0 => c"GOMP_taskgroup_end";
    |words, call| (races::note_thread_number(), call(words)).1 => c"omp_get_thread_num" c"omp_get_thread_num_"
        c"GOMP_task_reduction_remap";

    |words, call| (call(words), deal_sections(words[0]), next_section(words, call)).2 => c"GOMP_sections_start"
        c"GOMP_sections2_start";
    next_section => c"GOMP_sections_next";
}

/// The function that is to be called for `name`, if it is not libgomp's own.
pub fn replacement(name: &[u8]) -> Option<usize> {
    let name = str::from_utf8(name).ok().filter(|_| seeks_races())?;
    let fixed = fixed_schedule(name).and_then(|name| CString::new(name).ok());
    let wanted = fixed.as_ref().map_or(name.as_bytes(), |name| name.to_bytes());
    let Some((name, entry, original)) = WRAPPED.iter().find(|it| it.0.to_bytes() == wanted) else {
        return libgomp::find(&fixed?);
    };
    if original.load(Relaxed) == 0 {
        original.store(libgomp::find(name)?, Relaxed);
    }
    Some(*entry as usize)
}

unsafe fn parallel(words: Words, call: Original<'_>) -> usize {
    // SAFETY: the words are a `parallel` construct's.
    unsafe { fork(words, 0, None, call) }
}

unsafe fn parallel_sections(words: Words, call: Original<'_>) -> usize {
    // SAFETY: as in `parallel`.
    unsafe { fork(words, 0, Some(words[3]), call) }
}

unsafe fn parallel_with_reductions(words: Words, call: Original<'_>) -> usize {
    // SAFETY: the words are a `parallel` construct's, whose argument starts with its reductions.
    unsafe { fork(words, *HostAddr(words[1]).as_ptr::<usize>(), None, call) }
}

/// # Safety
/// The first two words must be a region's body and its argument.
unsafe fn fork(mut words: Words, reductions: usize, sections: Option<usize>, call: Original<'_>) -> usize {
    #[repr(C)]
    struct Fork {
        /// libgomp looks for task reductions in the argument's first word.
        reductions: usize,
        body: unsafe extern "C" fn(usize),
        shared: usize,
        sections: Option<usize>,
        team: Arc<FiberGroup>,
        is_on_device: bool,
    }
    extern "C" fn run(fork: &Fork) {
        let body = || {
            fork.sections.into_iter().for_each(deal_sections);
            // SAFETY: the compiler has made the body for this argument.
            unsafe { (fork.body)(fork.shared) }
        };
        let running = || Running::new(Some(Arc::clone(&fork.team)), fork.is_on_device);
        let run = if fork.is_on_device { FiberGroup::run_thread } else { FiberGroup::run_host_thread };
        run(&fork.team, libgomp::thread_number(), &mut || running().scope(body));
    }
    // SAFETY: the first word is the body.
    let body = unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(words[0]) };
    let is_on_device = Running::with(|it| it.is_on_device);
    let fork = Fork { reductions, body, shared: words[1], sections, team: FiberGroup::start(), is_on_device };
    [words[0], words[1]] = [(run as *const ()).expose_provenance(), HostAddr::of(&fork).0];
    (call(words), fork.team.join()).0
}

/// A region's function is nothing but a loop on this call, so it can be started anew on each team's fiber.
unsafe fn teams(mut words: Words, call: Original<'_>) -> usize {
    let (launched, is_on_device) = Running::with(|it| (it.launched.take(), it.is_on_device));
    let Some((region, arguments)) = launched else {
        return if is_on_device { usize::from(words[3] as u8 != 0) } else { call(words) };
    };
    if words[0] as u32 == 0 && words[1] as u32 == 0 {
        words[..2].fill(races::TEAMS as usize);
    }
    let league = FiberGroup::start();
    for number in 0.. {
        words[3] = usize::from(number == 0);
        if call(words) as u8 == 0 {
            break;
        }
        // SAFETY: these are the function and the words that the launch has begun with.
        league.run_team(number, &mut || Running::of_region(None).scope(|| unsafe { region(arguments) }));
    }
    league.join();
    0
}

/// The first thread to come might take all sections, and race with nobody.
fn deal_sections(count: usize) {
    let (first, threads) = (libgomp::thread_number() + 1, libgomp::team_size());
    Running::with(|it| it.sections = Some((first..=count as u32).step_by(threads as usize)));
}

fn next_section(words: Words, call: Original<'_>) -> usize {
    Running::with(|it| Some(it.sections.as_mut()?.next().unwrap_or(0) as usize)).unwrap_or_else(|| call(words))
}

/// For the same reason, a loop that hands out its chunks on demand is made static.
fn fixed_schedule(name: &str) -> Option<String> {
    let kinds = ["nonmonotonic_dynamic", "nonmonotonic_guided", "dynamic", "guided"];
    let (head, tail) = kinds.into_iter().find_map(|kind| name.split_once(kind))?;
    match (head, tail) {
        // This one follows whatever schedule the loop has begun with.
        ("GOMP_loop_" | "GOMP_loop_ull_", "_next") => Some(format!("{head}runtime_next")),
        ("GOMP_loop_" | "GOMP_loop_ull_", "_start") | ("GOMP_parallel_loop_", "") => {
            Some(format!("{head}static{tail}"))
        }
        _ => None,
    }
}

fn barrier(words: Words, call: Original<'_>, has_waited: fn(usize) -> bool) -> usize {
    join_descendants();
    let Some((team, generation)) = Running::with(|it| Some((it.team.clone()?, it.generation))) else {
        return call(words);
    };
    team.barrier(generation).release();
    let result = call(words);
    if has_waited(result) {
        team.barrier(generation).acquire();
        Running::with(|it| it.generation = generation.wrapping_add(1));
    }
    result
}

/// Stands for the lock of `critical` without a name.
const CRITICAL: usize = 0;

/// On a device, a lock orders only the threads of one team.
fn with_lock(address: usize, in_team: fn(usize), anywhere: fn(&Clock)) {
    static CLOCKS: Mutex<BTreeMap<usize, Box<Clock>>> = Mutex::new(BTreeMap::new());
    if Thread::is_in_region() || Running::with(|it| it.is_on_device) {
        in_team(address);
    } else {
        anywhere(unpoisoned(CLOCKS.lock()).entry(address).or_default());
    }
}

fn lock(address: usize, result: usize) -> usize {
    with_lock(address, races::acquired_lock, Clock::acquire);
    result
}

fn unlock(address: usize, words: Words, call: Original<'_>) -> usize {
    with_lock(address, races::releasing_lock, Clock::release);
    call(words)
}

fn in_order(action: fn(&Clock)) {
    Running::with(|it| it.team.iter().for_each(|team| action(&team.ordered)));
}
