//! One device's copy of an image: a shared object that the dynamic loader maps.

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use ferry_abi::layout::{ClassicEntry, VersionedEntry};
use ferry_device::{DeviceAddr, DeviceError, DeviceNum, Kernel, Module, Queue, Result, Symbol};
use ferry_model::HostAddr;
use ferry_sys::{objects, unpoisoned};

use crate::image_file::ImageFile;
use crate::kernel::Handle;
use crate::rebind::{Definition, Reference, rebind};
use crate::{CpuOptions, Shared, destructors, indirect, linker};

pub struct CpuModule {
    image: Arc<Loaded>,
    device: Arc<Shared>,
    path: CString,
    loaded: fn(),
}

/// An image, which stays loaded while another is bound to it.
pub struct Loaded {
    number: DeviceNum,
    handle: AtomicPtr<c_void>,
    /// Where it is loaded, or zero.
    base: AtomicUsize,
    definitions: foldhash::HashMap<Box<[u8]>, Definition>,
    is_imported: AtomicBool,
    links: Mutex<Links>,
}

struct Links {
    file: Option<ImageFile>,
    /// Those that neither ferry nor another image has answered.
    unbound: Vec<Reference>,
    providers: Vec<Arc<Loaded>>,
}

impl CpuModule {
    pub fn stage(image: &[u8], number: DeviceNum, options: &CpuOptions, device: Arc<Shared>) -> Result<Self> {
        let (others, mut providers, mut refusal) = (device.linker.images(), Vec::new(), None);
        let rebound = rebind(image, |name, all| {
            if let Some(stub) = indirect::replacement(name, number) {
                return Some(stub);
            }
            let bound = (options.imports.bind)(name, number.0, all).map_err(|why| refusal = Some(why));
            bound.ok().flatten().or_else(|| destructors::replacement(name)).or_else(|| {
                let (provider, address) = linker::provider(&others, name)?;
                provider.is_imported.store(true, Relaxed);
                providers.push(Arc::clone(provider));
                Some(address)
            })
        })
        .map_err(|error| DeviceError::new(format!("the device image is not a valid shared object: {error}")))?;
        if let Some(why) = refusal {
            return Err(DeviceError::with_help(format!("cannot load the device image: {why}"), "use a newer ferry"));
        }
        let (file, path) =
            ImageFile::new(image, &[(rebound.table_offset, &rebound.table)], number, options.image_folder)?;
        let image = Arc::new(Loaded {
            number,
            handle: AtomicPtr::default(),
            base: AtomicUsize::new(0),
            definitions: rebound.definitions,
            is_imported: AtomicBool::new(false),
            links: Mutex::new(Links { file: Some(file), unbound: rebound.unbound, providers }),
        });
        Ok(Self { image, device, path, loaded: options.imports.loaded })
    }

    /// The address and size of a symbol. Old compilers keep some local, and export only their offload entries.
    fn find(&self, name: &CStr) -> Option<(HostAddr, usize)> {
        let exported =
            |name: &[u8]| self.image.definitions.get(name).map(|it| (self.image.base() + it.offset, it.size));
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
}

impl Loaded {
    fn base(&self) -> HostAddr {
        let base = HostAddr(self.base.load(Acquire));
        assert!(!base.is_null(), "a module is opened before it is searched");
        base
    }

    pub fn extent(&self) -> Range<usize> {
        objects::at(self.base().0).map_or(0..0, |(extent, _)| extent)
    }

    /// Whether another image's kernels can reach its code.
    pub fn is_imported(&self) -> bool {
        self.is_imported.load(Relaxed)
    }

    /// The address of a definition that other images may use.
    pub fn export(&self, name: &[u8]) -> Option<usize> {
        self.definitions.get(name).map(|definition| self.base().0 + definition.offset)
    }

