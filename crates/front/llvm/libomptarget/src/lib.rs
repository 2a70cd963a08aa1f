//! `libomptarget.so`: the C exports that LLVM's compilers call, over `ferry-process`.
//!
//! An export only translates. Each trusts its pointers as far as the OpenMP specification, or the compiler that emits
//! the call, vouches for them; that is the contract of every `unsafe extern` function here. The library is built with
//! `panic = "abort"`, so a panic prints one line and ends the process without unwinding into C.

mod exports;
mod loader;
mod task;

use ferry_abi::Dialects;
use ferry_process::{caller, per_thread, policy, process};

/// The dialect of each registered library.
static DIALECTS: Dialects = Dialects::new();

ferry_process::entry_point!(ferry_process::server::main);

include!(concat!(env!("OUT_DIR"), "/jumps.rs"));
