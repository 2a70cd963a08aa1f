//! Devices that live in another process.
//!
//! There is one protocol (`wire`). The `client` speaks it as a back end, and the `server` answers it from any other
//! back end. Between them lies a `channel`, of shared memory for an `isolated` device and of messages for `mpi`.

mod backoff;
mod channel;
mod client;
mod isolated;
mod libraries;
mod mpi;
mod process;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use client::{RemoteDevice, announce_exit, close_all};
pub use ferry_mpi::FILE as MPI_PART;
pub use ferry_mpi::hydra::end_job_on_exit;
pub use isolated::{IsolatedBackend, IsolatedOptions, Listener, ask_host, serve_isolated};
pub use mpi::{Cluster, RankBackend, run_program, run_server, serve_rank, uses_mpi};
pub use process::{block_heap, die_of, report};
pub use server::{ImageObserver, NoteHandler, Service, served_device_count};

/// Ends the program, because a device has gone and no construct is there to report it.
pub type Lost = fn(&ferry_device::DeviceError);

/// A panic ends the process, so a poisoned lock is never seen outside tests.
fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}
