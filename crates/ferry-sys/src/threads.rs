//! Threads that serve the program in the background, and that it must not notice.
//!
//! After `pthread_exit` in `main`, a process ends with its last thread. Linux has no way to leave a thread out of that,
//! so one of them looks whether only such threads are left.

use std::os::unix::fs::MetadataExt;
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

static BACKGROUND: AtomicU64 = AtomicU64::new(0);

/// While it lives, the thread that made it does not count as the program's.
pub struct Background(());

impl Background {
    pub fn enter() -> Self {
        extern "C" fn forget() {
            BACKGROUND.store(0, SeqCst);
        }
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler stays valid, because the library is never unloaded.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget)) });
        BACKGROUND.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        BACKGROUND.fetch_sub(1, SeqCst);
    }
}

/// The first thread lingers when it has ended, without the links that `/proc/self` has for it.
pub fn main_has_ended() -> bool {
    std::fs::read_link("/proc/self/exe").is_err() && std::fs::read_link("/proc/thread-self/exe").is_ok()
}

/// Whether every thread of the program's own has ended. It opens no file, whose number the program could expect.
pub fn program_has_ended() -> bool {
    // The folder has two links of its own, and one for each thread.
    let others = || std::fs::metadata("/proc/self/task").map_or(u64::MAX, |tasks| tasks.nlink().saturating_sub(3));
    let before = BACKGROUND.load(SeqCst);
    main_has_ended() && others() == before && BACKGROUND.load(SeqCst) == before
}

/// Starts a thread that takes none of the program's signals, and does not keep its process alive.
pub fn spawn_in_background(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    static REAPER: Once = Once::new();
    let mut started = Ok(());
    REAPER.call_once(|| started = spawn_without_signals("ferry-reaper", exit_after_the_program));
    started.and_then(|()| spawn_without_signals(name, body))
}

fn exit_after_the_program() {
    while !program_has_ended() {
        std::thread::sleep(Duration::from_millis(250));
    }
    std::process::exit(0)
}

fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let counted = || {
        let _background = Background::enter();
        body();
    };
    // SAFETY: the sets are initialised before they are used, and the caller's own mask is put back.
    unsafe {
        let (mut blocked, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        libc::sigdelset(&mut blocked, libc::SIGSEGV);
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(counted);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}
