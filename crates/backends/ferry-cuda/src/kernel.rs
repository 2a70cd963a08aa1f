//! One kernel of a loaded module, and the driver's limits for it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ferry_device::{DeviceError, Result};
use ferry_gpu::{Description, GpuKernel, Limits};
use ferry_sys::unpoisoned;

use crate::driver::{DeviceAttribute, Function, FunctionAttribute, output};
use crate::gpu::Gpu;
use crate::rpc::Server;

/// The shared memory that a kernel may have without asking for more.
pub const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;

pub struct CudaKernel {
    pub function: Function,
    pub described: GpuKernel,
    /// Its image's, if that calls the host.
    pub server: Option<Arc<Server>>,
    /// The dynamic shared memory that the driver has granted.
    shared_limit: AtomicU32,
}

impl CudaKernel {
    /// The context must be current.
    pub fn describe(
        gpu: &Gpu,
        function: Function,
        description: Description,
        server: Option<Arc<Server>>,
    ) -> Result<Self> {
        let attribute = |attribute| {
            // SAFETY: the pointer is valid, and the function is loaded.
            output(|value| unsafe { gpu.driver.cuFuncGetAttribute(value, attribute, function) }).map(|it| it as u32)
        };
        let limits = Limits {
            warp: gpu.attribute(DeviceAttribute::WarpSize)?,
            default_threads: 128,
            default_blocks: 3200,
            max_threads: attribute(FunctionAttribute::MaxThreads)?.min(gpu.attribute(DeviceAttribute::MaxThreads)?),
            max_blocks: gpu.attribute(DeviceAttribute::MaxGrid)?,
            shared_bytes: DEFAULT_SHARED_LIMIT.saturating_sub(attribute(FunctionAttribute::StaticSharedBytes)?),
        };
        Ok(Self {
            function,
            described: GpuKernel::new(description, limits)?,
            server,
            shared_limit: limits.shared_bytes.into(),
        })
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
