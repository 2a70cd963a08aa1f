//! Reads the settings, and assembles a runtime from them. The library and the command both start here.

#![forbid(unsafe_code)]

mod assemble;
pub mod handover;
pub mod launcher;
mod reader;
mod serve;
mod settings;

pub use ferry_check_probe::task_observer;
pub use ferry_core::Traits;
pub use ferry_liboffload::{RpcCallback, add_rpc_callback};
pub use ferry_sanitize::prepare as prepare_sanitizer;
pub use serve::serve;
pub use settings::{DefaultDevice, DeviceKind, Settings};

/// Tells `ferry check`, if that has started the program, of a region that runs on the host for want of a device.
pub fn note_host_fallback() {
    ferry_check_probe::note_host_fallback();
    ferry_sanitize::note_host_fallback();
}
