//! Writes the profile when the program ends, be it by `exit`, `_exit`, `MPI_Abort` or a signal.
//!
//! A signal handler may not allocate or take a lock. So it wakes a thread that was started for this, waits for it, and
//! then lets the signal do what it would have done. The handler stands only where the default action would, and
//! [`hooks`] hides it from the program.

mod hooks;

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferry_profile::{Ending, Profiler};
use ferry_sys::threads;

macro_rules! signals {
    ($($ending:ident: $($name:ident)*;)*) => { [$($((libc::$name, Ending::$ending(stringify!($name)))),*),*] };
}

/// The thread that gets a `Signal` could go on.
const SIGNALS: [(c_int, Ending); 16] = signals! {
    Crash: SIGABRT SIGBUS SIGFPE SIGILL SIGSEGV SIGSYS SIGTRAP;
    Signal: SIGALRM SIGHUP SIGINT SIGPIPE SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGXCPU;
};

/// Causes that are no signals.
const QUIT: c_int = -1;
const MPI_ABORT: c_int = -2;

/// How long a dying program waits for its profile. The crash may have left a lock taken for ever.
const TIMEOUT_MILLISECONDS: u32 = 20_000;

/// Launchers send a signal twice. Whoever sends more than this wants the end at once.
const MAX_RESUMED: u32 = 3;

static RESUMED: AtomicU32 = AtomicU32::new(0);
static PROFILER: OnceLock<Arc<Profiler>> = OnceLock::new();
/// What has asked for the profile. The writer sleeps on this word.
static CAUSE: AtomicI32 = AtomicI32::new(0);
/// The signal that is ending the program.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
static WRITTEN: AtomicBool = AtomicBool::new(false);
/// The process that has a writer. One that was made without `fork`'s handlers has none.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// What standard error was at the start: its identity, and its path.
static STDERR: OnceLock<(Option<[u64; 2]>, Option<PathBuf>)> = OnceLock::new();

fn ending_of(cause: c_int) -> Option<Ending> {
    let others = [(QUIT, Ending::Quit), (MPI_ABORT, Ending::Abort)];
    SIGNALS.into_iter().chain(others).find(|known| known.0 == cause).map(|known| known.1)
}

/// From now on the process leaves a profile. It is called for each library with offload code.
pub fn arm(profiler: &Arc<Profiler>) {
    if PROFILER.set(Arc::clone(profiler)).is_ok() {
        STDERR.get_or_init(|| (stderr_identity(), std::fs::read_link("/proc/thread-self/fd/2").ok()));
        profiler.join_job();
        start_writer();
        ferry_sys::stack::provide_signal_stack();
        SIGNALS.iter().for_each(|&(signal, _)| hooks::replace_default(signal));
    }
    hooks::install();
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
    [&CAUSE, &SIGNAL].iter().for_each(|word| word.store(0, Relaxed));
    WRITTEN.store(false, Relaxed);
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
    profiler.finish(ending_of(CAUSE.load(Acquire)).unwrap_or(Ending::Exit), print);
    WRITTEN.store(true, Release);
    match SIGNAL.load(Acquire) {
        0 => {}
        signal => die_of(signal),
    }
}

fn stderr_identity() -> Option<[u64; 2]> {
    // SAFETY: the status is read only once it has been filled.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(libc::STDERR_FILENO, &mut status) == 0).then_some([status.st_dev, status.st_ino])
    }
}

/// The program may have closed standard error, and have a file of its own under that number by now.
fn print(text: &str) {
    let Some((Some(identity), path)) = STDERR.get() else { return };
    if stderr_identity() == Some(*identity) {
        return ferry_inspect::print(format_args!("{text}"));
    }
    let is_same = |path: &&PathBuf| path.metadata().is_ok_and(|it| [it.dev(), it.ino()] == *identity);
    if let Some(Ok(mut file)) =
        path.as_ref().filter(is_same).map(|path| std::fs::File::options().append(true).open(path))
    {
        _ = file.write_all(format!("ferry: {text}\n").as_bytes());
    }
}

/// Until it is woken, this thread opens nothing: a descriptor would take a number that the program may count on.
fn write_when_woken(profiler: &Profiler) {
    let _background = threads::Background::enter();
    while CAUSE.load(Acquire) == 0 {
        let pause = libc::timespec { tv_sec: 0, tv_nsec: 250_000_000 };
        // SAFETY: the word is static, and the time outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, CAUSE.as_ptr(), libc::FUTEX_WAIT, 0, &pause) };
        if profiler.is_job_aborted() {
            wake_writer(MPI_ABORT);
        } else if CAUSE.load(Acquire) == 0 && threads::program_has_ended() {
            std::process::exit(0);
        }
    }
    // Other threads may still close and open files.
    // SAFETY: this only gives the thread a table of descriptors of its own.
    unsafe { libc::unshare(libc::CLONE_FILES) };
    profiler.finish(ending_of(CAUSE.load(Acquire)).unwrap_or(Ending::Quit), print);
    WRITTEN.store(true, Release);
    // A handler that is waiting goes first, so that a core file shows the thread at fault.
    std::thread::sleep(Duration::from_millis(200));
    match SIGNAL.load(Acquire) {
        0 => {}
        signal => die_of(signal),
    }
}

fn wake_writer(cause: c_int) {
    let _ = CAUSE.compare_exchange(0, cause, Release, Relaxed);
    // SAFETY: the word is static.
    unsafe { libc::syscall(libc::SYS_futex, CAUSE.as_ptr(), libc::FUTEX_WAKE, 1) };
}

/// Has the profile written, and says whether that is done. A signal handler may call it.
fn await_profile(cause: c_int, milliseconds: u32) -> bool {
    let Some(profiler) = PROFILER.get().filter(|_| OWNER.load(Relaxed) == std::process::id()) else { return true };
    // A signal that finds the profiler busy for long has most likely interrupted it, unless the writer is at work.
    let is_stuck = || CAUSE.load(Acquire) == 0 && !within(20, || profiler.is_idle());
    let milliseconds = if cause > 0 && milliseconds < TIMEOUT_MILLISECONDS && is_stuck() { 0 } else { milliseconds };
    wake_writer(cause);
    within(milliseconds, || WRITTEN.load(Acquire))
}

extern "C" fn on_signal(signal: c_int) {
    // A handler that has found this one in place of the default calls it, where it would have called none.
    if !hooks::stands_for_default(signal) {
        return;
    }
    let resumes = matches!(ending_of(signal), Some(Ending::Signal(_)));
    if OWNER.load(Relaxed) == std::process::id() {
        let _ = SIGNAL.compare_exchange(0, signal, Release, Relaxed);
    }
    // The writer may need a lock that this thread holds. So the thread goes on, and the writer ends the process.
    let is_written = await_profile(signal, if resumes { TIMEOUT_MILLISECONDS / 5 } else { TIMEOUT_MILLISECONDS });
    if is_written || !resumes || RESUMED.fetch_add(1, Relaxed) >= MAX_RESUMED {
        die_of(signal);
    }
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
