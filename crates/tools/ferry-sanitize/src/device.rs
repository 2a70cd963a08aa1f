//! A CPU device under a sanitizer.

use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;

use ferry_device::{Backend, Device, DeviceAddr, DeviceInfo, HostMemory, Kernel, Module, Queue, Result, Setup, Symbol};
use ferry_model::{HostAddr, HostRange, Image};
use ferry_sys::sanitizer::{Sanitizer, ignoring_accesses};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};

use crate::overruns::margins;
use crate::queue::SanitizedQueue;
use crate::races::blocks::{self, Shape};
use crate::races::mute;
use crate::{construct, deliver};

/// That of pinned and managed memory.
const HOST_ALIGNMENT: usize = 64;

pub struct SanitizedBackend {
    pub cpu: Box<dyn Backend>,
    pub sanitizer: Sanitizer,
    pub caller: fn() -> HostAddr,
}

impl Backend for SanitizedBackend {
    fn claims(&self, image: &Image<'_>) -> bool {
        self.cpu.claims(image)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let wrap = |(index, cpu): (usize, Arc<dyn Device>)| -> Arc<dyn Device> {
            // Each mapping gets an allocation of its own, and is announced before anything is copied.
            let info = DeviceInfo { pack_limit: 0, watches_mappings: !cpu.info().zero_copy, ..cpu.info().clone() };
            Arc::new(SanitizedDevice { cpu, info, index, sanitizer: self.sanitizer, caller: self.caller })
        };
        Ok(self.cpu.devices()?.into_iter().enumerate().map(wrap).collect())
    }
}

struct SanitizedDevice {
    cpu: Arc<dyn Device>,
    info: DeviceInfo,
    index: usize,
    sanitizer: Sanitizer,
    caller: fn() -> HostAddr,
}

impl Device for SanitizedDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, image: &Image<'_>) -> Result<u32> {
        self.cpu.fit(image)
    }

    fn stage(&self, image: &Image<'_>, setup: Setup) -> Result<Arc<dyn Module>> {
        if self.info.zero_copy && self.sanitizer == Sanitizer::Address {
            deliver::note_zero_copy();
        }
        let is_instrumented = ElfFile64::<LittleEndian>::parse(image.bytes)
            .is_ok_and(|elf| elf.dynamic_symbols().any(|symbol| symbol.name() == Ok(self.sanitizer.constructor())));
        Ok(Arc::new(SanitizedModule { cpu: self.cpu.stage(image, setup)?, sanitizer: self.sanitizer, is_instrumented }))
    }

    fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        let start = match self.sanitizer {
            Sanitizer::Thread => blocks::allocate(Shape { len, align }, (self.caller)()),
            Sanitizer::Address => margins::allocate(len, align, 0, 0),
        };
        Ok(DeviceAddr(start? as u64))
    }

    fn allocate_for(&self, host: HostRange, len: usize, align: usize) -> Result<DeviceAddr> {
        let start = match self.sanitizer {
            Sanitizer::Thread => blocks::allocate_for(self.index, host, Shape { len, align }, (self.caller)()),
            // The mapping lies at the block's end, behind any padding that its alignment needs.
            Sanitizer::Address => margins::allocate(len, align, len - host.len(), construct::offset_in_array(host)),
        };
        Ok(DeviceAddr(start? as u64))
    }

    unsafe fn release(&self, address: DeviceAddr, _len: usize, _align: usize) {
        match self.sanitizer {
            Sanitizer::Thread => blocks::release(address.0 as usize),
            // SAFETY: the allocation is live, and unused.
            Sanitizer::Address => unsafe { margins::release(address.0 as usize) },
        }
    }

    fn allocate_host(&self, _kind: HostMemory, len: usize) -> Result<HostAddr> {
        self.allocate(len, HOST_ALIGNMENT).map(DeviceAddr::to_host)
    }

    unsafe fn release_host(&self, _kind: HostMemory, address: HostAddr, len: usize) {
        // SAFETY: the allocation is live, and unused.
        unsafe { self.release(DeviceAddr::from_host(address), len, HOST_ALIGNMENT) }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(SanitizedQueue { cpu: self.cpu.queue()?, sanitizer: self.sanitizer, caller: self.caller }))
    }

    fn allows_pool(&self) -> bool {
        false
    }

    fn connect(&self, source: &dyn Device) -> bool {
        (source as &dyn Any).is::<Self>()
    }
}

/// The first thread to use a device loads its images for all, so what their constructors write is hidden.
struct SanitizedModule {
    cpu: Arc<dyn Module>,
    sanitizer: Sanitizer,
    is_instrumented: bool,
}

impl Module for SanitizedModule {
    fn open(&self) -> Result<()> {
        deliver::note_device_in_use(self.sanitizer);
        if self.sanitizer == Sanitizer::Thread {
            mute::start();
        }
        ignoring_accesses(|| self.cpu.open())
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        // AddressSanitizer's margin counts towards a symbol's size.
        let has_margins = self.is_instrumented && self.sanitizer == Sanitizer::Address;
        Ok(self.cpu.variable(name)?.map(|symbol| Symbol { size: symbol.size.filter(|_| !has_margins), ..symbol }))
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        let kernel = self.cpu.kernel(name)?;
        if kernel.is_some() && !self.is_instrumented {
            deliver::note_plain_kernels(self.sanitizer);
        }
        Ok(kernel)
    }

    fn share(&self, name: &CStr, first: DeviceAddr) -> Result<()> {
        self.cpu.share(name, first)
    }

    fn start(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        ignoring_accesses(|| self.cpu.start(queue, indirect))
    }

    fn stop(&self, queue: &mut dyn Queue) -> Result<()> {
        self.cpu.stop(queue)
    }
}
