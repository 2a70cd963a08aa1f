//! What is known about one kernel, from the variables that the compiler has put beside it.

use std::ffi::{CStr, CString, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferry_device::{DeviceError, Result};

use crate::driver::{DeviceAttribute, Function, FunctionAttribute, output};
use crate::geometry::{Bounds, Mode};
use crate::gpu::{Gpu, locked};
use crate::module::CudaModule;

/// The shared memory that a kernel may have without asking for more.
const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

/// The start of `KERNEL_kernel_environment`. Numbers below one are unset.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct KernelEnvironment {
    state_machine_and_nesting: [u8; 2],
    mode: u8,
    min_threads: i32,
    max_threads: i32,
    teams: [i32; 2],
    reduction_size: i32,
    reduction_count: i32,
}

pub struct CudaKernel {
    pub function: Function,
    pub bounds: Bounds,
    /// The size of the buffer in which teams combine their reductions.
    pub reduction_bytes: usize,
    /// The dynamic shared memory that the driver has granted.
    shared_limit: AtomicU32,
}

impl CudaKernel {
    /// The context must be current.
    pub fn describe(gpu: &Gpu, module: &CudaModule, function: Function, name: &CStr) -> Result<Self> {
        let beside = |suffix: &str| CString::new([name.to_bytes(), suffix.as_bytes()].concat()).unwrap_or_default();
        // SAFETY: any bytes are a valid value.
        let described = unsafe { module.read::<KernelEnvironment>(&beside("_kernel_environment")) }?;
        let mode = match described {
            Some(environment) => Mode::from_environment(environment.mode),
            // Up to clang 17 there is only the mode, and a bare kernel has not even that.
            // SAFETY: any byte is a valid value.
            None => unsafe { module.read(&beside("_exec_mode")) }?.map_or(Ok(Mode::Bare), Mode::from_variable),
        }?;
        let environment = described.unwrap_or_default();
        let attribute = |attribute| {
            // SAFETY: the pointer is valid, and the function is loaded.
            output(|value| unsafe { gpu.driver.cuFuncGetAttribute(value, attribute, function) }).map(|it| it as u32)
        };
        let set = |number: i32| u32::try_from(number).ok().filter(|&number| number > 0);
        let most = attribute(FunctionAttribute::MaxThreads)?.min(gpu.attribute(DeviceAttribute::MaxThreads)?);
        let bounds = Bounds {
            mode,
            min_threads: set(environment.min_threads).unwrap_or(1),
            max_threads: set(environment.max_threads).unwrap_or(most).min(most),
            max_blocks: gpu.attribute(DeviceAttribute::MaxGrid)?,
            warp: gpu.attribute(DeviceAttribute::WarpSize)?,
            shrinks_blocks: described.is_some(),
        };
        let [size, count] = [environment.reduction_size, environment.reduction_count].map(|it| it.max(0) as usize);
        let shared_limit = DEFAULT_SHARED_LIMIT.saturating_sub(attribute(FunctionAttribute::StaticSharedBytes)?).into();
        Ok(Self { function, bounds, reduction_bytes: size * count, shared_limit })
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
        let _raising = locked(&RAISING);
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
