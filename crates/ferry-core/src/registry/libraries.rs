//! The registered libraries, and each device's copy of their images.
//!
//! Loading an image enters the dynamic loader, and a thread that holds the loader's lock may be running a constructor
//! that offloads. So no thread waits for another to load: all that need an image open the same staged copy with no
//! lock held, and the first to come back maps its variables.

#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use ferry_device::{Device, DeviceError, Module, Setup};
use ferry_model::{HostAddr, HostRange, Image, Library, Requires, Retainer};
use ferry_sys::unpoisoned;

use super::lifecycle;
use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::event::Event;

/// Identifies a library between its registration and its unregistration.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LibraryKey(pub HostAddr);

/// Unlike the standard library's, this can be had after a thread's local data is gone, as when its end calls `exit`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ThreadId(HostAddr);

impl ThreadId {
    fn current() -> Self {
        thread_local!(static MARK: u8 = const { 0 });
        MARK.with(|mark| Self(HostAddr::of(mark)))
    }
}

/// How far one device has got with one library.
#[derive(Clone)]
pub(super) enum Stage {
    /// The library has no image for the device, for this reason.
    Unfit(Option<DeviceError>),
    /// The device has a copy of the image, which is not loaded yet.
    Staged(Arc<dyn Module>),
    /// This thread is mapping its variables and running its constructors.
    Starting(Arc<dyn Module>, ThreadId),
    /// With the host addresses of the mappings that it made.
    Ready(Arc<dyn Module>, Vec<HostAddr>),
    /// As `Ready`, after its destructors have run at exit.
    Stopped(Arc<dyn Module>),
    Failed(Error),
}

pub(super) struct Registered {
    pub(super) key: LibraryKey,
    pub(super) library: Arc<Library<'static>>,
    /// By device number.
    pub(super) stages: Vec<Option<Stage>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(super) libraries: Vec<Registered>,
    /// The library and the entry of each kernel's host address, filled on first use.
    pub(super) kernels: foldhash::HashMap<HostAddr, (LibraryKey, usize)>,
    /// The names of kernels that have no entry, where they could be found out.
    pub(super) unlisted: foldhash::HashMap<HostAddr, Option<&'static CStr>>,
    pub requires: Requires,
    pub(super) texts: Retainer,
}

impl State {
    pub fn images(&self) -> impl Iterator<Item = &Image<'static>> {
        self.libraries.iter().flat_map(|registered| &registered.library.images)
    }

    pub fn keys(&self) -> Vec<LibraryKey> {
        self.libraries.iter().map(|registered| registered.key).collect()
    }

    /// The stage of `library` on a device, unless the library has been unregistered.
    fn stage(&mut self, library: &Arc<Library<'static>>, device: usize) -> Option<&mut Stage> {
        let registered = self.libraries.iter_mut().find(|registered| Arc::ptr_eq(&registered.library, library))?;
        registered.stages.get_mut(device)?.as_mut()
    }

    /// After `fork`: nobody will finish what another thread had begun.
    pub fn forget_other_threads(&mut self) {
        for stage in self.libraries.iter_mut().flat_map(|registered| &mut registered.stages).flatten() {
            if let Stage::Starting(module, _) = stage {
                *stage = Stage::Staged(Arc::clone(module));
            }
        }
    }
}

/// The image that suits `device` best, or why the closest one does not.
pub(crate) fn best_image<'a>(
    device: &dyn Device,
    images: impl IntoIterator<Item = &'a Image<'static>>,
) -> Result<&'a Image<'static>, Option<DeviceError>> {
    let (mut best, mut why) = (None, None::<DeviceError>);
    for image in images {
        match device.fit(image) {
            Ok(rank) if best.is_none_or(|(_, best)| rank > best) => best = Some((image, rank)),
            Ok(_) => {}
            Err(error) if why.as_ref().is_none_or(|why| why.help().is_none()) => why = Some(error),
            Err(_) => {}
        }
    }
    best.map(|(image, _)| image).ok_or(why)
}

pub(crate) struct Registry {
    /// Changes whenever a library comes or goes. It starts above the zero of a device that has loaded nothing.
    generation: AtomicU64,
    state: Mutex<State>,
    started: Condvar,
}

impl Default for Registry {
    fn default() -> Self {
        Self { generation: AtomicU64::new(1), state: Mutex::default(), started: Condvar::new() }
    }
}

impl Registry {
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    pub fn add(&self, key: LibraryKey, library: Library<'static>) {
        let mut state = self.lock();
        if state.libraries.iter().all(|registered| registered.key != key) {
            state.libraries.push(Registered { key, library: Arc::new(library), stages: Vec::new() });
            self.generation.fetch_add(1, Release);
        }
    }

