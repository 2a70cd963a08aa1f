//! Makes a target region a new initial thread, whoever launches it.
//!
//! An image calls libomp directly, and libomp would show it the launching thread's team. So the image's imports are
//! rebound to the functions here. The first that a kernel calls opens a team of one in libomp, with fresh control
//! variables; a kernel that calls none pays nothing. What libomp cannot be told, such as the level at which the region
//! began, is kept in a [`Context`] that each fork passes on to its threads.

mod fork;
mod initial;
mod loops;
pub mod partner;
pub mod per_team;
mod queries;
mod teams;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32};

use ferry_device::DeviceNum;
use initial::Initial;

/// Calls an entry point of libomp. An image that imports any of them has loaded it.
macro_rules! libomp {
    ($name:ident($($argument:expr),*)) => {
        ferry_libomp::$name().expect(concat!("libomp lacks ", stringify!($name)))($($argument),*)
    };
}
use libomp;

/// Maps the names of imports to the functions that replace them.
macro_rules! replacements {
    ($name:expr; $($import:literal => $function:expr,)*) => {
        match $name {
            $($import => Some($function as *const () as usize),)*
            _ => None,
        }
    };
}
use replacements;

/// The address that an image on the device `number` is to use for the import `name`, if not the usual one.
pub fn replacement(name: &[u8], number: DeviceNum, imports: &[&[u8]]) -> Option<usize> {
    let has_tasks = imports.contains(&b"__kmpc_omp_task_alloc".as_slice());
    queries::replacement(name, number)
        .or_else(|| fork::replacement(name, has_tasks))
        .or_else(|| teams::replacement(name))
        .or_else(|| loops::replacement(name))
        .or_else(|| partner::replacement(name))
}

/// The control variables that belong to a whole device.
pub struct Controls {
    /// Set from inside a region. Zero follows the host's.
    teams: AtomicI32,
    teams_thread_limit: AtomicI32,
    team_threads: Option<usize>,
}

impl Controls {
    pub const fn new(team_threads: Option<usize>) -> Self {
        Self { teams: AtomicI32::new(0), teams_thread_limit: AtomicI32::new(0), team_threads }
    }
}

/// What holds for all threads of one team.
#[derive(Clone, Copy)]
struct Team<'a> {
    controls: &'a Controls,
    nowait: bool,
    /// libomp's level and active level at the team's initial thread.
    level: c_int,
    active_level: c_int,
    number: c_int,
    count: c_int,
    /// What `omp_get_thread_limit` answers, and the most threads that a fork without `num_threads` gets, which is
    /// less when the team shares the cores with others. Zero leaves either to libomp.
    thread_limit: c_int,
    max_threads: c_int,
}

/// Zero stands for a clause that is not given.
#[derive(Clone, Copy, Default)]
struct ParallelClauses {
    num_threads: c_int,
    proc_bind: c_int,
}

/// Zero stands for a clause that is not given.
#[derive(Clone, Copy, Default)]
struct TeamsClauses {
    num_teams: c_int,
    thread_limit: c_int,
}

/// The state of one thread in a region.
struct Context<'a> {
    team: Cell<Team<'a>>,
    /// Whether libomp has been given a team for this thread yet.
    begun: Cell<bool>,
    /// The share of the team's threads that a fork from here may use; zero for any number.
    width: c_int,
    /// The clauses for the next fork: that of a `parallel` construct, or that of a `teams` construct.
    parallel_clauses: Cell<ParallelClauses>,
    teams_clauses: Cell<TeamsClauses>,
    /// For the initial thread of a team that runs beside others: the lock of their reductions.
    league: Option<&'a AtomicBool>,
}

thread_local! {
    static CURRENT: Cell<*const Context<'static>> = const { Cell::new(std::ptr::null()) };
}

impl<'a> Context<'a> {
    #[inline]
    fn new(team: Team<'a>, begun: bool) -> Self {
        Self {
            team: Cell::new(team),
            begun: Cell::new(begun),
            width: team.max_threads,
            parallel_clauses: Cell::default(),
            teams_clauses: Cell::default(),
            league: None,
        }
    }

    /// Makes this the calling thread's context while `body` runs.
    #[inline]
    fn scope(&self, body: impl FnOnce()) {
        CURRENT.with(|current| {
            let outer = current.replace(std::ptr::from_ref(self).cast());
            body();
            current.set(outer);
        });
    }

    /// Runs `body` as an initial thread. Its tasks are finished when this returns.
    #[inline]
    fn run_initial_thread(&self, body: impl FnOnce()) {
        self.scope(body);
        if self.begun.get() {
            // SAFETY: `begin` opened this team, on this thread.
            unsafe { libomp!(__kmpc_end_serialized_parallel(ferry_libomp::here(), global_thread())) };
        }
    }

    #[inline(never)]
    fn begin(&self) {
        let initial = Initial::get();
        // SAFETY: `run_initial_thread` closes the team.
        unsafe { libomp!(__kmpc_serialized_parallel(ferry_libomp::here(), global_thread())) };
        self.begun.set(true);
        let (level, active_level) = (libomp!(omp_get_level()), libomp!(omp_get_active_level()));
        self.team.set(Team { level, active_level, ..self.team.get() });
        initial.restore(active_level, self.team.get().default_threads());
    }
}

/// Runs a kernel.
#[inline]
pub fn run(controls: &Controls, nowait: bool, kernel: impl FnOnce()) {
    Context::new(Team::sole(controls, nowait), false).run_initial_thread(kernel);
}

impl<'a> Team<'a> {
    #[inline]
    fn sole(controls: &'a Controls, nowait: bool) -> Self {
        Self { controls, nowait, level: 0, active_level: 0, number: 0, count: 1, thread_limit: 0, max_threads: 0 }
    }

    /// The cores that the region may fill. The thread that has started a `nowait` region keeps one: it works on, or
    /// spins in `taskwait`, and a team that had to share its core would lose a time slice at each barrier.
    fn cores(&self) -> c_int {
        (Initial::get().cores - c_int::from(self.nowait)).max(1)
    }

    /// The number of threads that a region starts with.
    fn default_threads(&self) -> c_int {
        Initial::get().threads.unwrap_or_else(|| self.cores())
    }
}

/// Gives `body` the calling thread's context, whose team libomp knows by then.
#[inline]
fn with_context<T>(body: impl FnOnce(&Context<'_>) -> T) -> T {
    // SAFETY: the pointer is set only while `scope` has the context borrowed, further up this thread's stack.
    match unsafe { CURRENT.get().as_ref() } {
        Some(context) => {
            if !context.begun.get() {
                context.begin();
            }
            body(context)
        }
        // An image's constructors, and threads that a kernel has made itself, are in no region.
        None => {
            static NO_DEVICE: Controls = Controls::new(None);
            body(&Context::new(Team::sole(&NO_DEVICE, false), true))
        }
    }
}

fn global_thread() -> c_int {
    // SAFETY: the location is static.
    unsafe { libomp!(__kmpc_global_thread_num(ferry_libomp::here())) }
}
