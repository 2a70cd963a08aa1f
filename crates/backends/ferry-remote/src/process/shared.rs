//! Memory that a process shares with the server that it starts.
//!
//! It is a System V segment: unlike a file it needs no descriptor, and the limit on file sizes does not apply to it.

use std::ffi::c_int;
use std::io::{Error, Result};
use std::process::Command;

/// Holds the segment's number.
const VARIABLE: &str = "FERRY_INTERNAL_SHARED";

/// # Safety
/// All zeros must be a valid value, and so must anything else that another process may write.
pub unsafe trait Shared: Sync + 'static {}

/// What a server needs to find the memory.
#[derive(Clone, Copy)]
pub struct SharedId(c_int);

impl SharedId {
    pub fn pass_to(self, command: &mut Command) -> &mut Command {
        command.env(VARIABLE, self.0.to_string()).stdin(std::process::Stdio::null())
    }
}

/// The memory stays mapped for as long as the process lives. Only the pages that are touched cost anything.
pub fn create_shared<T: Shared>() -> Result<(&'static T, SharedId)> {
    // SAFETY: the call has no pointer arguments.
    let id = match unsafe { libc::shmget(libc::IPC_PRIVATE, size_of::<T>(), libc::SHM_NORESERVE | 0o600) } {
        -1 => return Err(Error::last_os_error()),
        id => id,
    };
    let shared = attach(id);
    // SAFETY: the command reads no buffer. Linux keeps the segment, under its number, until its last user has gone.
    unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
    Ok((shared?, SharedId(id)))
}

/// Maps what the parent created.
pub fn inherit_shared<T: Shared>() -> Result<&'static T> {
    let id = std::env::var(VARIABLE).ok().and_then(|id| id.parse().ok());
    attach(id.ok_or_else(|| Error::other("the parent has passed no shared memory"))?)
}

fn attach<T: Shared>(id: c_int) -> Result<&'static T> {
    // SAFETY: the mapping is new, as long as a `T`, aligned to a page and never unmapped. `Shared` allows any contents.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        if libc::shmctl(id, libc::IPC_STAT, &mut status) != 0 || status.shm_segsz != size_of::<T>() {
            return Err(Error::other("the parent's shared memory has gone"));
        }
        match libc::shmat(id, std::ptr::null(), 0) {
            libc::MAP_FAILED => Err(Error::last_os_error()),
            start => {
                libc::madvise(start, size_of::<T>(), libc::MADV_DONTDUMP);
                Ok(&*start.cast())
            }
        }
    }
}
