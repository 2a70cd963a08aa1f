//! The constructs and routines that are running, from their first event to their last.
//!
//! The recorder holds those of all threads, so that a profile that is cut short still shows them.

use std::cell::Cell;
use std::time::Instant;

use ferry_core::ConstructKind;
use ferry_device::DeviceAddr;
use ferry_model::Location;
use ferry_sys::stack::Caller;

use super::history::PathId;
use super::items::Items;
use super::names::{SiteId, SubjectId};
use super::program::View;
use super::timeline::{Label, RoutineName, Track};
use super::waste::Evidence;

#[derive(Clone, Copy)]
pub enum Activity {
    Construct { kind: ConstructKind, nowait: bool },
    Routine { name: RoutineName, between_devices: bool },
}

/// What a queue is doing for a scope.
pub struct Working {
    pub queue: Track,
    pub label: Label,
    pub since: Instant,
}

pub struct Scope {
    /// The scope that this thread was in before: a kernel on a CPU device may call routines.
    pub outer: Option<usize>,
    pub thread: Track,
    pub activity: Activity,
    pub location: Location,
    pub site: Option<SiteId>,
    pub path: Option<PathId>,
    pub kernel: Option<u32>,
    pub began: Instant,
    /// When the kernel was announced, until it starts.
    pub launched: Option<Instant>,
    /// The nanoseconds that were the device's or the profiler's, and so not the runtime's.
    pub elsewhere: u64,
    pub working: Option<Working>,
    /// Whether it has attached pointers that the device's blocks do not show yet.
    pub attaches: bool,
    /// Whether it gives the program device addresses.
    pub reveals: bool,
    pub lists: Lists,
}

impl Scope {
    pub fn copies_between_devices(&self) -> bool {
        matches!(self.activity, Activity::Routine { between_devices: true, .. })
    }
}

/// They go from one scope to the next, so that a construct allocates nothing.
#[derive(Default)]
pub struct Lists {
    pub items: Items,
    /// The blocks that it has allocated, with the subject to charge if it was not their first time.
    pub allocated: Vec<(DeviceAddr, Option<SubjectId>)>,
    /// By step of the current batch.
    pub evidence: Vec<Evidence>,
    /// The stack and its variables, which are read when they are first needed.
    pub callers: Vec<Caller>,
    pub view: Option<View>,
}

// Neither has a destructor, so they outlast exit.
thread_local! {
    /// The place of this thread's innermost scope.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    static TRACK: Cell<Option<Track>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Scopes {
    pub places: Vec<Option<Scope>>,
    /// The places that are free, each with the lists of an earlier scope.
    pub vacancies: Vec<(usize, Lists)>,
    /// How many threads have used a device.
    pub threads: u32,
}

impl Scopes {
    /// The innermost scope of this thread.
    pub fn current(&mut self) -> Option<&mut Scope> {
        self.places.get_mut(CURRENT.get()?)?.as_mut()
    }

    pub fn thread_track(&mut self) -> Track {
        TRACK.get().unwrap_or_else(|| {
            let track = Track::Thread(self.threads);
            self.threads = self.threads.saturating_add(1);
            TRACK.set(Some(track));
            track
        })
    }

    /// Makes this thread a new one, for the child of a `fork`.
    pub fn forget_thread() {
        CURRENT.set(None);
        TRACK.set(None);
    }
}
