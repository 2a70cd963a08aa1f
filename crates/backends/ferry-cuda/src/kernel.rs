//! What is known about one kernel, from the variables that the compiler has put beside it.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferry_device::{DeviceError, Result};
use ferry_sys::unpoisoned;

use crate::driver::{DeviceAttribute, Function, FunctionAttribute, output};
use crate::geometry::{Bounds, Mode};
use crate::gpu::Gpu;

/// The shared memory that a kernel may have without asking for more.
pub const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

/// What the compiler has put beside a kernel.
pub enum Description {
    /// `KERNEL_kernel_environment`.
    Environment(Vec<u8>),
    /// Up to clang 17 there is only `KERNEL_exec_mode`.
    Mode(u8),
    /// A bare kernel has not even that.
    Nothing,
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

pub struct CudaKernel {
    pub function: Function,
    pub bounds: Bounds,
    pub reduction: Reduction,
    /// The dynamic shared memory that it has without asking for more.
    pub default_shared_limit: u32,
    /// The dynamic shared memory that the driver has granted.
    shared_limit: AtomicU32,
}

impl CudaKernel {
    /// The context must be current.
    pub fn describe(gpu: &Gpu, function: Function, description: Description) -> Result<Self> {
        let (mode, environment) = match description {
            Description::Environment(bytes) => (Mode::from_environment(bytes.get(2).copied().unwrap_or(0))?, bytes),
            Description::Mode(byte) => (Mode::from_variable(byte)?, Vec::new()),
            Description::Nothing => (Mode::Bare, Vec::new()),
        };
        // Numbers below one are unset.
        let [min_threads, max_threads, reduction_size, reduction_count] = [4, 8, 20, 24].map(|offset| {
            let number = i32::from_le_bytes(*environment.get(offset..)?.first_chunk()?);
            u32::try_from(number).ok().filter(|&number| number > 0)
        });
        let attribute = |attribute| {
            // SAFETY: the pointer is valid, and the function is loaded.
            output(|value| unsafe { gpu.driver.cuFuncGetAttribute(value, attribute, function) }).map(|it| it as u32)
        };
        let most = attribute(FunctionAttribute::MaxThreads)?.min(gpu.attribute(DeviceAttribute::MaxThreads)?);
        let bounds = Bounds {
            mode,
            min_threads: min_threads.unwrap_or(1),
            max_threads: max_threads.unwrap_or(most).min(most),
            max_blocks: gpu.attribute(DeviceAttribute::MaxGrid)?,
            warp: gpu.attribute(DeviceAttribute::WarpSize)?,
            shrinks_blocks: !environment.is_empty(),
        };
        let [size, count] = [reduction_size, reduction_count].map(|it| it.unwrap_or(0) as usize);
        let reduction = if environment.len() == SHORT_ENVIRONMENT {
            Reduction::PerTeam(size)
        } else {
            Reduction::Fixed(size * count)
        };
        let default_shared_limit =
            DEFAULT_SHARED_LIMIT.saturating_sub(attribute(FunctionAttribute::StaticSharedBytes)?);
        Ok(Self { function, bounds, reduction, default_shared_limit, shared_limit: default_shared_limit.into() })
    }

    /// The context must be current.
    #[inline]
    pub fn allow_shared(&self, gpu: &Gpu, bytes: u32) -> Result<()> {
        if bytes <= self.shared_limit.load(Relaxed) { Ok(()) } else { self.raise_shared_limit(gpu, bytes) }
    }

    #[cold]
    fn raise_shared_limit(&self, gpu: &Gpu, bytes: u32) -> Result<()> {
        // Two threads must not lower each other's limit.
        static RAISING: Mutex<()> = Mutex::new(());
        let _raising = unpoisoned(RAISING.lock());
        let bytes = bytes.max(self.shared_limit.load(Relaxed));
        let attribute = FunctionAttribute::MaxDynamicSharedBytes;
        // SAFETY: the function is loaded, and the driver checks the value.
        unsafe { gpu.driver.cuFuncSetAttribute(self.function, attribute, bytes as c_int) }.map_err(|failure| {
            let what = format!("the GPU cannot give it {bytes} bytes of dynamic shared memory: {failure}");
            DeviceError::with_help(what, "lower ompx_dyn_cgroup_mem or LIBOMPTARGET_SHARED_MEMORY_SIZE")
        })?;
        self.shared_limit.store(bytes, Relaxed);
        Ok(())
    }
}
