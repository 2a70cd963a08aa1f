//! The two messages of the PMI protocol that Hydra, MPICH's launcher, needs where MPICH itself does not send them.
//!
//! Hydra kills the job when a rank ends after `init` and before `finalize`, and otherwise lets the other ranks go on.

use std::ffi::c_int;

/// The socket to the launcher, if that is Hydra.
fn socket() -> Option<c_int> {
    std::env::var_os("MPI_LOCALRANKID")?;
    std::env::var("PMI_FD").ok()?.parse().ok()
}

/// It does nothing under another launcher, or after a `finalize`, which closes the socket.
fn send(message: &[u8]) {
    let Some(socket) = socket() else { return };
    let mut reply = [0_u8; 128];
    // SAFETY: each length is its buffer's.
    unsafe {
        if libc::send(socket, message.as_ptr().cast(), message.len(), libc::MSG_NOSIGNAL) > 0 {
            libc::recv(socket, reply.as_mut_ptr().cast(), reply.len(), 0);
        }
    }
}

/// For a rank that is about to fail, perhaps before it has started MPI. The others would wait for it for ever.
pub fn end_job_on_exit() {
    send(b"cmd=init pmi_version=1 pmi_subversion=1\n");
}

/// For a rank that calls `MPI_Finalize` after the exit handlers, from one of which MPICH would have sent this.
pub fn finalize() {
    send(b"cmd=finalize\n");
}
