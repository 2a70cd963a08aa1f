//! What regions start with: the `OMP_*` variables, the machine, and the host's own OpenMP runtime.
//!
//! The program may have changed its control variables by the time of a region, so these come from the environment. The
//! host's runtime has already warned of any value that cannot be read.

use std::sync::OnceLock;

use ferry_sys::sanitizer::seeks_races;

use crate::places::{CpuSet, ProcBind};
use crate::schedule::{Schedule, ScheduleKind};

/// The OpenMP runtime that serves the program outside regions.
pub trait Host: Sync {
    /// The processors of each place, if threads are to be bound.
    fn places(&self) -> Vec<Vec<usize>> {
        Vec::new()
    }

    /// The place of the calling thread, which is one of the program's.
    fn place(&self) -> Option<u32> {
        None
    }

    /// Whether the calling thread is in one of its active parallel regions.
    fn is_in_parallel(&self) -> bool {
        false
    }

    /// How many processors it found when it started, or zero.
    fn processors(&self) -> u32 {
        0
    }

    /// The stack size of its own threads.
    fn stack_size(&self) -> usize {
        0
    }

    /// How many target tasks the user wants to run at once, or zero.
    fn concurrent_tasks(&self) -> u32 {
        0
    }

    /// `nteams-var` and `teams-thread-limit-var`, or zero where they are not set.
    fn teams_icvs(&self) -> (u32, u32) {
        (0, 0)
    }

    /// The calling task's `thread-limit-var`, which is where the `thread_limit` of a `target` construct is kept.
    fn thread_limit(&self) -> u32 {
        u32::MAX
    }

    /// If at least `threads` of its threads are spinning for the calling thread's next parallel region, they would
    /// fight with workers for the cores. It then runs `work` on all of them, with each one's number and their count,
    /// and returns true.
    fn lend_threads(&self, _threads: u32, _work: &(dyn Fn(u32, u32) + Sync)) -> bool {
        false
    }
}

static HOST: OnceLock<&'static dyn Host> = OnceLock::new();
/// The main thread's mask before `main`.
static FIRST_CPUS: OnceLock<CpuSet> = OnceLock::new();

/// The first call counts, and must come before the first region.
pub fn set_host(host: &'static dyn Host) {
    extern "C" fn forget_in_child() {
        crate::pool::forget_workers();
        crate::target_tasks::forget_tasks();
        crate::watchdog::forget_in_child();
    }
    if HOST.set(host).is_ok() {
        FIRST_CPUS.get_or_init(CpuSet::of_process);
        // Registered this early, it runs before the handlers of the program, which may offload.
        // SAFETY: the handler is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) };
    }
}

#[inline]
pub fn host() -> &'static dyn Host {
    struct Absent;
    impl Host for Absent {}
    HOST.get().copied().unwrap_or(&Absent)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum WaitPolicy {
    #[default]
    SpinThenSleep,
    Active,
    Passive,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Config {
    /// The cores that the process may keep busy, under its affinity mask and its cgroup's quota.
    pub cores: u32,
    pub cancellation: bool,
    /// One value for each level of nesting; the last serves all deeper ones.
    pub(crate) threads: Vec<u32>,
    pub(crate) binding: Vec<ProcBind>,
    pub(crate) thread_limit: u32,
    pub(crate) dynamic: bool,
    pub(crate) max_active_levels: u32,
    pub(crate) schedule: Schedule,
    pub(crate) wait_policy: WaitPolicy,
    pub(crate) stack_size: usize,
    pub(crate) concurrent_tasks: u32,
    /// Empty unless threads are bound.
    pub(crate) places: Vec<CpuSet>,
    /// Where a worker without a place may run.
    pub(crate) cpus: CpuSet,
}

/// The largest count that an OpenMP routine can return.
pub const UNLIMITED: u32 = i32::MAX as u32;

/// Target tasks may wait for a device or for each other, so this many run at once however few the cores are.
const LEAST_CONCURRENT_TASKS: u32 = 8;

/// The least default under ThreadSanitizer.
const THREADS_FOR_RACES: u32 = 8;

static CONFIG: OnceLock<Config> = OnceLock::new();

impl Config {
    #[inline]
    pub fn get() -> &'static Self {
        CONFIG.get().unwrap_or_else(Self::start)
    }

    /// The host may enter the dynamic loader, so threads race to this instead of waiting for each other.
    #[cold]
    fn start() -> &'static Self {
        let places: Vec<_> = host().places().into_iter().map(CpuSet::from_iter).collect();
        // A bound thread has only its own place in its mask.
        let cpus = if places.is_empty() { unbound_cpus() } else { places.iter().flat_map(CpuSet::iter).collect() };
        // A target task's frame may hold the host's version of a kernel, above the device's.
        let stack_size = host().stack_size().saturating_mul(2).max(main_stack_size());
        let cores = cpus.usable();
        let concurrent_tasks = host().concurrent_tasks().max(cores).max(LEAST_CONCURRENT_TASKS);
        let mut variables = Self::read(|name| std::env::var(name).ok());
        // One thread alone shows no race.
        if seeks_races() {
            match variables.threads.first_mut() {
                Some(threads) => *threads = 2.max(*threads),
                None => variables.threads.push(THREADS_FOR_RACES.max(cores)),
            }
        }
        let config = Self { cores, stack_size, concurrent_tasks, places, cpus, ..variables };
        CONFIG.get_or_init(|| config)
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let text = |name| variable(name).unwrap_or_default().to_lowercase().replace(char::is_whitespace, "");
        let is_on = |text: &str| matches!(text.trim_matches('.'), "1" | "t" | "true" | "on" | "y" | "yes");
        let threads: Vec<_> = list(&text("OMP_NUM_THREADS"), positive);
        let binding: Vec<_> = list(&text("OMP_PROC_BIND"), ProcBind::named);
        let nests = match &*text("OMP_NESTED") {
            "" => threads.len() > 1 || binding.len() > 1,
            nested => is_on(nested),
        };
        let levels = text("OMP_MAX_ACTIVE_LEVELS").parse().unwrap_or(if nests { UNLIMITED } else { 1 });
        Self {
            cancellation: is_on(&text("OMP_CANCELLATION")),
            threads,
            binding,
            thread_limit: positive(&text("OMP_THREAD_LIMIT")).unwrap_or(UNLIMITED),
            dynamic: is_on(&text("OMP_DYNAMIC")),
            max_active_levels: levels.min(UNLIMITED),
            schedule: schedule(&text("OMP_SCHEDULE")),
            wait_policy: match &*text("OMP_WAIT_POLICY") {
                "active" => WaitPolicy::Active,
                "passive" => WaitPolicy::Passive,
                _ => WaitPolicy::SpinThenSleep,
            },
            ..Self::default()
        }
    }

    /// The threads of a parallel region that names no number, when it begins at `level`.
    #[inline]
    pub(crate) fn threads_at(&self, level: u32) -> u32 {
        at_level(&self.threads, level).unwrap_or(self.cores)
    }

    /// `None` unless threads are bound.
    pub(crate) fn binding_at(&self, level: u32) -> Option<ProcBind> {
        (!self.places.is_empty()).then(|| at_level(&self.binding, level).unwrap_or(ProcBind::Spread))
    }
}

