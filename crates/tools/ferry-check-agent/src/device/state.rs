//! What a device's agent knows, behind one lock. Only the hook, the fault handler and the probe's calls take it, and
//! its holder runs no instrumented code.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ferry_check_wire::Ask;

use super::image::Image;
use crate::arena::Arena;
use crate::platform::thread::Thread;
use crate::platform::unwind;
use crate::x86::decode::Disassembler;

pub struct Device {
    pub ask: Ask,
    pub arena: Option<Arena>,
    pub images: Vec<Image>,
    pub disassembler: Disassembler,
    /// The device's functions, by the addresses of the host's.
    pub indirect: BTreeMap<usize, usize>,
    /// By instruction: how often it has looked like a defect and been none.
    pub excuses: BTreeMap<usize, u64>,
    /// By call of a routine for memory: the round until which it is not judged.
    pub paused: BTreeMap<usize, u64>,
    pub stray_pages: usize,
}

static DEVICE: Mutex<Option<Device>> = Mutex::new(None);

fn lock() -> MutexGuard<'static, Option<Device>> {
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn create(ask: Ask) {
    let disassembler = Disassembler::new(Vec::new());
    let (images, indirect, excuses, paused) = Default::default();
    *lock() = Some(Device { ask, arena: None, images, disassembler, indirect, excuses, paused, stray_pages: 0 });
}

pub fn with<T>(body: impl FnOnce(&mut Device) -> T) -> T {
    let (mut device, in_engine) = (lock(), &Thread::current().in_engine);
    in_engine.set(true);
    let result = body(device.as_mut().expect("a device is served before it gets an image"));
    in_engine.set(false);
    result
}

/// For the fault handler. It gives `false` if the fault is the agent's own.
pub fn try_with(body: impl FnOnce(&mut Device) -> bool) -> bool {
    !Thread::current().in_engine.get() && with(body)
}

impl Device {
    pub fn image_of_copy(&self, address: usize) -> Option<&Image> {
        self.images.iter().find(|image| image.has_copied(address))
    }

    /// The kernel's call stack, by the addresses of its original code.
    pub fn call_stack(&self) -> Vec<usize> {
        unwind::call_stack_through(|code| Some(self.image_of_copy(code)?.placement(code)?.original))
    }
}
