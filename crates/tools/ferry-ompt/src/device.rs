//! A device as a tool sees it: it is initialised before its first image loads, and finalised after its last has gone.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use ferry_core::DeviceView;
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::Image;

use crate::abi::{Lookup, NO_ADDRESS};
use crate::lock;
use crate::tool::Tool;
use crate::trace::Trace;

const DOCUMENTATION: &CStr = c"ferry traces target constructs, data operations and kernels, in OMPT's own records. \
    Device times count nanoseconds.";

/// A tool holds its address as an `ompt_device_t *`.
#[derive(Default)]
pub struct Device {
    pub number: c_int,
    name: OnceLock<CString>,
    pub processors: OnceLock<Option<u32>>,
    /// Held while the tool hears of the initialisation, so that no other thread's event comes first.
    initializing: Mutex<()>,
    initialized: AtomicBool,
    /// The loaded images, whose addresses serve as their identifiers.
    images: Mutex<BTreeSet<usize>>,
    /// What `omp_target_alloc` has returned. `omp_target_free` is also given blocks that no device owns.
    pub blocks: Mutex<BTreeSet<DeviceAddr>>,
    pub trace: Trace,
}

static DEVICES: [OnceLock<Box<Device>>; DeviceNum::LIMIT] = [const { OnceLock::new() }; DeviceNum::LIMIT];

pub fn get(number: DeviceNum) -> &'static Device {
    DEVICES[number.index()].get_or_init(|| {
        Box::new(Device { number: number.0 as c_int, trace: Trace::new(number.0 as c_int), ..Device::default() })
    })
}

pub fn all() -> impl Iterator<Item = &'static Device> {
    DEVICES.iter().filter_map(|device| Some(&**device.get()?))
}

impl Device {
    pub fn initialize(&'static self, tool: &Tool, environment: &dyn DeviceView, lookup: Lookup) {
        thread_local!(static INITIALIZING: Cell<bool> = const { Cell::new(false) });
        // The callback may use a device itself.
        let nested = INITIALIZING.replace(true);
        let _others_wait = (!nested).then(|| lock(&self.initializing));
        if !self.initialized.swap(true, Relaxed)
            && let Some(callback) = tool.device_initialize()
        {
            let device = environment.device();
            let name = self.name.get_or_init(|| CString::new(device.info().name.clone()).unwrap_or_default());
            self.processors.get_or_init(|| device.processors());
            callback(self.number, name.as_ptr(), std::ptr::from_ref(self).cast(), lookup, DOCUMENTATION.as_ptr());
        }
        INITIALIZING.set(nested);
    }

    pub fn load(&self, tool: &Tool, image: &Image<'_>) {
        let address = image.bytes.as_ptr().addr();
        lock(&self.images).insert(address);
        if let Some(callback) = tool.device_load() {
            let (no_file, no_offset) = (std::ptr::null(), -1);
            callback(
                self.number,
                no_file,
                no_offset,
                NO_ADDRESS,
                image.bytes.len(),
                address,
                NO_ADDRESS,
                address as u64,
            );
        }
    }

    /// At exit this comes before the tool's finalizer, which is the last moment to hand over trace records.
    pub fn unload(&self, tool: &Tool, image: &Image<'_>) {
        let address = image.bytes.as_ptr().addr();
        let mut images = lock(&self.images);
        images.remove(&address);
        let was_last = images.is_empty();
        drop(images);
        self.trace.flush();
        if let Some(callback) = tool.device_unload() {
            callback(self.number, address as u64);
        }
        if was_last && self.initialized.swap(false, Relaxed) {
            self.trace.stop();
            if let Some(callback) = tool.device_finalize() {
                callback(self.number);
            }
        }
    }
}
