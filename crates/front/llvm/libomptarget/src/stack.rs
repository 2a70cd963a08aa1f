//! The calling thread's stack: its frames and its limit.

use std::ffi::{c_int, c_void};

use ferry_abi::HostAddr;

/// Shows `is_last` the unwinder's frames of this thread, innermost first, until it says yes.
pub fn walk(mut is_last: &mut dyn FnMut(*mut c_void) -> bool) {
    unsafe extern "C" {
        fn _Unwind_Backtrace(
            visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
            data: *mut c_void,
        ) -> c_int;
    }
    unsafe extern "C" fn visit(frame: *mut c_void, is_last: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes the argument that it was given.
        unsafe { (*is_last.cast::<&mut dyn FnMut(*mut c_void) -> bool>())(frame).into() }
    }
    // SAFETY: the unwinder only reads the stack.
    unsafe { _Unwind_Backtrace(visit, (&raw mut is_last).cast()) };
}

/// The lowest address of this thread's stack. Without a limit on its size, a gibibyte is allowed.
#[cold]
pub fn floor() -> HostAddr {
    thread_local!(static FLOOR: std::cell::OnceCell<HostAddr> = const { std::cell::OnceCell::new() });
    // SAFETY: the attributes are read only once they have been filled.
    let ask = || unsafe {
        let (mut attributes, mut floor, mut len) = (std::mem::zeroed(), std::ptr::null_mut(), 0);
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut floor, &mut len);
            libc::pthread_attr_destroy(&mut attributes);
        }
        HostAddr::of(floor) + len.saturating_sub(1 << 30)
    };
    FLOOR.with(|floor| *floor.get_or_init(ask))
}
