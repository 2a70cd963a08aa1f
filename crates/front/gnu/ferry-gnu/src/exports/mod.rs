//! The functions behind `exports.txt`, by family.

#![allow(non_snake_case)]

mod declare;
mod openacc;
mod openacc_data;
mod openmp;

use std::sync::atomic::Ordering::Relaxed;

use ferry_process::policy;
pub use openacc::*;
pub use openacc_data::*;
pub use openmp::*;

pub extern "C" fn do_nothing() {}

/// libgomp is not told, so it never starts a GPU behind ferry's back.
pub extern "C" fn register_gpu_image() {
    crate::program::HAS_GPU_IMAGE.store(true, Relaxed);
}

pub extern "C" fn refuse_old_compiler() {
    policy::abort(format_args!("the program was built by a GCC that is too old\n  help: build it with GCC 12 or newer"))
}

pub extern "C" fn refuse_interop() {
    policy::abort(format_args!("the program has an `interop` construct, which ferry cannot run for GCC's programs"))
}
