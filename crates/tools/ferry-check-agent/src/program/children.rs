//! Keeps the devices' processes from a program that waits for all its children.

#![forbid(unsafe_code)]

use std::ffi::{c_int, c_long};

/// How the processes of devices call themselves.
const DEVICE: &str = "ferry-device";

pub fn waits_for_any(number: c_long, [first, ..]: [usize; 6]) -> bool {
    match number {
        libc::SYS_wait4 => first as c_int == -1,
        libc::SYS_waitid => first as libc::idtype_t == libc::P_ALL,
        _ => false,
    }
}

/// Whether the process has children, and all of them are devices.
pub fn are_all_devices() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
    let children = Vec::from_iter(lists).concat();
    let is_device =
        |child| std::fs::read(format!("/proc/{child}/comm")).is_ok_and(|name| name.starts_with(DEVICE.as_bytes()));
    !children.is_empty() && children.split_whitespace().all(is_device)
}