/// A program that pins its main thread after the host's runtime has started still has all its processors.
fn unbound_cpus() -> CpuSet {
    let now = CpuSet::of_process();
    let first = FIRST_CPUS.get().filter(|&first| *first != now && host().processors() as usize > now.iter().count());
    first.cloned().unwrap_or(now)
}

#[inline]
fn at_level<T: Copy>(values: &[T], level: u32) -> Option<T> {
    values.get(level as usize).or(values.last()).copied()
}

fn positive(text: &str) -> Option<u32> {
    text.parse().ok().filter(|number| (1..=UNLIMITED).contains(number))
}

fn list<T>(text: &str, value: impl Fn(&str) -> Option<T>) -> Vec<T> {
    text.split(',').map(value).collect::<Option<_>>().unwrap_or_default()
}

fn schedule(text: &str) -> Schedule {
    let (modifier, text) = text.split_once(':').unwrap_or(("", text));
    let (kind, chunk) = text.split_once(',').unwrap_or((text, ""));
    let kind = match kind {
        "dynamic" => ScheduleKind::Dynamic,
        "guided" => ScheduleKind::Guided,
        "auto" => ScheduleKind::Auto,
        _ => ScheduleKind::Static,
    };
    Schedule { monotonic: modifier == "monotonic", ..Schedule::new(kind, positive(chunk).unwrap_or(0).into()) }
}

/// A team or a `nowait` region that fits the main thread's stack must fit a worker's too.
fn main_stack_size() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call only fills the structure.
    unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut limit) };
    (limit.rlim_cur as usize).clamp(8 << 20, 256 << 20)
}

#[test]
fn the_environment_is_read_as_people_write_it() {
    let read = |pairs: &[(&str, &str)]| Config::read(|name| pairs.iter().find(|it| it.0 == name).map(|it| it.1.into()));
    let unset = Config { max_active_levels: 1, thread_limit: UNLIMITED, ..Config::default() };
    assert_eq!(read(&[]), unset);
    assert_eq!(read(&[("OMP_NUM_THREADS", "-3"), ("OMP_SCHEDULE", "fast"), ("OMP_MAX_ACTIVE_LEVELS", "x")]), unset);
    assert_eq!(
        read(&[("OMP_NUM_THREADS", " 4, 2"), ("OMP_DYNAMIC", "TRUE"), ("OMP_SCHEDULE", "monotonic: Guided , 5")]),
        Config {
            threads: vec![4, 2],
            dynamic: true,
            max_active_levels: UNLIMITED,
            schedule: Schedule { kind: ScheduleKind::Guided, chunk: 5, monotonic: true },
            ..unset
        }
    );
    assert_eq!(read(&[("OMP_PROC_BIND", "Spread, close")]).binding, [ProcBind::Spread, ProcBind::Close]);
    assert_eq!(read(&[("OMP_NESTED", "true"), ("OMP_MAX_ACTIVE_LEVELS", "3")]).max_active_levels, 3);
    assert_eq!(read(&[("OMP_WAIT_POLICY", "Passive\r")]).wait_policy, WaitPolicy::Passive);
}
