//! libomp's interface as LLVM's compilers call it, served by `ferry-teams`.
//!
//! A CPU image has its imports bound to the functions here when it is loaded: see [`bind_import`]. The program's own
//! code reaches them through [`host`], while it runs inside a region, and gives its `nowait` constructs to ferry there.
//!
//! # Safety
//! Each entry point must be called as a compiler, or the OpenMP specification, has it called. The global thread number
//! that many take is not libomp's inside a region, and is never read.

mod affinity;
mod block;
mod host;
mod loops;
mod parallel;
mod routines;
mod sanitized;
mod signals;
mod task_reductions;
mod tasks;

use ferry_sys::sanitizer::seeks_races;
pub use host::{TASK_WRAPPER, await_dependences, defer, observe_tasks, redirect_program};

/// Calls an entry point of libomp. Code that imports any of them has loaded it.
macro_rules! libomp {
    ($name:ident($($argument:expr),*)) => {
        ferry_libomp::$name().expect(concat!("libomp lacks ", stringify!($name)))($($argument),*)
    };
}
use libomp;

/// One of libomp's names, and the function that serves it in a region.
#[derive(Clone, Copy)]
struct Entry {
    name: &'static str,
    function: *const (),
}

// SAFETY: the pointer is the address of a function.
unsafe impl Sync for Entry {}

/// Lists entry points. A name stands for the function of that name, unless another follows it.
macro_rules! entries {
    ($($name:ident $(=> $function:expr)?),* $(,)?) => {
        pub static ENTRIES: &[crate::Entry] =
            &[$(crate::Entry { name: stringify!($name), function: crate::entries!(@function $name $($function)?) as *const () }),*];
    };
    (@function $name:ident) => { $name };
    (@function $name:ident $function:expr) => { $function };
}
use entries;

fn all_entries() -> impl Iterator<Item = &'static Entry> {
    let tables = [parallel::ENTRIES, loops::ENTRIES, tasks::ENTRIES, task_reductions::ENTRIES, routines::ENTRIES];
    let sanitized = if seeks_races() { sanitized::ENTRIES } else { &[] };
    sanitized.iter().chain(tables.into_iter().chain([affinity::ENTRIES]).flatten())
}

fn entry(name: &[u8]) -> Option<&'static Entry> {
    all_entries().find(|entry| entry.name.as_bytes() == name)
}

/// Whether libomp would serve `name` with a team of its own in mind, and ferry has nothing in its place.
fn is_unknown_construct(name: &[u8]) -> bool {
    const TEAMLESS: [&[u8]; 4] = [b"atomic_", b"error", b"push_target_tripcount", b"threadprivate_register"];
    name.strip_prefix(b"__kmpc_")
        .is_some_and(|rest| !TEAMLESS.iter().any(|it| rest.starts_with(it)) && entry(name).is_none())
}

/// The address that a CPU image on device `device` is to use for its import `name`, if not the usual one. `imports` are
/// the names of all that it has. It fails for a construct that ferry cannot run.
pub fn bind_import(name: &[u8], device: u32, imports: &[&[u8]]) -> Result<Option<usize>, String> {
    host::introduce();
    if is_unknown_construct(name) {
        return Err(format!("it calls {}, which ferry's CPU devices do not have", name.escape_ascii()));
    }
    let function = match name {
        b"omp_get_device_num" => routines::device_num(device),
        b"omp_is_initial_device" => routines::is_initial_device as *const (),
        b"raise" => signals::raise as *const (),
        b"system" => signals::system as *const (),
        b"popen" => signals::popen as *const (),
        b"__kmpc_fork_call" if !imports.contains(&b"__kmpc_omp_task_alloc".as_slice()) => {
            parallel::fork_call_without_tasks as *const ()
        }
        _ => return Ok(entry(name).map(|entry| entry.function.expose_provenance())),
    };
    Ok(Some(function.expose_provenance()))
}

/// Must follow the loading of a CPU image, which may have brought libomp or other libraries with it.
pub fn image_loaded() {
    ferry_teams::forget_sites();
    host::redirect_libraries();
}
