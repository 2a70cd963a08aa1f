//! The part of liboffload's interface that ferry uses. What differs between its releases ends here.

#![allow(non_snake_case, reason = "liboffload's own names")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock};

use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_gpu::Shape;
use ferry_model::{HostAddr, HostRange};
use ferry_sys::unpoisoned;

use crate::callbacks::{self, RpcCallback};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    Llvm22 = 22,
    Llvm23 = 23,
}

impl Release {
    pub const ALL: [Self; 2] = [Self::Llvm22, Self::Llvm23];

    /// A build from between two releases has another name, such as `.so.23.0git`.
    pub fn soname(self) -> String {
        format!("libLLVMOffload.so.{}.1", self as u32)
    }
}

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}
handles!(Platform, Device, Queue, Program, Symbol);

#[derive(Clone, Copy)]
#[repr(C)]
pub enum DeviceInfo {
    Platform = 1,
    Name = 2,
    ProductName = 3,
    Uid = 4,
    DriverVersion = 6,
    MaxThreads = 7,
    MaxGrid = 10,
    ComputeUnits = 12,
    Memory = 17,
    TeamMemory = 18,
}

#[repr(C)]
pub enum Allocation {
    Host = 0,
    Device = 1,
    Managed = 2,
}

#[repr(C)]
pub enum SymbolKind {
    Kernel = 0,
    Variable = 1,
}

#[repr(C)]
pub enum SymbolInfo {
    Address = 1,
    Size = 2,
}

// `OL_PLATFORM_INFO_BACKEND`, and its values.
const PLATFORM_BACKEND: c_int = 3;
pub const CUDA: c_int = 1;
pub const AMDGPU: c_int = 2;
pub const LEVEL_ZERO: c_int = 3;
pub const HOST: c_int = 4;
// `OL_MEMORY_REGISTER_FLAG_`, which 22 does not read.
const LOCK_MEMORY: u32 = 1;
const UNLOCK_MEMORY: u32 = 2;
// `OL_ERRC_`.
pub const NOT_FOUND: c_int = 6;
const OUT_OF_RESOURCES: c_int = 7;
const UNINITIALIZED: c_int = 18;

#[repr(C)]
struct Error {
    code: c_int,
    details: *const c_char,
}

/// Null is success.
type Status = *const Error;

#[repr(C)]
struct LaunchSize {
    dimensions: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: usize,
}

#[derive(Debug)]
pub struct Failure {
    call: &'static str,
    pub code: c_int,
    details: String,
}

pub type ApiResult<T> = std::result::Result<T, Failure>;

impl Failure {
    /// The plugins give most failures one code, and the driver's own text.
    /// For a call that takes memory.
    pub fn of_allocation(self) -> DeviceError {
        let lacks_memory = ["out of memory", "OUT_OF_"].iter().any(|it| self.details.contains(it));
        if lacks_memory || self.code == OUT_OF_RESOURCES { DeviceError::OutOfMemory } else { self.into() }
    }
}

impl From<Failure> for DeviceError {
    #[cold]
    fn from(Failure { call, details, .. }: Failure) -> Self {
        Self::new(format!("{}, in {call}", details.trim_end()))
    }
}

/// Why no call may be made any more. Some drivers would crash or hang instead of refusing it.
static GONE: OnceLock<&str> = OnceLock::new();

/// # Safety
/// `call` must return what a function of liboffload has returned.
#[inline]
unsafe fn checked(name: &'static str, call: impl FnOnce() -> Status) -> ApiResult<()> {
    if let Some(&why) = GONE.get() {
        return Err(Failure { call: name, code: UNINITIALIZED, details: why.into() });
    }
    // SAFETY: liboffload keeps an error and its text for good.
    unsafe {
        let Some(&Error { code, details }) = call().as_ref() else { return Ok(()) };
        let details = if details.is_null() { c"it has failed" } else { CStr::from_ptr(details) };
        Err(Failure { call: name, code, details: details.to_string_lossy().into_owned() })
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        pub struct Api {
            $($name: unsafe extern "C" fn($($type),*) -> Status,)*
            changed: Changed,
            pub release: Release,
            pub path: PathBuf,
            /// liboffload guards neither its list of programs nor the memory that it makes their symbols from.
            pub programs: Mutex<()>,
        }

        impl Api {
            /// # Safety
            /// `library` must be the liboffload of `release`.
            pub unsafe fn resolve(library: *mut c_void, release: Release, path: PathBuf) -> Result<Self> {
                // SAFETY: each function has the type that the header of this release gives it.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, concat!(stringify!($name), "\0"))?,)*
                        changed: Changed::resolve(library, release)?,
                        release,
                        path,
                        programs: Mutex::default(),
                    })
                }
            }

            $(
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> ApiResult<()> {
                    // SAFETY: the caller keeps liboffload's contract for this function.
                    unsafe { checked(stringify!($name), || (self.$name)($($argument),*)) }
                }
            )*
        }
    };
}

