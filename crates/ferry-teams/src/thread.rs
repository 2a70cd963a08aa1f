//! One OpenMP thread in a region: where it stands, its control variables, and the answers to the `omp_*` queries.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ferry_sys::sanitizer::seeks_races;

use crate::config::{Config, UNLIMITED, host};
use crate::league::{Member, TeamsClauses};
use crate::loops::Loops;
use crate::places::{Placement, ProcBind};
use crate::pool;
use crate::races::{self, FiberGroup};
use crate::schedule::Schedule;
use crate::tasks::Task;
use crate::team::{Need, ParallelClauses, Team};

/// The control variables that belong to a whole device.
#[derive(Default)]
pub struct DeviceIcvs {
    /// Set from inside a region. Zero follows the host's.
    pub teams: AtomicU32,
    pub teams_thread_limit: AtomicU32,
    /// The cores that the teams of one region may fill, if not all.
    pub team_threads: Option<u32>,
}

impl DeviceIcvs {
    pub const fn new(team_threads: Option<u32>) -> Self {
        Self { teams: AtomicU32::new(0), teams_thread_limit: AtomicU32::new(0), team_threads }
    }

    /// `nteams-var` and `teams-thread-limit-var`, or zero where they are not set.
    #[inline]
    pub fn for_teams(&self) -> (u32, u32) {
        let (teams, limit) = host().teams_icvs();
        let own_or = |own: &AtomicU32, other| Some(own.load(Relaxed)).filter(|&it| it != 0).unwrap_or(other);
        (own_or(&self.teams, teams), own_or(&self.teams_thread_limit, limit))
    }
}

/// The control variables of one task. `None` is the value that a region starts with.
#[derive(Debug, Clone, Copy, Default)]
pub struct Icvs {
    pub threads: Option<u32>,
    pub max_active_levels: Option<u32>,
    pub dynamic: Option<bool>,
    pub schedule: Option<Schedule>,
    pub default_device: Option<i32>,
    /// The host runtime's handle, or zero.
    pub default_allocator: usize,
}

/// One launch of a kernel.
pub struct Region<'a> {
    pub device: &'a DeviceIcvs,
    /// The iterations of the kernel, if it is nothing but one `distribute` loop. Otherwise zero.
    pub trip_count: u64,
    /// The least of the `thread_limit` and `num_threads` clauses that the compiler has seen, or zero.
    pub threads: u32,
    /// The `thread_limit` of the `target` construct, where the launch tells it. Otherwise the host is asked.
    pub thread_limit: Option<u32>,
}

impl Region<'_> {
    /// Runs `kernel` as a new initial thread, whatever team the calling thread is in.
    #[inline]
    pub fn run(&self, kernel: impl FnOnce(&Thread<'_>)) {
        Thread::initial(self, None).scope(kernel);
    }
}

pub struct Thread<'a> {
    pub(crate) region: &'a Region<'a>,
    /// The team of the league that this thread belongs to, inside `teams`.
    pub(crate) member: Option<&'a Member<'a>>,
    /// The thread that has met the innermost `parallel`, and the team, unless that can have only this thread.
    pub(crate) parent: Option<&'a Thread<'a>>,
    pub(crate) team: Option<&'a Team<'a>>,
    pub(crate) number: u32,
    pub(crate) level: u32,
    pub(crate) placement: Cell<Option<Placement>>,
    /// Whether it has been told the size of the teams that it will fork.
    pub(crate) has_asked_size: Cell<bool>,
    pub(crate) flushes: Cell<u32>,
    pub icvs: Cell<Icvs>,
    /// For front ends that are told the clauses in calls before the construct's own.
    pub parallel_clauses: Cell<ParallelClauses>,
    pub teams_clauses: Cell<TeamsClauses>,
    pub(crate) loops: Loops,
    /// The task that is running. The implicit task is made only when it gets a child.
    pub(crate) task: RefCell<Option<Task>>,
}

// The calling thread's innermost `Thread`, or null outside regions. Front ends test it from assembly.
std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl ferry_current_thread",
    ".hidden ferry_current_thread",
    ".balign 8",
    "ferry_current_thread: .zero 8",
    ".popsection",
);

