//! Back ends, their devices, and the modules that those load.

use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;

use ferry_model::{HostAddr, HostRange, Image, Requires, Vendor};

use crate::{Cause, DeviceAddr, DeviceError, DeviceNum, Kernel, Queue, Result};

/// One kind of device.
pub trait Backend: Send + Sync {
    /// Whether `image` is meant for this kind. It must not load a driver.
    fn claims(&self, image: &Image<'_>) -> bool;

    /// Whose GPUs its devices are.
    fn vendor(&self) -> Option<Vendor> {
        None
    }

    /// Lists the devices without starting them. It is called with no lock held, so threads may race to it.
    fn devices(&self) -> Result<Vec<Arc<dyn Device>>>;
}

/// What a device is, and how the core should treat it.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    pub name: String,
    /// Distinct from every other device's.
    pub uid: String,
    pub memory: usize,
    /// The least alignment of mapped data.
    pub alignment: usize,
    /// Whether a queue has finished its work by the time that a call to it returns.
    pub synchronous: bool,
    /// The mappings up to this size that one `target` creates share one block.
    pub pack_limit: usize,
    /// Whether kernels can use any host address.
    pub reaches_host: bool,
    /// Whether host data is mapped where it lies, and not copied. It needs `synchronous` and `reaches_host`.
    pub zero_copy: bool,
    /// Whether [`Device::mapped`] and [`Device::unmapped`] are to be called.
    pub watches_mappings: bool,
}

impl DeviceInfo {
    /// Fails if the device lacks something that a program `requires`.
    pub fn meets(&self, requires: Requires) -> Result<()> {
        if requires.contains(Requires::UNIFIED_SHARED_MEMORY) && !self.reaches_host {
            let what =
                format!("the program requires unified_shared_memory, and {} cannot reach host memory", self.name);
            let error = DeviceError::with_help(what, "drop the `requires` directive, and map the data");
            return Err(error.caused_by(Cause::Unsupported));
        }
        Ok(())
    }
}

/// Memory that the host and the device can both use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HostMemory {
    /// It stays on the host, and is never paged out.
    Pinned,
    /// It moves to whoever uses it.
    Managed,
}

/// What a module must know about its place in the program.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub number: DeviceNum,
    pub device_count: usize,
}

pub trait Device: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// How well `image` suits this device, higher being better, or why it cannot run here.
    fn fit(&self, image: &Image<'_>) -> Result<u32>;

    /// Fails if loading an image that fits is bound to. It may read the whole image, and so is not part of `fit`.
    fn examine(&self, _image: &Image<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes a copy of `image`. It runs under the registry's lock, so it must not enter the dynamic loader.
    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>>;

    /// `align` is a power of two, at most 4096.
    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr>;

    /// As [`allocate`](Self::allocate), for a block that is not pooled and ends with the copy of `host`.
    fn allocate_for(&self, _host: HostRange, len: usize, align: usize) -> Result<DeviceAddr> {
        self.allocate(len, align)
    }

    /// # Safety
    /// The arguments must be those of a live allocation that nothing uses any more.
    unsafe fn release(&self, address: DeviceAddr, len: usize, align: usize);

    fn queue(&self) -> Result<Box<dyn Queue>>;

    /// Prepares to read the memory of `source` directly, and says whether that is possible.
    fn connect(&self, source: &dyn Device) -> bool;

    /// Copies from a device that [`connect`](Self::connect) refused, and waits for that. It returns `false`, having done
    /// nothing, if the only way leads through the host.
    ///
    /// # Safety
    /// Both ranges must be valid.
    unsafe fn fetch(&self, _to: DeviceAddr, _source: &dyn Device, _from: DeviceAddr, _len: usize) -> Result<bool> {
        Ok(false)
    }

    fn allocate_host(&self, kind: HostMemory, _len: usize) -> Result<HostAddr> {
        Err(DeviceError::new(format!("{} has no {kind:?} memory", self.info().name)))
    }

    /// # Safety
    /// The arguments must be those of a live allocation that nothing uses any more.
    unsafe fn release_host(&self, _kind: HostMemory, _address: HostAddr, _len: usize) {}

    /// Keeps host memory from being paged out, and returns the address that the device knows it by.
    fn pin(&self, range: HostRange) -> Result<DeviceAddr> {
        Ok(DeviceAddr::from_host(range.begin))
    }

    fn unpin(&self, _address: HostAddr) -> Result<()> {
        Ok(())
    }

    /// A mapping for `range` was made, and nothing has been copied yet.
    fn mapped(&self, _range: HostRange) {}

    /// The mapping for `range` is gone, and every copy has finished.
    fn unmapped(&self, _range: HostRange) {}

    /// Whether the driver shuts down in an exit handler, which it has registered by the time the device is started.
    fn ends_at_exit(&self) -> bool {
        false
    }

    /// Whether this process can never use the device again, since its driver has shut down or belongs to a parent.
    fn is_gone(&self) -> bool {
        false
    }

    /// Whether waiting for a queue costs so little that no construct should be shaped to save a wait.
    fn waits_cheaply(&self) -> bool {
        false
    }

    /// As much of its memory as the process's limits allow at the moment.
    fn usable_memory(&self) -> usize {
        self.info().memory
    }

    /// Whether its memory may be used again without being released first.
    fn allows_pool(&self) -> bool {
        true
    }

    /// Gives back whatever is cached.
    fn trim(&self) {}

    /// The most bytes that one team can have of fast memory of its own.
    fn team_memory(&self) -> usize {
        0
    }

    /// The number of processors, if they are not the host's.
    fn processors(&self) -> Option<u32> {
        None
    }

    /// Facts for `ferry devices`, as label and value.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// A variable of a module.
#[derive(Debug, Clone, Copy)]
pub struct Symbol {
    pub address: DeviceAddr,
    /// `None` if the image does not say.
    pub size: Option<usize>,
}

/// One device's copy of an image. Dropping it unloads it.
pub trait Module: Send + Sync {
    /// Loads the image. Several threads may call this at once; each returns when the module is ready for lookups.
    fn open(&self) -> Result<()>;

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>>;

    /// The result is valid for as long as the module lives.
    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>>;

    /// The variable `name` is one on the host with another image's, whose device copy is at `first`. It is called before
    /// [`start`](Self::start).
    fn share(&self, _name: &CStr, _first: DeviceAddr) -> Result<()> {
        Ok(())
    }

    /// Runs the constructors that `open` has not run. `indirect` pairs host functions, and the slots of host vtables, with
    /// their device versions.
    fn start(&self, _queue: &mut dyn Queue, _indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        Ok(())
    }

    /// Runs the destructors that dropping the module does not run.
    fn stop(&self, _queue: &mut dyn Queue) -> Result<()> {
        Ok(())
    }
}
