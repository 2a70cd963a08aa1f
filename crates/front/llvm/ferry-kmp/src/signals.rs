//! The C library's calls that behave otherwise on a thread with blocked signals, as a kernel gets them.

use std::ffi::{c_char, c_int};

use ferry_teams::with_programs_signals;

macro_rules! unblocked {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the kernel's own call.
            with_programs_signals(|| unsafe { libc::$name($($argument),*) })
        }
    )*};
}

unblocked! {
    raise(signal: c_int) -> c_int;
    system(command: *const c_char) -> c_int;
    popen(command: *const c_char, mode: *const c_char) -> *mut libc::FILE;
}
