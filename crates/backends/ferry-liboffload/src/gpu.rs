//! One GPU: its facts and its memory. The device, its modules and its queues all share this.

use std::sync::Mutex;

use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_gpu::GpuOptions;
use ferry_gpu::Limits;
use ferry_model::Vendor;
use ferry_sys::unpoisoned;

use crate::api::{self, Allocation, Api, ApiResult, DeviceInfo, output};
use crate::hsa;

/// What all three drivers promise of every allocation.
pub const ALIGNMENT: usize = 64;

pub struct Gpu {
    pub api: &'static Api,
    pub handle: api::Device,
    /// What stands for the host in a copy.
    pub host: api::Device,
    pub vendor: Vendor,
    pub options: GpuOptions,
    /// For AMD, the architecture.
    pub name: String,
    pub memory: usize,
    pub compute_units: u32,
    pub limits: Limits,
    pub resident_warps: u64,
    pub clock_hertz: u64,
    pub reaches_host: bool,
    /// The address that liboffload gave, for each block that had to be padded.
    padded: Mutex<foldhash::HashMap<DeviceAddr, DeviceAddr>>,
}

impl Gpu {
    pub fn all(api: &'static Api, vendor: Vendor, options: GpuOptions) -> Result<Vec<Self>> {
        let devices = api.devices()?;
        let on = |platform| devices.iter().filter(move |(_, it)| *it == platform).map(|&(device, _)| device);
        let host = on(api::HOST).next().ok_or_else(|| DeviceError::new("liboffload has no host device"))?;
        let handles = Vec::from_iter(on(match vendor {
            Vendor::Nvidia => api::CUDA,
            Vendor::Amd => api::AMDGPU,
            Vendor::Intel => api::LEVEL_ZERO,
        }));
        let gpus = handles.into_iter().map(|handle| Self::new(api, [handle, host], vendor, options));
        let mut gpus = gpus.collect::<Result<Vec<_>>>()?;
        if vendor == Vendor::Amd && !gpus.is_empty() {
            let agents = hsa::agents()?;
            if agents.len() != gpus.len() {
                let (theirs, ours) = (agents.len(), gpus.len());
                return Err(DeviceError::new(format!(
                    "libhsa-runtime64.so.1 has {theirs} GPUs, and liboffload {ours}"
                )));
            }
            for (gpu, agent) in gpus.iter_mut().zip(agents) {
                (gpu.limits.warp, gpu.clock_hertz) = (agent.wavefront, agent.clock_hertz);
                gpu.resident_warps = u64::from(gpu.compute_units) * u64::from(agent.waves_per_unit);
                gpu.reaches_host = agent.reaches_host;
            }
        }
        Ok(gpus)
    }

    fn new(api: &'static Api, [handle, host]: [api::Device; 2], vendor: Vendor, options: GpuOptions) -> Result<Self> {
        let compute_units: u32 = api.info(handle, DeviceInfo::ComputeUnits)?;
        let max_threads: u32 = api.info(handle, DeviceInfo::MaxThreads)?;
        let max_grid = api.info::<[u32; 3]>(handle, DeviceInfo::MaxGrid).map_or(u32::MAX, |[x, ..]| x);
        // The defaults are those of LLVM's plugins. All but NVIDIA measure a grid in threads.
        let (warp, default_threads, default_blocks, max_blocks) = match vendor {
            Vendor::Nvidia => (32, 128, 3200, max_grid),
            Vendor::Amd | Vendor::Intel => (64, 256, 4 * compute_units, max_grid / max_threads.max(1)),
        };
        let shared_bytes = api.info::<u64>(handle, DeviceInfo::TeamMemory)? as u32;
        Ok(Self {
            api,
            handle,
            host,
            vendor,
            options,
            name: api.text(handle, DeviceInfo::Name)?,
            memory: api.info(handle, DeviceInfo::Memory)?,
            compute_units,
            limits: Limits { warp, default_threads, default_blocks, max_threads, max_blocks, shared_bytes },
            // liboffload does not tell. No multiprocessor of NVIDIA's holds more than 64.
            resident_warps: 64 * u64::from(compute_units),
            clock_hertz: 1_000_000_000,
            reaches_host: vendor == Vendor::Nvidia && options.assume_unified,
            padded: Mutex::default(),
        })
    }

    /// CUDA's plugin works on a program in whichever context is current. Making a queue sets the right one.
    pub fn enter(&self) -> ApiResult<()> {
        if self.vendor != Vendor::Nvidia {
            return Ok(());
        }
        // SAFETY: the pointer is valid, and nothing else sees the queue.
        unsafe { self.api.olDestroyQueue(output(|queue| self.api.olCreateQueue(self.handle, queue))?) }
    }

    pub fn allocate_in(&self, kind: Allocation, len: usize) -> Result<DeviceAddr> {
        // liboffload takes the length as a signed number.
        if len > isize::MAX as usize {
            return Err(DeviceError::OutOfMemory);
        }
        // SAFETY: the pointer is valid.
        output(|address| unsafe { self.api.olMemAlloc(self.handle, kind, len.max(1), address) })
            .map_err(api::Failure::of_allocation)
    }

    pub fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        // SAFETY: nothing has used the block.
        let free = |given| Ok(unsafe { self.api.olMemFree(given) }?);
        let given = ferry_gpu::with_room_to_align(len, align, |len| self.allocate_in(Allocation::Device, len), free)?;
        let address = DeviceAddr(given.0.next_multiple_of(align as u64));
        if address != given {
            unpoisoned(self.padded.lock()).insert(address, given);
        }
        Ok(address)
    }

    /// # Safety
    /// The block must be live, and nothing may use it any more.
    pub unsafe fn release(&self, address: DeviceAddr) {
        let given = unpoisoned(self.padded.lock()).remove(&address).unwrap_or(address);
        // SAFETY: liboffload gave this block, and nothing uses it. It fails only when the GPU is lost.
        let _ = unsafe { self.api.olMemFree(given) };
    }
}
