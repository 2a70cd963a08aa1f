//! What lies where, for reports.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use ferry_check_wire::{Note, Place, Position, Site};
use ferry_core::{Event, MappingView, Observer, Outcome, Routine};
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::{HostAddr, HostRange, Location};
use ferry_sys::sanitizer::{Sanitizer, variable_at};
use ferry_sys::unpoisoned;

use crate::construct;
use crate::overruns::margins;
use crate::races::{blocks, copies};

/// How many mappings that have ended can still be named.
const MOST_ENDED: usize = 1024;
/// A report waits this many milliseconds for the table, whose holder may itself be waiting for the sanitizer.
const PATIENCE: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Clause,
    Declaration,
    /// `omp_target_alloc`. Such a block has no host bytes and no name.
    Routine,
}

#[derive(Clone)]
pub struct Mapping {
    pub device: Range<usize>,
    pub host: HostRange,
    /// Its expression and its directive.
    site: Site,
    origin: Origin,
    pub ended_at: Option<Position>,
    /// Under AddressSanitizer, the start of its heap block.
    pub block: Option<usize>,
    /// Under ThreadSanitizer, the words that stand for its copies.
    pub tokens: Range<usize>,
}

impl Mapping {
    pub fn variable(&self) -> Option<&str> {
        self.site.variable()
    }

    /// How a sentence refers to it.
    pub fn name(&self) -> String {
        let unnamed = if self.is_allocated() { "a block from `omp_target_alloc`" } else { "mapped data" };
        self.variable().map_or(unnamed.into(), |name| format!("`{name}`"))
    }

    pub fn is_mapped(&self) -> bool {
        self.origin == Origin::Clause
    }

    pub fn is_allocated(&self) -> bool {
        self.origin == Origin::Routine
    }

    pub fn expression(&self) -> Option<&str> {
        self.site.expression.as_deref()
    }

    pub fn origin(&self) -> Note {
        let what = match self.origin {
            Origin::Clause => "mapped",
            Origin::Declaration => "declared for the device",
            Origin::Routine => "allocated",
        };
        let name = self.expression().map_or_else(String::new, |expression| format!(" as `{expression}`"));
        Note {
            place: Place::Directive(self.site.at.clone()),
            text: format!("{} bytes {what}{name}", self.device.len()),
        }
    }

    /// The bytes of whichever side holds `address`.
    pub fn side_of(&self, address: usize) -> Option<Range<usize>> {
        [self.device.clone(), self.host.begin.0..self.host.end.0].into_iter().find(|side| side.contains(&address))
    }
}

struct Table {
    live: BTreeMap<usize, Mapping>,
    ended: VecDeque<Mapping>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { live: BTreeMap::new(), ended: VecDeque::new() });

/// For `fork`.
pub fn lock() -> impl Sized {
    TABLE.lock()
}

/// For reports: the first mapping that `is_it`, among the live ones and then the latest to have ended.
pub fn find(is_it: impl Fn(&Mapping) -> bool) -> Option<Mapping> {
    let attempt = |_| TABLE.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
    let table = (0..PATIENCE).find_map(attempt)?;
    table.live.values().chain(table.ended.iter().rev()).find(|mapping| is_it(mapping)).cloned()
}

fn position(at: Option<ferry_model::Position>) -> Option<Position> {
    at.map(|at| Position { file: at.file, line: at.line, column: at.column })
}

fn remove(device: DeviceAddr, ended_at: Option<Position>) {
    let mut table = unpoisoned(TABLE.lock());
    if let Some(mapping) = table.live.remove(&(device.0 as usize)) {
        if table.ended.len() == MOST_ENDED {
            table.ended.pop_front();
        }
        table.ended.push_back(Mapping { ended_at, ..mapping });
    }
}

pub struct Recorder {
    pub sanitizer: Sanitizer,
    pub caller: fn() -> HostAddr,
}

impl Recorder {
    fn add(&self, host: HostRange, device: DeviceAddr, len: usize, site: Site, origin: Origin) {
        let start = device.0 as usize;
        let is_in_block = origin != Origin::Declaration && start != host.begin.0;
        let block = margins::block_of(start).filter(|_| is_in_block);
        let tokens = blocks::at(start).and_then(|block| Some(block.tokens.as_ref()?.extent())).unwrap_or_default();
        let mapping = Mapping { device: start..start + len, host, site, origin, ended_at: None, block, tokens };
        unpoisoned(TABLE.lock()).live.insert(start, mapping);
    }

    fn note_use(&self, view: &MappingView, is_new: bool) {
        if self.sanitizer == Sanitizer::Thread {
            copies::note_use(view, is_new, self.caller);
        }
    }
}

impl Observer for Recorder {
    fn observe(&self, _: DeviceNum, location: Location, event: Event<'_>) {
        match event {
            Event::Begin(kind, construct) => construct::begin(kind, construct),
            Event::End(..) => construct::end(),
            Event::Created(view @ MappingView { host, device, name, location, .. }) => {
                // GCC's debug information has no place for the locals that AddressSanitizer guards.
                let expression = name.expression().or_else(|| variable_at(host.begin.0));
                let at = position(location.position_of(name));
                let fortran = name.is_fortran() || location.is_fortran();
                self.add(host, device, host.len(), Site { expression, at, fortran, ..Site::default() }, Origin::Clause);
                self.note_use(&view, true);
            }
            Event::Declared { name, host, device } => {
                let expression = Some(ferry_symbols::unqualified(&name.to_string_lossy()));
                self.add(host, device, host.len(), Site { expression, ..Site::default() }, Origin::Declaration);
            }
            Event::Found(view) => self.note_use(&view, false),
            Event::Removed(view) => remove(view.device, position(location.position())),
            Event::Return(Routine::Allocate { len }, Outcome::Allocated(device)) => {
                self.add(HostRange::new(HostAddr::NULL, 0), device, len, Site::default(), Origin::Routine);
            }
            Event::Call(Routine::Free(device)) => remove(device, None),
            _ => {}
        }
    }
}
