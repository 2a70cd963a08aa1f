//! Kernels that are shaped for a GPU, as Flang's are on every target.
//!
//! Such a kernel has no call that forks its teams. The launch must run it once for each, in the geometry that the host
//! has worked out from the clauses.

use std::ffi::c_int;

use ferry_abi::Geometry;
use ferry_device::Launch;

use super::teams::run_league;
use super::{Context, Controls, Team, TeamsClauses, with_context};
use crate::call;
use crate::kernel::{Handle, Kind};

/// # Safety
/// The kernel must be shaped for a GPU, and the arguments must be what it expects.
#[inline(never)]
pub unsafe fn run(controls: &Controls, launch: Launch<'_>) {
    let handle = Handle(launch.kernel);
    // SAFETY: the caller's promise.
    let kernel = || unsafe { call::with_words(handle.function(), launch.arguments) };
    let Geometry { teams: [teams, ..], threads: [threads, ..], trip_count, .. } = *launch.geometry;
    let [teams, thread_limit, trips] =
        [teams.into(), threads.into(), trip_count].map(|count: u64| count.try_into().unwrap_or(c_int::MAX));
    if teams == 1 {
        // There may be no `teams` construct at all, so `num_threads` is not held to the number of cores.
        let team = Team { thread_limit, max_threads: thread_limit, ..Team::sole(controls, launch.nowait) };
        return Context::new(team, false).run_initial_thread(kernel);
    }
    super::run(controls, launch.nowait, || {
        with_context(|region| {
            let spread = teams == 0 && handle.kind() == Kind::SerialTeams && controls.max_teams() == 0;
            let num_teams = if spread { trips.min(region.team.get().default_threads()) } else { teams };
            region.teams_clauses.set(TeamsClauses { num_teams, thread_limit });
            // SAFETY: the kernel is written to be run by several teams at once.
            unsafe { run_league(ferry_libomp::here(), region, |_| kernel()) }
        });
    });
}
