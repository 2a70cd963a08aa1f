//! One GPU as a [`Device`].

use std::any::Any;
use std::sync::Arc;

use ferry_device::{Device, DeviceAddr, DeviceInfo, HostMemory, Module, Queue, Result, Setup};
use ferry_model::{HostAddr, HostRange, Image, Vendor};

use crate::api::{self, Allocation, DeviceInfo as Info};
use crate::gpu::{ALIGNMENT, Gpu};
use crate::image;
use crate::module::LiboffloadModule;
use crate::queue::LiboffloadQueue;

const PACK_LIMIT: usize = 1 << 20;

pub struct LiboffloadDevice {
    gpu: Arc<Gpu>,
    info: DeviceInfo,
    ends_at_exit: bool,
}

impl LiboffloadDevice {
    /// `number` counts the vendor's GPUs. The parts of a partitioned one share its identifier.
    pub fn new(gpu: Gpu, number: usize, ends_at_exit: bool) -> Result<Self> {
        let product = gpu.api.text(gpu.handle, Info::ProductName).ok().filter(|name| !name.is_empty());
        let info = DeviceInfo {
            name: product.filter(|_| gpu.vendor == Vendor::Amd).unwrap_or_else(|| gpu.name.clone()),
            uid: format!("{}-{number}", gpu.api.text(gpu.handle, Info::Uid)?),
            memory: gpu.memory,
            alignment: ALIGNMENT,
            synchronous: false,
            pack_limit: PACK_LIMIT,
            reaches_host: gpu.reaches_host,
            zero_copy: false,
            watches_mappings: false,
        };
        Ok(Self { gpu: Arc::new(gpu), info, ends_at_exit })
    }
}

fn gpu_of(device: &dyn Device) -> Option<&Gpu> {
    (device as &dyn Any).downcast_ref::<LiboffloadDevice>().map(|device| &*device.gpu)
}

impl Device for LiboffloadDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        image::fit(&self.gpu, &self.info.name, image)
    }

    fn examine(&self, image: &Image<'_>) -> Result<()> {
        image::prepared(&self.gpu, image).map(drop)
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        Ok(Arc::new(LiboffloadModule::stage(Arc::clone(&self.gpu), image::prepared(&self.gpu, image)?, setup)))
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        self.gpu.allocate(len, align)
    }

    unsafe fn release(&self, address: DeviceAddr, _len: usize, _align: usize) {
        // SAFETY: the block is live, and nothing uses it any more.
        unsafe { self.gpu.release(address) }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(LiboffloadQueue::new(Arc::clone(&self.gpu))?))
    }

    /// liboffload queues a copy between GPUs on the source's side, so it cannot join the destination's queue.
    fn connect(&self, source: &dyn Device) -> bool {
        gpu_of(source).is_some_and(|source| source.handle == self.gpu.handle)
    }

    /// AMD's plugin lets every GPU reach each block. The others cannot be asked whether two GPUs are peers.
    unsafe fn fetch(&self, to: DeviceAddr, source: &dyn Device, from: DeviceAddr, len: usize) -> Result<bool> {
        let source = gpu_of(source).filter(|source| [source.vendor, self.gpu.vendor] == [Vendor::Amd; 2]);
        let Some(source) = source else { return Ok(false) };
        // SAFETY: both ranges are valid, and with no queue the copy has ended when the call returns.
        unsafe { self.gpu.api.olMemcpy(api::Queue::default(), to.0, self.gpu.handle, from.0, source.handle, len) }?;
        Ok(true)
    }

    fn allocate_host(&self, kind: HostMemory, len: usize) -> Result<HostAddr> {
        let kind = match kind {
            HostMemory::Pinned => Allocation::Host,
            HostMemory::Managed => Allocation::Managed,
        };
        self.gpu.allocate_in(kind, len).map(DeviceAddr::to_host)
    }

    unsafe fn release_host(&self, _kind: HostMemory, address: HostAddr, _len: usize) {
        // SAFETY: the block came from `allocate_host`, and nothing uses it any more.
        unsafe { self.gpu.release(DeviceAddr::from_host(address)) }
    }

    fn pin(&self, range: HostRange) -> Result<DeviceAddr> {
        Ok(self.gpu.api.pin(self.gpu.handle, range)?)
    }

    fn unpin(&self, address: HostAddr) -> Result<()> {
        Ok(self.gpu.api.unpin(self.gpu.handle, address)?)
    }

    fn ends_at_exit(&self) -> bool {
        self.ends_at_exit
    }

    fn is_gone(&self) -> bool {
        self.gpu.api.is_gone()
    }

    fn team_memory(&self) -> usize {
        self.gpu.limits.shared_bytes as usize
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let Gpu { api, handle, vendor, compute_units, ref name, .. } = *self.gpu;
        let mut details = Vec::from_iter((vendor == Vendor::Amd).then(|| ("architecture", name.clone())));
        details.push(("compute units", compute_units.to_string()));
        details.extend(api.text(handle, Info::DriverVersion).map(|version| ("driver", version)));
        details.push(("back end", format!("liboffload ({})", api.path.display())));
        details
    }
}
