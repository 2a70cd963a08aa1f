//! What the engine asks of libomp, and the loan of its threads.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use ferry_libomp::{Microtask, here};
use ferry_teams::Host;

use super::Registers;
use crate::libomp;

pub struct Libomp;

/// How long after the program's latest parallel region libomp's threads are kept in use. Putting them to sleep, and
/// waking them for the next one, then costs the program about a hundredth of its time at most.
const LOAN: Duration = Duration::from_millis(10);

/// The threads of the calling one's latest parallel region.
#[derive(Clone, Copy)]
enum Threads {
    Asleep,
    JustUsed,
    LentSince(Instant),
}

thread_local! {
    static THREADS: Cell<Threads> = const { Cell::new(Threads::Asleep) };
}

pub fn note_fork(_: &Registers) -> Option<*const ()> {
    THREADS.set(Threads::JustUsed);
    None
}

fn ask(routine: Option<extern "C" fn() -> c_int>) -> Option<u32> {
    routine?().try_into().ok()
}

impl Host for Libomp {
    fn places(&self) -> Vec<Vec<usize>> {
        // This is the engine's first question. A library's constructor may offload, and the loader is then locked against
        // the region's other threads.
        ferry_libomp::look_up_all();
        let is_bound = ask(ferry_libomp::omp_get_proc_bind()).is_some_and(|policy| policy != 0);
        let place = |place| {
            let mut processors = vec![0; libomp!(omp_get_place_num_procs(place)) as usize];
            // SAFETY: the vector has room for the place's processors.
            unsafe { libomp!(omp_get_place_proc_ids(place, processors.as_mut_ptr())) };
            processors.into_iter().map(|processor| processor as usize).collect()
        };
        if is_bound { (0..libomp!(omp_get_num_places())).map(place).collect() } else { Vec::new() }
    }

    fn place(&self) -> Option<u32> {
        ask(ferry_libomp::omp_get_place_num())
    }

    fn is_in_parallel(&self) -> bool {
        ask(ferry_libomp::omp_in_parallel()).is_some_and(|it| it != 0)
    }

    fn processors(&self) -> u32 {
        ask(ferry_libomp::omp_get_num_procs()).unwrap_or(0)
    }

    fn stack_size(&self) -> usize {
        ferry_libomp::kmp_get_stacksize_s().map_or(0, |get| get())
    }

    fn concurrent_tasks(&self) -> u32 {
        std::env::var("LIBOMP_NUM_HIDDEN_HELPER_THREADS").ok().and_then(|count| count.trim().parse().ok()).unwrap_or(0)
    }

    fn teams_icvs(&self) -> (u32, u32) {
        let [teams, limit] = [ferry_libomp::omp_get_max_teams(), ferry_libomp::omp_get_teams_thread_limit()].map(ask);
        (teams.unwrap_or(0), limit.unwrap_or(0))
    }

    fn thread_limit(&self) -> u32 {
        ask(ferry_libomp::omp_get_thread_limit()).unwrap_or(u32::MAX)
    }

    fn lend_threads(&self, threads: u32, work: &(dyn Fn(u32, u32) + Sync)) -> bool {
        type Work<'a> = &'a (dyn Fn(u32, u32) + Sync);
        extern "C" fn microtask(_: &c_int, number: &u32, work: &Work<'_>) {
            work(*number, libomp!(omp_get_num_threads()) as u32);
        }
        let since = match THREADS.get() {
            Threads::Asleep => return false,
            Threads::JustUsed => Instant::now(),
            Threads::LentSince(since) => since,
        };
        if libomp!(omp_get_level()) != 0 || (libomp!(omp_get_max_threads()) as u32) < threads {
            return false;
        }
        // How long libomp's threads spin before they sleep.
        let blocktime = libomp!(kmp_get_blocktime());
        if blocktime == 0 {
            return false;
        }
        let is_last = blocktime != c_int::MAX && since.elapsed() > LOAN;
        THREADS.set(if is_last { Threads::Asleep } else { Threads::LentSince(since) });
        if is_last {
            libomp!(kmp_set_blocktime(0));
        }
        // SAFETY: the microtask takes the one argument that is passed, which outlives the fork.
        unsafe { libomp!(__kmpc_fork_call(here(), 1, microtask as Microtask, &raw const work)) };
        if is_last {
            libomp!(kmp_set_blocktime(blocktime));
        }
        true
    }
}
