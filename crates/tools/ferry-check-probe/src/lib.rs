//! The part of the checker that is in the runtime. It only translates; the agent, a library of its own, does the work.
//!
//! A checked device is an isolated one whose memory and copies are the agent's. An observer adds what a back end
//! never sees: names, clauses and source positions.

mod agent;
mod construct;
mod device;
mod observer;
mod queue;

use std::sync::Arc;

pub use ferry_check_wire::SOCKET_VARIABLE;
use ferry_check_wire::{Call, FOUND_ERRORS};
use ferry_core::Observer;
use ferry_device::{Backend, Device, DeviceError, Result};
use ferry_remote::{IsolatedBackend, IsolatedOptions, Listener, Service};

/// The name under which a child is asked for [`service`].
pub const SERVICE: &str = "check";

/// For the program: `devices` checked devices like those of `twin`, and the observer that they need.
pub fn start(
    twin: Box<dyn Backend>,
    devices: usize,
    options: IsolatedOptions,
) -> Result<(Box<dyn Backend>, Arc<dyn Observer>)> {
    agent::load()?;
    agent::call(&Call::Start { devices })?;
    let options = IsolatedOptions { service: SERVICE, listener: Some(Arc::new(Stopper)), ..options };
    Ok((Box::new(device::CheckedBackend(IsolatedBackend::new(twin, options))), Arc::new(observer::Probe::default())))
}

/// For a device's process.
pub fn service(device: Arc<dyn Device>) -> Result<Service> {
    extern "C" fn stop() {
        ferry_remote::ask_host(&[0], &mut []);
    }
    agent::load()?;
    agent::call(&Call::Serve { stop: stop as *const () as usize })?;
    let apply = |orders: &[u8]| agent::call(&Call::Apply(orders.into())).err().as_ref().map(DeviceError::to_string);
    let notes = Box::new(move |orders: &[u8]| apply(orders).unwrap_or_default().into_bytes());
    Ok(Service { notes: Some(notes), ..Service::of(device) })
}

/// Ends the program when a kernel cannot go on. The command has the finding by then.
struct Stopper;

impl Listener for Stopper {
    fn note(&self, _device: usize, _note: &[u8]) -> Vec<u8> {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        ferry_remote::announce_exit();
        // SAFETY: the calls have no preconditions. What the program has printed so far would otherwise be lost.
        unsafe {
            libc::fflush(stdout);
            libc::_exit(FOUND_ERRORS.into())
        }
    }
}
