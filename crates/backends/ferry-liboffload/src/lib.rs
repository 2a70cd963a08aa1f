//! GPUs that LLVM's liboffload drives. The library is the user's own, and is loaded only for a GPU that needs it.
//!
//! liboffload allocates, copies, loads and launches, and serves the GPU C library. It knows nothing of OpenMP, so this
//! crate adds the device environment, the geometry, the launch environment and the reduction buffer, from `ferry-gpu`.

mod api;
mod callbacks;
mod device;
mod gpu;
mod hsa;
mod image;
mod library;
mod module;
mod names;
mod queue;
mod variables;

use std::sync::Arc;

use ferry_device::{Backend, Cause, Device, DeviceError, Result};
use ferry_gpu::GpuOptions;
use ferry_gpu::machine;
use ferry_model::{Image, Vendor};

use crate::api::Release;
pub use crate::callbacks::{RpcCallback, add_rpc_callback};

/// The GPUs of one vendor.
pub struct LiboffloadBackend {
    vendor: Vendor,
    options: GpuOptions,
}

impl LiboffloadBackend {
    pub fn new(vendor: Vendor, options: GpuOptions) -> Self {
        Self { vendor, options }
    }

    fn find_devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let (vendor, name) = (self.vendor, library::driver_name(self.vendor));
        let unless_present = |error| machine::unless_present(vendor, error);
        let driver = library::open(name).map_err(|why| {
            let name = name.to_string_lossy();
            let help = format!("install the {vendor} driver, or put the folder of its {name} in LD_LIBRARY_PATH");
            unless_present(DeviceError::with_help(format!("no {vendor} driver was found ({why})"), help))
        });
        // Starting liboffload starts every vendor's GPUs, so it is not done on the off chance. If there is a GPU, it
        // may have been linked with a driver that only it can find.
        if let Err(error) = &driver
            && error.cause() == Cause::Absent
        {
            return Err(error.clone());
        }
        let is_seen = || vendor == Vendor::Amd && driver.as_ref().is_ok_and(|&driver| hsa::sees_gpu(driver));
        let api =
            library::load(&self.options).map_err(|error| if is_seen() { error } else { unless_present(error) })?;
        if vendor == Vendor::Intel && api.release == Release::Llvm22 {
            let what = "the liboffload of LLVM 22 passes no arguments to a kernel on an Intel GPU";
            return Err(unless_present(DeviceError::with_help(what, "build with LLVM 23")));
        }
        let gpus = gpu::Gpu::all(api.start()?, vendor, self.options)?;
        if gpus.is_empty() {
            driver?;
            let what = format!("{} sees no {vendor} GPU", api.path.display());
            let help = "check that the job has asked for a GPU, and that LLVM was built with this vendor's plugin";
            return Err(unless_present(DeviceError::with_help(what, help)));
        }
        api.serve_callbacks(gpus[0].handle)?;
        let ends_at_exit = !driver.is_ok_and(|driver| library::outlives_program(vendor, driver));
        if ends_at_exit {
            api.end_at_exit();
        }
        let device = |(number, gpu)| Ok(Arc::new(device::LiboffloadDevice::new(gpu, number, ends_at_exit)?) as _);
        gpus.into_iter().enumerate().map(device).collect()
    }
}

impl Backend for LiboffloadBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        image.vendor() == self.vendor()
    }

    fn vendor(&self) -> Option<Vendor> {
        Some(self.vendor)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        ferry_sys::float::keeping_flags(|| self.find_devices())
    }
}
