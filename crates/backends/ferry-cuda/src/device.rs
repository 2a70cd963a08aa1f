//! One GPU as a [`Device`]. Each method that calls the driver first makes the GPU's context current.

use std::any::Any;
use std::ffi::{CStr, c_int};
use std::sync::{Arc, Mutex};

use ferry_device::{Device, DeviceAddr, DeviceInfo, HostMemory, Module, Queue, Result, Setup};
use ferry_gpu::bitcode::{self, Compiler};
use ferry_model::{HostAddr, HostRange, Image, ImageFormat, Vendor};
use ferry_sys::unpoisoned;

use crate::driver::{DeviceAttribute, MANAGED_GLOBAL, output};
use crate::failure::PEER_ACCESS_ALREADY_ENABLED;
use crate::gpu::{ALIGNMENT, Gpu};
use crate::module::{self, CudaModule};
use crate::queue::CudaQueue;
use crate::{image, transfer};

pub struct CudaDevice {
    gpu: Arc<Gpu>,
    info: DeviceInfo,
    /// The compute capability: 90 for 9.0.
    sm: u32,
    /// Whether this GPU can read each other one that has been asked about.
    peers: Mutex<foldhash::HashMap<c_int, bool>>,
    /// The mappings that were pinned when they were made.
    pinned_mappings: Mutex<foldhash::HashSet<HostAddr>>,
}

impl CudaDevice {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let (driver, mut name) = (gpu.driver, [0; 256]);
        // SAFETY: each pointer is valid, and the name's last byte stays zero.
        let (uuid, memory) = unsafe {
            driver.cuDeviceGetName(name.as_mut_ptr(), name.len() as c_int - 1, gpu.handle)?;
            let uuid = output(|uuid| driver.cuDeviceGetUuid_v2(uuid, gpu.handle))?;
            (uuid, output(|bytes| driver.cuDeviceTotalMem_v2(bytes, gpu.handle))?)
        };
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let info = DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            uid: format!("GPU-{}", [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")),
            memory,
            alignment: ALIGNMENT,
            synchronous: false,
            pack_limit: transfer::STAGE_LIMIT,
            reaches_host: gpu.options.assume_unified || gpu.attribute(DeviceAttribute::PageableMemoryAccess)? != 0,
            zero_copy: false,
            watches_mappings: gpu.options.pin_mapped,
        };
        let sm = 10 * gpu.attribute(DeviceAttribute::Major)? + gpu.attribute(DeviceAttribute::Minor)?;
        Ok(Self { gpu: Arc::new(gpu), info, sm, peers: Mutex::default(), pinned_mappings: Mutex::default() })
    }

    /// The PTX of an image that is bitcode.
    fn compiled(&self, image: &Image<'_>) -> Result<Option<Arc<[u8]>>> {
        if image.format != ImageFormat::Bitcode {
            return Ok(None);
        }
        let compiler = Compiler::find(self.gpu.options.llvm, Vendor::Nvidia)?;
        compiler.compile(image, &bitcode::ptx_architecture(self.sm)).map(Some)
    }

    fn enable_peer(&self, peer: &Gpu) -> Result<bool> {
        let Gpu { driver, handle, .. } = *self.gpu;
        // SAFETY: the pointer is valid.
        if output(|can| unsafe { driver.cuDeviceCanAccessPeer(can, handle, peer.handle) })? == 0 {
            return Ok(false);
        }
        let context = peer.enter()?;
        self.gpu.enter()?;
        // SAFETY: the peer's context is retained for ever.
        Ok(unsafe { driver.cuCtxEnablePeerAccess(context, 0) }
            .err()
            .is_none_or(|it| it.code == PEER_ACCESS_ALREADY_ENABLED))
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        if image.format == ImageFormat::Bitcode && image.vendor() == Some(Vendor::Nvidia) {
            return Compiler::find(self.gpu.options.llvm, Vendor::Nvidia).map(|_| bitcode::RANK);
        }
        image::fit(image, &self.info.name, self.sm, self.gpu.driver.version)
    }

