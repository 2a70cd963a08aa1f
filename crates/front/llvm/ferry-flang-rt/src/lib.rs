//! What Flang's device code calls, for CPU devices.
//!
//! Flang shapes a kernel for a GPU whatever the target: the launch runs it once for each team, and it leaves
//! `parallel` and its loops to a device runtime. This archive turns those calls into the ones that clang makes,
//! which ferry binds to `ferry-teams` when it loads the image.
//!
//! The archive is linked into images with nothing else of Rust's, so no code here may panic or call into `core`.
//!
//! # Safety
//! Every export must be called as Flang calls it.

#![no_std]

mod external;
mod imports;
mod loops;
mod output;
mod parallel;
mod reduce;

use core::ffi::{c_int, c_void};

/// Tells the calling thread that it is the team's initial thread, and no GPU worker.
const RUN_THE_REGION: c_int = -1;

#[unsafe(no_mangle)]
extern "C" fn __kmpc_target_init(_kernel_environment: *const c_void, _launch_environment: *const c_void) -> c_int {
    RUN_THE_REGION
}

#[unsafe(no_mangle)]
extern "C" fn __kmpc_target_deinit() {
    output::deliver();
}
