//! The functions behind `exports.txt`, by family.
//!
//! The `nowait` entry points take dependences that are never read: older compilers leave them out, and the task around
//! the call has already honoured them. A construct finishes inside its call, on the thread that runs that task.

mod classic_flang;
mod copies;
mod data;
mod devices;
mod interop;
mod interop_properties;
mod launch;
mod mapper;
mod older_launch;
mod registration;

pub use classic_flang::*;
pub use copies::*;
pub use data::*;
pub use devices::*;
pub use ferry_process::memory::*;
pub use interop::*;
pub use interop_properties::*;
pub use launch::*;
pub use mapper::*;
pub use older_launch::*;
pub use registration::*;
