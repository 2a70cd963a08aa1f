//! Notes where a server has faulted, before it dies of that.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::{Activity, CrashRecord, stdio};

const FAULTS: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGABRT];

static CRASH_RECORD: OnceLock<&CrashRecord> = OnceLock::new();

thread_local! {
    static ACTIVITY: Cell<Option<&'static Activity>> = const { Cell::new(None) };
}

pub fn catch_faults(crash_record: &'static CrashRecord) {
    extern "C" fn on_fault(signal: c_int, info: &libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the field is a number, whatever the signal. It is an address only if the kernel sent that.
        die_of(signal, if info.si_code > 0 { unsafe { info.si_addr() }.addr() } else { 0 });
    }
    CRASH_RECORD.get_or_init(|| crash_record);
    // SAFETY: all zeros is an action with an empty mask, and the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_fault as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        FAULTS.into_iter().for_each(|signal| _ = libc::sigaction(signal, &action, std::ptr::null_mut()));
    }
}

/// Ties the calling thread's faults to `activity`, an overflow of its stack included.
pub fn watch_thread(activity: &'static Activity) {
    ACTIVITY.set(Some(activity));
    ferry_sys::stack::provide_signal_stack();
}

/// Ends a server with `signal`, after noting the fault for its parent to report. A signal handler may call this.
pub fn die_of(signal: c_int, address: usize) -> ! {
    // SAFETY: these calls are all safe in a signal handler, and the set is initialised before it is used.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        if CRASH_RECORD.get().is_none_or(|crash_record| crash_record.note_fault(signal, address, ACTIVITY.get())) {
            stdio::flush_without_locks();
        } else {
            // The first thread to fault is about to end the process.
            libc::sleep(1);
        }
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut());
        libc::raise(signal);
        libc::_exit(128 + signal)
    }
}
