//! What the profiler is told: what to record, how to read the stack, and why the run ends.

use std::path::PathBuf;
use std::time::Duration;

use ferry_model::HostAddr;
use ferry_sys::stack::Caller;

use crate::link::Link;

/// What to record, and where to write it.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Whether the summary goes to standard error.
    pub summary: bool,
    pub traces: Vec<PathBuf>,
    pub json: Option<PathBuf>,
    pub html: Option<PathBuf>,
    /// Whether to look for waste, if there is a report to show it in.
    pub waste: bool,
    /// Neighbours on the timeline that together are shorter than this are merged.
    pub granularity: Duration,
    /// The process's rank in an MPI job.
    pub rank: Option<usize>,
    pub job: Option<Job>,
    pub link: Link,
}

/// How the program's calls are found, on the thread that runs a construct.
#[derive(Clone, Copy)]
pub struct Unwinder {
    /// Where it has called into the runtime.
    pub caller: fn() -> HostAddr,
    /// That call and all that have led to it, innermost first.
    pub callers: fn(&mut Vec<Caller>),
}

/// Why a profile ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exit,
    /// `_exit`, which may come in the middle of anything.
    Quit,
    /// One from outside, which a launcher sends to all ranks.
    Signal(&'static str),
    Crash(&'static str),
    /// `MPI_Abort`, on this rank or another.
    Abort,
}

impl Ending {
    pub(crate) fn cause(self) -> Option<&'static str> {
        match self {
            Self::Exit | Self::Quit => None,
            Self::Signal(name) | Self::Crash(name) => Some(name),
            Self::Abort => Some("MPI_Abort"),
        }
    }
}

impl Options {
    pub(crate) fn seeks_waste(&self) -> bool {
        self.waste && (self.summary || self.json.is_some() || self.html.is_some())
    }
}

/// An MPI job of several ranks.
#[derive(Debug, Clone)]
pub struct Job {
    pub size: usize,
    /// Where its ranks meet.
    pub folder: PathBuf,
}
