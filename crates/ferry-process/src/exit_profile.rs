//! Writes the profile when the program ends, be it by `exit` or by a signal.
//!
//! A signal handler may not allocate or take a lock. So it wakes a thread that was started for this, waits for it, and
//! then lets the signal do what it would have done. Signals that the program handles or ignores are left alone.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferry_inspect::print;
use ferry_profile::Profiler;

/// Each with its name, and whether the thread that gets it could go on.
macro_rules! signals {
    ($($name:ident: $resumes:literal),*) => { [$((libc::$name, stringify!($name), $resumes)),*] };
}

fn signals() -> [(c_int, &'static str, bool); 16] {
    signals! {
        SIGABRT: false, SIGBUS: false, SIGFPE: false, SIGILL: false, SIGSEGV: false, SIGSYS: false, SIGTRAP: false,
        SIGALRM: true, SIGHUP: true, SIGINT: true, SIGPIPE: true, SIGQUIT: true, SIGTERM: true, SIGUSR1: true,
        SIGUSR2: true, SIGXCPU: true
    }
}

/// How long a dying program waits for its profile. The crash may have left a lock taken for ever.
const TIMEOUT_MILLISECONDS: u32 = 20_000;

/// Launchers send a signal twice. Whoever sends more than this wants the end at once.
const MAX_RESUMED: u32 = 3;

static RESUMED: AtomicU32 = AtomicU32::new(0);
static PROFILER: OnceLock<Arc<Profiler>> = OnceLock::new();
/// The signal that is ending the program. The writer sleeps on this word.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static WRITTEN: AtomicBool = AtomicBool::new(false);
/// The process that has a writer. One that was made without `fork`'s handlers has none.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// From now on the process leaves a profile. Only the first call does anything.
pub fn arm(profiler: &Arc<Profiler>) {
    if PROFILER.set(Arc::clone(profiler)).is_err() {
        return;
    }
    start_writer();
    ferry_sys::stack::provide_signal_stack();
    for (signal, ..) in signals() {
        // SAFETY: all zeros is a valid action, and the handler stays valid because the library is never unloaded.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            if libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_DFL {
                (action.sa_sigaction, action.sa_flags) =
                    (on_signal as *const () as usize, libc::SA_RESTART | libc::SA_ONSTACK);
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

/// A child of `fork` calls this again, since it has no thread but the one that forked.
pub fn start_writer() {
    extern "C" fn run(_: *mut c_void) -> *mut c_void {
        // SAFETY: the name is a C string of less than 16 bytes.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), c"ferry-profile".as_ptr()) };
        if let Some(profiler) = PROFILER.get() {
            write_when_woken(profiler);
        }
        std::ptr::null_mut()
    }
    if PROFILER.get().is_none() {
        return;
    }
    // A `std::thread` frees blocks of its parent's heap, and `malloc` hands it those again. Growing one would need that
    // heap's lock, which a program that aborts inside `malloc` never releases.
    // SAFETY: the sets are filled before they are read. The thread inherits the mask, and so never gets a signal.
    let started = unsafe {
        let [mut all, mut before] = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let status = libc::pthread_create(&mut 0, std::ptr::null(), run, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        status == 0
    };
    if started {
        OWNER.store(std::process::id(), Relaxed);
    }
}

pub fn at_exit() {
    let Some(profiler) = PROFILER.get() else { return };
    ferry_sys::flush_stdout();
    profiler.finish(None, print);
    match SIGNAL.load(Acquire) {
        0 => {}
        signal => die_of(signal),
    }
}

fn write_when_woken(profiler: &Profiler) {
    while SIGNAL.load(Acquire) == 0 {
        let second = libc::timespec { tv_sec: 1, tv_nsec: 0 };
        // SAFETY: the word is static, and the time outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, SIGNAL.as_ptr(), libc::FUTEX_WAIT, 0, &second) };
        if SIGNAL.load(Acquire) == 0 && is_last_thread() {
            std::process::exit(0);
        }
    }
    let signal = SIGNAL.load(Acquire);
    profiler.finish(signals().iter().find(|known| known.0 == signal).map(|known| known.1), print);
    WRITTEN.store(true, Release);
    // A handler that is waiting goes first, so that a core file shows the thread at fault.
    std::thread::sleep(Duration::from_millis(200));
    die_of(signal);
}

/// After `pthread_exit` in `main`, a process ends with its last thread, which this one must not prevent.
fn is_last_thread() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

extern "C" fn on_signal(signal: c_int) {
    if let Some(profiler) = PROFILER.get().filter(|_| OWNER.load(Relaxed) == std::process::id()) {
        let resumes = signals().iter().any(|known| known.0 == signal && known.2);
        let timeout = match resumes {
            false => TIMEOUT_MILLISECONDS,
            true if within(20, || profiler.is_idle()) => TIMEOUT_MILLISECONDS / 10,
            // The signal has most likely interrupted the profiler itself.
            true => 0,
        };
        let _ = SIGNAL.compare_exchange(0, signal, Release, Relaxed);
        // SAFETY: the word is static.
        unsafe { libc::syscall(libc::SYS_futex, SIGNAL.as_ptr(), libc::FUTEX_WAKE, 1) };
        // The writer may need a lock that this thread holds. So the thread goes on, and the writer ends the process.
        if !within(timeout, || WRITTEN.load(Acquire)) && resumes && RESUMED.fetch_add(1, Relaxed) < MAX_RESUMED {
            return;
        }
    }
    die_of(signal);
}

/// Whether `condition` comes true in time.
fn within(milliseconds: u32, condition: impl Fn() -> bool) -> bool {
    for _ in 0..milliseconds {
        if condition() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    condition()
}

fn die_of(signal: c_int) {
    // SAFETY: the set is emptied before it is read.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::raise(signal);
    }
}