/// A TLS descriptor costs a third of what `thread_local!` does in a library, and cannot make `dlopen` fail as static
/// TLS can. The reference must not leave the thread.
#[inline(always)]
fn current() -> &'static Cell<*const Thread<'static>> {
    let cell: *const Cell<*const Thread<'static>>;
    // SAFETY: this is the ABI's sequence for the address of a thread's variable, which lives as long as the thread.
    unsafe {
        std::arch::asm!(
            "lea rax, [rip + ferry_current_thread@tlsdesc]",
            "call [rax + ferry_current_thread@tlscall]",
            "add rax, fs:[0]",
            out("rax") cell,
            // Before version 2.40, glibc does not keep vector registers when it allocates the variable.
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _, out("xmm4") _, out("xmm5") _, out("xmm6") _,
            out("xmm7") _, out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _, out("xmm12") _,
            out("xmm13") _, out("xmm14") _, out("xmm15") _,
        );
        &*cell
    }
}

/// A `parallel` region of one thread that begins and ends in calls of their own.
#[repr(C)]
struct Serialized {
    thread: Thread<'static>,
    outer: *const Thread<'static>,
}

impl<'a> Thread<'a> {
    #[inline(always)]
    pub(crate) fn initial(region: &'a Region<'a>, member: Option<&'a Member<'a>>) -> Self {
        Self {
            region,
            member,
            parent: None,
            team: None,
            number: 0,
            level: 0,
            placement: Cell::new(None),
            has_asked_size: Cell::new(false),
            flushes: Cell::new(0),
            icvs: Cell::default(),
            parallel_clauses: Cell::default(),
            teams_clauses: Cell::default(),
            loops: Loops::default(),
            task: RefCell::new(None),
        }
    }

    /// Thread `number` of a team that this thread forks, when its control variables are `icvs`. It reads nothing that
    /// changes, so another thread may call it.
    #[inline(always)]
    pub(crate) fn child(&'a self, team: Option<&'a Team<'a>>, number: u32, mut icvs: Icvs) -> Self {
        let level = self.level + 1;
        if icvs.threads.is_some() && Config::get().threads.len() > level as usize {
            icvs.threads = None;
        }
        Self {
            parent: Some(self),
            team,
            number,
            level,
            icvs: Cell::new(icvs),
            ..Self::initial(self.region, self.member)
        }
    }

    /// Makes this the calling thread while `body` runs, and then finishes its tasks.
    #[inline(always)]
    pub(crate) fn scope(&self, body: impl FnOnce(&Thread<'_>)) {
        let current = current();
        let outer = current.replace(std::ptr::from_ref(self).cast());
        body(self);
        self.finish_tasks();
        current.set(outer);
    }

    /// Whether the calling thread is in a region.
    #[inline]
    pub fn is_in_region() -> bool {
        !current().get().is_null()
    }

    /// Gives `body` the calling thread.
    #[inline(always)]
    pub fn with<T>(body: impl FnOnce(&Thread<'_>) -> T) -> T {
        let thread = current().get();
        // SAFETY: the pointer is set only while the thread is borrowed further up this stack, or is `Serialized`.
        body(unsafe { &*if thread.is_null() { Self::outside_regions() } else { thread } })
    }

    /// An image's constructors, and threads that a kernel has made itself, are initial threads of no device.
    #[cold]
    fn outside_regions() -> *const Thread<'static> {
        static DEVICE: DeviceIcvs = DeviceIcvs::new(None);
        static REGION: Region<'static> = Region { device: &DEVICE, trip_count: 0, threads: 0, thread_limit: None };
        thread_local!(static OWN: OnceCell<Box<Thread<'static>>> = const { OnceCell::new() });
        let new = || Box::new(Thread::initial(&REGION, None));
        OWN.try_with(|own| &raw const **own.get_or_init(new)).unwrap_or_else(|_| Box::into_raw(new()))
    }

    /// Enters a `parallel` region of one thread.
    ///
    /// # Safety
    /// [`end_serialized`](Self::end_serialized) must follow, before the enclosing construct ends.
    pub unsafe fn begin_serialized(&self) {
        // SAFETY: the region ends before this thread does.
        let parent = unsafe { &*std::ptr::from_ref(self).cast::<Thread<'static>>() };
        let thread = parent.child(None, 0, self.icvs.get());
        thread.placement.set(self.placement.get());
        current().set(Box::into_raw(Box::new(Serialized { thread, outer: current().get() })).cast());
    }

    /// # Safety
    /// The calling thread's innermost region must be one of [`begin_serialized`](Self::begin_serialized).
    pub unsafe fn end_serialized() {
        Self::with(|thread| thread.finish_tasks());
        // SAFETY: that function has leaked a box, whose first field is the current thread.
        let serialized = unsafe { Box::from_raw(current().get().cast::<Serialized>().cast_mut()) };
        current().set(serialized.outer);
    }
}

/// The queries.
impl Thread<'_> {
    pub fn device(&self) -> &DeviceIcvs {
        self.region.device
    }

    #[inline]
    pub fn number(&self) -> u32 {
        if seeks_races() {
            races::note_thread_number();
        }
        self.number
    }

    /// Those of its team, under ThreadSanitizer.
    #[inline]
    pub(crate) fn fibers(&self) -> Option<&Arc<FiberGroup>> {
        self.team?.fibers.as_ref()
    }

    #[inline]
    pub fn team_size(&self) -> u32 {
        self.team.map_or(1, |team| team.size(Need::Size))
    }

    pub fn level(&self) -> u32 {
        self.level
    }

    /// This thread and those that have forked it, innermost first.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &Thread<'_>> {
        std::iter::successors(Some(self), |thread| thread.parent)
    }

    pub fn ancestor(&self, level: u32) -> Option<&Thread<'_>> {
        self.ancestors().find(|thread| thread.level == level)
    }

