//! Signals, as the kernel has them.

use std::ffi::c_int;

use libc::siginfo_t;

use super::context::Context;
use super::gate;
use super::memory::address_of;

const SA_RESTORER: usize = 0x0400_0000;

pub type Handler = extern "C" fn(c_int, &mut siginfo_t, &mut Context);

pub const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Action {
    pub handler: usize,
    pub flags: usize,
    pub restorer: usize,
    pub blocked: u64,
}

/// Returns the old action.
pub fn kernel_action(signal: c_int, new: Option<Action>) -> Result<Action, isize> {
    let mut old = Action::default();
    let new = new.as_ref().map_or(0, |new| address_of(new));
    // SAFETY: both actions are valid, and a handler is the program's or ours.
    match unsafe { gate::call(libc::SYS_rt_sigaction, &[signal as usize, new, address_of(&raw mut old), 8]) } {
        0 => Ok(old),
        error => Err(error),
    }
}

/// The handler runs on the thread's stack for handlers, and may be entered again. Returns the old action.
pub fn install(signal: c_int, handler: Handler, blocked: u64) -> Action {
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER) as usize | SA_RESTORER;
    let action = Action { handler: handler as usize, flags, restorer: gate::restorer(), blocked };
    kernel_action(signal, Some(action)).unwrap_or_default()
}

/// Changes which signals the calling thread blocks, and returns those that it did.
pub fn block(how: c_int, signals: u64) -> u64 {
    let mut old = 0;
    let arguments = [how as usize, address_of(&raw const signals), address_of(&raw mut old), 8];
    // SAFETY: both sets are valid.
    unsafe { gate::call(libc::SYS_rt_sigprocmask, &arguments) };
    old
}

/// The address of a fault. One that is not even canonical is not passed to a handler.
pub fn address(info: &siginfo_t) -> Option<usize> {
    // SAFETY: the field is a number, whatever the signal.
    (info.si_code != libc::SI_KERNEL).then(|| unsafe { info.si_addr() }.addr())
}

/// Makes sure that the signal comes again once its handler has returned. A fault does by itself, and then leaves a
/// core file with its own registers.
pub fn send_again_if_sent(signal: c_int, info: &siginfo_t) {
    if signal != libc::SIGSEGV || info.si_code <= 0 {
        // SAFETY: the calls have no pointer arguments.
        unsafe { gate::call(libc::SYS_tkill, &[gate::call(libc::SYS_gettid, &[]) as usize, signal as usize]) };
    }
}
