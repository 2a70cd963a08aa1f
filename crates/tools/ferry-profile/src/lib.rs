//! The profiler: where time and bytes go, and which transfers are wasted.
//!
//! [`record`] keeps totals, a timeline and the evidence of waste, all in bounded memory and behind one lock.
//! [`content`] fingerprints what is copied, with that lock released. [`report`] writes it all down at the end.

mod content;
mod record;
mod report;

use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use ferry_core::{Event, Interest, Observer};
use ferry_device::DeviceNum;
use ferry_model::{HostAddr, Location};
pub use record::Options;
use record::Recorder;

/// The observer that keeps a process's profile.
pub struct Profiler {
    options: Options,
    /// Where the program has called into the runtime on this thread.
    caller: fn() -> HostAddr,
    recorder: Mutex<Recorder>,
}

impl Profiler {
    pub fn new(options: Options, caller: fn() -> HostAddr) -> Self {
        Self { recorder: Mutex::new(Recorder::new(&options, caller)), options, caller }
    }

    fn recorder(&self) -> MutexGuard<'_, Recorder> {
        ferry_sys::unpoisoned(self.recorder.lock())
    }

    /// Whether no thread is recording at this instant. A signal handler may ask.
    pub fn is_idle(&self) -> bool {
        self.recorder.try_lock().is_ok()
    }

    /// Writes the files, and gives `print` the text for standard error. Later calls only wait for the first.
    /// `signal` names what has cut the program short.
    pub fn finish(&self, signal: Option<&'static str>, print: fn(std::fmt::Arguments<'_>)) {
        let mut recorder = self.recorder();
        if recorder.close(Instant::now(), signal.is_none())
            && let Some(text) = report::deliver(&recorder, &self.options, signal)
        {
            print(format_args!("{text}"));
        }
    }

    /// Takes the lock, so that `fork` does not copy it half-way through a change.
    pub fn freeze(&self) -> Frozen<'_> {
        Frozen { profiler: self, recorder: self.recorder() }
    }
}

/// The profiler's lock, held across `fork`.
pub struct Frozen<'a> {
    profiler: &'a Profiler,
    recorder: MutexGuard<'a, Recorder>,
}

impl Frozen<'_> {
    /// The child starts a profile of its own.
    pub fn thaw_in_child(mut self) {
        let fresh = Recorder::new(&self.profiler.options, self.profiler.caller);
        self.recorder.restart_as_child(fresh);
    }
}

impl Observer for Profiler {
    fn interest(&self) -> Interest {
        Interest::Work
    }

    fn observe(&self, device: DeviceNum, _: Location, event: Event<'_>) {
        match event {
            Event::Starting(work) => content::before(self, device, work),
            Event::Finished(work, timing) => content::after(self, device, work, timing),
            Event::Warning(_) | Event::BadFree(_) | Event::Copy { .. } | Event::Absent(_) => {}
            _ => self.recorder().observe(device, event),
        }
    }
}
