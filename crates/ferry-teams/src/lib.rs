//! Threads, teams, loops and tasks on a CPU device. It knows no compiler: a front end's entry points are thin shims
//! over [`Thread`].
//!
//! [`Region::run`] makes the calling thread a new initial thread, at the cost of a few stores. From there:
//!
//! | Construct | Module | Runs on |
//! |---|---|---|
//! | `teams` | `league` | The launching thread, and as many idle workers as the kernel's length pays for |
//! | `parallel` | `team` | Workers; a team that is named for a GPU gets its size when the code first shows what it needs |
//! | Loops, `single`, barriers, reductions | `loops`, `schedule`, `sync` | |
//! | `task` | `tasks`, `depend` | The threads of the team |
//! | `target nowait` | `target_tasks`, `depend` | Workers, helped by the thread that waits |
//!
//! `fork` hands work to the one `pool` of workers, and `wait` is how every thread waits. `races` describes all this to
//! ThreadSanitizer.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("ferry's CPU devices need x86-64 Linux");

mod config;
mod depend;
mod fork;
mod history;
mod launchers;
mod league;
mod loops;
mod places;
mod pool;
pub mod races;
mod schedule;
mod signals;
mod stacks;
mod sync;
mod target_tasks;
mod tasks;
mod team;
mod thread;
mod wait;
mod watchdog;

pub use config::{Config, Host, set_host};
pub use depend::Dependence;
pub use history::{Site, forget_sites};
pub use league::TeamsClauses;
pub use loops::Iterations;
pub use places::ProcBind;
pub use pool::{at_thread_exit, end_workers, is_worker, with_programs_signals};
pub use schedule::{Schedule, ScheduleKind, Share};
pub use sync::Cancel;
pub use target_tasks::{Held, Mark, TargetTasks};
pub use tasks::{Event, Group, Task};
pub use team::ParallelClauses;
pub use thread::{DeviceIcvs, Icvs, Region, Thread};
pub use wait::Lock;
