//! Finds a region's kernel on a device, by the host address that its launch passes.

use std::ffi::{CStr, CString};

use ferry_abi::{EntryKind, HostAddr};
use ferry_device::{DeviceError, Kernel, Module};

use super::{Registered, Registry, Stage, State};
use crate::{Environment, Fault, Lane, Result};

/// A kernel on one device.
#[derive(Debug, Clone, Copy, Default)]
pub struct KernelEntry {
    pub handle: Kernel,
    pub name: &'static CStr,
    /// Whether it takes a launch environment when the argument block does not say.
    pub environment_first: bool,
}

/// The kernels that one lane has launched since the registry last changed.
#[derive(Default)]
pub(crate) struct KernelCache {
    generation: u64,
    latest: (HostAddr, KernelEntry),
    all: foldhash::HashMap<HostAddr, KernelEntry>,
}

impl Registry {
    /// The kernel of the region whose host address is `id`. The environment has loaded its images.
    #[inline(always)]
    pub fn kernel<'a>(&self, environment: &Environment, lane: &'a mut Lane, id: HostAddr) -> Result<&'a KernelEntry> {
        let cache = &mut lane.kernels;
        if cache.latest.0 != id || cache.generation != self.generation() {
            self.look_up(environment, cache, id)?;
        }
        Ok(&cache.latest.1)
    }

    #[inline(never)]
    fn look_up(&self, environment: &Environment, cache: &mut KernelCache, id: HostAddr) -> Result<()> {
        let generation = self.generation();
        if cache.generation != generation {
            cache.all.clear();
        }
        let kernel = match cache.all.get(&id) {
            Some(&kernel) => kernel,
            None => {
                let kernel = self.resolve(environment, id).map_err(|error| error.on(environment.number))?;
                cache.all.insert(id, kernel);
                kernel
            }
        };
        (cache.generation, cache.latest) = (generation, (id, kernel));
        Ok(())
    }

    #[cold]
    fn resolve(&self, environment: &Environment, id: HostAddr) -> Result<KernelEntry> {
        let mut guard = self.lock();
        let State { libraries, kernels, unlisted, texts, .. } = &mut *guard;
        if !kernels.contains_key(&id) {
            // Weak duplicates share one address, and the library that came first serves it.
            for registered in &*libraries {
                for (index, entry) in registered.library.entries.iter().enumerate() {
                    if entry.kind == EntryKind::Kernel {
                        kernels.entry(entry.address).or_insert((registered.key, index));
                    }
                }
            }
        }
        let found =
            kernels.get(&id).and_then(|&(key, index)| Some((libraries.iter().find(|it| it.key == key)?, index)));
        let (candidates, name) = match (found, unlisted.get(&id)) {
            (Some((owner, index)), _) => (std::slice::from_ref(owner), texts.keep(&owner.library.entries[index].name)),
            (None, Some(&Some(name))) => (&libraries[..], name),
            (None, _) => return Err(Fault::NoKernel { name: None, why: None }.into()),
        };
        let stage = |it: &Registered| it.stages.get(environment.number.index()).cloned().flatten();
        let stages: Vec<_> = candidates.iter().map(|it| (stage(it), it.library.environment_first)).collect();
        drop(guard);
        let mut why = None;
        for (stage, environment_first) in stages {
            match stage {
                Some(Stage::Ready(module, _) | Stage::Stopped(module) | Stage::Starting(module, _)) => {
                    if let Some(handle) = find_kernel(&*module, name)? {
                        return Ok(KernelEntry { handle, name, environment_first });
                    }
                }
                Some(Stage::Unfit(unfit)) => why = unfit,
                _ => {}
            }
        }
        Err(Fault::NoKernel { name: Some(name.to_string_lossy().into_owned()), why }.into())
    }

    /// `find_name` is called once for each `id`, with no lock held.
    pub fn name_kernel(&self, id: HostAddr, find_name: impl FnOnce() -> Option<CString>) {
        if !self.lock().unlisted.contains_key(&id) {
            let name = find_name();
            let State { unlisted, texts, .. } = &mut *self.lock();
            unlisted.insert(id, name.map(|name| texts.keep(&name)));
        }
    }
}

/// Classic Flang puts an underscore after a kernel's name in some places and not in others.
fn find_kernel(module: &dyn Module, name: &CStr) -> Result<Option<Kernel>, DeviceError> {
    if let Some(kernel) = module.kernel(name)? {
        return Ok(Some(kernel));
    }
    let name = name.to_bytes();
    let other = name.strip_suffix(b"_").map_or_else(|| [name, b"_"].concat(), Vec::from);
    CString::new(other).map_or(Ok(None), |other| module.kernel(&other))
}
