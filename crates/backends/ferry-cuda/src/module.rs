//! One GPU's copy of an image, and what the device runtime inside it expects of the host.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_device::{Cause, DeviceAddr, DeviceError, Kernel, Launch, Module, Queue, Result, Setup, Symbol};
use ferry_gpu::{Description, DeviceEnvironment, FunctionArray, Variables, indirect_table, upload};
use ferry_model::{HostAddr, Image};
use ferry_sys::unpoisoned;

use crate::driver::{self, DeviceAttribute, JitOption, output};
use crate::failure::{DriverResult, NOT_FOUND, OUT_OF_MEMORY};
use crate::gpu::{ALIGNMENT, Gpu};
use crate::image;
use crate::kernel::CudaKernel;
use crate::rpc::{Client, Rpc};

/// The device runtimes after LLVM 19 define this, and it may stay in an image that never calls the host.
const RPC_CLIENT: &CStr = c"__llvm_rpc_client";
/// Up to LLVM 19 this points to the client, whose layout only the C library's namespace tells.
const OLDER_RPC_CLIENT: &CStr = c"__llvm_libc_rpc_client";
const NAMESPACE_OF_19: &[u8] = b"__llvm_libc_19_";

/// What can be told of an image's client before it is loaded. That of PTX has a size only once the driver has compiled it.
pub fn examine_rpc_client(image: &[u8], has_callback: bool) -> Result<()> {
    let has_client = image::refers_to(image, RPC_CLIENT);
    if has_client && has_callback {
        let what = "its kernels call the host through the program's own RPC callback, as Fortran's I/O does";
        let help = "--device liboffload serves that with LLVM 23";
        return Err(DeviceError::with_help(what, help).caused_by(Cause::Unsupported));
    }
    let Some(variables) = Variables::of(image) else { return Ok(()) };
    if let Some(client) = variables.read(RPC_CLIENT.to_bytes()).filter(|_| has_client) {
        return Client::of_size(client.len()).map(drop);
    }
    variables.read(OLDER_RPC_CLIENT.to_bytes()).map_or(Ok(()), |_| older_client(image).map(drop))
}

fn older_client(image: &[u8]) -> Result<Client> {
    memchr::memmem::find(image, NAMESPACE_OF_19).map(|_| Client::Llvm19).ok_or_else(|| Client::unknown("is older"))
}

