//! Numbers the devices that can run the registered libraries, and has each one ready on its first use.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use ferry_device::{Backend, Cause, Device, DeviceError, DeviceNum, Setup};
use ferry_model::{HostAddr, HostRange, Image, ImageFormat, Library, Requires};

use crate::environment::{Environment, Options};
use crate::error::{Fault, Result};
use crate::event::Observers;
use crate::registry::{LibraryKey, Registry, State, best_image};
use crate::selector::{Selector, Traits};

/// A back end, and what it found once an image asked for it.
struct Source {
    backend: Box<dyn Backend>,
    devices: OnceLock<Result<Vec<Arc<dyn Device>>, DeviceError>>,
}

pub struct Runtime {
    sources: Vec<Source>,
    options: Options,
    observers: Arc<Observers>,
    pub(crate) registry: Registry,
    /// The generation of the registry for which devices have been sought.
    discovered: AtomicU64,
    /// Numbers never change: a library that is loaded later can only add devices.
    environments: Arc<[OnceLock<Arc<Environment>>; DeviceNum::LIMIT]>,
    count: AtomicUsize,
    available: Option<Selector>,
}

impl Runtime {
    /// Devices are numbered in the order of `backends`.
    pub fn new(backends: Vec<Box<dyn Backend>>, options: Options, observers: Arc<Observers>) -> Self {
        // Asked now, when the process most likely has one thread.
        ferry_sys::membarrier::is_available();
        Self {
            sources: backends.into_iter().map(|backend| Source { backend, devices: OnceLock::new() }).collect(),
            options,
            observers,
            registry: Registry::default(),
            discovered: AtomicU64::new(0),
            environments: Arc::new([const { OnceLock::new() }; DeviceNum::LIMIT]),
            available: None,
            count: AtomicUsize::new(0),
        }
    }

    /// Uses only the devices that `selector` picks, in its order.
    pub fn with_available(self, selector: Option<Selector>) -> Self {
        Self { available: selector, ..self }
    }

    /// The number of the first device that `selector` picks.
    pub fn first_selected(&self, selector: &Selector) -> Option<usize> {
        self.device_count();
        let state = self.registry.lock();
        let devices: Vec<_> = self.environments().map(|environment| traits(environment.device(), &state)).collect();
        selector.select(&devices).first().copied()
    }

    pub fn observers(&self) -> &Observers {
        &self.observers
    }

    /// Loads nothing. The library's images must stay valid until it is unloaded.
    pub fn register(&self, key: LibraryKey, library: Library<'static>) -> Result<()> {
        self.require(library.requires)?;
        self.registry.add(key, library);
        Ok(())
    }

    pub fn require(&self, requires: Requires) -> Result<()> {
        let mut state = self.registry.lock();
        if (state.requires | requires).contains(Requires::NONE | Requires::UNIFIED_SHARED_MEMORY) {
            return Err(Fault::RequiresConflict.into());
        }
        state.requires |= requires;
        let unified = state.requires.contains(Requires::UNIFIED_SHARED_MEMORY);
        for environment in self.environments().filter(|environment| environment.unified.load(Relaxed) != unified) {
            let mut table = environment.table.write();
            environment.unified.store(unified, Relaxed);
            table.change_epoch();
        }
        Ok(())
    }

    /// For `dlclose`: runs the library's device destructors, and forgets its images and the mappings in `extent`.
    pub fn unload(&self, key: LibraryKey, extent: HostRange) -> Result<()> {
        self.registry.retire(key, Some(extent), self.environments())
    }

    /// For `exit`: runs the library's device destructors and leaves it loaded, since others may still offload.
    pub fn stop(&self, key: LibraryKey) -> Result<()> {
        self.registry.retire(key, None, self.environments())
    }

    /// Stops every library, the latest first, on the devices whose drivers are about to shut down.
    pub fn stop_before_drivers(&self) -> Result<()> {
        let ending = || self.environments().filter(|environment| environment.device.ends_at_exit());
        let keys = self.registry.lock().keys();
        keys.into_iter().rev().map(|key| self.registry.retire(key, None, ending())).fold(Ok(()), Result::and)
    }

    #[inline]
    pub fn device_count(&self) -> usize {
        if self.discovered.load(Acquire) != self.registry.generation() {
            self.discover();
        }
        self.count.load(Acquire)
    }

