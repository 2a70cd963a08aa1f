//! The part of the checker that is in the runtime. It only translates; the agent, a library of its own, does the work.
//!
//! A checked device is an isolated one whose memory and copies are the agent's. An observer adds what a back end
//! never sees: names, clauses and source positions.

mod agent;
mod construct;
mod device;
mod link;
mod observer;
mod queue;
mod served;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use ferry_check_wire::MAILBOX_VARIABLE;
use ferry_check_wire::{Call, FOUND_ERRORS, HostCall, Reply, Ruling};
use ferry_core::Observer;
use ferry_device::{Backend, Result};
use ferry_model::TaskEvent;
use ferry_remote::{IsolatedBackend, IsolatedOptions, Listener};
pub use served::service;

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
    let options = IsolatedOptions { service: SERVICE, listener: Some(Arc::new(Alarms)), ..options };
    Ok((Box::new(device::CheckedBackend(IsolatedBackend::new(twin, options))), Arc::new(observer::Probe::default())))
}

/// A sanitizer takes the checker's place.
fn is_checked() -> bool {
    std::env::var_os(MAILBOX_VARIABLE).is_some() && ferry_sys::sanitizer::Sanitizer::active().is_none()
}

/// What must be told of target tasks, if `ferry check` has started the program.
pub fn task_observer() -> Option<fn(TaskEvent)> {
    is_checked().then_some(|event| match event {
        TaskEvent::Running(number) => _ = agent::call(&Call::Running(Some(number))),
        TaskEvent::Ended { number, is_awaited } => {
            _ = agent::call(&Call::Running(None));
            if !is_awaited {
                agent::tell(HostCall::Abandoned(number));
            }
        }
        TaskEvent::Deferred(number) => agent::tell(HostCall::Deferred(number)),
        TaskEvent::Waiting => agent::tell(HostCall::Waiting),
    })
}

/// Tells `ferry check`, if that has started the program, of a region that runs on the host for want of a device.
pub fn note_host_fallback() {
    static HAS_TOLD: AtomicBool = AtomicBool::new(false);
    if !HAS_TOLD.swap(true, Relaxed) && is_checked() && agent::load().is_ok() {
        _ = agent::call(&Call::RanOnHost);
    }
}

/// Passes the alarms of devices on, and ends the program when a kernel cannot go on.
struct Alarms;

impl Listener for Alarms {
    fn note(&self, device: usize, alarm: &[u8]) -> Vec<u8> {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        match agent::ask(HostCall::Alarm { device, alarm: alarm.into() }) {
            Ok(Reply::Ruling(ruling)) if ruling != Ruling::Stop => return vec![ruling as u8],
            _ => ferry_remote::announce_exit(),
        }
        // SAFETY: this is the C library's own stream. What the program has printed so far would otherwise be lost.
        unsafe {
            libc::fflush(stdout);
            libc::_exit(FOUND_ERRORS.into())
        }
    }
}
