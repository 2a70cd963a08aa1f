//! The agent's handler.
//!
//! - `SIGSEGV`: an access to a guarded page, or to a device's memory.
//! - `SIGTRAP`: the end of a single step, or of a `clone` call.
//! - `SIGSYS`: a system call of an adopted thread.

use std::ffi::c_int;

use ferry_check_wire::Span;
use libc::{SIGSEGV, SIGTRAP, siginfo_t};

use super::{actions, engine, system_calls};
use crate::host::{Guard, protect};
use crate::platform::context::Context;
use crate::platform::thread::{self, KeptErrno, Thread};
use crate::platform::{gate, keys, memory, signal};

const SEGV_PKUERR: c_int = 4;
const SYS_USER_DISPATCH: c_int = 2;

pub extern "C" fn handle(number: c_int, info: &mut siginfo_t, context: &mut Context) {
    keys::set_open(true);
    let errno = KeptErrno::new();
    let is_handled = match number {
        _ if info.si_code <= 0 => false,
        SIGSEGV => fault(info, context),
        SIGTRAP => trap(info, context),
        _ if info.si_code == SYS_USER_DISPATCH => {
            system_calls::perform(context);
            true
        }
        _ => false,
    };
    drop(errno);
    if !is_handled {
        actions::pass_on(number, info, context, engine::is_active());
    }
}

fn fault(info: &siginfo_t, context: &mut Context) -> bool {
    let (address, thread) = (signal::address(info), Thread::current());
    if !engine::is_active() {
        context.set_key_open(true);
        return info.si_code == SEGV_PKUERR;
    }
    if !thread.in_engine.get() {
        return address.is_some_and(|address| engine::in_handler(|engine| engine.fault(context, address)));
    }
    // Without a key the engine faults on guarded pages like anyone else, such as on the stack that it unwinds.
    let Some(page) = address.filter(|_| keys::key().is_none()).map(Span::page_of) else { return false };
    thread.opened_by_engine.update(|hull| if hull.is_empty() { page } else { hull.hull(page) });
    protect(page, Guard::Open, memory::READ_WRITE)
}

fn trap(info: &siginfo_t, context: &mut Context) -> bool {
    let has_cloned = gate::detours().holds(context.code());
    if info.si_code != libc::TRAP_TRACE && !has_cloned {
        return false;
    }
    context.set_stepping(false);
    context.set_key_open(false);
    if has_cloned && !Thread::current().is_adopted.replace(true) {
        // Even the C library's own threads, such as those of `aio_read`, come by here.
        context.set_handler_stack(thread::install_handler_stack());
        let is_diverted = thread::divert_system_calls();
        engine::in_handler(|engine| engine.adopt(is_diverted));
    } else if keys::key().is_none() {
        engine::in_handler(|engine| engine.tools.guards.close_windows());
    }
    true
}
