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
use ferry_gpu::{GpuOptions, machine};
use ferry_model::{Image, Vendor};

pub struct CudaBackend(GpuOptions);

impl CudaBackend {
    pub fn new(options: GpuOptions) -> Self {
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
