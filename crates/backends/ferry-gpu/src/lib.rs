//! What LLVM's device runtime, which is linked into every GPU image, expects of the host. No driver is called here.
//!
//! A back end writes a [`DeviceEnvironment`] when it loads an image, makes a [`GpuKernel`] of each kernel, and has a
//! [`LaunchEnvironment`] for each queue, which gives a launch its shape and its hidden argument. The modules
//! [`machine`] and [`bitcode`] find the GPUs and the compiler that every vendor's back end needs.

mod allocation;
pub mod bitcode;
mod constructors;
mod environment;
mod geometry;
mod kernel;
mod launch;
mod llvm;
pub mod machine;
mod options;
mod upload;
mod variables;

pub use allocation::with_room_to_align;
pub use constructors::FunctionArray;
pub use environment::{DeviceEnvironment, indirect_table};
pub use geometry::{GeometryOptions, Limits, Shape};
pub use kernel::{Description, GpuKernel};
pub use launch::{LaunchEnvironment, Prepared, QueueMemory, launch_failure};
pub use llvm::{Linked, Llvm, trusts_environment};
pub use options::GpuOptions;
pub use upload::upload;
pub use variables::Variables;
