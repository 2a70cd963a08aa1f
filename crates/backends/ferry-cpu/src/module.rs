//! One device's copy of an image: a shared object that is loaded from an anonymous file in memory.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use ferry_abi::layout::{ClassicEntry, VersionedEntry};
use ferry_device::{DeviceAddr, DeviceError, DeviceNum, Kernel, Module, Queue, Result, Symbol};
use ferry_model::HostAddr;

use crate::kernel::Handle;
use crate::rebind::{Definition, rebind};
use crate::{Imports, destructors, indirect};

pub struct CpuModule {
    /// Stays open, so that debuggers and profilers can read the image through its path.
    _file: File,
    path: CString,
    number: DeviceNum,
    definitions: foldhash::HashMap<Box<[u8]>, Definition>,
    handle: AtomicPtr<c_void>,
    loaded: fn(),
}

impl CpuModule {
    pub fn stage(image: &[u8], number: DeviceNum, imports: Imports) -> Result<Self> {
        let mut refusal = None;
        let rebound = rebind(image, |name, all| {
            if let Some(stub) = indirect::replacement(name, number) {
                return Some(stub);
            }
            let bound = (imports.bind)(name, number.0, all).map_err(|why| refusal = Some(why));
            bound.ok().flatten().or_else(|| destructors::replacement(name))
        })
        .map_err(|error| DeviceError::new(format!("the device image is not a valid shared object: {error}")))?;
        if let Some(why) = refusal {
            return Err(DeviceError::with_help(format!("cannot load the device image: {why}"), "use a newer ferry"));
        }
        let write = || {
            let file = ferry_sys::files::in_memory(c"ferry-image")?;
            file.write_all_at(image, 0)?;
            file.write_all_at(&rebound.table, rebound.table_offset)?;
            Ok((unique_path(&file)?, file))
        };
        let (path, file) = write().map_err(|error: std::io::Error| {
            let help = "CPU devices need /proc, memfd_create and a free file descriptor";
            DeviceError::with_help(format!("cannot hold the device image in memory: {error}"), help)
        })?;
        Ok(Self {
            _file: file,
            path,
            number,
            definitions: rebound.definitions,
            handle: AtomicPtr::default(),
            loaded: imports.loaded,
        })
    }

    /// The address and size of a symbol. Old compilers keep some local, and export only their offload entries.
    fn find(&self, name: &CStr) -> Option<(HostAddr, usize)> {
        let exported = |name: &[u8]| self.definitions.get(name).map(|it| (self.base() + it.offset, it.size));
        let through_entry = |prefix: &[u8]| {
            let (entry, size) = exported(&[prefix, name.to_bytes()].concat())?;
            // SAFETY: the symbol is an offload entry in the loaded image, and its size tells its layout.
            unsafe {
                Some(if size == size_of::<VersionedEntry>() {
                    let entry = entry.as_ptr::<VersionedEntry>().read_unaligned();
                    (entry.address, entry.size as usize)
                } else {
                    let entry = entry.as_ptr::<ClassicEntry>().read_unaligned();
                    (entry.address, entry.size as usize)
                })
            }
        };
        exported(name.to_bytes())
            .or_else(|| through_entry(b".omp_offloading.entry."))
            .or_else(|| through_entry(b".offloading.entry."))
    }

    fn base(&self) -> HostAddr {
        let mut link_map = std::ptr::null::<HostAddr>();
        let handle = self.handle.load(Acquire);
        assert!(!handle.is_null(), "a module is opened before it is searched");
        // SAFETY: the handle is live, and a link map starts with the load address.
        unsafe {
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            *link_map
        }
    }
}

/// The loader reuses any object whose path it knows, and descriptor numbers are recycled while an old image may still
/// be mapped. So each path spells a serial number in steps that lead nowhere.
pub fn unique_path(file: &File) -> std::io::Result<CString> {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    let serial = SERIAL.fetch_add(1, Relaxed);
    let steps: String = (0..serial.ilog2()).map(|bit| if serial >> bit & 1 == 0 { "/" } else { "./" }).collect();
    // A debugger would take `self` for its own process.
    let process = std::fs::read_link("/proc/self")?;
    Ok(CString::new(format!("/proc/{}/fd/{steps}{}", process.display(), file.as_raw_fd()))?)
}

impl Module for CpuModule {
    fn open(&self) -> Result<()> {
        // SAFETY: running the image's constructors is what the program asked for. The loader lets one thread do that,
        // and gives the others the same handle afterwards.
        unsafe {
            let handle = libc::dlopen(self.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() {
                let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                let why = why.trim_start_matches(&*self.path.to_string_lossy()).trim_start_matches(": ");
                let help = "everything that a target region uses must be `declare target`, or in a loaded library";
                return Err(DeviceError::with_help(format!("cannot load the device image: {why}"), help));
            }
            if self.handle.compare_exchange(std::ptr::null_mut(), handle, AcqRel, Acquire).is_err() {
                libc::dlclose(handle);
            }
        }
        (self.loaded)();
        Ok(())
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        let symbol = |(address, size): (HostAddr, usize)| Symbol {
            address: DeviceAddr::from_host(address),
            size: (size != 0).then_some(size),
        };
        Ok(self.find(name).map(symbol))
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        // Only kernels that are shaped for a GPU have this variable.
        let is_per_team = self.definitions.contains_key(&*[name.to_bytes(), b"_kernel_environment"].concat());
        Ok(self.find(name).map(|(address, _)| Handle::new(address, is_per_team).0))
    }

    fn start(&self, _: &mut dyn Queue, pairs: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        indirect::add(self.number, self.base(), pairs);
        Ok(())
    }
}

impl Drop for CpuModule {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut();
        if !handle.is_null() {
            indirect::remove(self.number, self.base());
            // SAFETY: the handle is this module's own, and the core has forgotten its kernels and variables.
            unsafe { libc::dlclose(handle) };
        }
    }
}