functions! {
    olIterateDevices(visit: unsafe extern "C" fn(Device, *mut c_void) -> bool, data: *mut c_void);
    olGetPlatformInfo(platform: Platform, name: c_int, size: usize, value: *mut c_void);
    olGetDeviceInfo(device: Device, name: DeviceInfo, size: usize, value: *mut c_void);
    olGetDeviceInfoSize(device: Device, name: DeviceInfo, size: *mut usize);
    olMemAlloc(device: Device, kind: Allocation, len: usize, address: *mut DeviceAddr);
    olMemFree(address: DeviceAddr);
    olMemRegister(device: Device, address: HostAddr, len: usize, flags: u32, pinned: *mut DeviceAddr);
    olMemcpy(queue: Queue, to: u64, to_device: Device, from: u64, from_device: Device, len: usize);
    olMemFill(queue: Queue, to: DeviceAddr, pattern_len: usize, pattern: *const u8, len: usize);
    olCreateQueue(device: Device, queue: *mut Queue);
    olSyncQueue(queue: Queue);
    olDestroyQueue(queue: Queue);
    olIsValidBinary(device: Device, image: *const u8, len: usize, is_valid: *mut bool);
    olCreateProgram(device: Device, image: *const u8, len: usize, program: *mut Program);
    olDestroyProgram(program: Program);
    olGetSymbol(program: Program, name: *const c_char, kind: SymbolKind, symbol: *mut Symbol);
    olGetSymbolInfo(symbol: Symbol, name: SymbolInfo, size: usize, value: *mut c_void);
    olCalculateOptimalOccupancy(device: Device, kernel: Symbol, shared_bytes: usize, threads: *mut usize);
}

/// The functions whose types differ between releases.
enum Changed {
    Llvm22 {
        init: unsafe extern "C" fn() -> Status,
        launch: unsafe extern "C" fn(Queue, Device, Symbol, *const u64, usize, *const LaunchSize) -> Status,
        unregister: unsafe extern "C" fn(Device, HostAddr) -> Status,
    },
    Llvm23 {
        init: unsafe extern "C" fn(*const c_void) -> Status,
        launch: Launch23,
        unregister: unsafe extern "C" fn(Device, HostAddr, u32) -> Status,
        add_callback: unsafe extern "C" fn(Platform, RpcCallback) -> Status,
    },
}

/// After the size come the properties, and the count, the addresses and the sizes of the arguments.
type Launch23 = unsafe extern "C" fn(
    Queue,
    Device,
    Symbol,
    *const LaunchSize,
    *const c_void,
    usize,
    *mut HostAddr,
    *const usize,
) -> Status;

impl Changed {
    unsafe fn resolve(library: *mut c_void, release: Release) -> Result<Self> {
        let [init, launch, unregister] = ["olInit\0", "olLaunchKernel\0", "olMemUnregister\0"];
        // SAFETY: each function has the type that the header of this release gives it.
        unsafe {
            Ok(match release {
                Release::Llvm22 => Self::Llvm22 {
                    init: symbol(library, init)?,
                    launch: symbol(library, launch)?,
                    unregister: symbol(library, unregister)?,
                },
                Release::Llvm23 => Self::Llvm23 {
                    init: symbol(library, init)?,
                    launch: symbol(library, launch)?,
                    unregister: symbol(library, unregister)?,
                    add_callback: symbol(library, "olPlatformRegisterRPCCallback\0")?,
                },
            })
        }
    }
}

/// The lists that describe a launch's arguments. They are kept, so that a launch allocates nothing.
#[derive(Default)]
pub struct ArgumentLists {
    addresses: Vec<HostAddr>,
    sizes: Vec<usize>,
}

impl Api {
    /// Starts every GPU that the library has a plugin for. It is never shut down, since threads may offload at exit.
    pub fn start(&'static self) -> Result<&'static Self> {
        /// A second `olInit` succeeds even if the first has failed.
        static FAILURE: OnceLock<DeviceError> = OnceLock::new();
        extern "C" fn in_child() {
            GONE.get_or_init(|| "a child of `fork` cannot use its parent's GPU");
        }
        // SAFETY: null asks for all platforms, and the handler stays valid, because this library is never unloaded.
        let started = unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
            checked("olInit", || match self.changed {
                Changed::Llvm22 { init, .. } => init(),
                Changed::Llvm23 { init, .. } => init(null()),
            })
        };
        if let Err(failure) = started {
            FAILURE.get_or_init(|| failure.into());
        }
        FAILURE.get().cloned().map_or(Ok(self), Err)
    }

    /// Each device, with its platform's number.
    pub fn devices(&self) -> ApiResult<Vec<(Device, c_int)>> {
        unsafe extern "C" fn push(device: Device, list: *mut c_void) -> bool {
            // SAFETY: the data is the list that was passed.
            unsafe { (*list.cast::<Vec<Device>>()).push(device) };
            true
        }
        let mut devices = Vec::<Device>::new();
        // SAFETY: the callback gets the list that it expects, and each value has the size that is passed.
        unsafe {
            self.olIterateDevices(push, (&raw mut devices).cast())?;
            let with_backend = |device| {
                let platform = self.info(device, DeviceInfo::Platform)?;
                let size = size_of::<c_int>();
                let backend = output::<c_int>(|it| self.olGetPlatformInfo(platform, PLATFORM_BACKEND, size, it.cast()));
                Ok((device, backend?))
            };
            devices.into_iter().map(with_backend).collect()
        }
    }

