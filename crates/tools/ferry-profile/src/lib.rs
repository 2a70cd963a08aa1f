//! The profiler: where time and bytes go, and which transfers are wasted.
//!
//! [`record`] keeps totals, a timeline and the evidence of waste, all in bounded memory and behind one lock.
//! [`content`] fingerprints what is copied, with that lock released. [`report`] writes it all down at the end,
//! with the help of the program's [`source`].

mod content;
mod link;
mod options;
mod record;
mod report;
mod source;

use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use ferry_core::{Event, Interest, Observer};
use ferry_device::DeviceNum;
use ferry_model::Location;
pub use link::Link;
pub use options::{Ending, Job, Options, Unwinder};
use record::Recorder;
pub use report::Summary;
pub use report::files::write as write_whole;
use report::job::Member;

/// The observer that keeps a process's profile.
pub struct Profiler {
    options: Options,
    unwinder: Unwinder,
    recorder: Mutex<Recorder>,
    /// With the process that has joined, since its children are no ranks.
    member: OnceLock<(u32, Member)>,
}

impl Profiler {
    pub fn new(options: Options, unwinder: Unwinder) -> Self {
        Self { recorder: Mutex::new(Recorder::new(&options, unwinder)), options, unwinder, member: OnceLock::new() }
    }

    /// Makes the process a part of its job's report. If that fails, it reports by itself.
    pub fn join_job(&self) {
        let has_report = self.options.summary || self.options.json.is_some() || self.options.html.is_some();
        if let (Some(job), Some(rank), true) = (&self.options.job, self.options.rank, has_report)
            && let Ok(member) = Member::join(job, rank)
        {
            _ = self.member.set((std::process::id(), member));
        }
    }

    fn member(&self) -> Option<&Member> {
        self.member.get().filter(|(process, _)| *process == std::process::id()).map(|(_, member)| member)
    }

    /// Whether some rank of the job has called `MPI_Abort`.
    pub fn is_job_aborted(&self) -> bool {
        self.member().is_some_and(Member::is_aborted)
    }

    pub fn seeks_waste(&self) -> bool {
        self.options.seeks_waste()
    }

    fn recorder(&self) -> MutexGuard<'_, Recorder> {
        ferry_sys::unpoisoned(self.recorder.lock())
    }

    /// Whether no thread is recording at this instant. A signal handler may ask.
    pub fn is_idle(&self) -> bool {
        self.recorder.try_lock().is_ok()
    }

    /// Writes the files, and gives `print` the text for standard error. Later calls only wait for the first.
    pub fn finish(&self, ending: Ending, print: fn(&str)) {
        self.member().filter(|_| ending == Ending::Abort).inspect(|member| member.abort());
        let mut recorder = self.recorder();
        if recorder.close(Instant::now(), ending == Ending::Exit) {
            report::deliver(&mut recorder, &self.options, self.member(), ending, &print);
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
        let fresh = Recorder::new(&self.profiler.options, self.profiler.unwinder);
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
            Event::Warning(_) | Event::BadFree(_) | Event::Copy { .. } => {}
            _ => self.recorder().observe(device, event),
        }
    }
}
