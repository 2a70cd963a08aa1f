//! Memory that ferry's processes share.
//!
//! A System V segment has no descriptor that the program could close, reuse or run out of, and the limit on file
//! sizes does not apply to it.

use std::io::{Error, Result};

/// It stays mapped for as long as the process lives. Only the pages that are touched cost anything.
#[derive(Clone, Copy)]
pub struct Segment {
    pub id: i32,
    pub base: usize,
}

impl Segment {
    pub fn create(len: usize) -> Result<Self> {
        // SAFETY: the call has no pointer arguments.
        let id = match unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::SHM_NORESERVE | 0o600) } {
            -1 => return Err(Error::last_os_error()),
            id => id,
        };
        let segment = Self::attach(id, len);
        // SAFETY: the command reads no buffer. Linux keeps the segment, under its number, until its last user has gone.
        unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
        segment
    }

    pub fn attach(id: i32, len: usize) -> Result<Self> {
        // SAFETY: the status is plain data, and the mapping replaces nothing.
        unsafe {
            let mut status: libc::shmid_ds = std::mem::zeroed();
            if libc::shmctl(id, libc::IPC_STAT, &mut status) != 0 || status.shm_segsz != len {
                return Err(Error::other("the shared memory has gone"));
            }
            match libc::shmat(id, std::ptr::null(), 0) {
                libc::MAP_FAILED => Err(Error::last_os_error()),
                start => {
                    // A core dump would fill its holes.
                    libc::madvise(start, len, libc::MADV_DONTDUMP);
                    Ok(Self { id, base: start.expose_provenance() })
                }
            }
        }
    }
}