    /// Repoints the references that `provider` answers.
    pub fn bind_to(&self, provider: &Arc<Self>) -> std::io::Result<()> {
        let mut links = unpoisoned(self.links.lock());
        let answered = links.unbound.extract_if(.., |it| provider.definitions.contains_key(&it.name));
        let changes: Vec<_> = answered
            .filter_map(|reference| {
                // SAFETY: the loader has written this word of the image, and `rebind` keeps only aligned ones.
                let slot = unsafe { &*(self.base() + reference.offset).as_ptr::<AtomicUsize>() };
                Some((slot, provider.export(&reference.name)?.wrapping_add_signed(reference.addend)))
            })
            .collect();
        if changes.is_empty() {
            return Ok(());
        }
        provider.is_imported.store(true, Relaxed);
        links.providers.push(Arc::clone(provider));
        drop(links);
        let mut written = Ok(());
        objects::for_each(|object| {
            if object.holds(self.base().0) {
                // SAFETY: the image is loaded, and each value is the device's version of its slot's symbol.
                written = unsafe { object.write_slots(&changes) };
            }
        });
        written
    }
}

impl Module for CpuModule {
    fn open(&self) -> Result<()> {
        let image = &self.image;
        // SAFETY: running the image's constructors is what the program asked for. The loader lets one thread do that,
        // and gives the others the same handle afterwards. A link map starts with the load address.
        let is_first = unsafe {
            let handle = libc::dlopen(self.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() {
                let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                let why = why.trim_start_matches(&*self.path.to_string_lossy()).trim_start_matches(": ");
                let help = "everything that a target region uses must be `declare target`, or in a loaded library";
                return Err(DeviceError::with_help(format!("cannot load the device image: {why}"), help));
            }
            let mut link_map = std::ptr::null::<usize>();
            libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            image.base.swap(*link_map, AcqRel);
            let is_first = image.handle.compare_exchange(std::ptr::null_mut(), handle, AcqRel, Acquire).is_ok();
            if !is_first {
                libc::dlclose(handle);
            }
            is_first
        };
        if is_first {
            unpoisoned(image.links.lock()).file.take_if(|file| file.is_surplus());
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
        let is_per_team = self.image.definitions.contains_key(&*[name.to_bytes(), b"_kernel_environment"].concat());
        Ok(self.find(name).map(|(address, _)| Handle::new(address, is_per_team).0))
    }

    fn share(&self, name: &CStr, first: DeviceAddr) -> Result<()> {
        let (own, first) = (self.image.definitions.get(name.to_bytes()), first.to_host());
        let has_it = |image: &Arc<Loaded>| {
            let other = image.definitions.get(name.to_bytes()).zip(own);
            other.is_some_and(|(other, own)| {
                other.is_writable && own.is_writable && other.size == own.size && image.base() + other.offset == first
            })
        };
        if let Some((own, first_image)) = own.zip(self.device.linker.images().into_iter().find(has_it)) {
            let duplicate = (Arc::clone(&self.image), self.image.base() + own.offset);
            // SAFETY: both are writable variables of this size.
            unsafe { self.device.duplicates.add(duplicate, (first_image, first), own.size) };
        }
        Ok(())
    }

    fn start(&self, _: &mut dyn Queue, pairs: &[(HostAddr, DeviceAddr)]) -> Result<()> {
        indirect::add(self.image.number, self.image.base(), pairs);
        let linked = self.device.linker.add(&self.image);
        linked.map_err(|error| DeviceError::new(format!("cannot link the device images: {error}")))
    }

    fn stop(&self, _: &mut dyn Queue) -> Result<()> {
        self.device.duplicates.remove(&self.image);
        Ok(())
    }
}

impl Drop for CpuModule {
    fn drop(&mut self) {
        self.device.duplicates.remove(&self.image);
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut();
        if !handle.is_null() {
            indirect::remove(self.number, self.base());
            // SAFETY: the handle is this image's own, and the core has forgotten its kernels and variables.
            unsafe { libc::dlclose(handle) };
        }
    }
}
