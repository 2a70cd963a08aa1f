//! The device side of OMPT, OpenMP's tool interface.
//!
//! libomp finds the tool and keeps its callbacks. [`connect`] asks libomp for them, and [`Ompt`] turns the core's
//! events into calls and trace records. Where the specification leaves a choice, this follows LLVM, because that is
//! what tools are tested against. The interface has no context argument, so its state is global.

mod abi;
mod device;
mod scope;
mod tool;
mod trace;

use std::sync::{Mutex, MutexGuard};

use ferry_core::{Event, Interest, Observer};
use ferry_device::DeviceNum;
use ferry_model::{HostAddr, Location};
pub use tool::connect;

/// The observer that serves a tool, with what it needs to know about the process.
pub struct Ompt {
    /// Where the program has called into the runtime on this thread.
    pub caller: fn() -> HostAddr,
    /// The host's device number.
    pub host: fn() -> usize,
}

impl Observer for Ompt {
    fn interest(&self) -> Interest {
        if tool::active().is_some() { Interest::Steps } else { Interest::Warnings }
    }

    fn observe(&self, number: DeviceNum, _: Location, event: Event<'_>) {
        let Some(tool) = tool::active() else { return };
        let device = device::get(number);
        match event {
            Event::Loading(environment) => device.initialize(tool, environment, trace::lookup),
            Event::Loaded(image) => device.load(tool, image),
            Event::Unloaded(image) => device.unload(tool, image),
            _ => scope::observe(self, tool, device, event),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    ferry_sys::unpoisoned(mutex.lock())
}
