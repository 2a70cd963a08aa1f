//! NVIDIA devices. The driver is loaded at run time, and only for a program that carries an NVIDIA image.
//!
//! A device uses its GPU's primary context, which the program's own CUDA calls share. A queue is a stream. In steady
//! state a small `target` construct is five driver calls: set the context, upload, launch, download, synchronise.

mod device;
mod driver;
mod failure;
mod gpu;
mod image;
mod kernel;
mod module;
mod pins;
mod queue;
mod rpc;
mod transfer;

use std::sync::Arc;

use ferry_device::{Backend, Device, DeviceError, Result};
pub use ferry_gpu::GeometryOptions;
use ferry_gpu::{Llvm, machine};
use ferry_model::{Image, Vendor};

#[derive(Debug, Clone, Copy, Default)]
pub struct CudaOptions {
    /// What compiles bitcode.
    pub llvm: Llvm,
    pub geometry: GeometryOptions,
    /// The least dynamic shared memory of every kernel.
    pub shared_bytes: u32,
    /// The stack of each device thread, and the heap of device `malloc`. `None` leaves them to the driver.
    pub stack_bytes: Option<usize>,
    pub heap_bytes: Option<usize>,
    /// The debug flags of the device runtime that is linked into the image.
    pub debug_kind: u32,
    /// Pin host buffers for as long as they are mapped.
    pub pin_mapped: bool,
    /// Grant `requires unified_shared_memory` on a GPU that reaches only managed and pinned memory.
    pub assume_unified: bool,
    /// The threads that share one large copy. `None` takes as many as there are idle cores.
    pub copy_threads: Option<usize>,
    /// The program adds calls of its own to LLVM's RPC server, as Flang's do. Only `Device::examine` reads this.
    pub has_rpc_callback: bool,
}

pub struct CudaBackend(CudaOptions);

impl CudaBackend {
    pub fn new(options: CudaOptions) -> Self {
        ferry_device::cores::remember();
        Self(options)
    }
}

impl Backend for CudaBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        image.vendor() == self.vendor()
    }

    fn vendor(&self) -> Option<Vendor> {
        Some(Vendor::Nvidia)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let driver = driver::Driver::load()?;
        // SAFETY: the pointer is valid.
        let count = driver::output(|count| unsafe { driver.cuDeviceGetCount(count) })?;
        if count == 0 {
            let error = DeviceError::with_help("the NVIDIA driver sees no GPU", failure::NO_GPU_HELP);
            return Err(machine::unless_present(Vendor::Nvidia, error));
        }
        let pins = Arc::new(pins::Pins::new(driver));
        let device = |ordinal| device::CudaDevice::new(gpu::Gpu::new(driver, ordinal, self.0, Arc::clone(&pins))?);
        (0..count).map(|ordinal| Ok(Arc::new(device(ordinal)?) as _)).collect()
    }
}
