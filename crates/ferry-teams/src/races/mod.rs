//! What ThreadSanitizer is told, so that it judges a kernel by OpenMP's rules and not by how it happened to run.
//!
//! Each team, each thread of a team and each task runs on a *fiber*, which the sanitizer takes for a thread. The engine's
//! own atomics and futexes are invisible to it, so the only order that it knows is what is announced here.

mod context;
mod dependences;
mod fiber;
mod tasks;

pub use context::{FiberGroup, acquired_lock, note_thread_number, releasing_lock};
pub use tasks::{ChildOrder, TaskKind};
pub(crate) use tasks::{TaskOrder, apart};

use crate::wait::MICROSECOND;

/// What a `teams` construct gets where the program leaves it open.
pub const TEAMS: u32 = 16;

/// The teams of a loop's first launch, which separate near iterations too, and the most of a later one.
const FIRST_TEAMS: u64 = 256;
const MOST_TEAMS: u64 = 4096;
/// The sanitizer remembers only the latest accesses of a fiber, and gives up on a whole team that it has forgotten a part
/// of. Teams that take this long are remembered whole.
const TEAM_TIME: u64 = 500 * MICROSECOND;

/// The teams that a loop gets. `ticks` is how long it has taken before.
pub(crate) fn teams_for(iterations: u64, ticks: Option<u64>) -> u32 {
    let wanted = ticks.map_or(FIRST_TEAMS.max(iterations / MOST_TEAMS), |ticks| ticks / TEAM_TIME);
    wanted.clamp(TEAMS.into(), MOST_TEAMS).min(iterations) as u32
}
