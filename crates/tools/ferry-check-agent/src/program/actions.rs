//! The program's own handlers, also for the signals that the agent has taken.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SIGSEGV, SIGSYS, SIGTRAP, siginfo_t};

use crate::platform::context::Context;
use crate::platform::keys;
use crate::platform::memory::pointer;
use crate::platform::signal::{self, Action, Handler, bit, kernel_action};

const OURS: [c_int; 3] = [SIGSEGV, SIGTRAP, SIGSYS];
/// The kernel kills a thread that raises one of these while it is blocked.
pub const NEVER_BLOCKED: u64 = bit(SIGSEGV) | bit(SIGTRAP) | bit(SIGSYS);

/// What the program believes to be installed for [`OURS`].
static PROGRAMS: [[AtomicUsize; 4]; 3] = [const { [const { AtomicUsize::new(0) }; 4] }; 3];

/// `sigaction` on the program's behalf. Its handlers get the stack that is never guarded.
pub fn program_action(signal: c_int, new: Option<Action>) -> Result<Action, isize> {
    let Some(index) = OURS.iter().position(|&ours| ours == signal) else {
        let adapt = |it: Action| Action {
            flags: it.flags | libc::SA_ONSTACK as usize,
            blocked: it.blocked & !NEVER_BLOCKED,
            ..it
        };
        return kernel_action(signal, new.map(adapt));
    };
    let [handler, flags, restorer, blocked] = PROGRAMS[index].each_ref().map(|word| word.load(Relaxed));
    let words = new.map(|new| [new.handler, new.flags, new.restorer, new.blocked as usize]);
    words.into_iter().flatten().zip(&PROGRAMS[index]).for_each(|(value, word)| word.store(value, Relaxed));
    Ok(Action { handler, flags, restorer, blocked: blocked as u64 })
}

pub fn take_over(handler: Handler) {
    for number in 1..=64 {
        let old = match OURS.contains(&number) {
            true => Some(signal::install(number, handler, !NEVER_BLOCKED)),
            false => kernel_action(number, None).ok().filter(|old| old.handler > libc::SIG_IGN),
        };
        old.into_iter().for_each(|old| _ = program_action(number, Some(old)));
    }
}

/// Does what the signal would have done without the checker. `is_checked` says whether guards hold for its handler.
pub fn pass_on(number: c_int, info: &mut siginfo_t, context: &mut Context, is_checked: bool) {
    let action = program_action(number, None).unwrap_or_default();
    if action.handler == libc::SIG_IGN && info.si_code <= 0 {
        return;
    }
    if action.handler <= libc::SIG_IGN {
        _ = kernel_action(number, Some(Action::default()));
        return signal::send_again_if_sent(number, info);
    }
    if action.flags & libc::SA_RESETHAND as u32 as usize != 0 {
        _ = program_action(number, Some(Action::default()));
    }
    signal::block(libc::SIG_SETMASK, (*context.blocked() | action.blocked) & !NEVER_BLOCKED);
    keys::set_open(!is_checked);
    // SAFETY: the program has installed this handler. One that takes a single argument ignores the others.
    unsafe { std::mem::transmute::<*const (), Handler>(pointer(action.handler))(number, info, context) };
}
