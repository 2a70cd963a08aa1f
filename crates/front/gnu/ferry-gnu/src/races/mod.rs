//! Tells ThreadSanitizer how libgomp orders threads and tasks, which libgomp does not do itself.
//!
//! That concerns the host's code, and the regions that run on libgomp's threads. Their [`calls`] are wrapped, and each of
//! their teams, threads and [`tasks`] runs on a fiber.

mod calls;
mod running;
mod tasks;

use std::ffi::{c_char, c_int, c_void};

pub use calls::replacement;
use ferry_cpu::ImageFile;
use ferry_model::HostAddr;
use ferry_sys::objects;
use ferry_sys::sanitizer::seeks_races;
use running::Running;
pub use tasks::target_task;

use crate::libgomp::{self, Region};

/// The host's first parallel region may come before any offload construct.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = wrap_host_calls;

/// For every object that is loaded by now, but a device's copies, which are bound when they are opened.
pub extern "C" fn wrap_host_calls() {
    if !seeks_races() {
        return;
    }
    let (mut executable, mut users) = (0, Vec::new());
    objects::for_each(|object| {
        executable = if object.is_executable() { object.extent().start } else { executable };
        if object.needed().any(|name| name == libgomp::FILE) && !ImageFile::is_path_of_one(object.path()) {
            users.push(object.extent().start);
        }
    });
    if let Some(libgomp) = users.first().and_then(|_| libgomp::find(c"GOMP_parallel")) {
        ferry_teams::set_host(&libgomp::Libgomp);
        ferry_sanitize::prepare(|| None);
        ferry_sanitize::conceal_library(libgomp);
    }
    // SAFETY: the loader has relocated all objects that it lists, and each wrapper ends in the function that it stands for.
    unsafe {
        for &object in users.iter().chain([&executable]) {
            ferry_sanitize::rebind(object, |name| match name.to_bytes() {
                b"dlopen" => Some((open_and_wrap as *const ()).expose_provenance()),
                name => users.contains(&object).then(|| replacement(name))?,
            });
        }
    }
}

/// The sanitizer's own `dlopen` hides the caller from the loader already.
unsafe extern "C" fn open_and_wrap(path: *const c_char, flags: c_int) -> *mut c_void {
    // SAFETY: the program's own call.
    let library = unsafe { libc::dlopen(path, flags) };
    if !library.is_null() {
        wrap_host_calls();
    }
    library
}

/// As [`libgomp::run_as_initial_thread`].
///
/// # Safety
/// `words` must be the region's arguments.
pub unsafe fn run_region(region: Region, words: *mut HostAddr, thread_limit: u32) {
    unsafe extern "C" fn start(launch: *mut HostAddr) {
        // One thread alone shows no race.
        libgomp::set_threads(libgomp::ask(c"omp_get_max_threads").max(2));
        // SAFETY: the words are the pair below, of a region and its arguments.
        unsafe {
            let (region, words) = *launch.cast::<(Region, *mut HostAddr)>();
            Running::of_region(Some((region, words))).scope(|| region(words));
        }
    }
    // SAFETY: libgomp passes the pair on unread.
    unsafe { libgomp::run_as_initial_thread(start, std::ptr::from_mut(&mut (region, words)).cast(), thread_limit) }
}
