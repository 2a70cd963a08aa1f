//! A call that may fail on a real GPU returns a code. One that is plainly wrong ends the process, since its caller
//! might ignore a code.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::time::Duration;

pub type Result<T> = std::result::Result<T, Stop>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Error(c_int),
    /// A kernel is sleeping.
    Pause(Duration),
}

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(#[allow(dead_code, reason = "some only happen on demand")] pub const $name: Stop = Stop::Error($code);)*

        /// The name and the text of a code.
        pub fn describe(code: c_int) -> Option<[&'static CStr; 2]> {
            let name = |name: &'static str| CStr::from_bytes_with_nul(name.as_bytes()).ok();
            match code {
                $($code => Some([name(concat!("CUDA_ERROR_", stringify!($name), "\0"))?, $text]),)*
                _ => None,
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"driver shutting down";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    PEER_ACCESS_UNSUPPORTED = 217, c"peer access is not supported between these two devices";
    UNSUPPORTED_PTX_VERSION = 222, c"the provided PTX was compiled with an unsupported toolchain";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_TIMEOUT = 702, c"the launch timed out and was terminated";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"part or all of the requested memory range is already mapped";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    INVALID_PC = 718, c"invalid program counter";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    UNKNOWN = 999, c"unknown error";
}

/// Every call of a child of `fork` fails as not initialised.
#[doc(alias = "CUDA_ERROR_NOT_INITIALIZED")]
pub const AFTER_FORK: c_int = 3;
#[doc(alias = "CUDA_ERROR_DEINITIALIZED")]
pub const AFTER_EXIT: c_int = 4;
const MISUSE_STATUS: c_int = 99;

thread_local! {
    pub static CALL: Cell<&'static str> = const { Cell::new("") };
}

pub fn end(why: std::fmt::Arguments<'_>) -> ! {
    eprintln!("stand-in driver: {}: {why}", CALL.get());
    // SAFETY: it takes no pointer. Exit handlers must not run, since they would call the driver, which is locked.
    unsafe { libc::_exit(MISUSE_STATUS) }
}

macro_rules! misuse {
    ($($why:tt)*) => { $crate::error::end(format_args!($($why)*)) };
}
pub(crate) use misuse;