    /// Has the server for the platform of `gpu` offer its calls to the program's own callbacks, which are new in 23.
    pub fn serve_callbacks(&self, gpu: Device) -> ApiResult<()> {
        let Changed::Llvm23 { add_callback, .. } = self.changed else { return Ok(()) };
        let platform = self.info(gpu, DeviceInfo::Platform)?;
        // SAFETY: the callback stays valid, because this library is never unloaded.
        unsafe { checked("olPlatformRegisterRPCCallback", || add_callback(platform, callbacks::offer_to_each)) }
    }

    /// `T` is a number, a handle or an array of them.
    pub fn info<T: Default>(&self, device: Device, name: DeviceInfo) -> ApiResult<T> {
        // SAFETY: liboffload writes no more than the size that is passed.
        output::<T>(|value| unsafe { self.olGetDeviceInfo(device, name, size_of::<T>(), value.cast()) })
    }

    pub fn text(&self, device: Device, name: DeviceInfo) -> ApiResult<String> {
        // SAFETY: the pointers are valid, and the buffer has the size that is passed.
        unsafe {
            let mut text = vec![0_u8; output(|size| self.olGetDeviceInfoSize(device, name, size))?];
            self.olGetDeviceInfo(device, name, text.len(), text.as_mut_ptr().cast())?;
            Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
        }
    }

    /// # Safety
    /// The program must be loaded.
    pub unsafe fn symbol(&self, program: Program, name: &CStr, kind: SymbolKind) -> ApiResult<Symbol> {
        let _programs = unpoisoned(self.programs.lock());
        // SAFETY: the pointers are valid, and the program is loaded.
        output(|symbol| unsafe { self.olGetSymbol(program, name.as_ptr(), kind, symbol) })
    }

    pub fn pin(&self, device: Device, range: HostRange) -> ApiResult<DeviceAddr> {
        // SAFETY: the pointer is valid, and the driver checks the range.
        output(|pinned| unsafe { self.olMemRegister(device, range.begin, range.len(), LOCK_MEMORY, pinned) })
    }

    pub fn unpin(&self, device: Device, address: HostAddr) -> ApiResult<()> {
        // SAFETY: liboffload looks the address up.
        unsafe {
            checked("olMemUnregister", || match self.changed {
                Changed::Llvm22 { unregister, .. } => unregister(device, address),
                Changed::Llvm23 { unregister, .. } => unregister(device, address, UNLOCK_MEMORY),
            })
        }
    }

    /// # Safety
    /// The arguments must be what the kernel expects.
    #[inline]
    pub unsafe fn launch(
        &self,
        (queue, device, kernel): (Queue, Device, Symbol),
        (Shape { grid, block }, shared_bytes): (Shape, u32),
        arguments: &[u64],
        ArgumentLists { addresses, sizes }: &mut ArgumentLists,
    ) -> ApiResult<()> {
        let size = LaunchSize { dimensions: 3, grid, block, shared_bytes: shared_bytes as usize };
        // SAFETY: the lists describe the arguments, which liboffload copies before it returns.
        unsafe {
            checked("olLaunchKernel", || match self.changed {
                Changed::Llvm22 { launch, .. } => {
                    let first = if arguments.is_empty() { null() } else { arguments.as_ptr() };
                    launch(queue, device, kernel, first, size_of_val(arguments), &size)
                }
                Changed::Llvm23 { launch, .. } if arguments.is_empty() => {
                    launch(queue, device, kernel, &size, null(), 0, null_mut(), null())
                }
                Changed::Llvm23 { launch, .. } => {
                    addresses.clear();
                    addresses.extend(arguments.iter().map(|word| HostAddr::of(word)));
                    sizes.resize(arguments.len(), size_of::<u64>());
                    launch(queue, device, kernel, &size, null(), sizes.len(), addresses.as_mut_ptr(), sizes.as_ptr())
                }
            })
        }
    }

    /// For a driver that has been started, and has its exit handlers in their usual place. This one runs before those.
    pub fn end_at_exit(&self) {
        extern "C" fn end() {
            GONE.get_or_init(
                || "the driver has shut down at exit, before the handlers that are older than the first offload",
            );
        }
        // SAFETY: the handler stays valid, because this library is never unloaded.
        unsafe { libc::atexit(end) };
    }

    pub fn is_gone(&self) -> bool {
        GONE.get().is_some()
    }
}

/// The value that `call` writes through its pointer.
#[inline]
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> ApiResult<()>) -> ApiResult<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// # Safety
/// `F` must be the pointer type of the function `name`, which ends in a NUL.
pub unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Result<F> {
    // SAFETY: the name ends in a NUL, and `F` is the pointer type of that function.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        if address.is_null() {
            return Err(DeviceError::new(format!("liboffload lacks {}", name.trim_end_matches('\0'))));
        }
        Ok(std::mem::transmute_copy(&address))
    }
}
