//! Takes over the program's calls that set a signal's action, or that end it without exit handlers.
//!
//! The program never sees the profiler's handler: it reads as the default action, and setting the default brings it
//! back. So handlers that chain, or that are set only in place of the default, behave as they do without ferry.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_sys::objects;
use libc::{SIG_DFL, sighandler_t};

use super::{MPI_ABORT, QUIT, SIGNALS, TIMEOUT_MILLISECONDS, await_profile, on_signal};

type Abort = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;

/// `MPI_Abort`, and the name by which MPI's Fortran bindings and its tools call it.
const ABORTS: [&CStr; 2] = [c"MPI_Abort", c"PMPI_Abort"];
static REAL_ABORTS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

unsafe extern "C" {
    /// What `signal` is in strict ISO C.
    fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
}

/// In the executable and the libraries that are loaded by now.
pub fn install() {
    for (name, real) in ABORTS.iter().zip(&REAL_ABORTS) {
        // SAFETY: the name is a C string.
        real.store(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.expose_provenance(), Relaxed);
    }
    // Each hook, and the function that it calls.
    let hook = |name: &CStr| -> Option<[*const (); 2]> {
        let real_abort = |index: usize| std::ptr::with_exposed_provenance(REAL_ABORTS[index].load(Relaxed));
        Some(match name.to_bytes() {
            b"sigaction" => [sigaction as _, libc::sigaction as _],
            b"signal" => [signal as _, libc::signal as _],
            b"__sysv_signal" => [sysv_signal as _, __sysv_signal as _],
            b"_exit" | b"_Exit" => [quit as _, libc::_exit as _],
            _ if name == ABORTS[0] => [abort::<0> as _, real_abort(0)],
            _ if name == ABORTS[1] => [abort::<1> as _, real_abort(1)],
            _ => return None,
        })
    };
    objects::for_each(|object| {
        if !object.holds(handler()) {
            // Once an executable at a fixed address takes a function's address, all calls go through its own slot.
            let hook = |name| hook(name).filter(|[_, real]| !real.is_null() && !object.holds(real.addr()));
            let changes = object.imports().filter_map(|it| Some((it.slot, hook(it.name)?[0].expose_provenance())));
            // SAFETY: constructors run after relocation, and each hook ends in the function that it stands for.
            // Where this fails, the program's own handlers still work.
            _ = unsafe { object.write_slots(&Vec::from_iter(changes)) };
        }
    });
}

fn handler() -> sighandler_t {
    on_signal as *const () as sighandler_t
}

fn current(signal: c_int) -> Option<sighandler_t> {
    // SAFETY: all zeros is a valid action, and none is set.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (libc::sigaction(signal, std::ptr::null(), &mut action) == 0).then_some(action.sa_sigaction)
    }
}

pub fn stands_for_default(signal: c_int) -> bool {
    current(signal).is_some_and(|it| it == handler() || it == SIG_DFL)
}

/// Signals that the program handles or ignores are left alone.
pub fn replace_default(signal: c_int) {
    if SIGNALS.iter().any(|known| known.0 == signal) && current(signal) == Some(SIG_DFL) {
        // SAFETY: all zeros is a valid action, and the handler stays valid because the library is never unloaded.
        unsafe {
            let (sa_sigaction, sa_flags) = (handler(), libc::SA_RESTART | libc::SA_ONSTACK);
            let action = libc::sigaction { sa_sigaction, sa_flags, ..std::mem::zeroed() };
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

unsafe extern "C" fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    // SAFETY: the arguments are those of `sigaction`, which has filled `old` if it succeeds. All zeros is the default.
    unsafe {
        let status = libc::sigaction(signal, new, old);
        if let Some(old) = old.as_mut().filter(|old| status == 0 && old.sa_sigaction == handler()) {
            *old = std::mem::zeroed();
        }
        replace_default(signal);
        status
    }
}

unsafe extern "C" fn signal(signal: c_int, new: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are those of `signal`.
    as_without_ferry(signal, unsafe { libc::signal(signal, new) })
}

unsafe extern "C" fn sysv_signal(signal: c_int, new: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are those of `__sysv_signal`.
    as_without_ferry(signal, unsafe { __sysv_signal(signal, new) })
}

fn as_without_ferry(signal: c_int, old: sighandler_t) -> sighandler_t {
    replace_default(signal);
    if old == handler() { SIG_DFL } else { old }
}

extern "C" fn quit(status: c_int) -> ! {
    // A handler that calls this may have interrupted the profiler, whose lock then stays taken.
    await_profile(QUIT, TIMEOUT_MILLISECONDS / 5);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// The communicator is a pointer or an integer, and travels in the same register either way.
unsafe extern "C" fn abort<const INDEX: usize>(communicator: *mut c_void, status: c_int) -> c_int {
    await_profile(MPI_ABORT, TIMEOUT_MILLISECONDS);
    let real = std::ptr::with_exposed_provenance::<()>(REAL_ABORTS[INDEX].load(Relaxed));
    // SAFETY: the hook is installed only once this holds the address of the function, whose arguments these are.
    unsafe { std::mem::transmute::<*const (), Abort>(real)(communicator, status) }
}
