//! What a C library of ferry's has once, whichever compiler it serves: the one runtime, each thread's bindings, the choice
//! between device, host and abort, and OpenMP's device memory routines.
//!
//! A routine trusts its pointers as far as the OpenMP specification vouches for them; that is the contract of every
//! `unsafe` routine here.

#![allow(clippy::missing_safety_doc)]

mod allocator;
pub mod bindings;
pub mod caller;
pub mod copies;
mod default_device;
mod exit_profile;
pub mod host_blocks;
pub mod memory;
pub mod per_thread;
pub mod policy;
pub mod process;
pub mod server;

pub use ferry_setup::handover::restart_if_gpu_is_lost;
pub use ferry_setup::{prepare_sanitizer, task_observer};

/// What the routines that return a status return.
pub const SUCCESS: std::ffi::c_int = 0;
pub const FAILURE: std::ffi::c_int = -1;
pub use ferry_setup::{RpcCallback, add_rpc_callback};
