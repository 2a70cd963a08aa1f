//! Test support: a device that lives in host memory, and the suite that every back end passes.

mod memory_device;
pub mod suite;

pub use memory_device::{KernelFn, MemoryDevice};
