//! The one call that only Classic Flang makes.

use std::ffi::c_int;

use ferry_abi::layout::MapArrays;
use ferry_abi::{Clauses, Direction, HostAddr, Location, MapType, Role};
use ferry_core::{Environment, Fault, Result};

use super::launch::RUN_ON_HOST;
use super::older_launch::{__tgt_target_teams, NO_TEAMS};
use crate::process::runtime;
use crate::worker::{Worker, with_worker};
use crate::{loader, policy};

/// The modes of the constructs that have `teams` in them.
const TEAMS_MODES: std::ops::RangeInclusive<c_int> = 2..=6;

/// `function` is the host's outlined region, which has no offload entry. Its kernel has the same name.
pub unsafe extern "C" fn __tgt_target_teams_parallel(
    device: i64,
    function: HostAddr,
    count: c_int,
    bases: *mut HostAddr,
    begins: *const HostAddr,
    sizes: *const i64,
    types: *const MapType,
    teams: c_int,
    thread_limit: c_int,
    threads: c_int,
    mode: c_int,
) -> c_int {
    let Some(environment) = policy::construct_device(device, Location::default()) else { return RUN_ON_HOST };
    runtime().name_kernel(function, || loader::symbol_name(function));
    let missing = with_worker(|worker| {
        let error = match runtime().kernel(environment, &mut worker.routes.to(environment)?.lane, function) {
            Ok(_) => return Ok(None),
            Err(error) if matches!(error.fault(), Fault::NoKernel { .. }) => error,
            Err(error) => return Err(error),
        };
        let clauses = Clauses::new(count, MapArrays::plain(bases, begins, sizes, types));
        // SAFETY: the compiler's own arguments.
        let resident = unsafe { any_resident(environment, worker, &clauses) }?;
        Ok(Some((error, resident)))
    });
    if let Some((error, resident)) = missing.unwrap_or_else(|error| policy::fatal(error)) {
        let why = "this kernel is found by the symbol of its host function, so the program must not be stripped";
        policy::allow_host_for_one_region(&error, why, resident);
        return RUN_ON_HOST;
    }
    let teams = if TEAMS_MODES.contains(&mode) { teams.max(0) } else { NO_TEAMS };
    let threads = [thread_limit, threads].into_iter().filter(|&clause| clause > 0).min().unwrap_or(0);
    // SAFETY: the compiler's own arguments.
    unsafe { __tgt_target_teams(device, function, count, bases, begins, sizes, types, teams, threads) }
}

unsafe fn any_resident(environment: &Environment, worker: &mut Worker, clauses: &Clauses) -> Result<bool> {
    // SAFETY: the caller's promise.
    unsafe { worker.items.decode(clauses, Direction::Enter, Location::default()) }?;
    let mappings = environment.mappings();
    let mut data = worker.items.iter().filter(|item| matches!(item.role, Role::Storage | Role::Pointer));
    Ok(data.any(|item| mappings.iter().any(|it| it.host.holds(item.begin) || item.range().holds(it.host.begin))))
}
