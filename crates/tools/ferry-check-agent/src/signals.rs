//! The handlers, and the program's own handlers for the same signals.
//!
//! - `SIGSEGV`: an access to a guarded page, or a stray one.
//! - `SIGTRAP`: the end of a single step or of a `clone` call, or a request to run something in the engine.
//! - `SIGSYS`: a system call of an adopted thread.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use ferry_check_wire::Span;
use libc::{SIGSEGV, SIGSYS, SIGTRAP, siginfo_t};

use crate::engine::{self, Engine};
use crate::guards::{self, Guard};
use crate::platform::context::Context;
use crate::platform::memory::{self, address_of, pointer};
use crate::platform::thread::Thread;
use crate::platform::{gate, keys};
use crate::system_calls;

const OURS: [c_int; 3] = [SIGSEGV, SIGTRAP, SIGSYS];
/// The kernel kills a thread that raises one of these while it is blocked.
pub const NEVER_BLOCKED: u64 = bit(SIGSEGV) | bit(SIGTRAP) | bit(SIGSYS);
const SA_RESTORER: usize = 0x0400_0000;
const SEGV_PKUERR: c_int = 4;
const SYS_USER_DISPATCH: c_int = 2;

/// This is the child of a process that has device memory, and nothing is checked here.
pub static IS_UNCHECKED: AtomicBool = AtomicBool::new(false);
/// What the program believes to be installed for [`OURS`].
static PROGRAMS: [[AtomicUsize; 4]; 3] = [const { [const { AtomicUsize::new(0) }; 4] }; 3];

const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Action {
    handler: usize,
    flags: usize,
    restorer: usize,
    blocked: u64,
}

fn kernel_action(signal: c_int, new: Option<Action>) -> Result<Action, isize> {
    let mut old = Action::default();
    let new = new.as_ref().map_or(0, |new| address_of(new));
    // SAFETY: both actions are valid, and a handler is the program's or ours.
    match unsafe { gate::call(libc::SYS_rt_sigaction, &[signal as usize, new, address_of(&raw mut old), 8]) } {
        0 => Ok(old),
        error => Err(error),
    }
}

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

pub fn install() {
    let flags = (libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER) as usize | SA_RESTORER;
    let ours =
        Action { handler: handle as *const () as usize, flags, restorer: gate::restorer(), blocked: !NEVER_BLOCKED };
    for signal in 1..=64 {
        let is_ours = OURS.contains(&signal);
        if let Ok(old) = kernel_action(signal, is_ours.then_some(ours))
            && (is_ours || old.handler > libc::SIG_IGN)
        {
            _ = program_action(signal, Some(old));
        }
    }
}

/// Changes which signals the calling thread blocks.
pub fn block(how: c_int, signals: u64) {
    // SAFETY: the set is valid.
    unsafe { gate::call(libc::SYS_rt_sigprocmask, &[how as usize, address_of(&raw const signals), 0, 8]) };
}

type Job<'a> = &'a mut dyn FnMut(&mut Engine);

#[unsafe(naked)]
extern "C" fn request(job: *mut c_void) {
    std::arch::naked_asm!(".cfi_startproc", "int3", "ret", ".cfi_endproc")
}

/// Runs `body` in the engine, from ordinary code of an adopted thread.
pub fn in_engine<T>(body: impl FnOnce(&mut Engine) -> T) -> T {
    let (mut body, mut result) = (Some(body), None);
    let mut job: Job<'_> = &mut |engine| result = body.take().map(|body| body(engine));
    request((&raw mut job).cast());
    result.expect("the handler has run the job")
}

extern "C" fn handle(signal: c_int, info: &mut siginfo_t, context: &mut Context) {
    keys::set_open(true);
    // SAFETY: `errno` is this thread's, and its page is never guarded.
    let errno = unsafe { &mut *libc::__errno_location() };
    let saved = *errno;
    let is_handled = match signal {
        _ if info.si_code <= 0 => false,
        SIGSEGV => fault(info, context),
        SIGTRAP => trap(info, context),
        _ if info.si_code == SYS_USER_DISPATCH => {
            system_calls::perform(context);
            true
        }
        _ => false,
    };
    *errno = saved;
    if !is_handled {
        pass_on(signal, info, context);
    }
}

fn fault(info: &siginfo_t, context: &mut Context) -> bool {
    // SAFETY: the kernel has sent the signal.
    let address = (info.si_code != libc::SI_KERNEL).then(|| unsafe { info.si_addr() }.addr());
    let thread = Thread::current();
    if IS_UNCHECKED.load(Relaxed) {
        context.set_key_open(true);
        return info.si_code == SEGV_PKUERR;
    }
    if !thread.in_engine.get() {
        return engine::with(|engine| engine.fault(context, address));
    }
    // Without a key the engine faults on guarded pages like anyone else, such as on the stack that it unwinds.
    let Some(page) = address.filter(|_| keys::key().is_none()).map(Span::page_of) else { return false };
    thread.opened_by_engine.update(|hull| if hull.is_empty() { page } else { hull.hull(page) });
    guards::protect(page, Guard::Open, memory::READ_WRITE)
}

fn trap(info: &siginfo_t, context: &mut Context) -> bool {
    if info.si_code == libc::TRAP_TRACE || gate::detours().holds(context.code()) {
        context.set_stepping(false);
        context.set_key_open(false);
        if Thread::current().is_redirected.take() {
            let (number, value) = Thread::current().saved_register.get();
            context.set_general(number, value);
        } else if keys::key().is_none() {
            engine::with(|engine| engine.tools.guards.close_windows());
        }
        return true;
    }
    let is_request = context.code() == request as *const () as usize + 1;
    if is_request {
        // SAFETY: `in_engine` has passed the job, and waits for it.
        engine::with(|engine| unsafe { (*pointer::<Job<'_>>(context.get(libc::REG_RDI)))(engine) });
    }
    is_request
}

/// Does what the signal would have done without the checker.
fn pass_on(signal: c_int, info: &mut siginfo_t, context: &mut Context) {
    let action = program_action(signal, None).unwrap_or_default();
    if action.handler == libc::SIG_IGN && info.si_code <= 0 {
        return;
    }
    if action.handler <= libc::SIG_IGN {
        _ = kernel_action(signal, Some(Action::default()));
        // A fault happens again on return, and then leaves a core file with its own registers.
        if signal != SIGSEGV || info.si_code <= 0 {
            // SAFETY: the calls have no pointer arguments.
            unsafe { gate::call(libc::SYS_tkill, &[gate::call(libc::SYS_gettid, &[]) as usize, signal as usize]) };
        }
        return;
    }
    if action.flags & libc::SA_RESETHAND as u32 as usize != 0 {
        _ = program_action(signal, Some(Action::default()));
    }
    block(libc::SIG_SETMASK, (*context.blocked() | action.blocked) & !NEVER_BLOCKED);
    keys::set_open(IS_UNCHECKED.load(Relaxed));
    type Handler = extern "C" fn(c_int, &mut siginfo_t, &mut Context);
    // SAFETY: the program has installed this handler. One that takes a single argument ignores the others.
    unsafe { std::mem::transmute::<*const (), Handler>(pointer(action.handler))(signal, info, context) };
}
