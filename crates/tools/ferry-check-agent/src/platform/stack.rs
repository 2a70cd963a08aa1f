//! Runs code on a thread's stack for handlers, which is never guarded and always large.

use std::ffi::c_void;

use super::memory::address_of;
use super::thread::Thread;

/// An unwinder gets from the new stack to the old one. A `top` of zero keeps the stack.
#[unsafe(naked)]
pub extern "C" fn switch(job: *mut c_void, run: extern "C" fn(*mut c_void), top: usize) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "test rdx, rdx",
        "cmovnz rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// The length of the code of [`switch`].
pub const SWITCH_LEN: usize = 15;

pub fn on_handler_stack<T>(body: impl FnOnce() -> T) -> T {
    extern "C" fn run(job: *mut c_void) {
        // SAFETY: the job is the one below, which outlives the call.
        unsafe { (*job.cast::<&mut dyn FnMut()>())() }
    }
    let (mut body, mut result) = (Some(body), None);
    let mut job: &mut dyn FnMut() = &mut || result = body.take().map(|body| body());
    let stack = Thread::current().handler_stack.get();
    let top = if stack.holds(address_of(&raw const job)) { 0 } else { stack.end };
    switch((&raw mut job).cast(), run, top);
    result.expect("the job has run")
}
