//! Gets between the program and its system: faults, system calls, threads, forks and the allocator.

mod actions;
mod children;
mod engine;
mod interpose;
mod process;
mod signals;
mod system_calls;

pub use process::answer;
