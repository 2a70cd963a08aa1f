//! Reads the settings, and assembles a runtime from them. The library and the command both start here.

#![forbid(unsafe_code)]

mod assemble;
pub mod launcher;
mod reader;
mod serve;
mod settings;

pub use ferry_check_probe::{note_host_fallback, task_observer};
pub use ferry_core::Traits;
pub use serve::serve;
pub use settings::{DefaultDevice, DeviceKind, Settings};
