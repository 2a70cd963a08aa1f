//! The one call that only Classic Flang makes.

use std::ffi::c_int;

use ferry_abi::layout::MapArrays;
use ferry_abi::{Clauses, MapType};
use ferry_core::Fault;
use ferry_model::{ConstructKind, Directive, HostAddr, HostRange, Items, Location, Role};

use super::launch::RUN_ON_HOST;
use super::older_launch::{__tgt_target_teams, NO_TEAMS};
use crate::DIALECTS;
use crate::per_thread::with_bindings;
use crate::process::runtime;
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
    let missing = with_bindings(|bindings| {
        let binding = bindings.to(environment)?;
        let error = match binding.kernel(runtime(), function) {
            Ok(_) => return Ok(None),
            Err(error) if matches!(error.fault(), Fault::NoKernel { .. }) => error,
            Err(error) => return Err(error),
        };
        let (arrays, mut items) =
            ((count.max(0) as usize, MapArrays::plain(bases, begins, sizes, types)), Items::default());
        // SAFETY: the compiler's own arguments.
        unsafe { Clauses::new(ConstructKind::Target, arrays, Location::default(), false, &DIALECTS) }
            .decode(&mut items)?;
        let mut data = items.iter().filter(|item| matches!(item.role, Role::Storage | Role::Pointer));
        Ok(Some((error, data.any(|item| binding.overlaps_mapping(HostRange::new(item.begin, item.len.max(1)))))))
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
