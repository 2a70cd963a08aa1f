//! ferry's dealings with the libomp that serves the program outside regions.
//!
//! libomp comes first in a program's link order, so its functions cannot be replaced by exporting others. Instead
//! [`redirect`] rewrites the addresses that the program's code calls them through, which gives ferry three things:
//!
//! - Code of the program or its libraries that a kernel calls is served as the kernel is, and sees the kernel's team.
//! - `nowait` constructs become ferry's [`target_tasks`].
//! - ferry knows when the program has had a parallel region, and then borrows libomp's spinning [`threads`].

mod observer;
mod redirect;
mod stand_ins;
mod target_tasks;
mod threads;

pub use observer::observe_tasks;
pub use redirect::redirect_libraries;
pub use target_tasks::{TASK_WRAPPER, as_host_team, await_dependences, defer};

/// Must precede the engine's first use.
pub fn introduce() {
    ferry_teams::set_host(&threads::Libomp);
}

/// For when a library with offload code has been loaded. While `has_tool` says that an OMPT tool is attached, target tasks
/// are left to libomp, which tells the tool of them.
pub fn redirect_program(has_tool: fn() -> bool) {
    introduce();
    _ = target_tasks::HAS_TOOL.set(has_tool);
    target_tasks::MAY_BE_LOADING.set(true);
    redirect_libraries();
}

/// The integer arguments of a call.
type Registers = [usize; 6];

/// Runs before a call from outside any region, and may name a function to call in place of the usual one.
type Hook = unsafe fn(&Registers) -> Option<*const ()>;

fn hook(name: &[u8]) -> Option<Hook> {
    match name {
        b"__kmpc_fork_call" | b"__kmpc_fork_call_if" | b"GOMP_parallel" => Some(threads::note_fork),
        _ => target_tasks::hook(name),
    }
}
