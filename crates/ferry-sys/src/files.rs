//! The files behind a process's memory, and files that are only memory.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A file without a name, which `exec` closes. Tools show it as `label`.
pub fn in_memory(label: &CStr) -> std::io::Result<File> {
    // SAFETY: the label is a C string, and the new descriptor has no other owner.
    unsafe {
        // Kernels that can forbid executable memory files want `MFD_EXEC`; older ones refuse the flag.
        let create = |flags| libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC | flags);
        match [libc::MFD_EXEC, 0].into_iter().map(create).find(|&descriptor| descriptor >= 0) {
            Some(descriptor) => Ok(File::from_raw_fd(descriptor)),
            None => Err(std::io::Error::last_os_error()),
        }
    }
}

/// The files that this process has mapped, by their absolute paths. The kernel's list needs none of the loader's
/// locks, and the loader's own names may be relative to a folder that the program has left.
pub struct MappedFiles(Vec<(Range<usize>, PathBuf)>);

impl MappedFiles {
    pub fn read() -> Self {
        let mapping = |line: &[u8]| {
            let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
            let (start, end) = str::from_utf8(fields).ok()?.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
            Some((start?..end?, OsStr::from_bytes(path).into()))
        };
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        Self(maps.split(|&byte| byte == b'\n').filter_map(mapping).collect())
    }

    pub fn at(&self, address: usize) -> Option<&Path> {
        self.0.iter().find(|(range, _)| range.contains(&address)).map(|(_, path)| &**path)
    }

    /// The file at `address`, and the distance from the start of its first mapping.
    pub fn locate(&self, address: usize) -> Option<(&Path, usize)> {
        let path = self.at(address)?;
        self.0.iter().find(|(_, other)| other == path).map(|(first, _)| (path, address - first.start))
    }
}

#[test]
fn a_function_lies_in_the_executable() {
    let (address, files) = (in_memory as *const () as usize, MappedFiles::read());
    let ((path, offset), (extent, is_executable)) =
        (files.locate(address).unwrap(), crate::objects::at(address).unwrap());
    assert_eq!((path, is_executable), (&*std::env::current_exe().unwrap(), true));
    assert_eq!(extent.start + offset, address);
}
