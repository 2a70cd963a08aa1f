//! `libomptarget.so`: the C exports, the one process-wide runtime, and the choice between host and abort.
//!
//! An export only translates. Each trusts its pointers as far as the OpenMP specification, or the compiler that emits
//! the call, vouches for them; that is the contract of every `unsafe extern` function here. The library is built with
//! `panic = "abort"`, so a panic prints one line and ends the process without unwinding into C.

mod allocator;
mod bindings;
mod caller;
mod exit_profile;
mod exports;
mod host_blocks;
mod loader;
mod per_thread;
mod policy;
mod process;
mod server;
mod task;

include!(concat!(env!("OUT_DIR"), "/jumps.rs"));