    fn examine(&self, image: &Image<'_>) -> Result<()> {
        module::examine_rpc_client(
            self.compiled(image)?.as_deref().unwrap_or(image.bytes),
            self.gpu.options.has_rpc_callback,
        )
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        let compiled = self.compiled(image)?;
        let image = &compiled.as_deref().map_or(*image, Image::new);
        Ok(Arc::new(CudaModule::stage(Arc::clone(&self.gpu), image, setup)))
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        self.gpu.enter()?;
        self.gpu.allocate(len, align)
    }

    unsafe fn release(&self, address: DeviceAddr, _len: usize, _align: usize) {
        // SAFETY: the block is live, and nothing uses it any more.
        let _ = self.gpu.enter().map(|_| unsafe { self.gpu.release(address) });
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(Arc::clone(&self.gpu))?))
    }

    fn connect(&self, source: &dyn Device) -> bool {
        (source as &dyn Any).downcast_ref::<Self>().is_some_and(|Self { gpu: peer, .. }| {
            peer.handle == self.gpu.handle
                || *unpoisoned(self.peers.lock())
                    .entry(peer.handle)
                    .or_insert_with(|| self.enable_peer(peer).unwrap_or(false))
        })
    }

    fn allocate_host(&self, kind: HostMemory, len: usize) -> Result<HostAddr> {
        self.gpu.enter()?;
        Ok(match kind {
            HostMemory::Pinned => self.gpu.pins.allocate(len)?,
            HostMemory::Managed => {
                // SAFETY: the pointer is valid.
                let address =
                    output(|address| unsafe { self.gpu.driver.cuMemAllocManaged(address, len, MANAGED_GLOBAL) });
                address?.to_host()
            }
        })
    }

    unsafe fn release_host(&self, kind: HostMemory, address: HostAddr, _len: usize) {
        if self.gpu.enter().is_ok() {
            // SAFETY: the block came from `allocate_host` with this kind, and nothing uses it any more.
            unsafe {
                match kind {
                    HostMemory::Pinned => self.gpu.pins.release(address),
                    HostMemory::Managed => _ = self.gpu.driver.cuMemFree_v2(DeviceAddr::from_host(address)),
                }
            }
        }
    }

    fn pin(&self, range: HostRange) -> Result<DeviceAddr> {
        self.gpu.enter()?;
        self.gpu.pins.pin(range)?;
        // SAFETY: the pointer is valid.
        let address =
            output(|address| unsafe { self.gpu.driver.cuMemHostGetDevicePointer_v2(address, range.begin, 0) });
        Ok(address.inspect_err(|_| _ = self.gpu.pins.unpin(range.begin))?)
    }

    fn unpin(&self, address: HostAddr) -> Result<()> {
        self.gpu.enter()?;
        self.gpu.pins.unpin(address)
    }

    /// Memory that cannot be pinned, such as a constant array, is copied the ordinary way.
    fn mapped(&self, range: HostRange) {
        if self.gpu.enter().and_then(|_| self.gpu.pins.pin(range)).is_ok() {
            unpoisoned(self.pinned_mappings.lock()).insert(range.begin);
        }
    }

    fn unmapped(&self, range: HostRange) {
        if unpoisoned(self.pinned_mappings.lock()).remove(&range.begin) {
            let _ = self.unpin(range.begin);
        }
    }

    fn team_memory(&self) -> usize {
        crate::kernel::DEFAULT_SHARED_LIMIT as usize
    }

    fn ends_at_exit(&self) -> bool {
        !self.gpu.driver.outlives_program()
    }

    fn is_gone(&self) -> bool {
        self.gpu.is_gone()
    }

    fn trim(&self) {
        if self.gpu.is_started() && self.gpu.enter().is_ok() {
            let pipes = std::mem::take(&mut *unpoisoned(self.gpu.pipes.lock()));
            pipes.into_iter().for_each(|pipe| pipe.destroy(&self.gpu));
        }
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let multiprocessors = self.gpu.attribute(DeviceAttribute::Multiprocessors).unwrap_or_default();
        vec![
            ("architecture", format!("sm_{}", self.sm)),
            ("multiprocessors", multiprocessors.to_string()),
            ("driver", format!("CUDA {}", self.gpu.driver.version)),
            ("back end", "cuda".into()),
        ]
    }
}
