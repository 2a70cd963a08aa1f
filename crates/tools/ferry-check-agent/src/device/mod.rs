//! The agent in a device's process. Kernels run from instrumented copies of their functions, which test the marks of
//! every byte that they read or write. So nothing is sampled, and a launch costs no signal and no system call.
//!
//! [`translate`] makes the copies, [`shadow`] puts the marks where they look, and [`judge`] takes what they find.

mod assembler;
mod hook;
mod image;
mod imports;
mod judge;
mod service;
mod shadow;
mod state;
mod translate;

pub use service::answer;
