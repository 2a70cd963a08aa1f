//! Runs the program as a child, and outlives it so that there is someone to print the findings.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

const FORWARDED: [c_int; 6] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2];

static CHILD: AtomicI32 = AtomicI32::new(0);

extern "C" fn forward(signal: c_int, info: &libc::siginfo_t, _: *mut c_void) {
    // What a terminal sends has reached the child already.
    if let child @ 1.. = CHILD.load(Relaxed)
        && info.si_code <= 0
    {
        // SAFETY: the call has no preconditions.
        unsafe { libc::kill(child, signal) };
    }
}

pub fn supervise(command: &mut Command) -> std::io::Result<ExitStatus> {
    // SAFETY: `prctl` may be called after `fork`.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
    // The handlers come second, so that the child inherits the signals that are ignored.
    let mut child = command.spawn()?;
    CHILD.store(child.id() as i32, Relaxed);
    // SAFETY: all zeroes is an action with an empty mask, and the handler is safe to run at any time.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (forward as *const () as usize, libc::SA_SIGINFO | libc::SA_RESTART);
        FORWARDED.into_iter().for_each(|signal| _ = libc::sigaction(signal, &action, std::ptr::null_mut()));
    }
    let status = child.wait();
    CHILD.store(0, Relaxed);
    status
}

/// The program's status. If a signal has ended it, the same signal ends this process, with no second core file.
pub fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // SAFETY: the calls have no preconditions.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

pub fn signal_name(signal: c_int) -> String {
    let names = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN \
                 TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    names.split(' ').nth(signal as usize - 1).map_or_else(|| format!("signal {signal}"), |name| format!("SIG{name}"))
}
