//! The registered libraries, each device's copy of their images, and their kernels.

mod kernels;
mod libraries;
mod lifecycle;

pub(crate) use kernels::KernelCache;
pub use kernels::KernelEntry;
pub use libraries::LibraryKey;
pub(crate) use libraries::{Registry, State, best_image};