    /// Runs the library's device destructors. With an `extent`, its storage is about to go, and it is unloaded too.
    pub fn retire<'a>(
        &self,
        key: LibraryKey,
        extent: Option<HostRange>,
        environments: impl Iterator<Item = &'a Environment>,
    ) -> Result<()> {
        let environments: Vec<_> = environments.collect();
        let me = ThreadId::current();
        let starting = |stage: &Option<Stage>| matches!(stage, Some(Stage::Starting(_, owner)) if *owner != me);
        let waiting =
            |state: &mut State| state.libraries.iter().any(|it| it.key == key && it.stages.iter().any(starting));
        let mut state = unpoisoned(self.started.wait_while(self.lock(), waiting));
        let Some(index) = state.libraries.iter().position(|registered| registered.key == key) else { return Ok(()) };
        let registered = &mut state.libraries[index];
        let (library, stages) = (Arc::clone(&registered.library), registered.stages.clone());
        for environment in &environments {
            if let Some(Some(stage)) = registered.stages.get_mut(environment.number.index())
                && let Stage::Ready(module, _) = stage
            {
                *stage = Stage::Stopped(Arc::clone(module));
            }
        }
        if extent.is_some() {
            state.libraries.remove(index);
            state.kernels.clear();
            state.unlisted.clear();
            self.generation.fetch_add(1, Release);
        }
        drop(state);

        let mut result = Ok(());
        for environment in environments {
            let mut globals = &[][..];
            if let Some(Some(Stage::Ready(module, mapped))) = stages.get(environment.number.index()) {
                globals = mapped;
                result = result.and(lifecycle::stop(environment, &library, &**module));
                emit_image(environment, &library, |image| Event::Unloaded(image));
            }
            if let Some(extent) = extent {
                environment.forget_library(extent, globals, &mut self.lock().texts);
            }
        }
        result
    }

    /// Loads every registered image that `environment` does not have yet.
    #[cold]
    pub fn load(&self, environment: &Environment, setup: Setup) -> Result<()> {
        let (me, number) = (ThreadId::current(), environment.number.index());
        let mut state = self.lock();
        // A device constructor that calls back in must not wait for itself, nor tell others that all is loaded.
        let mut reentered = false;
        let mut index = 0;
        while let Some(registered) = state.libraries.get_mut(index) {
            let library = Arc::clone(&registered.library);
            registered.stages.resize(registered.stages.len().max(number + 1), None);
            let stage = registered.stages[number].get_or_insert_with(|| {
                match best_image(environment.device(), &library.images).map(|it| environment.device.stage(it, setup)) {
                    Ok(Ok(module)) => Stage::Staged(module),
                    Ok(Err(error)) => Stage::Failed(environment.fail(error)),
                    Err(why) => Stage::Unfit(why),
                }
            });
            index += 1;
            match stage {
                Stage::Unfit(_) | Stage::Ready(..) | Stage::Stopped(_) => continue,
                Stage::Failed(error) => return Err(error.clone()),
                Stage::Starting(_, owner) if *owner == me => {
                    reentered = true;
                    continue;
                }
                Stage::Starting(..) => state = unpoisoned(self.started.wait(state)),
                Stage::Staged(module) => {
                    let module = Arc::clone(module);
                    drop(state);
                    self.open(environment, &library, module);
                    state = self.lock();
                }
            }
            // The list may have changed while the lock was released.
            index = 0;
        }
        if !reentered {
            environment.loaded.store(self.generation(), Release);
        }
        Ok(())
    }

    fn open(&self, environment: &Environment, library: &Arc<Library<'static>>, module: Arc<dyn Module>) {
        let number = environment.number.index();
        environment.emit(Event::Loading(environment));
        // A GPU's driver takes the image's memory from what the pool has left it.
        if !environment.info.synchronous {
            environment.pool.lock().trim();
        }
        let opened = module.open().map_err(|error| environment.fail(error));
        match self.lock().stage(library, number) {
            Some(stage @ Stage::Staged(_)) => *stage = Stage::Starting(Arc::clone(&module), ThreadId::current()),
            _ => return,
        }
        let started =
            opened.and_then(|()| lifecycle::start(environment, library, &*module, |name| self.lock().texts.keep(name)));
        if started.is_ok() {
            emit_image(environment, library, |image| Event::Loaded(image));
        }
        if let Some(stage) = self.lock().stage(library, number) {
            *stage = started.map_or_else(Stage::Failed, |globals| Stage::Ready(Arc::clone(&module), globals));
        }
        self.started.notify_all();
    }
}

fn emit_image(environment: &Environment, library: &Library<'static>, event: for<'a> fn(&'a Image<'a>) -> Event<'a>) {
    if environment.observers.is_listening()
        && let Ok(image) = best_image(environment.device(), &library.images)
    {
        environment.emit(event(image));
    }
}
