//! The images that a server has loaded, and their kernels, under the numbers that the client knows them by.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use ferry_device::{Device, DeviceNum, Kernel, Module, Result, Setup};
use ferry_model::Image;

use crate::wire::malformed;
use crate::{libraries, unpoisoned};

static DEVICE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// In a server, the number of devices that the program has.
pub fn served_device_count() -> Option<usize> {
    Some(DEVICE_COUNT.load(Relaxed)).filter(|&count| count != 0)
}

pub struct KnownKernel {
    pub handle: Kernel,
    pub name: CString,
    module: u64,
}

/// Numbers are not used twice.
#[derive(Default)]
pub struct Modules {
    modules: RwLock<Vec<Option<Arc<dyn Module>>>>,
    kernels: RwLock<Vec<Option<KnownKernel>>>,
}

fn add<T>(list: &RwLock<Vec<Option<T>>>, value: T) -> u64 {
    let mut list = unpoisoned(list.write());
    list.push(Some(value));
    list.len() as u64 - 1
}

impl Modules {
    pub fn load(&self, device: &dyn Device, image: &mut [u8], libraries: &[u8], setup: Setup) -> Result<u64> {
        if setup.number.index() >= DeviceNum::LIMIT {
            return Err(malformed("the device's number is too high"));
        }
        DEVICE_COUNT.store(setup.device_count, Relaxed);
        libraries::provide(libraries, image);
        let module = device.stage(&Image::new(image), setup)?;
        module.open()?;
        Ok(add(&self.modules, module))
    }

    pub fn get(&self, module: u64) -> Result<Arc<dyn Module>> {
        let found = unpoisoned(self.modules.read()).get(module as usize).cloned();
        found.flatten().ok_or_else(|| malformed("there is no such module"))
    }

    pub fn unload(&self, module: u64) {
        for kernel in unpoisoned(self.kernels.write()).iter_mut() {
            kernel.take_if(|kernel| kernel.module == module);
        }
        // Its destructors run after the lock is released.
        let _unloaded = unpoisoned(self.modules.write()).get_mut(module as usize).and_then(Option::take);
    }

    pub fn find_kernel(&self, module: u64, name: &CStr) -> Result<Option<u64>> {
        let found = self.get(module)?.kernel(name)?;
        Ok(found.map(|handle| add(&self.kernels, KnownKernel { handle, name: name.into(), module })))
    }

    #[inline]
    pub fn with_kernel<T>(&self, kernel: u64, read: impl FnOnce(&KnownKernel) -> T) -> Result<T> {
        let kernels = unpoisoned(self.kernels.read());
        let known = kernels.get(kernel as usize).and_then(Option::as_ref);
        known.map(read).ok_or_else(|| malformed("there is no such kernel"))
    }
}
