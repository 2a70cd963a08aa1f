//! Binds what images import. The C library's routines for memory get checked stand-ins, and a `declare target`
//! function or variable of another library is taken from that library's image. Where an image does not export the
//! function, the library's host code stands in, and is made to use the image's variables.

use std::collections::BTreeMap;
use std::ffi::c_int;

use ferry_check_wire::Span;
use ferry_sys::objects;

use super::image::Image;
use super::shadow;
use super::state::{self, Device};
use crate::marks::{self, INVALID, OUTSIDE};
use crate::platform::thread::Thread;
use crate::platform::{memory, stack};
use crate::protocol::Trouble;
use crate::x86::decode::Access;
use crate::x86::usage::Usage;

/// Longer than any array, and so a length that has gone wrong. The routine will fault soon enough.
const LONGEST: usize = 1 << 38;

/// What an image calls the record of a `declare target` variable, before the variable's own name.
const ENTRIES: [&str; 2] = [".offloading.entry.", ".omp_offloading.entry."];

/// For after an image has come or gone.
pub fn bind(images: &[Image]) {
    let exports = images.iter().rev().flat_map(|image| &image.loaded.exports);
    let exports: BTreeMap<_, _> = exports.map(|(name, address)| (name.as_str(), *address)).collect();
    // What the OpenMP runtime provides is bound already, whatever another image has linked in.
    let is_runtime = |name: &str| ["__kmpc_", "omp_", "ferry_"].iter().any(|prefix| name.starts_with(prefix));
    let for_image = |name: &str| stand_in(name).or(exports.get(name).copied().filter(|_| !is_runtime(name)));
    let is_declared = |name: &str| ENTRIES.iter().any(|prefix| exports.contains_key(&*format!("{prefix}{name}")));
    let for_library = |name: &str| exports.get(name).copied().filter(|_| is_declared(name));
    objects::for_each(|object| {
        let changes: Vec<_> = match images.iter().any(|image| object.holds(image.loaded.code.begin)) {
            true => object.imports().filter_map(|it| Some((it.slot, for_image(it.name.to_str().ok()?)?))).collect(),
            false => {
                object.variables().filter_map(|it| Some((it.slot, for_library(it.name.to_str().ok()?)?))).collect()
            }
        };
        // SAFETY: each value is the device's version of its slot's symbol, or a stand-in that ends by calling it.
        _ = unsafe { object.write_slots(&changes) };
    });
}

fn stand_in(name: &str) -> Option<usize> {
    let function = match name {
        "memcpy" | "memmove" => copy as *const (),
        "memset" => fill as *const (),
        "memcmp" | "bcmp" => compare as *const (),
        _ => return None,
    };
    Some(function as usize)
}

/// The change of stack shows an unwinder where the kernel's frames begin.
fn with_device(body: impl FnOnce(&mut Device)) {
    stack::on_handler_stack(|| state::with(body));
}

fn check(address: usize, len: usize, usage: Option<Usage>) {
    let access = Access { span: Span::new(address, len), reads: usage.is_some(), writes: usage.is_none() };
    let forbidden = if access.reads { INVALID | OUTSIDE } else { OUTSIDE };
    if len != 0 && shadow::holds(address) {
        with_device(|device| _ = device.raise(access.span, access.writes, Trouble::Stray(address)));
    }
    let Some(marks) = shadow::marks(access.span).filter(|_| len < LONGEST) else { return };
    let caller = Thread::current().caller.get();
    if marks::any(marks, |mark| mark & forbidden != 0) {
        with_device(|device| {
            let key = u32::from_le_bytes(caller) as usize * 2 + usize::from(access.reads);
            if device.paused.get(&key).is_none_or(|&until| until <= device.round()) {
                let outcome = device.judge(access, |_| usage.unwrap_or(Usage::Computed));
                let until = device.pause(key, outcome);
                device.paused.insert(key, until);
            }
        });
    }
    if access.writes {
        marks::fill(marks, address, caller);
    }
}

unsafe extern "C" fn copy(to: usize, from: usize, len: usize) -> usize {
    check(from, len, Some(Usage::Copied));
    check(to, len, None);
    // SAFETY: the kernel's own call.
    unsafe { libc::memmove(memory::pointer(to), memory::pointer(from), len) }.addr()
}

unsafe extern "C" fn fill(to: usize, byte: c_int, len: usize) -> usize {
    check(to, len, None);
    // SAFETY: the kernel's own call.
    unsafe { libc::memset(memory::pointer(to), byte, len) }.addr()
}

unsafe extern "C" fn compare(first: usize, second: usize, len: usize) -> c_int {
    [first, second].into_iter().for_each(|address| check(address, len, Some(Usage::Computed)));
    // SAFETY: the kernel's own call.
    unsafe { libc::memcmp(memory::pointer(first), memory::pointer(second), len) }
}
