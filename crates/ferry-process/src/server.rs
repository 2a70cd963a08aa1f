//! The library's entry point, for when the dynamic loader runs it as a program that serves devices.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_SERVER: AtomicBool = AtomicBool::new(false);

pub fn is_server() -> bool {
    IS_SERVER.load(Relaxed)
}

/// Defines `ferry_start`, which does what the x86-64 ABI asks of `_start`. A library's `build.rs` makes it the entry point.
#[macro_export]
macro_rules! entry_point {
    ($main:path) => {
        std::arch::global_asm!(
            ".text; .globl ferry_start; .hidden ferry_start; ferry_start:",
            ".cfi_startproc; .cfi_undefined rip",
            "xor ebp, ebp; mov r9, rdx; pop rsi; mov rdx, rsp",
            "and rsp, -16; push rax; push rsp",
            "xor r8d, r8d; xor ecx, ecx; lea rdi, [rip + {main}]",
            "call [rip + __libc_start_main@GOTPCREL]",
            "ud2; .cfi_endproc",
            main = sym $main,
        );
    };
}

pub unsafe extern "C" fn main(count: c_int, arguments: *const *const c_char) -> c_int {
    ferry_remote::block_heap();
    IS_SERVER.store(true, Relaxed);
    // SAFETY: the C library passes `count` C strings.
    let argument = |index| OsStr::from_bytes(unsafe { CStr::from_ptr(*arguments.add(index)) }.to_bytes()).to_owned();
    ferry_setup::serve(&(0..count as usize).map(argument).collect::<Vec<_>>())
}
