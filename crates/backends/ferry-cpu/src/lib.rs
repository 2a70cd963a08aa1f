//! CPU devices. Each has its own copy of the image and of the data, and starts kernels on the launching thread.
//! Their teams and threads are `ferry-teams`'.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("ferry's CPU devices need x86-64 Linux");

mod copy;
mod destructors;
mod duplicates;
mod heap;
mod image_file;
mod indirect;
mod kernel;
mod linker;
mod module;
mod queue;
mod rebind;

use std::any::Any;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use ferry_device::{
    Backend, Device, DeviceAddr, DeviceError, DeviceInfo, HostMemory, Launch, Module, Queue, Result, Setup,
};
use ferry_model::{HostAddr, Image, ImageFormat};
use ferry_sys::pages;
use ferry_teams::DeviceIcvs;
pub use image_file::ImageFile;

#[derive(Debug, Clone, Copy)]
pub struct CpuOptions {
    pub devices: usize,
    /// The threads that share one large copy. `None` takes as many as there are idle cores.
    pub copy_threads: Option<usize>,
    /// The most threads that the teams of one region have in all. `None` means one for each core.
    pub team_threads: Option<usize>,
    /// Map host data where it lies.
    pub zero_copy: bool,
    /// Where images are left as files, for tools that read symbols after the run. `None` keeps them in memory.
    pub image_folder: Option<&'static Path>,
    pub imports: Imports,
}

/// How a compiler's front end gives an image the threading runtime that it calls.
#[derive(Debug, Clone, Copy)]
pub struct Imports {
    /// The address for the import `name` on a device, if it is not the loader's to find. It may refuse the image.
    pub bind: fn(name: &[u8], device: u32, all_imports: &[&[u8]]) -> Binding,
    /// Called when an image has been loaded.
    pub loaded: fn(),
}

pub type Binding = Result<Option<usize>, String>;

/// Loads and calls the code of a front end whose compiler makes no device images.
pub trait Loader: Sync {
    /// As [`Device::stage`].
    fn stage(&self, image: &Image<'_>, setup: Setup, image_folder: Option<&Path>) -> Result<Arc<dyn Module>>;

    /// # Safety
    /// As for [`Queue::launch`].
    unsafe fn launch(&self, device: &DeviceIcvs, launch: Launch<'_>);
}

static LOADER: OnceLock<&'static dyn Loader> = OnceLock::new();

/// From now on, all images and kernels of this library's CPU devices are `loader`'s.
pub fn set_loader(loader: &'static dyn Loader) {
    LOADER.get_or_init(|| loader);
}

impl Default for CpuOptions {
    fn default() -> Self {
        let imports = Imports { bind: |_, _, _| Ok(None), loaded: || {} };
        Self { devices: 4, copy_threads: None, team_threads: None, zero_copy: false, image_folder: None, imports }
    }
}

pub struct CpuBackend(CpuOptions);

impl CpuBackend {
    pub fn new(options: CpuOptions) -> Self {
        ferry_device::cores::remember();
        Self(options)
    }
}

impl Backend for CpuBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        image.format == ImageFormat::X86_64
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        if self.0.devices == 0 {
            return Err(DeviceError::with_help("there are no CPU devices", "set FERRY_CPU_DEVICES to 1 or more"));
        }
        let memory = pages::physical_memory();
        let device = |index| -> Arc<dyn Device> {
            let info = DeviceInfo {
                name: "CPU".into(),
                uid: format!("CPU-{index}"),
                memory,
                alignment: 16,
                synchronous: true,
                pack_limit: 4096,
                reaches_host: true,
                zero_copy: self.0.zero_copy,
                watches_mappings: false,
            };
            Arc::new(CpuDevice {
                info,
                options: self.0,
                shared: Arc::new(Shared {
                    icvs: DeviceIcvs::new(self.0.team_threads.map(|threads| threads as u32)),
                    linker: linker::Linker::default(),
                    duplicates: duplicates::Duplicates::default(),
                }),
            })
        };
        Ok((0..self.0.devices).map(device).collect())
    }
}

struct CpuDevice {
    info: DeviceInfo,
    options: CpuOptions,
    shared: Arc<Shared>,
}

/// What a device's queues and modules have in common.
struct Shared {
    icvs: DeviceIcvs,
    linker: linker::Linker,
    duplicates: duplicates::Duplicates,
}

/// The alignment of pinned and managed memory, which on a CPU is ordinary memory.
const HOST_ALIGN: usize = 64;

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        match image.format {
            ImageFormat::X86_64 => Ok(0),
            format => Err(DeviceError::new(format!("a CPU device cannot run {format}"))),
        }
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        if let Some(loader) = LOADER.get() {
            return loader.stage(image, setup, self.options.image_folder);
        }
        Ok(Arc::new(module::CpuModule::stage(image.bytes, setup.number, &self.options, Arc::clone(&self.shared))?))
    }

    fn usable_memory(&self) -> usize {
        self.info.memory.min(ferry_sys::limits::memory())
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        let block = if len >= pages::HUGE { pages::map_staggered(len) } else { heap::allocate(len, align) };
        if block.is_null() { Err(DeviceError::OutOfMemory) } else { Ok(DeviceAddr::from_host(HostAddr::of(block))) }
    }

    unsafe fn release(&self, address: DeviceAddr, len: usize, _align: usize) {
        let block = queue::pointer(address);
        // SAFETY: the caller passes what `allocate` was given and returned.
        unsafe {
            match len >= pages::HUGE {
                true => pages::unmap_staggered(block, len),
                false => heap::release(block),
            }
        }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CpuQueue {
            copy_threads: self.options.copy_threads,
            device: Arc::clone(&self.shared),
            pointers: Vec::new(),
        }))
    }

    fn connect(&self, source: &dyn Device) -> bool {
        (source as &dyn Any).is::<Self>()
    }

    fn allocate_host(&self, _kind: HostMemory, len: usize) -> Result<HostAddr> {
        self.allocate(len, HOST_ALIGN).map(DeviceAddr::to_host)
    }

    unsafe fn release_host(&self, _kind: HostMemory, address: HostAddr, len: usize) {
        // SAFETY: the caller passes what `allocate_host` was given and returned.
        unsafe { self.release(DeviceAddr::from_host(address), len, HOST_ALIGN) }
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("cores", std::thread::available_parallelism().map_or(1, usize::from).to_string())]
    }
}
