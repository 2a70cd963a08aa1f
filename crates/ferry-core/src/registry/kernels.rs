//! Finds a region's kernel on a device, by the host address that its launch passes.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};

use ferry_device::Kernel;
use ferry_model::{Convention, EntryKind, HostAddr};

use super::libraries::{Registered, Registry, Stage, State};
use crate::environment::Environment;
use crate::error::{Fault, Result};

/// A kernel on one device.
#[derive(Debug, Clone, Copy, Default)]
pub struct KernelEntry {
    pub handle: Kernel,
    pub name: &'static CStr,
    /// Its library's, for a launch that does not say.
    pub convention: Convention,
}

/// The kernels that one thread has launched since the registry last changed.
#[derive(Default)]
pub(crate) struct KernelCache {
    generation: u64,
    latest: (HostAddr, KernelEntry),
    all: foldhash::HashMap<HostAddr, KernelEntry>,
}

impl KernelCache {
    /// The kernel of the region whose host address is `id`. The environment has loaded its images.
    #[inline(always)]
    pub fn get(&mut self, registry: &Registry, environment: &Environment, id: HostAddr) -> Result<&KernelEntry> {
        if self.latest.0 != id || self.generation != registry.generation() {
            self.look_up(registry, environment, id)?;
        }
        Ok(&self.latest.1)
    }

    #[inline(never)]
    fn look_up(&mut self, registry: &Registry, environment: &Environment, id: HostAddr) -> Result<()> {
        let generation = registry.generation();
        if self.generation != generation {
            self.all.clear();
        }
        let kernel = match self.all.get(&id) {
            Some(&kernel) => kernel,
            None => {
                let kernel = registry.resolve(environment, id).map_err(|error| error.on(environment.number))?;
                self.all.insert(id, kernel);
                kernel
            }
        };
        (self.generation, self.latest) = (generation, (id, kernel));
        Ok(())
    }
}

impl Registry {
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
        let stages: Vec<_> = candidates.iter().map(|it| (stage(it), it.library.convention, it.library.alias)).collect();
        drop(guard);
        let mut why = None;
        for (stage, convention, alias) in stages {
            match stage {
                Some(Stage::Ready(module, _) | Stage::Stopped(module) | Stage::Starting(module, _)) => {
                    for spelling in [Some(name.into()), alias.and_then(|alias| alias(name))].iter().flatten() {
                        if let Some(handle) = module.kernel(spelling)? {
                            return Ok(KernelEntry { handle, name, convention });
                        }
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