/// The driver reads a cubin's headers in place.
#[derive(Clone, Copy)]
#[repr(align(16))]
struct Aligned(#[expect(dead_code, reason = "read through a pointer")] [u8; 16]);

pub struct CudaModule {
    gpu: Arc<Gpu>,
    setup: Setup,
    /// The image, with a NUL after it for PTX. A driver that loads kernels lazily may read it at any time.
    image: Box<[Aligned]>,
    handle: OnceLock<driver::Module>,
    contents: OnceLock<Contents>,
    /// The device memory of the tables that the image points to.
    tables: Mutex<Vec<DeviceAddr>>,
}

/// What is found in a loaded image.
struct Contents {
    /// A [`Kernel`] is the address of one of these.
    kernels: foldhash::HashMap<CString, CudaKernel>,
    rpc: Option<Rpc>,
}

impl CudaModule {
    pub fn stage(gpu: Arc<Gpu>, image: &Image<'_>, setup: Setup) -> Self {
        let mut copy = vec![Aligned([0; 16]); image.bytes.len() / size_of::<Aligned>() + 1].into_boxed_slice();
        // SAFETY: the copy is longer than the image.
        unsafe { copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(image.bytes.as_ptr(), image.bytes.len()) };
        let (handle, contents, tables) = Default::default();
        Self { gpu, setup, image: copy, handle, contents, tables }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the blocks are plain bytes with no padding.
        unsafe { std::slice::from_raw_parts(self.image.as_ptr().cast(), size_of_val(&*self.image)) }
    }

    fn handle(&self) -> driver::Module {
        *self.handle.get().expect("a module is opened before its first lookup")
    }

    fn load(&self) -> Result<driver::Module> {
        let (driver, mut log) = (self.gpu.driver, [0_u8; 2048]);
        let options = [JitOption::ErrorLog, JitOption::ErrorLogLen];
        let mut values = [HostAddr::of(log.as_mut_ptr()).0, log.len() - 1];
        // SAFETY: the image is whole and ends in a NUL, and the log has the length that is passed.
        let loaded = output(|module| unsafe {
            driver.cuModuleLoadDataEx(
                module,
                self.bytes().as_ptr(),
                options.len() as _,
                options.as_ptr(),
                values.as_mut_ptr(),
            )
        });
        loaded.map_err(|failure| {
            if failure.code == OUT_OF_MEMORY {
                return failure.into();
            }
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            let what = format!("the driver, for CUDA {}, refuses the image: {failure}\n{log}", driver.version);
            let help = failure.help().unwrap_or("build with a CUDA toolkit that is no newer than the driver");
            DeviceError::with_help(what.trim_end(), help)
        })
    }

    /// The address and the size of a variable. The context must be current, as for all that follows.
    fn global(&self, name: &CStr) -> DriverResult<Option<(DeviceAddr, usize)>> {
        let (mut address, mut len) = Default::default();
        // SAFETY: the pointers are valid, and the module is loaded.
        let looked_up =
            unsafe { self.gpu.driver.cuModuleGetGlobal_v2(&mut address, &mut len, self.handle(), name.as_ptr()) };
        if_found(looked_up.map(|()| (address, len)))
    }

    /// The bytes of a small variable.
    fn read(&self, name: &CStr) -> DriverResult<Option<Vec<u8>>> {
        let Some((from, len)) = self.global(name)? else { return Ok(None) };
        let (driver, mut bytes) = (self.gpu.driver, vec![0; len]);
        // A stream of its own does not wait for the kernels that are running.
        let stream = self.gpu.stream()?;
        // SAFETY: both sides have `len` bytes, and the vector outlives the wait.
        unsafe {
            let copied = driver.cuMemcpyDtoHAsync_v2(HostAddr::of(bytes.as_mut_ptr()), from, len, stream);
            let copied = copied.and_then(|()| driver.cuStreamSynchronize(stream));
            driver.cuStreamDestroy_v2(stream).and(copied).map(|()| Some(bytes))
        }
    }

    fn read_pointer(&self, name: &CStr) -> DriverResult<Option<u64>> {
        Ok(self.read(name)?.and_then(|bytes| bytes.first_chunk().copied()).map(u64::from_le_bytes))
    }

    /// The image's client and its place, if the image calls the host.
    fn rpc_client(&self) -> Result<Option<(Client, DeviceAddr)>> {
        if let Some((address, len)) = self.global(RPC_CLIENT)?.filter(|_| image::refers_to(self.bytes(), RPC_CLIENT)) {
            return Ok(Some((Client::of_size(len)?, address)));
        }
        let Some(address) = self.read_pointer(OLDER_RPC_CLIENT)? else { return Ok(None) };
        Ok(Some((older_client(self.bytes())?, DeviceAddr(address))))
    }

    /// The driver loads a kernel's code when it is looked up, which can fail, and can wait for the kernels that run.
    fn resolve_kernels(&self, rpc: Option<&Rpc>) -> Result<foldhash::HashMap<CString, CudaKernel>> {
        // PTX has its variables only once the driver has compiled it.
        let variables = Variables::of(self.bytes());
        let read = |name: &CStr| match &variables {
            Some(variables) => Ok(variables.read(name.to_bytes())),
            None => Ok(self.read(name)?),
        };
        let resolve = |name: &CStr| {
            // SAFETY: the pointers are valid, and the module is loaded.
            let function =
                output(|it| unsafe { self.gpu.driver.cuModuleGetFunction(it, self.handle(), name.as_ptr()) });
            let describe = |function| {
                CudaKernel::describe(&self.gpu, function, Description::of(name, read)?, rpc.map(Rpc::server))
            };
            if_found(function)?.map(describe).transpose()
        };
        let mut kernels = foldhash::HashMap::default();
        for name in image::kernels(self.bytes())? {
            let kernel = resolve(&name).map_err(|mut error| {
                if let DeviceError::Failed(failure) = &mut error {
                    failure.what = format!("cannot load the kernel {}: {}", name.to_string_lossy(), failure.what);
                }
                error
            })?;
            kernels.extend(kernel.map(|kernel| (name, kernel)));
        }
        Ok(kernels)
    }

    /// Copies `rows` to device memory that lives as long as the module.
    fn upload_table<T>(&self, queue: &mut dyn Queue, rows: &[T]) -> Result<DeviceAddr> {
        if rows.is_empty() {
            return Ok(DeviceAddr::NULL);
        }
        let to = self.gpu.allocate(size_of_val(rows), ALIGNMENT)?;
        unpoisoned(self.tables.lock()).push(to);
        // SAFETY: the block has the rows' size.
        unsafe { upload(queue, (to, size_of_val(rows)), rows) }.map(|()| to)
    }

    fn write_environment(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        let [newer, older] = DeviceEnvironment::NAMES.map(|name| self.global(name));
        let Some(variable) = newer?.or(older?) else { return Ok(()) };
        let pairs = indirect_table(indirect);
        let [multiprocessors, threads, warp] =
            [DeviceAttribute::Multiprocessors, DeviceAttribute::ThreadsPerMultiprocessor, DeviceAttribute::WarpSize]
                .map(|attribute| self.gpu.attribute(attribute));
        let environment = DeviceEnvironment {
            debug_kind: self.gpu.options.debug_kind,
            shared_bytes: self.gpu.options.shared_bytes,
            indirect_table: self.upload_table(queue, &pairs)?,
            indirect_count: pairs.len() as u64,
            resident_warps: (multiprocessors? * threads? / warp?.max(1)).into(),
            ..DeviceEnvironment::new(self.setup)
        };
        // SAFETY: the variable has this size.
        unsafe { upload(queue, variable, &environment) }
    }

    fn run(&self, queue: &mut dyn Queue, kernel: &CStr, array: FunctionArray) -> Result<()> {
        let Some(kernel) = self.kernel(kernel)? else {
            array.warn_if_lost(self.bytes());
            return Ok(());
        };
        array.gather(self.bytes(), self, queue, |queue, functions| self.upload_table(queue, functions))?;
        // SAFETY: the kernel takes no arguments.
        unsafe { queue.launch(Launch::on_one_thread(kernel)) }
    }
}

fn if_found<T>(result: DriverResult<T>) -> DriverResult<Option<T>> {
    result.map(Some).or_else(|failure| if failure.code == NOT_FOUND { Ok(None) } else { Err(failure) })
}

impl Module for CudaModule {
    fn open(&self) -> Result<()> {
        self.gpu.enter()?;
        if self.handle.get().is_none()
            && let Err(second) = self.handle.set(self.load()?)
        {
            // SAFETY: another thread was first, so nobody has seen this copy.
            unsafe { self.gpu.driver.cuModuleUnload(second) }?;
        }
        if self.contents.get().is_none() {
            let rpc = self.rpc_client()?.map(|(kind, client)| Rpc::start(&self.gpu, kind, client)).transpose()?;
            // Another thread may have been first, and then nobody sees these.
            let _ = self.contents.set(Contents { kernels: self.resolve_kernels(rpc.as_ref())?, rpc });
        }
        Ok(())
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        self.gpu.enter()?;
        Ok(self.global(name)?.map(|(address, size)| Symbol { address, size: Some(size) }))
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        let kernel = self.contents.get().and_then(|contents| contents.kernels.get(name));
        Ok(kernel.map(|kernel| Kernel(HostAddr::of(kernel).0 as u64)))
    }

    /// Constructors come last, since one may print, or ask for its device's number.
    fn start(&self, queue: &mut dyn Queue, indirect: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        self.gpu.enter()?;
        self.write_environment(queue, indirect)?;
        if let Some(rpc) = self.contents.get().and_then(|contents| contents.rpc.as_ref()) {
            // SAFETY: every client starts with these words.
            unsafe { upload(queue, (rpc.client, size_of_val(&*rpc.words)), &*rpc.words) }?;
        }
        self.run(queue, c"nvptx$device$init", FunctionArray::Init)
    }

    fn stop(&self, queue: &mut dyn Queue) -> Result<()> {
        self.gpu.enter()?;
        self.run(queue, c"nvptx$device$fini", FunctionArray::Fini)
    }
}

impl Drop for CudaModule {
    fn drop(&mut self) {
        if let Some(&handle) = self.handle.get()
            && self.gpu.enter().is_ok()
        {
            // SAFETY: the module's last user has gone, and only the module used its tables.
            unsafe {
                let _ = self.gpu.driver.cuModuleUnload(handle);
                unpoisoned(self.tables.lock()).drain(..).for_each(|table| self.gpu.release(table));
            }
        }
    }
}
