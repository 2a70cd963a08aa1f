//! Memory that a process shares with the server that it starts. It has no name, and reaches the server as its standard
//! input.

use std::fs::File;
use std::io::{Error, Result};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

/// # Safety
/// All zeros must be a valid value, and so must anything else that another process may write.
pub unsafe trait Shared: Sync + 'static {}

/// The memory stays mapped for as long as the process lives. Only the pages that are touched cost anything.
pub fn create_shared<T: Shared>() -> Result<(&'static T, File)> {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    let file = unsafe {
        match libc::memfd_create(c"ferry-device".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.set_len(size_of::<T>() as u64)?;
    Ok((map(file.as_raw_fd())?, file))
}

/// Maps what the parent created, and leaves standard input empty.
pub fn inherit_shared<T: Shared>() -> Result<&'static T> {
    // SAFETY: these calls touch only standard input, which nothing else in a new server uses.
    unsafe {
        if libc::lseek(libc::STDIN_FILENO, 0, libc::SEEK_END) != size_of::<T>() as i64 {
            return Err(Error::other("standard input is not the parent's shared memory"));
        }
        let shared = map(libc::STDIN_FILENO)?;
        if let Ok(empty) = File::open("/dev/null") {
            libc::dup2(empty.as_raw_fd(), libc::STDIN_FILENO);
        }
        Ok(shared)
    }
}

fn map<T: Shared>(file: RawFd) -> Result<&'static T> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the mapping is new, as long as the file, aligned to a page and never unmapped. `Shared` promises the rest.
    unsafe {
        match libc::mmap(std::ptr::null_mut(), size_of::<T>(), access, libc::MAP_SHARED, file, 0) {
            libc::MAP_FAILED => Err(Error::last_os_error()),
            start => {
                libc::madvise(start, size_of::<T>(), libc::MADV_DONTDUMP);
                Ok(&*start.cast())
            }
        }
    }
}
