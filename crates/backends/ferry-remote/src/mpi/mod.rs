//! The devices of other MPI ranks.
//!
//! ```text
//! rank 0:   ferry mpi ── the program, with a `RankBackend`
//!                              ║ MPI
//! rank 1…:  ferry mpi ── a server
//! ```
//!
//! Each `ferry mpi` stays as a parent, which can say how its child died. A tag is a channel, and tag 0 is the control
//! channel, on which a server greets rank 0 and takes its [`ControlMessage`](crate::wire::ControlMessage)s.

mod channel;
mod cluster;
mod parent;
mod rank;
mod world;

pub use cluster::{Cluster, RankBackend, uses_mpi};
pub use parent::{run_program, run_server};
pub use rank::serve_rank;

/// What the library's first argument is when it serves a rank.
const ROLE: &str = "rank";
/// The path of the part that links MPI.
const PART: &str = "FERRY_INTERNAL_MPI_PART";
/// The path of a file that one process can remove, and so become MPI's rank 0.
const TICKET: &str = "FERRY_INTERNAL_MPI_TICKET";

fn name_of(rank: u32, host: &str) -> String {
    format!("rank {rank} on {host}")
}

fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}
