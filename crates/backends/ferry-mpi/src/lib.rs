//! The few MPI calls that ferry makes, behind a table that does not depend on which MPI it is.
//!
//! With the feature `link` this is built as a shared library of its own, which exports the table. Nothing else in
//! ferry links MPI. The calls are MPI's own, on the world's communicator and in bytes, and one thread makes them at a
//! time. Each that can fail returns zero or an MPI error code.

pub mod hydra;
#[cfg(feature = "link")]
mod linked;

use std::ffi::{CStr, c_int};

pub const FILE: &str = "libferry_mpi.so";
pub const TABLE: &CStr = c"FERRY_MPI_CALLS";

/// Room for an `MPI_Request`, which is a pointer or an integer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Request(usize);

/// The other end of a message.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Address {
    pub rank: c_int,
    pub tag: c_int,
}

/// Room for any MPI's description of an error.
pub type ErrorText = [u8; 1024];

#[repr(C)]
pub struct Calls {
    /// Returns the number of ranks, or zero if threads may not take turns at this MPI.
    pub start: unsafe extern "C" fn() -> c_int,
    pub send: unsafe extern "C" fn(bytes: *const u8, len: c_int, to: Address, request: &mut Request) -> c_int,
    pub receive: unsafe extern "C" fn(room: *mut u8, len: c_int, from: Address, request: &mut Request) -> c_int,
    /// Sets `done` if the request is. For a receive, `len` is then given the message's length.
    pub test: unsafe extern "C" fn(request: Request, done: &mut c_int, len: Option<&mut c_int>) -> c_int,
    pub cancel: unsafe extern "C" fn(request: Request),
    pub finish: unsafe extern "C" fn(),
    pub describe: unsafe extern "C" fn(code: c_int, text: &mut ErrorText),
}
