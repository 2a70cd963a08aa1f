//! What lies where, for reports, and which construct each thread is in.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use ferry_check_wire::{Note, Place, Position, Site};
use ferry_core::{Event, MappingView, Observer, Outcome, Routine};
use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::{ConstructKind, HostAddr, HostRange, Location, MapFlags};
use ferry_sys::sanitizer::variable_at;
use ferry_sys::unpoisoned;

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
    /// The address of its thread's [`RUNNING`].
    creator: usize,
    /// Whether the program has taken counts on it in a way that lets any of several constructs be the last to leave.
    is_shared: bool,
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

    pub fn expression(&self) -> &str {
        self.site.expression.as_deref().unwrap_or("...")
    }

    pub fn origin(&self) -> Note {
        let (len, expression) = (self.device.len(), self.expression());
        let text = match self.origin {
            Origin::Clause => format!("{len} bytes mapped as `{expression}`"),
            Origin::Declaration => format!("{len} bytes declared for the device as `{expression}`"),
            Origin::Routine => format!("{len} bytes allocated"),
        };
        Note { place: Place::Directive(self.site.at.clone()), text }
    }

    /// The offset of an address of either side.
    pub fn offset(&self, address: usize) -> usize {
        address.wrapping_sub(if self.host.holds(HostAddr(address)) { self.host.begin.0 } else { self.device.start })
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

struct Running {
    kind: ConstructKind,
    nowait: bool,
    /// The items that have the `always` modifier.
    always: Vec<HostRange>,
}

thread_local! {
    /// It has no destructor, so that exit handlers still find it.
    static RUNNING: Cell<Option<ManuallyDrop<Running>>> = const { Cell::new(None) };
}

fn this_thread() -> usize {
    RUNNING.with(|running| std::ptr::from_ref(running).addr())
}

fn running_is(test: impl FnOnce(&Running) -> bool) -> bool {
    let running = RUNNING.take();
    let result = running.as_deref().is_some_and(test);
    RUNNING.set(running);
    result
}

/// A kernel may call routines, and meet constructs of its own.
pub fn outside_construct<T>(kernel: impl FnOnce() -> T) -> T {
    let running = RUNNING.take();
    let result = kernel();
    RUNNING.set(running);
    result
}

/// Whether the running construct copies that byte because its mapping starts or ends.
pub fn is_copied_atomically(host: HostAddr) -> bool {
    running_is(|it| it.kind != ConstructKind::Update && !it.always.iter().any(|range| range.holds(host)))
}

/// Whether the running construct ends a data region that every other user of the mapping must have been waited for in.
pub fn ends_alone(address: DeviceAddr) -> bool {
    let (address, table) = (address.0 as usize, unpoisoned(TABLE.lock()));
    let mapping = table.live.range(..=address).next_back().filter(|(_, it)| it.device.contains(&address));
    running_is(|it| it.kind == ConstructKind::Exit) && mapping.is_some_and(|(_, it)| !it.is_shared)
}

fn position(at: Option<ferry_model::Position>) -> Option<Position> {
    at.map(|at| Position { file: at.file, line: at.line, column: at.column })
}

fn add(host: HostRange, device: DeviceAddr, len: usize, site: Site, origin: Origin) {
    let (start, creator) = (device.0 as usize, this_thread());
    let mut table = unpoisoned(TABLE.lock());
    // The storage of an earlier mapping of these bytes still has that one's accesses.
    let earlier = table
        .live
        .get(&start)
        .into_iter()
        .chain(table.ended.iter().rev())
        .find(|it| it.device.start == start && it.host == host);
    let is_shared = earlier.is_some_and(|it| it.is_shared || it.creator != creator || running_is(|it| it.nowait));
    let device = start..start + len;
    table.live.insert(start, Mapping { device, host, site, origin, ended_at: None, creator, is_shared });
}

fn note_user(view: &MappingView) {
    if let Some(mapping) = unpoisoned(TABLE.lock()).live.get_mut(&(view.device.0 as usize)) {
        let is_foreign = mapping.creator != this_thread();
        mapping.is_shared |= running_is(|it| it.kind == ConstructKind::Enter || is_foreign && !it.nowait);
    }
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

pub struct Recorder;

impl Observer for Recorder {
    fn observe(&self, _: DeviceNum, location: Location, event: Event<'_>) {
        let replace =
            |new: Option<Running>| drop(RUNNING.replace(new.map(ManuallyDrop::new)).map(ManuallyDrop::into_inner));
        match event {
            Event::Begin(kind, construct) => {
                let always = construct.items.iter().filter(|item| item.flags.contains(MapFlags::ALWAYS));
                replace(Some(Running {
                    kind,
                    nowait: construct.nowait,
                    always: always.map(|it| it.range()).collect(),
                }));
            }
            Event::End(..) => replace(None),
            Event::Created(MappingView { host, device, name, location, .. }) => {
                // GCC's debug information has no place for the locals that AddressSanitizer guards.
                let expression = name.expression().or_else(|| variable_at(host.begin.0));
                let at = position(location.position_of(name));
                let fortran = name.is_fortran() || location.is_fortran();
                add(host, device, host.len(), Site { expression, at, fortran, ..Site::default() }, Origin::Clause);
            }
            Event::Declared { name, host, device } => {
                let expression = Some(ferry_symbols::unqualified(&name.to_string_lossy()));
                add(host, device, host.len(), Site { expression, ..Site::default() }, Origin::Declaration);
            }
            Event::Found(view) => note_user(&view),
            Event::Removed(view) => remove(view.device, position(location.position())),
            Event::Return(Routine::Allocate { len }, Outcome::Allocated(device)) => {
                add(HostRange::new(HostAddr::NULL, 0), device, len, Site::default(), Origin::Routine);
            }
            Event::Call(Routine::Free(device)) => remove(device, None),
            _ => {}
        }
    }
}
