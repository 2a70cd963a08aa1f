//! The variable from which the device runtime learns about its device.

#![forbid(unsafe_code)]

use std::ffi::CStr;

use ferry_device::{DeviceAddr, Setup};
use ferry_model::HostAddr;

/// Compilers before 18 have only a leading part of this, so no more is written than the variable holds.
#[repr(C)]
pub struct DeviceEnvironment {
    pub debug_kind: u32,
    pub device_count: u32,
    pub device_number: u32,
    pub shared_bytes: u32,
    pub clock_hertz: u64,
    /// The device's copy of an [`indirect_table`].
    pub indirect_table: DeviceAddr,
    pub indirect_count: u64,
    pub resident_warps: u64,
}

impl DeviceEnvironment {
    /// The variable's name, and the one that it had up to clang 15.
    pub const NAMES: [&CStr; 2] = [c"__omp_rtl_device_environment", c"omptarget_device_environment"];

    /// With a clock that counts nanoseconds, and all else zero.
    pub fn new(setup: Setup) -> Self {
        Self {
            debug_kind: 0,
            device_count: setup.device_count as u32,
            device_number: setup.number.0,
            shared_bytes: 0,
            clock_hertz: 1_000_000_000,
            indirect_table: DeviceAddr::NULL,
            indirect_count: 0,
            resident_warps: 0,
        }
    }
}

/// The rows in which the device runtime looks up a host function, or a slot of a host vtable. It bisects them.
pub fn indirect_table(pairs: &[(HostAddr, DeviceAddr)]) -> Vec<[u64; 2]> {
    let mut rows = Vec::from_iter(pairs.iter().map(|&(host, device)| [host.0 as u64, device.0]));
    rows.sort_unstable();
    rows
}
