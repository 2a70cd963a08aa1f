//! The process's one runtime. It is made on first use and never dropped, since threads may offload during exit.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ferry_core::{Frozen, Observer, Runtime};
use ferry_inspect::{Info, Log, print, table_text};
use ferry_ompt::Ompt;
use ferry_profile::{Profiler, Unwinder};
use ferry_setup::{DefaultDevice, Settings};
use ferry_sys::float::keeping_flags;

use crate::caller::{caller, callers};
use crate::{exit_profile, host_blocks};

struct Process {
    runtime: Runtime,
    log: Arc<Log>,
    /// Whether `default_choice` is still to be applied.
    lacks_default: AtomicBool,
    default_choice: Option<DefaultDevice>,
    profiler: Option<Arc<Profiler>>,
}

static PROCESS: OnceLock<Process> = OnceLock::new();

#[inline(always)]
fn process() -> &'static Process {
    PROCESS.get_or_init(|| keeping_flags(|| start(|_| {})))
}

/// Makes the runtime, unless it exists, from settings that the front end has adjusted.
pub fn start_with(adjust: impl FnOnce(&mut Settings)) {
    PROCESS.get_or_init(|| keeping_flags(|| start(adjust)));
}

#[inline(always)]
pub fn runtime() -> &'static Runtime {
    &process().runtime
}

#[cold]
fn start(adjust: impl FnOnce(&mut Settings)) -> Process {
    std::panic::set_hook(Box::new(|panic| print(format_args!("internal error, please report it: {panic}"))));
    // A server has a runtime only if a library that it loads offloads too. The program's settings are not for that.
    let mut settings =
        if crate::server::is_server() { Settings::read(|_| None).0 } else { Settings::from_environment() };
    adjust(&mut settings);
    let profiler =
        settings.profile.clone().map(|options| Arc::new(Profiler::new(options, Unwinder { caller, callers })));
    let mut observers: Vec<Arc<dyn Observer>> = vec![Arc::new(Ompt { caller, host: device_count })];
    observers.extend(profiler.clone().map(|profiler| profiler as _));
    let (runtime, log) = settings.runtime(observers, caller);
    // Only now, since the handlers need the runtime, and starting MPI may fork.
    // SAFETY: the handlers stay valid, because the library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child)) };
    Process { runtime, log, lacks_default: AtomicBool::new(true), default_choice: settings.default_device, profiler }
}

/// `OMP_TARGET_OFFLOAD`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offload {
    Disabled,
    Default,
    Mandatory,
}

pub fn offload() -> Offload {
    static POLICY: OnceLock<Offload> = OnceLock::new();
    // Asking libomp may enter the dynamic loader, so threads race to it instead of waiting for each other.
    *POLICY.get().unwrap_or_else(|| {
        let variable = std::env::var("OMP_TARGET_OFFLOAD").unwrap_or_default().trim().to_lowercase();
        let asked = ferry_libomp::__kmpc_get_target_offload().map(|get| keeping_flags(|| get()));
        let policy = match (asked, &*variable) {
            (Some(0), _) | (None, "disabled") => Offload::Disabled,
            (Some(2), _) | (None, "mandatory") => Offload::Mandatory,
            _ => Offload::Default,
        };
        POLICY.get_or_init(|| policy)
    })
}

/// It is also the host's device number.
pub fn device_count() -> usize {
    if offload() == Offload::Disabled { 0 } else { runtime().device_count() }
}

/// Whether deferred constructs should be run [`with_callers`](crate::caller::with_callers).
pub fn wants_callers() -> bool {
    process().profiler.as_ref().is_some_and(|profiler| profiler.seeks_waste())
}

/// A process leaves a profile once it has offload code of its own.
pub fn arm_profiler() {
    process().profiler.iter().for_each(exit_profile::arm);
}

pub fn choose_default_device() {
    if let Some(choice) = process().default_choice.as_ref().filter(|_| process().lacks_default.swap(false, Relaxed)) {
        crate::default_device::apply(choice);
    }
}

pub fn set_info(info: Info) {
    process().log.set_info(info);
    runtime().observers().refresh();
}

/// Prints the table of each device that has mappings.
pub fn dump_tables() {
    let used = runtime().environments().filter(|environment| !environment.mappings().is_empty());
    used.for_each(|environment| print(format_args!("{}", table_text(environment))));
}

pub fn dump_tables_if_asked() {
    if PROCESS.get().is_some_and(|process| process.log.info().contains(Info::TABLE)) {
        dump_tables();
    }
}

/// Runs after the destructors of everything that depends on this library.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    dump_tables_if_asked();
    exit_profile::at_exit();
    ferry_remote::close_all();
}

type Locks = (Frozen<'static>, host_blocks::Guard, Option<ferry_profile::Frozen<'static>>);

thread_local! {
    /// It has no destructor, so that a `fork` during exit still finds it.
    static ACROSS_FORK: Cell<Option<ManuallyDrop<Locks>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let locks = (runtime().freeze(), host_blocks::lock(), process().profiler.as_deref().map(Profiler::freeze));
    ACROSS_FORK.set(Some(ManuallyDrop::new(locks)));
}

extern "C" fn after_fork_in_parent() {
    drop(ACROSS_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn after_fork_in_child() {
    if let Some((runtime, _blocks, profiler)) = ACROSS_FORK.take().map(ManuallyDrop::into_inner) {
        runtime.thaw_in_child();
        profiler.into_iter().for_each(ferry_profile::Frozen::thaw_in_child);
        exit_profile::start_writer();
    }
}