    pub fn active_level(&self) -> u32 {
        self.ancestors().filter(|thread| thread.team_size() > 1).count() as u32
    }

    #[inline]
    pub fn max_active_levels(&self) -> u32 {
        self.icvs.get().max_active_levels.unwrap_or_else(|| Config::get().max_active_levels)
    }

    pub fn is_dynamic(&self) -> bool {
        self.icvs.get().dynamic.unwrap_or_else(|| Config::get().dynamic)
    }

    pub fn schedule(&self) -> Schedule {
        self.icvs.get().schedule.unwrap_or_else(|| Config::get().schedule)
    }

    #[inline]
    pub fn thread_limit(&self) -> u32 {
        if let Some(member) = self.member {
            return member.league.thread_limit;
        }
        let own = match self.ancestors().filter_map(|thread| thread.team).last() {
            // Only the launching thread can ask the host.
            Some(outermost) => outermost.thread_limit,
            None if self.region.threads == 0 => UNLIMITED,
            None => self.region.thread_limit.unwrap_or_else(|| host().thread_limit()),
        };
        own.min(Config::get().thread_limit)
    }

    /// The most threads that a `parallel` without `num_threads` gets here.
    pub fn max_threads(&self) -> u32 {
        self.has_asked_size.set(true);
        let default = match self.member.filter(|_| self.level == 0) {
            Some(member) => member.threads_for_adaptive_code(),
            None => Config::get().threads_at(self.level),
        };
        self.icvs.get().threads.unwrap_or(default).min(self.thread_limit())
    }

    /// `None` unless threads are bound.
    pub fn proc_bind(&self) -> Option<ProcBind> {
        Config::get().binding_at(self.level)
    }

    /// The thread's place and its partition of the place list, if threads are bound.
    pub fn place(&self) -> Option<(u32, Range<u32>)> {
        self.placed().map(|placement| (placement.place, placement.partition()))
    }

    #[inline]
    pub(crate) fn placed(&self) -> Option<Placement> {
        let places = Config::get().places.len() as u32;
        if places != 0 && self.placement.get().is_none() {
            self.placement.set(Some(Placement::among_all(pool::own_place().unwrap_or(0), places)));
        }
        self.placement.get()
    }

    /// Takes the place that `of_child` has worked out, as far as the calling thread may be moved.
    pub(crate) fn settle(&self, mut placement: Placement) {
        placement.place = pool::move_to(placement.place);
        self.placement.set(Some(placement));
    }
}
