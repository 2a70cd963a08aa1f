//! `teams`.
//!
//! libomp's league is expensive to fork, has at most one team to a core, and cannot start inside a parallel region.
//! Here a team is just another initial thread. One team, the default, is a plain call; more are dealt out to the
//! threads of an ordinary parallel region, each of which runs its share in turn.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};

use ferry_libomp::{Loc, Microtask};

use super::fork::{Frame, Outlined, on_threads, variadic_entry};
use super::{
    Context, Controls, Initial, ParallelClauses, Team, TeamsClauses, global_thread, libomp, replacements, with_context,
};

pub fn replacement(name: &[u8]) -> Option<usize> {
    replacements! { name;
        b"__kmpc_push_num_teams" => push_num_teams,
        b"__kmpc_push_num_teams_51" => push_num_teams_51,
        b"__kmpc_fork_teams" => fork_teams,
        b"__kmpc_reduce" => __kmpc_reduce,
        b"__kmpc_reduce_nowait" => __kmpc_reduce_nowait,
        b"__kmpc_end_reduce" => __kmpc_end_reduce,
        b"__kmpc_end_reduce_nowait" => __kmpc_end_reduce_nowait,
    }
}

impl Controls {
    /// `nteams-var`; zero if it is not set.
    pub(crate) fn max_teams(&self) -> c_int {
        match self.teams.load(Relaxed) {
            0 => ferry_libomp::omp_get_max_teams().map_or(0, |get| get()),
            teams => teams,
        }
    }

    /// `teams-thread-limit-var`; zero if it is not set.
    pub(super) fn teams_thread_limit(&self) -> c_int {
        match self.teams_thread_limit.load(Relaxed) {
            0 => ferry_libomp::omp_get_teams_thread_limit().map_or(0, |get| get()),
            limit => limit,
        }
    }
}

extern "C" fn push_num_teams(_: Loc, _: c_int, num_teams: c_int, thread_limit: c_int) {
    with_context(|context| context.teams_clauses.set(TeamsClauses { num_teams, thread_limit }));
}

extern "C" fn push_num_teams_51(location: Loc, thread: c_int, least: c_int, most: c_int, thread_limit: c_int) {
    push_num_teams(location, thread, least.max(most), thread_limit);
}

variadic_entry!(fork_teams => fork_teams_frame);

unsafe extern "C" fn fork_teams_frame(location: Loc, count: c_int, microtask: Microtask, frame: *const Frame) {
    // SAFETY: the compiler passed `count` arguments for this microtask.
    with_context(|context| unsafe {
        let body = Outlined::new(microtask, count, frame);
        run_league(location, context, |thread| body.run(thread, &0));
    });
}

/// How the cores are divided among the teams of a region.
struct Division {
    /// The teams that run at one time.
    side_by_side: c_int,
    /// The most threads of each without a `num_threads` clause, and with one. Only such a clause takes the core that a
    /// `nowait` region leaves free.
    max_threads: c_int,
    width: c_int,
}

impl Division {
    #[inline]
    fn of(region: &Team<'_>, teams: c_int, thread_limit: c_int) -> Self {
        let setting = region.controls.team_threads.map(|threads| threads.clamp(1, c_int::MAX as usize) as c_int);
        let (initial, cores) = (Initial::get(), setting.unwrap_or_else(|| region.cores()));
        let side_by_side = teams.min(cores).min(region.default_threads());
        // `OMP_NUM_THREADS` says how much of the machine to use, unless a thread limit asks for more.
        let share = |cores: c_int, threads: c_int| match thread_limit {
            ..=0 => (cores.min(threads) / side_by_side).max(1),
            limit => (cores / side_by_side).clamp(1, limit),
        };
        Self {
            side_by_side,
            max_threads: share(cores, region.default_threads()),
            width: share(setting.unwrap_or(initial.cores), initial.threads.unwrap_or(initial.cores)),
        }
    }
}

/// Programs that are tuned for a GPU ask for thousands of small teams. A thread takes them in batches, of which there
/// are enough to even out the load.
const BATCHES_PER_THREAD: c_int = 16;

/// Runs `body` on the initial thread of each team, and gives it that thread's global number.
///
/// # Safety
/// `body` is shared between those threads.
pub(super) unsafe fn run_league(location: Loc, region: &Context<'_>, body: impl Fn(&c_int)) {
    let (outer, clauses) = (region.team.get(), region.teams_clauses.take());
    let controls = outer.controls;
    let count = if clauses.num_teams > 0 { clauses.num_teams } else { controls.max_teams().max(1) };
    let limit = if clauses.thread_limit > 0 { clauses.thread_limit } else { controls.teams_thread_limit() };

    let Division { side_by_side, max_threads, width } = Division::of(&outer, count, limit);
    let team = Team { count, thread_limit: limit.max(width), max_threads, ..outer };

    if count == 1 {
        // The region's own initial thread serves as the team's.
        return Context { width, ..Context::new(team, true) }.scope(|| body(&global_thread()));
    }
    let (next, league) = (AtomicI64::new(0), AtomicBool::new(false));
    let batch = (count / side_by_side / BATCHES_PER_THREAD).max(1);
    let run_teams = |thread: &c_int, _: &c_int| {
        // One libomp team serves all that this thread runs. The body is given its thread number, so it will not ask
        // for it, and that team must be open already.
        let context = Context { width, league: Some(&league), ..Context::new(team, false) };
        context.begin();
        context.run_initial_thread(|| {
            while let Ok(first) = c_int::try_from(next.fetch_add(batch.into(), Relaxed))
                && first < count
            {
                for number in first..count.min(first.saturating_add(batch)) {
                    context.team.update(|team| Team { number, ..team });
                    body(thread);
                }
            }
        });
    };
    let clauses = ParallelClauses { num_threads: side_by_side, ..ParallelClauses::default() };
    // SAFETY: the closure shares only atomics and the outlined body.
    unsafe { on_threads(location, clauses, run_teams) }
}

/// The answer that tells compiled code to add its own result to the original, and then to end the reduction.
const COMBINE: c_int = 1;

macro_rules! reductions {
    ($($begin:ident, $end:ident;)*) => {$(
        unsafe extern "C" fn $begin(
            location: Loc,
            thread: c_int,
            count: c_int,
            size: usize,
            data: *mut c_void,
            combiner: *const c_void,
            lock: *mut c_void,
        ) -> c_int {
            with_context(|context| match context.league {
                Some(league) => {
                    while league.swap(true, Acquire) {
                        std::thread::yield_now();
                    }
                    COMBINE
                }
                // SAFETY: the image's own call, passed on.
                None => unsafe { libomp!($begin(location, thread, count, size, data, combiner, lock)) },
            })
        }

        unsafe extern "C" fn $end(location: Loc, thread: c_int, lock: *mut c_void) {
            with_context(|context| match context.league {
                Some(league) => league.store(false, Release),
                // SAFETY: the image's own call, passed on.
                None => unsafe { libomp!($end(location, thread, lock)) },
            })
        }
    )*};
}

reductions! {
    __kmpc_reduce, __kmpc_end_reduce;
    __kmpc_reduce_nowait, __kmpc_end_reduce_nowait;
}
