//! One GPU's copy of an image, and what the device runtime inside it expects of the host.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_device::{DeviceAddr, Kernel, Launch, Module, Queue, Result, Setup, Symbol};
use ferry_gpu::{Description, DeviceEnvironment, FunctionArray, GpuKernel, indirect_table, upload};
use ferry_model::{HostAddr, Vendor};
use ferry_sys::unpoisoned;

use crate::api::{self, ApiResult, NOT_FOUND, SymbolInfo, SymbolKind, output};
use crate::gpu::{ALIGNMENT, Gpu};
use crate::names;

/// The address and the size of the memory from which `malloc` takes on an AMD GPU, in older device runtimes.
const HEAP: &CStr = c"__omp_rtl_device_memory_pool";
const DEFAULT_HEAP_BYTES: usize = 512 << 20;

pub struct LiboffloadKernel {
    pub symbol: api::Symbol,
    pub described: GpuKernel,
}

pub struct LiboffloadModule {
    gpu: Arc<Gpu>,
    setup: Setup,
    image: Vec<u8>,
    program: OnceLock<api::Program>,
    /// A [`Kernel`] is the address of one of these.
    kernels: Mutex<foldhash::HashMap<CString, Box<LiboffloadKernel>>>,
    /// The device memory that the image points to.
    blocks: Mutex<Vec<DeviceAddr>>,
}

impl LiboffloadModule {
    pub fn stage(gpu: Arc<Gpu>, image: Vec<u8>, setup: Setup) -> Self {
        let (program, kernels, blocks) = Default::default();
        Self { gpu, setup, image, program, kernels, blocks }
    }

    fn symbol(&self, name: &CStr, kind: SymbolKind) -> ApiResult<Option<api::Symbol>> {
        let program = *self.program.get().expect("a module is opened before its first lookup");
        self.gpu.enter()?;
        let name = if self.gpu.vendor == Vendor::Intel { name.to_owned() } else { names::hidden(name) };
        // SAFETY: the program is loaded.
        let found = unsafe { self.gpu.api.symbol(program, &name, kind) };
        found.map(Some).or_else(|failure| if failure.code == NOT_FOUND { Ok(None) } else { Err(failure) })
    }

    /// The address and the size of a variable.
    fn global(&self, name: &CStr) -> ApiResult<Option<(DeviceAddr, usize)>> {
        let Some(symbol) = self.symbol(name, SymbolKind::Variable)? else { return Ok(None) };
        // SAFETY: the symbol is a variable, and both values are words.
        let info = |name| output::<u64>(|it| unsafe { self.gpu.api.olGetSymbolInfo(symbol, name, 8, it.cast()) });
        Ok(Some((DeviceAddr(info(SymbolInfo::Address)?), info(SymbolInfo::Size)? as usize)))
    }

    /// The bytes of a small variable.
    fn read(&self, name: &CStr) -> Result<Option<Vec<u8>>> {
        let Some((from, len)) = self.global(name)? else { return Ok(None) };
        let (Gpu { api, handle, host, .. }, mut bytes) = (&*self.gpu, vec![0_u8; len]);
        let to = HostAddr::of(bytes.as_mut_ptr()).0 as u64;
        // SAFETY: both sides have `len` bytes, and with no queue the copy has ended when the call returns.
        unsafe { api.olMemcpy(api::Queue::default(), to, *host, from.0, *handle, len) }?;
        Ok(Some(bytes))
    }

    fn describe(&self, name: &CStr, symbol: api::Symbol) -> Result<LiboffloadKernel> {
        let Gpu { api, handle, vendor, mut limits, .. } = *self.gpu;
        let description = Description::of(name, |name| self.read(name))?;
        // Without a bound from the compiler, a kernel may have too many registers for the largest block.
        if vendor == Vendor::Nvidia && description.max_threads().is_none() {
            // SAFETY: the pointer is valid, and the symbol is a kernel.
            let most = output(|threads| unsafe { api.olCalculateOptimalOccupancy(handle, symbol, 0, threads) })?;
            limits.max_threads = limits.max_threads.min(most as u32);
        }
        Ok(LiboffloadKernel { symbol, described: GpuKernel::new(description, limits)? })
    }

    /// The block lives as long as the module.
    fn allocate(&self, len: usize) -> Result<DeviceAddr> {
        self.gpu.allocate(len, ALIGNMENT).inspect(|&block| unpoisoned(self.blocks.lock()).push(block))
    }

