//! Turns events into totals, a timeline and accounts of waste. Its size follows the program's text and its live
//! mappings, not the length of the run.

#![forbid(unsafe_code)]

mod account;
mod activity;
mod follow;
pub mod history;
mod items;
mod memory;
pub mod names;
pub mod program;
mod scope;
mod storage;
pub mod timeline;
mod totals;
mod waste;
mod work;

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

pub use account::Account;
use ferry_core::Event;
use ferry_device::DeviceNum;
use foldhash::HashMap;
use history::History;
pub use memory::Fingerprint;
use memory::{Memory, Reach};
use names::{Names, entry};
use program::Program;
use scope::{Activity, Scopes};
use timeline::{Label, Span, Timeline, Track};
pub use totals::{Direction, Kernel, Tally};
pub use waste::Evidence;
use waste::Waste;
pub use work::Doubt;

use crate::options::{Options, Unwinder};

pub struct Recorder {
    pub names: Names,
    pub kernels: Vec<Kernel>,
    /// By variable, and in it by direction.
    pub traffic: Vec<[Tally; 3]>,
    /// By device number.
    pub memories: Vec<Memory>,
    pub waste: Waste,
    pub history: History,
    pub program: Program,
    pub timeline: Option<Timeline>,
    pub runtime_nanos: u64,
    pub loading_nanos: u64,
    pub profiler_nanos: u64,
    /// The length of the run, once it is over.
    pub wall_nanos: Option<u64>,
    pub is_child: bool,
    seeks_waste: bool,
    unwinder: Unwinder,
    origin: Instant,
    kernel_numbers: HashMap<String, u32>,
    scopes: Scopes,
}

thread_local!(static LOADING_SINCE: Cell<Option<Instant>> = const { Cell::new(None) });

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Recorder {
    pub fn new(options: &Options, unwinder: Unwinder) -> Self {
        let wants_timeline = !options.traces.is_empty() || options.html.is_some();
        Self {
            names: Names::default(),
            kernels: Vec::new(),
            traffic: Vec::new(),
            memories: Vec::new(),
            waste: Waste::default(),
            history: History::default(),
            program: Program::default(),
            timeline: wants_timeline.then(|| Timeline::new(nanos(options.granularity))),
            runtime_nanos: 0,
            loading_nanos: 0,
            profiler_nanos: 0,
            wall_nanos: None,
            is_child: false,
            seeks_waste: options.seeks_waste(),
            unwinder,
            origin: Instant::now(),
            kernel_numbers: HashMap::default(),
            scopes: Scopes::default(),
        }
    }

    /// The blocks that the child inherits are not its doing, and are not followed.
    pub fn restart_as_child(&mut self, mut fresh: Self) {
        for (memory, number) in self.memories.iter().zip(0..) {
            entry(&mut fresh.memories, number).name.clone_from(&memory.name);
        }
        // Freeing the parent's record would only make the child copy its pages.
        std::mem::forget(std::mem::replace(self, Self { is_child: true, ..fresh }));
        Scopes::forget_thread();
        LOADING_SINCE.set(None);
    }

    /// Whether any thread has used a device.
    pub fn saw_work(&self) -> bool {
        self.scopes.threads != 0
    }

    pub fn observe(&mut self, device: DeviceNum, event: Event<'_>) {
        match event {
            Event::Begin(kind, construct) => {
                self.begin(Activity::Construct { kind, nowait: construct.nowait }, Some(construct));
            }
            Event::Launch { kernel, .. } => self.launch(kernel),
            Event::End(..) => self.end(device),
            Event::Call(routine) => self.called(device, routine),
            Event::Return(routine, outcome) => self.returned(device, routine, outcome),
            Event::Created(mapping) => self.created(device, &mapping),
            Event::Found(mapping) => self.found(&mapping),
            Event::Removed(mapping) => self.released(device, mapping.device, mapping.host.begin),
            Event::Attached { .. } => {
                if let Some(scope) = self.scopes.current() {
                    scope.attaches = true;
                }
            }
            Event::Revealed(address) => self.memory(device).widen_reach(address, Reach::Anyone),
            Event::Loading(environment) => {
                self.memory(device).name.clone_from(&environment.device().info().name);
                LOADING_SINCE.set(Some(Instant::now()));
            }
            Event::Declared { name, host, device: address } => self.declared(device, name, address, host.len()),
            Event::Loaded(_) => self.loaded(),
            Event::Unloaded(_) => {
                self.names.forget_addresses();
                self.history.forget_addresses();
                self.program.forget();
            }
            Event::Absent(item) => self.absent(device, item),
            _ => {}
        }
    }

    /// Ends the record, and says whether it was still open. Only a program that `ran_to_end`, with no construct under
    /// way, can be known to have no more use for what it has left on a device.
    pub fn close(&mut self, now: Instant, ran_to_end: bool) -> bool {
        if self.wall_nanos.is_some() {
            return false;
        }
        self.wall_nanos = Some(nanos(now - self.origin));
        let was_busy = self.cut_short(now);
        if ran_to_end && !was_busy {
            for memory in &self.memories {
                memory.blocks.values().for_each(|block| self.waste.abandoned(block, memory.epoch));
            }
        }
        true
    }

    /// Keeps the profiler's own time out of the runtime's share.
    pub fn charge_profiler(&mut self, took: Duration) {
        self.profiler_nanos += nanos(took);
        if let Some(scope) = self.scopes.current() {
            scope.elsewhere += nanos(took);
        }
    }

    fn memory(&mut self, device: DeviceNum) -> &mut Memory {
        entry(&mut self.memories, device.0)
    }

    fn add_span(&mut self, track: Track, time: Range<Instant>, label: Label, bytes: u64) {
        if let Some(timeline) = &mut self.timeline {
            let [begin, end] = [time.start, time.end].map(|instant| nanos(instant - self.origin));
            timeline.add(track, Span::new(begin, end, label, bytes));
        }
    }

    /// An image that loads inside a construct or routine is a part of that one's time.
    fn loaded(&mut self) {
        let (track, now) = (self.scopes.thread_track(), Instant::now());
        if let (Some(began), None) = (LOADING_SINCE.take(), self.scopes.current()) {
            self.loading_nanos += nanos(now - began);
            self.add_span(track, began..now, Label::Load, 0);
        }
    }
}
