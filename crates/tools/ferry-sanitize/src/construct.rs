//! The construct that each thread is in.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;

use ferry_model::{Construct, ConstructKind, HostAddr, HostRange, MapFlags, Role};

struct Section {
    host: HostRange,
    base: HostAddr,
    flags: MapFlags,
    /// The highest end of this section and those before it.
    reach: HostAddr,
}

struct Running {
    kind: ConstructKind,
    nowait: bool,
    /// By their starts, since a mapper can make very many.
    sections: Vec<Section>,
}

thread_local! {
    /// It has no destructor, so that exit handlers still find it.
    static RUNNING: Cell<Option<ManuallyDrop<Running>>> = const { Cell::new(None) };
    static IS_DEFERRED: Cell<bool> = const { Cell::new(false) };
}

impl Running {
    fn with<T>(body: impl FnOnce(&Self) -> T) -> Option<T> {
        let running = RUNNING.take();
        let result = running.as_deref().map(body);
        RUNNING.set(running);
        result
    }

    fn sections_in(&self, host: HostRange) -> impl Iterator<Item = &Section> {
        let earlier = &self.sections[..self.sections.partition_point(|it| it.host.begin < host.end)];
        earlier.iter().rev().take_while(move |it| it.reach > host.begin).filter(move |it| it.host.end > host.begin)
    }
}

pub fn begin(kind: ConstructKind, construct: &Construct<'_>) {
    let items = construct.items.iter().filter(|it| matches!(it.role, Role::Storage | Role::Mapped));
    let sections = items.map(|it| Section { host: it.range(), base: it.base, flags: it.flags, reach: HostAddr::NULL });
    let (mut sections, mut reach) = (Vec::from_iter(sections), HostAddr::NULL);
    sections.sort_by_key(|it| it.host.begin);
    for section in &mut sections {
        reach = reach.max(section.host.end);
        section.reach = reach;
    }
    end();
    let nowait = construct.nowait || IS_DEFERRED.get();
    RUNNING.set(Some(ManuallyDrop::new(Running { kind, nowait, sections })));
}

pub fn end() {
    drop(RUNNING.take().map(ManuallyDrop::into_inner));
}

/// For a front end that keeps `nowait` from the core: the construct that `task` runs has it.
pub fn as_deferred(task: impl FnOnce()) {
    let outer = IS_DEFERRED.replace(true);
    task();
    IS_DEFERRED.set(outer);
}

/// A kernel may call routines, and meet constructs of its own.
pub fn outside<T>(kernel: impl FnOnce() -> T) -> T {
    let (running, is_deferred) = (RUNNING.take(), IS_DEFERRED.take());
    let result = kernel();
    RUNNING.set(running);
    IS_DEFERRED.set(is_deferred);
    result
}

pub fn kind() -> Option<ConstructKind> {
    Running::with(|it| it.kind)
}

/// Whether the running construct copies that byte because its mapping starts or ends.
pub fn is_copied_atomically(host: HostAddr) -> bool {
    let has_always =
        |it: &Running| it.sections_in(HostRange::new(host, 1)).any(|it| it.flags.contains(MapFlags::ALWAYS));
    Running::with(|it| it.kind != ConstructKind::Update && !has_always(it)) == Some(true)
}

/// How far behind its array's first element the section `host` starts.
pub fn offset_in_array(host: HostRange) -> usize {
    let offset = |it: &Running| it.sections_in(host).map(|it| host.begin.0.saturating_sub(it.base.0)).max();
    Running::with(offset).flatten().unwrap_or(0)
}

/// What the running construct asks of one mapping.
pub struct Request {
    pub kind: ConstructKind,
    pub nowait: bool,
    /// What ThreadSanitizer takes for its thread, which may be a fiber.
    pub thread: usize,
    /// The parts that it maps with `to`, and with `from`.
    pub to: Vec<HostRange>,
    pub from: Vec<HostRange>,
}

pub fn request(host: HostRange) -> Option<Request> {
    let thread = ferry_sys::sanitizer!(__tsan_get_current_fiber()).addr();
    Running::with(|running| {
        let [to, from] = [MapFlags::TO, MapFlags::FROM].map(|motion| {
            running.sections_in(host).filter(|it| it.flags.contains(motion)).map(|it| it.host.clipped(host)).collect()
        });
        Request { kind: running.kind, nowait: running.nowait, thread, to, from }
    })
}
