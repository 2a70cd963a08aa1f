//! The part of the CUDA driver API that ferry uses, declared once and found with `dlsym`.
//!
//! Functions have their exported names, which `cuda.h` hides behind macros. Everything here exists in CUDA 11.2, or has
//! an older name after `or` that does. The tests hold each constant to the header's under its alias.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the driver's own signatures")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_gpu::machine;
use ferry_model::{HostAddr, Vendor};

use crate::failure::{DriverResult, Failure, NO_DEVICE, OUT_OF_MEMORY, STUB_LIBRARY, UPDATE_HELP, Version};

#[cfg(test)]
mod tests;

const OLDEST: Version = Version(11_020);

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}
handles!(Context, Stream, Event, Module, Function);

macro_rules! functions {
    ($($name:ident $(or $older:ident)? ($($argument:ident: $type:ty),*);)*) => {
        pub struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
            pub version: Version,
        }

        #[cfg(test)]
        const SIGNATURES: &[(&str, &[(&str, usize)])] =
            &[$((stringify!($name), &[$((stringify!($type), size_of::<$type>())),*])),*];

        impl Driver {
            fn resolve(library: *mut c_void, version: Version) -> Result<Self> {
                // SAFETY: each function has the type that the driver's header gives it.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, concat!(stringify!($name), "\0"))
                            $(.or_else(|_| symbol(library, concat!(stringify!($older), "\0"))))??,)*
                        version,
                    })
                }
            }

            $(
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> DriverResult<()> {
                    // SAFETY: the caller keeps the driver's contract for this function.
                    match unsafe { (self.$name)($($argument),*) } {
                        0 => Ok(()),
                        code => Err(Failure { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuGetErrorName(code: c_int, name: *mut *const c_char);
    cuGetErrorString(code: c_int, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, len: c_int, device: c_int);
    // The older one gives all MIG instances of a GPU the same UUID.
    cuDeviceGetUuid_v2 or cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: DeviceAttribute, device: c_int);
    cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Context, device: c_int);
    cuCtxSetCurrent(context: Context);
    cuCtxSetLimit(limit: Limit, value: usize);
    cuCtxEnablePeerAccess(peer: Context, flags: c_uint);
    cuModuleLoadDataEx(
        module: *mut Module, image: *const u8, count: c_uint, options: *const JitOption, values: *mut usize
    );
    cuModuleUnload(module: Module);
    cuModuleGetFunction(function: *mut Function, module: Module, name: *const c_char);
    cuModuleGetGlobal_v2(address: *mut DeviceAddr, len: *mut usize, module: Module, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: FunctionAttribute, function: Function);
    cuFuncSetAttribute(function: Function, attribute: FunctionAttribute, value: c_int);
    cuLaunchKernel(
        function: Function, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Stream, parameters: *mut HostAddr, extra: *mut HostAddr
    );
    cuMemAlloc_v2(address: *mut DeviceAddr, len: usize);
    cuMemFree_v2(address: DeviceAddr);
    cuMemAllocManaged(address: *mut DeviceAddr, len: usize, flags: c_uint);
    cuMemHostAlloc(address: *mut HostAddr, len: usize, flags: c_uint);
    cuMemFreeHost(address: HostAddr);
    cuMemHostRegister_v2(address: HostAddr, len: usize, flags: c_uint);
    cuMemHostUnregister(address: HostAddr);
    cuMemHostGetDevicePointer_v2(address: *mut DeviceAddr, host: HostAddr, flags: c_uint);
    cuPointerGetAttribute(value: *mut c_uint, attribute: PointerAttribute, address: HostAddr);
    cuMemcpyHtoDAsync_v2(to: DeviceAddr, from: HostAddr, len: usize, stream: Stream);
    cuMemcpyDtoHAsync_v2(to: HostAddr, from: DeviceAddr, len: usize, stream: Stream);
    cuMemcpyDtoDAsync_v2(to: DeviceAddr, from: DeviceAddr, len: usize, stream: Stream);
    cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: Stream);
    cuMemcpy3DAsync_v2(copy: *const Copy3d, stream: Stream);
    cuMemsetD8Async(to: DeviceAddr, byte: u8, len: usize, stream: Stream);
    cuStreamCreate(stream: *mut Stream, flags: c_uint);
    cuStreamDestroy_v2(stream: Stream);
    cuStreamSynchronize(stream: Stream);
    cuEventCreate(event: *mut Event, flags: c_uint);
    cuEventDestroy_v2(event: Event);
    cuEventRecord(event: Event, stream: Stream);
    cuEventSynchronize(event: Event);
    cuEventElapsedTime(milliseconds: *mut f32, start: Event, end: Event);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum DeviceAttribute {
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK")]
    MaxThreads = 1,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X")]
    MaxGrid = 5,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_WARP_SIZE")]
    WarpSize = 10,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT")]
    Multiprocessors = 16,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR")]
    ThreadsPerMultiprocessor = 39,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR")]
    Major = 75,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR")]
    Minor = 76,
    #[doc(alias = "CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS")]
    PageableMemoryAccess = 88,
}

#[repr(C)]
pub enum FunctionAttribute {
    #[doc(alias = "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK")]
    MaxThreads = 0,
    #[doc(alias = "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES")]
    StaticSharedBytes = 1,
    #[doc(alias = "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")]
    MaxDynamicSharedBytes = 8,
}

#[repr(C)]
pub enum PointerAttribute {
    #[doc(alias = "CU_POINTER_ATTRIBUTE_MEMORY_TYPE")]
    MemoryType = 2,
}

#[repr(C)]
pub enum Limit {
    #[doc(alias = "CU_LIMIT_STACK_SIZE")]
    Stack = 0,
    #[doc(alias = "CU_LIMIT_MALLOC_HEAP_SIZE")]
    Heap = 2,
}

#[repr(C)]
pub enum JitOption {
    #[doc(alias = "CU_JIT_ERROR_LOG_BUFFER")]
    ErrorLog = 5,
    #[doc(alias = "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES")]
    ErrorLogLen = 6,
}

#[doc(alias = "CU_STREAM_NON_BLOCKING")]
pub const STREAM_NON_BLOCKING: c_uint = 1;
#[doc(alias = "CU_EVENT_DEFAULT")]
pub const EVENT_DEFAULT: c_uint = 0;
#[doc(alias = "CU_EVENT_BLOCKING_SYNC")]
pub const EVENT_BLOCKING_SYNC: c_uint = 1;
#[doc(alias = "CU_EVENT_DISABLE_TIMING")]
pub const EVENT_DISABLE_TIMING: c_uint = 2;
/// Pinned for every context, and addressable by kernels.
pub const HOST_PORTABLE_MAPPED: c_uint = 3;
#[doc(alias = "CU_MEM_ATTACH_GLOBAL")]
pub const MANAGED_GLOBAL: c_uint = 1;
#[doc(alias = "CU_MEMORYTYPE_HOST")]
pub const MEMORY_HOST: c_uint = 1;
#[doc(alias = "CU_MEMORYTYPE_DEVICE")]
pub const MEMORY_DEVICE: c_uint = 2;

/// The fields that both ends of both kinds of copy have.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct CopyPlace {
    pub memory_type: c_uint,
    pub host: HostAddr,
    pub device: DeviceAddr,
    pub array: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct End2d {
    pub origin: [usize; 2],
    pub place: CopyPlace,
    pub pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub from: End2d,
    pub to: End2d,
    pub width: usize,
    pub height: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct End3d {
    pub origin: [usize; 4],
    pub place: CopyPlace,
    pub reserved: usize,
    pub pitch: usize,
    pub height: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct Copy3d {
    pub from: End3d,
    pub to: End3d,
    pub width: usize,
    pub height: usize,
    pub depth: usize,
}

/// The value that `call` writes through its pointer.
#[inline]
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> DriverResult<()>) -> DriverResult<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Threads race to this, since no lock may be held in the dynamic loader. The driver is never unloaded.
    pub fn load() -> Result<&'static Self> {
        let library = ferry_sys::exit::open_driver(c"libcuda.so.1");
        if library.is_null() {
            // SAFETY: `dlopen` has just failed on this thread.
            let why = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            let help = "install the NVIDIA driver, or put the folder of its libcuda.so.1 in LD_LIBRARY_PATH";
            let error = DeviceError::with_help(format!("no NVIDIA driver was found ({why})"), help);
            return Err(machine::unless_present(Vendor::Nvidia, error));
        }
        let mut version = Version(0);
        // SAFETY: the function has this type, and needs no `cuInit`.
        let code = unsafe {
            symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>(library, "cuDriverGetVersion\0")?(&mut version.0)
        };
        if code == 0 && version < OLDEST {
            let what = format!("the NVIDIA driver is too old: it supports CUDA {version}, and ferry needs {OLDEST}");
            return Err(DeviceError::with_help(what, UPDATE_HELP));
        }
        let driver = Self::resolve(library, version)?;
        let driver = DRIVER.get_or_init(|| driver);
        // SAFETY: the flags must be zero.
        unsafe { driver.cuInit(0) }?;
        if code == 0 { Ok(driver) } else { Err(Failure { call: "cuDriverGetVersion", code }.into()) }
    }

    /// Whether the driver shuts down only after the program's exit handlers. It does if ferry was first to load it.
    pub fn outlives_program(&self) -> bool {
        ferry_sys::exit::is_held_back(self.cuInit as usize)
    }

    /// The driver's name and text for an error code.
    pub fn describe(code: c_int) -> Option<String> {
        let driver = DRIVER.get()?;
        // SAFETY: on success each call yields a static C string.
        let [name, text] = unsafe {
            [output(|name| driver.cuGetErrorName(code, name)), output(|text| driver.cuGetErrorString(code, text))]
                .map(|found| found.ok().filter(|it| !it.is_null()).map(|it| CStr::from_ptr(it).to_string_lossy()))
        };
        Some(format!("{} ({})", text?, name?))
    }
}

/// # Safety
/// `F` must be the pointer type of the function `name`, which ends in a NUL.
unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Result<F> {
    // SAFETY: the name ends in a NUL, and `F` is the pointer type of that function.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        if address.is_null() {
            let what = format!("the NVIDIA driver is too old: it lacks {}", name.trim_end_matches('\0'));
            return Err(DeviceError::with_help(what, UPDATE_HELP));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match Driver::describe(self.code) {
            Some(description) => write!(f, "{description}, in {}", self.call),
            None => write!(f, "CUDA error {}, in {}", self.code, self.call),
        }
    }
}

impl From<Failure> for DeviceError {
    #[cold]
    fn from(failure: Failure) -> Self {
        match failure.help() {
            _ if failure.code == OUT_OF_MEMORY => Self::OutOfMemory,
            Some(help) if [NO_DEVICE, STUB_LIBRARY].contains(&failure.code) => {
                machine::unless_present(Vendor::Nvidia, Self::with_help(failure.to_string(), help))
            }
            Some(help) => Self::with_help(failure.to_string(), help),
            None => Self::new(failure.to_string()),
        }
    }
}
