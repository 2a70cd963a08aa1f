//! What CPU devices do for a program that is built with ThreadSanitizer or AddressSanitizer.
//!
//! | Module | Its job |
//! |---|---|
//! | `device`, `heap` | Give each mapping a heap block of its own |
//! | `queue` | Shows each copy to the sanitizer |
//! | `conceal`, `archer` | Keep the runtimes' own work from ThreadSanitizer, and show it the host's OpenMP |
//! | `mappings`, `construct` | Remember what lies where, and which construct each thread is in |
//! | `races`, `overruns` | Lay out device memory for each sanitizer, and put its reports in the user's terms |
//! | `deliver` | Sends those to `ferry check`, or prints them |
//!
//! `ferry-teams` announces the order of teams, threads and tasks.

mod archer;
mod conceal;
mod construct;
mod deliver;
mod device;
mod heap;
mod mappings;
mod overruns;
mod queue;
mod races;

use std::any::Any;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Once};

pub use conceal::{conceal_library, rebind};
pub use construct::as_deferred;
pub use deliver::note_host_fallback;
use ferry_core::Observer;
use ferry_device::Backend;
use ferry_model::HostAddr;
use ferry_sys::sanitizer::Sanitizer;

/// Must precede the first call of libomp, which looks for its tool only then. `libomp` gives an address inside that.
pub fn prepare(libomp: impl FnOnce() -> Option<usize>) {
    static OWN: Once = Once::new();
    static LIBOMP: Once = Once::new();
    let Some(sanitizer) = Sanitizer::active() else { return };
    OWN.call_once(|| {
        conceal_library((start as *const ()).addr());
        deliver::connect(sanitizer);
        match sanitizer {
            Sanitizer::Thread => races::listen(),
            Sanitizer::Address => overruns::listen(),
        }
    });
    let Some(libomp) = libomp() else { return };
    LIBOMP.call_once(|| {
        conceal_library(libomp);
        if sanitizer == Sanitizer::Thread {
            archer::introduce(libomp);
        }
    });
}

/// Wraps the back end of CPU devices. `caller` says where the program has called into the runtime.
pub fn start(
    sanitizer: Sanitizer,
    cpu: Box<dyn Backend>,
    caller: fn() -> HostAddr,
) -> (Box<dyn Backend>, Arc<dyn Observer>) {
    prepare(|| None);
    if sanitizer == Sanitizer::Thread {
        races::blocks::watch_host_heap();
    }
    // SAFETY: the handlers are never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
    (Box::new(device::SanitizedBackend { cpu, sanitizer, caller }), Arc::new(mappings::Recorder { sanitizer, caller }))
}

thread_local! {
    /// It has no destructor, so that a `fork` during exit still finds it.
    static ACROSS_FORK: Cell<Option<ManuallyDrop<Box<dyn Any>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    ACROSS_FORK.set(Some(ManuallyDrop::new(Box::new((
        races::blocks::lock(),
        overruns::margins::lock(),
        mappings::lock(),
    )))));
}

extern "C" fn after_fork() {
    drop(ACROSS_FORK.take().map(ManuallyDrop::into_inner));
}
