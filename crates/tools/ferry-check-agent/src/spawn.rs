//! Stands in front of `pthread_create`, so that each new thread is adopted before it runs the program's code.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use crate::platform::memory;
use crate::{adopt, guards, heap, is_active};

type Routine = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

#[repr(C)]
struct Start(Routine, *mut c_void);

extern "C" fn begin_thread(start: Box<Start>) -> Start {
    if is_active() {
        adopt();
    }
    *start
}

/// Runs the routine two pages down the stack, away from the thread's control block, which is never guarded. It is
/// written out so that an unwinding thread meets no Rust frame.
#[unsafe(naked)]
unsafe extern "C" fn run_thread(request: *mut c_void) -> *mut c_void {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "sub rsp, 8200",
        ".cfi_adjust_cfa_offset 8200",
        "call {}",
        "mov rdi, rdx",
        "call rax",
        "add rsp, 8200",
        ".cfi_adjust_cfa_offset -8200",
        "ret",
        ".cfi_endproc",
        sym begin_thread,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    id: *mut c_void,
    settings: *const c_void,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    guards::HAS_THREADS.fetch_or(!memory::is_in_file(routine as usize, "libomptarget"), Relaxed);
    // SAFETY: the program's own call, with a routine in front of its own.
    unsafe {
        let Some(create) =
            heap::hidden!(c"pthread_create": fn(*mut c_void, *const c_void, Routine, *mut c_void) -> c_int)
        else {
            return libc::EAGAIN;
        };
        if !is_active() {
            return create(id, settings, routine, argument);
        }
        let request = Box::into_raw(Box::new(Start(routine, argument)));
        let status = create(id, settings, run_thread, request.cast());
        if status != 0 {
            drop(Box::from_raw(request));
        }
        status
    }
}
