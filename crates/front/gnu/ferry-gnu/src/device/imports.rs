//! The functions that a device's copy of the program calls in place of libgomp's.

use std::ffi::c_int;

use ferry_device::DeviceNum;
use ferry_process::policy;

use crate::exports::{ACC_DEVICE_HOST, ACC_DEVICE_NONE};

/// The length of each of the functions that return a device's number.
const STUB_LEN: usize = 8;

#[unsafe(naked)]
extern "C" fn device_numbers() -> c_int {
    std::arch::naked_asm!(
        ".set ferry_device_number, 0",
        ".rept {limit}",
        // `mov eax, NUMBER`, `ret` and padding.
        ".byte 0xb8",
        ".long ferry_device_number",
        ".byte 0xc3, 0xcc, 0xcc",
        ".set ferry_device_number, ferry_device_number + 1",
        ".endr",
        limit = const DeviceNum::LIMIT,
    )
}

extern "C" fn is_initial_device() -> c_int {
    0
}

extern "C" fn on_device(kind: c_int) -> c_int {
    c_int::from(kind != ACC_DEVICE_HOST && kind != ACC_DEVICE_NONE)
}

extern "C" fn on_device_fortran(kind: &c_int) -> c_int {
    on_device(*kind)
}

extern "C" fn refuse_nested() {
    policy::abort(format_args!(
        "a region has met another offload construct, as in reverse offload, which ferry cannot run for GCC's programs"
    ))
}

pub fn replacement(name: &[u8], device: DeviceNum) -> Option<usize> {
    let function = match name {
        b"omp_get_device_num" | b"omp_get_device_num_" => {
            return Some(device_numbers as *const () as usize + device.index() * STUB_LEN);
        }
        b"omp_is_initial_device" | b"omp_is_initial_device_" => is_initial_device as *const (),
        b"acc_on_device" => on_device as *const (),
        b"acc_on_device_h_" => on_device_fortran as *const (),
        _ if name.starts_with(b"GOMP_target") || name == b"GOACC_parallel_keyed" => refuse_nested as *const (),
        _ => return crate::races::replacement(name),
    };
    Some(function.expose_provenance())
}
