//! This process's MPI. Threads take turns at it, and none keeps another from it while it waits.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ferry_device::{DeviceError, Result};
use ferry_mpi::{Address, Calls, Request};

use crate::backoff::Backoff;
use crate::client::after_close;
use crate::unpoisoned;

/// MPI cannot wake a sleeper, so a thread sleeps for this fraction of the time that it has waited.
const SLEEP_DIVISOR: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(5);
/// How often a thread may poll in the turn in which it begins to receive. It covers a round trip within one host.
const EAGER_POLLS: u32 = 64;

pub struct World {
    calls: &'static Calls,
    pub size: u32,
    /// The receives that are under way; `None` once MPI is finished.
    receives: Mutex<Option<Vec<Request>>>,
    /// The threads that wait for a turn.
    queued: AtomicU32,
}

/// How a thread waits for one message.
pub struct Wait<'a> {
    pub backoff: &'a mut Backoff,
    /// For how long it keeps polling after that. Bulk data moves only while both sides do.
    pub busy: Duration,
}

fn load(part: &Path) -> Result<&'static Calls> {
    let path = CString::new(part.as_os_str().as_bytes()).unwrap_or_default();
    // SAFETY: the part is of this build, so its table has this layout, and it is never unloaded. Open MPI's own
    // plug-ins need its symbols to be global.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        let table = if handle.is_null() { handle } else { libc::dlsym(handle, ferry_mpi::TABLE.as_ptr()) };
        table.cast::<Calls>().as_ref().ok_or_else(|| {
            let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            let help = "install the MPI that ferry was built with; on Debian, `apt install openmpi-bin`";
            DeviceError::with_help(format!("cannot load MPI on {}: {why}", super::host_name()), help)
        })
    }
}

/// Whether the program has brought an MPI of its own.
pub fn is_loaded() -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Init".as_ptr()) }.is_null()
}

impl World {
    /// Returns when every rank has called it.
    pub fn start(part: &Path) -> Result<&'static Self> {
        let calls = load(part)?;
        // SAFETY: a process starts its world once, before any other call.
        match unsafe { (calls.start)() } {
            ..=0 => Err(DeviceError::new("this MPI does not support MPI_THREAD_SERIALIZED")),
            1 => Err(DeviceError::with_help(
                "the MPI job has one rank, so none is left to serve devices",
                "start two or more, with the mpirun of the MPI that ferry was built with, or with `srun --mpi=pmix`",
            )),
            size => Ok(Box::leak(Box::new(Self {
                calls,
                size: size as u32,
                receives: Mutex::new(Some(Vec::new())),
                queued: AtomicU32::new(0),
            }))),
        }
    }

    /// Returns when every rank has called it.
    pub fn finish(&self) {
        let mut turn = unpoisoned(self.receives.lock());
        if let Some(receives) = turn.take() {
            // SAFETY: it is this thread's turn, the requests are under way, and nobody will test them again.
            unsafe {
                receives.into_iter().for_each(|request| (self.calls.cancel)(request));
                (self.calls.finish)();
            }
        }
    }

    /// Makes MPI calls, of which `call` returns the code.
    #[inline]
    fn in_turn(&self, call: impl FnOnce(&mut Vec<Request>) -> c_int) -> Result<()> {
        let mut turn = self.receives.try_lock().unwrap_or_else(|_| {
            self.queued.fetch_add(1, Relaxed);
            let turn = unpoisoned(self.receives.lock());
            self.queued.fetch_sub(1, Relaxed);
            turn
        });
        match turn.as_mut().map(call) {
            Some(0) => Ok(()),
            code => Err(self.failure(code, turn)),
        }
    }

    #[cold]
    fn failure(&self, code: Option<c_int>, turn: MutexGuard<'_, Option<Vec<Request>>>) -> DeviceError {
        let Some(code) = code else {
            drop(turn);
            return after_close();
        };
        let mut text = [0; _];
        // SAFETY: it is this thread's turn.
        unsafe { (self.calls.describe)(code, &mut text) };
        DeviceError::new(format!(
            "MPI failed: {}",
            CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()
        ))
    }

    /// `bytes` must be shorter than 2 GiB.
    #[inline]
    pub fn send(&self, bytes: &[u8], to: Address, wait: Wait<'_>) -> Result<()> {
        let (Calls { send, test, .. }, mut request, mut done) = (self.calls, Request::default(), 0);
        // SAFETY: it is this thread's turn, and the bytes are borrowed until the request is done.
        self.in_turn(|_| match unsafe { send(bytes.as_ptr(), bytes.len() as c_int, to, &mut request) } {
            // SAFETY: as above.
            0 => unsafe { test(request, &mut done, None) },
            code => code,
        })?;
        if done != 0 {
            return Ok(());
        }
        // SAFETY: as above.
        wait.until(|| self.in_turn(|_| unsafe { test(request, &mut done, None) }).map(|()| done != 0))
    }

    /// Returns the message's length. One that is longer than `room` is an error.
    ///
    /// # Safety
    /// `room` must be writable, and shorter than 2 GiB.
    #[inline]
    pub unsafe fn receive(&self, room: *mut [u8], from: Address, wait: Wait<'_>) -> Result<usize> {
        let (Calls { receive, test, .. }, mut request, mut done, mut len) = (self.calls, Request::default(), 0, 0);
        self.in_turn(|receives| {
            // SAFETY: the room stays valid until the request is done, and it is this thread's turn.
            let mut code = unsafe { receive(room.cast(), room.len() as c_int, from, &mut request) };
            let mut polls = 0..EAGER_POLLS;
            while (code, done) == (0, 0) && self.queued.load(Relaxed) == 0 && polls.next().is_some() {
                // SAFETY: as above, and the request is under way.
                code = unsafe { test(request, &mut done, Some(&mut len)) };
            }
            receives.extend(((code, done) == (0, 0)).then_some(request));
            code
        })?;
        if done != 0 {
            return Ok(len as usize);
        }
        wait.until(|| {
            let tested = self.in_turn(|receives| {
                // SAFETY: it is this thread's turn, and the request is under way.
                let code = unsafe { test(request, &mut done, Some(&mut len)) };
                if done != 0 || code != 0 {
                    receives.retain(|&other| other != request);
                }
                code
            });
            tested.map(|()| done != 0)
        })?;
        Ok(len as usize)
    }
}

impl Wait<'_> {
    #[inline]
    fn until(self, mut poll: impl FnMut() -> Result<bool>) -> Result<()> {
        let mut outcome = Ok(());
        let mut is_over = || {
            poll().unwrap_or_else(|error| {
                outcome = Err(error);
                true
            })
        };
        if !self.backoff.poll(&mut is_over) {
            let start = Instant::now();
            // A poll may only move a message along, and leave it to the next to find it there.
            while !is_over() && !is_over() {
                match start.elapsed() {
                    waited if waited < self.busy => std::thread::yield_now(),
                    waited => {
                        std::thread::sleep((waited / SLEEP_DIVISOR).clamp(Duration::from_micros(1), LONGEST_SLEEP))
                    }
                }
            }
        }
        outcome
    }
}
