//! The signal mask of the engine's threads. A signal for the process must reach a thread of the program's own.

use std::sync::OnceLock;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ, sigset_t};

/// What a kernel can raise by itself, and what samples it.
const OWN_SIGNALS: [i32; 10] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ];

/// That of the thread which has started the first of the engine's.
static PROGRAMS_MASK: OnceLock<sigset_t> = OnceLock::new();

/// `body` is given the mask from before.
fn with_mask<T>(how: i32, mask: &sigset_t, body: impl FnOnce(&sigset_t) -> T) -> T {
    // SAFETY: the first call fills `before`, and the second puts it back.
    unsafe {
        let mut before = std::mem::zeroed();
        libc::pthread_sigmask(how, mask, &mut before);
        let result = body(&before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

/// For starting a thread, which inherits the mask.
pub fn with_workers_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: the set is filled before it is changed.
    let blocked = unsafe {
        let mut blocked = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        OWN_SIGNALS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
        blocked
    };
    with_mask(libc::SIG_BLOCK, &blocked, |before| {
        PROGRAMS_MASK.get_or_init(|| *before);
        start()
    })
}

pub fn with_programs_mask<T>(call: impl FnOnce() -> T) -> T {
    match PROGRAMS_MASK.get() {
        Some(mask) => with_mask(libc::SIG_SETMASK, mask, |_| call()),
        None => call(),
    }
}
