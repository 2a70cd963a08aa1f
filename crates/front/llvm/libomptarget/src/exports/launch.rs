//! `target`, as clang 15 and newer launch it.
//!
//! The calling thread's [`Worker`] has a [`Route`] to each device that it has used. A route is the device's data
//! environment, and the thread's own lane to it: a queue and scratch space. The core's `target` does the rest.

use std::ffi::{c_int, c_void};

use ferry_abi::layout::{Ident, KernelArgsV1};
use ferry_abi::{Call, Convention, HostAddr, Location};
use ferry_core::{Directive, Error, Region};

use crate::policy;
use crate::routes::Route;
use crate::worker::{Worker, with_worker};

const RAN: c_int = 0;
/// Makes the program run its own copy of the region.
pub(super) const RUN_ON_HOST: c_int = -1;

/// `id` is the host address that stands for the region's kernel.
pub unsafe extern "C" fn __tgt_target_kernel(
    ident: *const Ident,
    device: i64,
    teams: c_int,
    threads: c_int,
    id: HostAddr,
    arguments: *const KernelArgsV1,
) -> c_int {
    // SAFETY: the compiler's own arguments.
    unsafe {
        let location = Location::new(ident);
        let decode = |convention| Call::decode(arguments, convention, teams, threads);
        match convention_of(arguments, location) {
            Convention::EnvironmentFirst => launch(location, device, id, || decode(Convention::EnvironmentFirst)),
            other => launch_decoded(location, device, id, &decode(other)),
        }
    }
}

/// Finds the device and the kernel, and hands over to the core. The call is decoded last, so that its parts need not
/// be kept across the lookups.
#[inline(always)]
unsafe fn launch(location: Location, device: i64, id: HostAddr, call: impl Fn() -> Call) -> c_int {
    with_worker(
        #[inline(always)]
        |Worker { items, routes }| {
            let runtime = routes.runtime;
            let Some(Route { environment, lane, .. }) = routes.of_construct(device, location) else {
                return RUN_ON_HOST;
            };
            let kernel =
                runtime.kernel(environment, lane, id).unwrap_or_else(|error| policy::fatal(error.at(location)));
            // SAFETY: the compiler made these clauses for this kernel.
            let result = unsafe {
                let Call { clauses, geometry, convention, nowait } = call();
                let region = Region { kernel: *kernel, geometry, convention };
                environment.target(lane, items, &Directive { clauses, location, nowait }, &region)
            };
            result.map_or_else(|error| policy::fatal(error), |()| RAN)
        },
    )
}

/// One copy of the launch path for all entry points but the current one.
#[inline(never)]
pub(super) unsafe fn launch_decoded(location: Location, device: i64, id: HostAddr, call: &Call) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { launch(location, device, id, || *call) }
}

#[inline(always)]
unsafe fn convention_of(arguments: *const KernelArgsV1, location: Location) -> Convention {
    // SAFETY: every version of the block starts with its number.
    let version = unsafe { (*arguments).version };
    Convention::of_version(version).unwrap_or_else(|error| policy::fatal(Error::from(error).at(location)))
}

pub unsafe extern "C" fn __tgt_target_kernel_nowait(
    ident: *const Ident,
    device: i64,
    teams: c_int,
    threads: c_int,
    id: HostAddr,
    arguments: *const KernelArgsV1,
) -> c_int {
    // SAFETY: the compiler's own arguments.
    unsafe {
        let location = Location::new(ident);
        let call = Call::decode(arguments, convention_of(arguments, location), teams, threads);
        launch_decoded(location, device, id, &Call { nowait: true, ..call })
    }
}

/// libomp asks whether a task's construct has finished, and it always has.
pub unsafe extern "C" fn __tgt_target_nowait_query(handle: Option<&mut *mut c_void>) {
    if let Some(handle) = handle {
        *handle = std::ptr::null_mut();
    }
}

/// libomp tells of a point where tasks synchronise. No construct outlives its task, so none is left to wait for.
pub extern "C" fn __tgt_target_sync(_: *const Ident, _thread: c_int, _task: *mut c_void, _event: *mut c_void) {}
