//! `target`, as clang 15 and newer launch it.
//!
//! An export decodes its compiler's call, finds the calling thread's binding to the device, and hands over to the core.

use std::ffi::{c_int, c_void};

use ferry_abi::layout::{Ident, KernelArgsV1};
use ferry_abi::notation::location;
use ferry_abi::{Call, Clauses};
use ferry_core::{Error, Region};
use ferry_model::{ConstructKind, HostAddr, Location};

use crate::DIALECTS;
use crate::per_thread::with_bindings;
use crate::policy;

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
        let location = location(ident);
        launch(location, device, id, || decode(arguments, teams, threads, location))
    }
}

/// Finds the device and the kernel, and hands over to the core. The call is decoded last, so that its parts need not
/// be kept across the lookups.
///
/// # Safety
/// The call must be one that a compiler has made for the region `id`.
#[inline(always)]
unsafe fn launch(location: Location, device: i64, id: HostAddr, call: impl FnOnce() -> Call) -> c_int {
    with_bindings(
        #[inline(always)]
        |bindings| {
            let runtime = bindings.runtime;
            let Some(binding) = bindings.of_construct(device, location) else { return RUN_ON_HOST };
            let kernel = binding.kernel(runtime, id).unwrap_or_else(|error| policy::fatal(error.at(location)));
            let Call { count, arrays, geometry, convention, nowait } = call();
            let convention = convention.unwrap_or(kernel.convention);
            let region = Region { kernel: kernel.handle, name: kernel.name, geometry, convention };
            // SAFETY: the compiler made these arrays for this kernel.
            let result = unsafe {
                binding
                    .target(Clauses::new(ConstructKind::Target, (count, arrays), location, nowait, &DIALECTS), &region)
            };
            result.map_or_else(|error| policy::fatal(error), |()| RAN)
        },
    )
}

/// One copy of the launch path for all entry points but the current one.
///
/// # Safety
/// As for [`launch`].
#[inline(never)]
pub(super) unsafe fn launch_decoded(location: Location, device: i64, id: HostAddr, call: &Call) -> c_int {
    // SAFETY: the call is a compiler's, for this region.
    unsafe { launch(location, device, id, || *call) }
}

/// # Safety
/// `arguments` must be an argument block.
#[inline(always)]
unsafe fn decode(arguments: *const KernelArgsV1, teams: c_int, threads: c_int, location: Location) -> Call {
    // SAFETY: it is an argument block.
    unsafe { Call::decode(arguments, teams, threads) }
        .unwrap_or_else(|error| policy::fatal(Error::from(error).at(location)))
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
        let location = location(ident);
        let call = decode(arguments, teams, threads, location);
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
