//! What a server is doing, kept in memory that its parent can still read when the server is dead, however it died.

use std::ffi::{CStr, c_int};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use ferry_device::DeviceError;

use super::Shared;
use crate::channel::MAX_CHANNELS;

/// Longer names lose their middle, since the end holds the line.
const NAME_LEN: usize = 1016;

/// One thread of a server.
#[repr(C, align(128))]
pub struct Activity {
    /// Whether it is in a kernel.
    running: AtomicU8,
    faulted: AtomicU8,
    name_len: AtomicU32,
    name: [AtomicU8; NAME_LEN],
}

impl Activity {
    pub fn set_name(&self, name: &[u8]) {
        let cut = NAME_LEN / 2 - 2;
        let parts: [&[u8]; 3] = match name.len() {
            ..=NAME_LEN => [name, b"", b""],
            len => [&name[..cut], b"...", &name[len - cut..]],
        };
        let stored = parts.into_iter().flatten().zip(&self.name).map(|(&byte, place)| place.store(byte, Relaxed));
        self.name_len.store(stored.count() as u32, Relaxed);
    }

    #[inline]
    pub fn begin(&self) {
        self.running.store(1, Relaxed);
    }

    #[inline]
    pub fn end(&self) {
        self.running.store(0, Relaxed);
    }

    fn kernel(&self) -> Option<String> {
        let name = self.name.iter().take(self.name_len.load(Relaxed) as usize).map(|byte| byte.load(Relaxed));
        (self.running.load(Relaxed) != 0).then(|| String::from_utf8_lossy(&name.collect::<Vec<_>>()).into_owned())
    }
}

#[repr(C)]
pub struct CrashRecord {
    /// The first fatal signal, and the address that it came with.
    signal: AtomicU32,
    address: AtomicU64,
    threads: AtomicU32,
    closing: AtomicU8,
    /// A rank may serve several devices. Threads beyond these share the last.
    activities: [Activity; 8 * MAX_CHANNELS],
}

// SAFETY: it holds nothing but atomic integers.
unsafe impl Shared for CrashRecord {}

impl CrashRecord {
    /// The record of a new thread.
    pub fn activity(&self) -> &Activity {
        &self.activities[(self.threads.fetch_add(1, Relaxed) as usize).min(self.activities.len() - 1)]
    }

    /// Tells an end that was asked for from a kernel's call of `exit`.
    pub fn note_closing(&self) {
        self.closing.store(1, Relaxed);
    }

    pub fn was_closing(&self) -> bool {
        self.closing.load(Relaxed) != 0
    }

    /// Says whether this is the first fault. `thread` is `None` for one that a kernel has started.
    pub fn note_fault(&self, signal: c_int, address: usize, thread: Option<&Activity>) -> bool {
        let first = self.signal.compare_exchange(0, signal as u32, Relaxed, Relaxed).is_ok();
        if first {
            self.address.store(address as u64, Relaxed);
            thread.inspect(|thread| thread.faulted.store(1, Relaxed));
        }
        first
    }

    /// Why `server` is dead. There is no `status` if the program has collected it with a `wait` of its own.
    pub fn cause_of_death(&self, server: &str, status: Option<ExitStatus>) -> DeviceError {
        let fault = Some(self.signal.load(Relaxed) as c_int).filter(|&signal| signal != 0);
        let signal = fault.or(status.and_then(|status| status.signal()));
        let is_bad_access = matches!(fault, Some(libc::SIGSEGV | libc::SIGBUS));
        let how = match (signal, status.and_then(|status| status.code())) {
            (Some(signal), _) if is_bad_access => {
                format!("died of {} at address {:#x}", signal_name(signal), self.address.load(Relaxed))
            }
            (Some(signal), _) => format!("died of {}", signal_name(signal)),
            (None, Some(code)) => format!("exited with status {code}"),
            (None, None) => "died".into(),
        };

        let threads = self.activities.iter().take(self.threads.load(Relaxed) as usize);
        let faulted = threads.clone().find(|thread| thread.faulted.load(Relaxed) != 0);
        let mut kernels: Vec<_> = match faulted {
            Some(thread) => thread.kernel().into_iter().collect(),
            None => threads.filter_map(Activity::kernel).collect(),
        };
        kernels.sort();
        kernels.dedup();
        let place = match (&kernels[..], faulted) {
            ([], Some(_)) => " outside any kernel".into(),
            ([], None) => String::new(),
            _ => format!(" in kernel {}", kernels.join(" or ")),
        };

        let what = format!("{server} {how}{place}");
        let help = match signal {
            _ if is_bad_access && kernels.is_empty() => {
                "look for a copy to or from an address that is not this device's"
            }
            _ if is_bad_access => {
                "as on a GPU, a kernel can reach only what is mapped; `ferry check` names the variable"
            }
            Some(libc::SIGKILL) => "if nobody killed it, the machine may have run out of memory",
            _ => return DeviceError::new(what),
        };
        DeviceError::with_help(what, help)
    }
}

fn signal_name(signal: c_int) -> String {
    // SAFETY: `strsignal` returns a C string for any number, which is copied at once.
    let description = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
    format!("signal {signal} ({description})")
}