    fn upload_table<T>(&self, queue: &mut dyn Queue, rows: &[T]) -> Result<DeviceAddr> {
        if rows.is_empty() {
            return Ok(DeviceAddr::NULL);
        }
        let to = self.allocate(size_of_val(rows))?;
        // SAFETY: the block has the rows' size.
        unsafe { upload(queue, (to, size_of_val(rows)), rows) }.map(|()| to)
    }

    fn write_environment(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        let [newer, older] = DeviceEnvironment::NAMES.map(|name| self.global(name));
        let Some(variable) = newer?.or(older?) else { return Ok(()) };
        let pairs = indirect_table(indirect);
        let environment = DeviceEnvironment {
            debug_kind: self.gpu.options.debug_kind,
            shared_bytes: self.gpu.options.shared_bytes,
            clock_hertz: self.gpu.clock_hertz,
            indirect_table: self.upload_table(queue, &pairs)?,
            indirect_count: pairs.len() as u64,
            resident_warps: self.gpu.resident_warps,
            ..DeviceEnvironment::new(self.setup)
        };
        // SAFETY: the variable has this size.
        unsafe { upload(queue, variable, &environment) }
    }

    fn provide_heap(&self, queue: &mut dyn Queue) -> Result<()> {
        let Some(variable) = self.global(HEAP)?.filter(|_| self.gpu.vendor == Vendor::Amd) else { return Ok(()) };
        let len = self.gpu.options.heap_bytes.unwrap_or(DEFAULT_HEAP_BYTES);
        // SAFETY: the variable has this size.
        unsafe { upload(queue, variable, &[self.allocate(len)?.0, len as u64]) }
    }

    fn run(&self, queue: &mut dyn Queue, array: FunctionArray) -> Result<()> {
        let name = match (self.gpu.vendor, array) {
            (Vendor::Nvidia, FunctionArray::Init) => c"nvptx$device$init",
            (Vendor::Nvidia, FunctionArray::Fini) => c"nvptx$device$fini",
            (Vendor::Amd, FunctionArray::Init) => c"amdgcn.device.init",
            (Vendor::Amd, FunctionArray::Fini) => c"amdgcn.device.fini",
            (Vendor::Intel, _) => return Ok(()),
        };
        let Some(kernel) = self.kernel(name)? else {
            array.warn_if_lost(&self.image);
            return Ok(());
        };
        if self.gpu.vendor == Vendor::Nvidia {
            array.gather(&self.image, self, queue, |queue, functions| self.upload_table(queue, functions))?;
        }
        // SAFETY: the kernel takes no arguments.
        unsafe { queue.launch(Launch::on_one_thread(kernel)) }
    }
}

impl Module for LiboffloadModule {
    fn open(&self) -> Result<()> {
        let Gpu { api, handle, .. } = *self.gpu;
        let _programs = unpoisoned(api.programs.lock());
        if self.program.get().is_none() {
            // SAFETY: the image has this length, and the pointer is valid.
            let program =
                output(|it| unsafe { api.olCreateProgram(handle, self.image.as_ptr(), self.image.len(), it) })?;
            self.program.get_or_init(|| program);
        }
        Ok(())
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        Ok(self.global(name)?.map(|(address, size)| Symbol { address, size: Some(size) }))
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        let handle = |kernel: &LiboffloadKernel| Some(Kernel(HostAddr::of(kernel).0 as u64));
        if let Some(known) = unpoisoned(self.kernels.lock()).get(name) {
            return Ok(handle(known));
        }
        let Some(symbol) = self.symbol(name, SymbolKind::Kernel)? else { return Ok(None) };
        let kernel = Box::new(self.describe(name, symbol)?);
        Ok(handle(unpoisoned(self.kernels.lock()).entry(name.into()).or_insert(kernel)))
    }

    /// The constructors come last, since they may allocate, or ask for their device's number.
    fn start(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        self.write_environment(queue, indirect)?;
        self.provide_heap(queue)?;
        self.run(queue, FunctionArray::Init)
    }

    fn stop(&self, queue: &mut dyn Queue) -> Result<()> {
        self.run(queue, FunctionArray::Fini)
    }
}

impl Drop for LiboffloadModule {
    fn drop(&mut self) {
        if let Some(&program) = self.program.get()
            && self.gpu.enter().is_ok()
        {
            let _programs = unpoisoned(self.gpu.api.programs.lock());
            // SAFETY: the module's last user has gone, and only the module used its blocks.
            unsafe {
                let _ = self.gpu.api.olDestroyProgram(program);
                unpoisoned(self.blocks.lock()).drain(..).for_each(|block| self.gpu.release(block));
            }
        }
    }
}