    /// Changes whenever a library comes or goes.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.registry.generation()
    }

    /// The devices found so far, whether or not they have been used.
    pub fn environments(&self) -> impl Iterator<Item = &Environment> {
        self.environments.iter().map_while(OnceLock::get).map(|environment| &**environment)
    }

    /// The device `number`, with every registered image loaded.
    #[inline(always)]
    pub fn environment(&self, number: usize) -> Result<&Arc<Environment>> {
        match self.ready(number) {
            Some(environment) => Ok(environment),
            None => self.prepare(number),
        }
    }

    /// The device `number`, if it exists and has nothing to load.
    #[inline(always)]
    pub fn ready(&self, number: usize) -> Option<&Arc<Environment>> {
        let environment = self.environments.get(number)?.get()?;
        (environment.loaded.load(Acquire) == self.registry.generation()).then_some(environment)
    }

    #[cold]
    fn prepare(&self, number: usize) -> Result<&Arc<Environment>> {
        let count = self.device_count();
        let environment = self.environments.get(number).and_then(OnceLock::get);
        let environment = environment.ok_or(Fault::NoSuchDevice { number: number as i64, count })?;
        self.registry.load(environment, Setup { number: environment.number, device_count: count })?;
        Ok(environment)
    }

    /// Lets the kernel of a region that has no entry be found by its name.
    pub fn name_kernel(&self, id: HostAddr, find_name: impl FnOnce() -> Option<std::ffi::CString>) {
        self.registry.name_kernel(id, find_name);
    }

    /// Why images that are registered have no device. It is empty if the program has no images at all.
    pub fn missing_devices(&self) -> Vec<DeviceError> {
        let state = self.registry.lock();
        let mut reasons = Vec::new();
        for source in &self.sources {
            let claimed = || state.images().filter(|image| source.backend.claims(image));
            match source.devices.get() {
                Some(Ok(devices)) => {
                    let unfit = devices.iter().filter_map(|device| suitability(&**device, claimed(), &state).err());
                    // The first of the devices that have one remedy speaks for them all.
                    let mut remedies = foldhash::HashSet::default();
                    let remedy = |why: &DeviceError| why.help().map_or_else(|| why.to_string(), String::from);
                    reasons.extend(unfit.flatten().filter(|why| remedies.insert(remedy(why))));
                }
                Some(Err(error)) => reasons.push(error.clone()),
                None => {}
            }
        }
        let unclaimed = state.images().filter(|image| !self.sources.iter().any(|source| source.backend.claims(image)));
        reasons.extend(unclaimed.map(no_backend));
        if reasons.is_empty() && self.available.is_some() && state.images().next().is_some() {
            reasons.push(DeviceError::with_help("OMP_AVAILABLE_DEVICES picks no device", "`ferry devices` lists them"));
        }
        reasons.dedup();
        reasons
    }

    /// For each vendor whose GPUs the machine has and an image is meant for, why none of them can be used.
    pub fn unused_gpus(&self) -> Vec<DeviceError> {
        let state = self.registry.lock();
        let why = |source: &Source| match source.devices.get()? {
            Ok(devices) => {
                let claimed = || state.images().filter(|image| source.backend.claims(image));
                let unfit = devices.iter().map(|device| suitability(&**device, claimed(), &state).err());
                unfit.collect::<Option<Vec<_>>>()?.into_iter().flatten().next()
            }
            Err(error) => (error.cause() != Cause::Absent).then(|| error.clone()),
        };
        let is_wanted = |vendor| self.available.as_ref().is_none_or(|selector| selector.may_pick(vendor));
        self.sources.iter().filter(|source| source.backend.vendor().is_some_and(is_wanted)).filter_map(why).collect()
    }

    #[cold]
    fn discover(&self) {
        let generation = self.registry.generation();
        for source in self.sources.iter().filter(|source| source.devices.get().is_none()) {
            let wanted = self.registry.lock().images().any(|image| source.backend.claims(image));
            if wanted {
                // Probing may enter the dynamic loader, so threads race to it instead of waiting for each other.
                let _ = source.devices.set(source.backend.devices());
            }
        }
        let state = self.registry.lock();
        let found = self.sources.iter().filter_map(|source| source.devices.get()?.as_ref().ok()).flatten();
        let mut usable: Vec<_> =
            found.filter(|device| suitability(&***device, state.images(), &state).is_ok()).collect();
        if let Some(selector) = &self.available {
            let devices: Vec<_> = usable.iter().map(|device| traits(&***device, &state)).collect();
            usable = selector.select(&devices).into_iter().map(|index| usable[index]).collect();
        }
        for device in usable {
            let number = self.count.load(Relaxed);
            if number < DeviceNum::LIMIT && !self.environments().any(|known| Arc::ptr_eq(&known.device, device)) {
                let (device, observers) = (Arc::clone(device), Arc::clone(&self.observers));
                let environment = Environment::new(DeviceNum(number as u32), device, self.options, observers);
                environment.unified.store(state.requires.contains(Requires::UNIFIED_SHARED_MEMORY), Relaxed);
                // CPU devices draw on one memory.
                let all = Arc::downgrade(&self.environments);
                environment.pool.set_relief(move || {
                    let Some(all) = all.upgrade() else { return };
                    let others = all.iter().map_while(OnceLock::get).filter(|other| other.number.index() != number);
                    others.for_each(|other| other.pool.relieve());
                });
                self.environments[number].get_or_init(|| Arc::new(environment));
                self.count.store(number + 1, Release);
            }
        }
        self.discovered.fetch_max(generation, Release);
    }
}

fn traits<'a>(device: &'a dyn Device, state: &State) -> Traits<'a> {
    Traits { vendor: best_image(device, state.images()).ok().and_then(Image::vendor), uid: &device.info().uid }
}

fn no_backend(image: &Image<'_>) -> DeviceError {
    let what = format!("no back end is in use for {}", image.format);
    if image.format == ImageFormat::X86_64 || image.vendor().is_some() {
        let help = "--device or FERRY_DEVICE has chosen another kind; leave it out, or build for that kind";
        return DeviceError::with_help(what, help);
    }
    DeviceError::new(what)
}

fn suitability<'a>(
    device: &dyn Device,
    images: impl IntoIterator<Item = &'a Image<'static>>,
    state: &State,
) -> Result<(), Option<DeviceError>> {
    best_image(device, images)?;
    Ok(device.info().meets(state.requires)?)
}
