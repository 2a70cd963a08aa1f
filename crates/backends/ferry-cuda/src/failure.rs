//! What the driver's error codes mean to an OpenMP programmer.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::fmt;

pub const UPDATE_HELP: &str = "update the NVIDIA driver";
pub const NO_GPU_HELP: &str = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and that the job has asked for a GPU";

// The driver's codes, each named as in `cuda.h` after `CUDA_ERROR_`.
pub const INVALID_VALUE: c_int = 1;
pub const OUT_OF_MEMORY: c_int = 2;
pub const NOT_INITIALIZED: c_int = 3;
pub const DEINITIALIZED: c_int = 4;
pub const STUB_LIBRARY: c_int = 34;
const DEVICE_UNAVAILABLE: c_int = 46;
pub const NO_DEVICE: c_int = 100;
const NO_BINARY_FOR_GPU: c_int = 209;
const JIT_COMPILER_NOT_FOUND: c_int = 221;
const UNSUPPORTED_PTX_VERSION: c_int = 222;
const JIT_COMPILATION_DISABLED: c_int = 223;
pub const NOT_FOUND: c_int = 500;
const ILLEGAL_ADDRESS: c_int = 700;
const LAUNCH_OUT_OF_RESOURCES: c_int = 701;
const LAUNCH_TIMEOUT: c_int = 702;
pub const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
const CONTEXT_IS_DESTROYED: c_int = 709;
const ASSERT: c_int = 710;
const HARDWARE_STACK_ERROR: c_int = 714;
const ILLEGAL_INSTRUCTION: c_int = 715;
const MISALIGNED_ADDRESS: c_int = 716;
const INVALID_ADDRESS_SPACE: c_int = 717;
const INVALID_PC: c_int = 718;
const LAUNCH_FAILED: c_int = 719;
const SYSTEM_NOT_READY: c_int = 802;
const SYSTEM_DRIVER_MISMATCH: c_int = 803;
const COMPAT_NOT_SUPPORTED_ON_DEVICE: c_int = 804;

pub type DriverResult<T> = Result<T, Failure>;

#[derive(Debug, Clone, Copy)]
pub struct Failure {
    pub call: &'static str,
    pub code: c_int,
}

impl Failure {
    pub fn help(self) -> Option<&'static str> {
        Some(match self.code {
            NOT_INITIALIZED => {
                "a child of `fork` cannot use its parent's GPU; offload only after the fork, or call `exec`"
            }
            DEINITIALIZED => "the driver has shut down at exit; offload once before this destructor's object is made",
            STUB_LIBRARY => "libcuda.so.1 is the toolkit's stub; take its `stubs` folder out of LD_LIBRARY_PATH",
            DEVICE_UNAVAILABLE => "the GPU is in exclusive mode, and another process has it",
            NO_DEVICE => NO_GPU_HELP,
            NO_BINARY_FOR_GPU => "code for an architecture such as sm_120a runs on no other; build for this GPU's own",
            JIT_COMPILER_NOT_FOUND | JIT_COMPILATION_DISABLED => {
                "this driver cannot compile PTX; build a cubin for this GPU"
            }
            UNSUPPORTED_PTX_VERSION => "update the NVIDIA driver, or build with an older CUDA toolkit",
            ILLEGAL_ADDRESS | INVALID_ADDRESS_SPACE => {
                "the kernel may have used a pointer that is not mapped, or gone past a section; \
                 `ferry check` on a build for CPU devices names the line. If it recurses or calls through pointers, \
                 it may have overflowed its stack; raise LIBOMPTARGET_STACK_SIZE"
            }
            LAUNCH_OUT_OF_RESOURCES => "ask for fewer threads with `thread_limit`, or for less shared memory",
            LAUNCH_TIMEOUT => "this GPU also drives a display, which limits a kernel's time; split the kernel",
            CONTEXT_IS_DESTROYED => "the GPU has been reset; offload before that",
            ASSERT | ILLEGAL_INSTRUCTION | LAUNCH_FAILED => {
                "an `assert`, an `abort` or unreachable code may have stopped the kernel; \
                 if it has overflowed its stack, raise LIBOMPTARGET_STACK_SIZE"
            }
            HARDWARE_STACK_ERROR | INVALID_PC => {
                "the kernel may have called through a wrong pointer; \
                 if it has overflowed its stack, raise LIBOMPTARGET_STACK_SIZE"
            }
            MISALIGNED_ADDRESS => "the kernel used a pointer that is not aligned for its type",
            SYSTEM_NOT_READY => "on a machine with NVSwitch, check that NVIDIA's fabric manager is running",
            SYSTEM_DRIVER_MISMATCH => "the driver's library and its kernel module differ; reboot after a driver update",
            COMPAT_NOT_SUPPORTED_ON_DEVICE => {
                "this GPU cannot use CUDA's `compat` libraries; take them out of the library path"
            }
            _ => return None,
        })
    }
}

/// A CUDA release, as the driver counts them: 12060 is 12.6.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}
