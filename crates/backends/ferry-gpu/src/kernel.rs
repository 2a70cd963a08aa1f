//! What is known about one kernel, from the variables that the compiler has put beside it.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};

use ferry_device::Result;

use crate::geometry::{Bounds, Limits, Mode};

/// What the compiler has put beside a kernel.
pub enum Description {
    /// `KERNEL_kernel_environment`.
    Environment(Vec<u8>),
    /// Up to clang 17 there is only `KERNEL_exec_mode`.
    Mode(u8),
    /// A bare kernel has not even that.
    Nothing,
}

impl Description {
    /// `read` gives the value of the image's variable with a name, if there is one.
    pub fn of(kernel: &CStr, read: impl Fn(&CStr) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        let beside = |suffix: &[u8]| read(&CString::new([kernel.to_bytes(), suffix].concat()).unwrap_or_default());
        Ok(match beside(b"_kernel_environment")? {
            Some(bytes) => Self::Environment(bytes),
            None => beside(b"_exec_mode")?.and_then(|it| it.first().copied()).map_or(Self::Nothing, Self::Mode),
        })
    }

    /// The bound that the compiler has put on a block.
    pub fn max_threads(&self) -> Option<u32> {
        if let Self::Environment(bytes) = self { positive(bytes, 8) } else { None }
    }
}

/// Numbers below one are unset.
fn positive(environment: &[u8], offset: usize) -> Option<u32> {
    let number = i32::from_le_bytes(*environment.get(offset..)?.first_chunk()?);
    u32::try_from(number).ok().filter(|&number| number > 0)
}

/// The length of a kernel environment since LLVM 23, which has dropped the number of a reduction's records.
const SHORT_ENVIRONMENT: usize = 40;

/// The buffer in which teams combine their reductions. Its kind also tells the layout of the launch environment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    /// Up to LLVM 22: this many bytes.
    Fixed(usize),
    /// Since LLVM 23: this many bytes for each team of a launch.
    PerTeam(usize),
}

pub struct GpuKernel {
    pub(crate) bounds: Bounds,
    pub(crate) reduction: Reduction,
}

impl GpuKernel {
    pub fn new(description: Description, limits: Limits) -> Result<Self> {
        let (mode, environment) = match description {
            Description::Environment(bytes) => (Mode::from_environment(bytes.get(2).copied().unwrap_or(0))?, bytes),
            Description::Mode(byte) => (Mode::from_variable(byte)?, Vec::new()),
            Description::Nothing => (Mode::Bare, Vec::new()),
        };
        let [min_threads, max_threads, reduction_size, reduction_count] =
            [4, 8, 20, 24].map(|offset| positive(&environment, offset));
        let bounds = Bounds {
            mode,
            min_threads: min_threads.unwrap_or(1),
            limits: Limits { max_threads: limits.max_threads.min(max_threads.unwrap_or(u32::MAX)), ..limits },
            shrinks_blocks: !environment.is_empty(),
        };
        let [size, count] = [reduction_size, reduction_count].map(|it| it.unwrap_or(0) as usize);
        let reduction = if environment.len() == SHORT_ENVIRONMENT {
            Reduction::PerTeam(size)
        } else {
            Reduction::Fixed(size * count)
        };
        Ok(Self { bounds, reduction })
    }
}
