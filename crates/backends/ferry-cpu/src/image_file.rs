//! The file from which the loader maps an image, and in which debuggers and profilers find its symbols.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_device::{DeviceError, DeviceNum, Result};
use ferry_sys::files::{self, HeldFile};

/// A debugger that starts the program reads each image while it is loaded. One that attaches later needs the file
/// open, and this many are left so.
const MOST_KEPT: usize = 16;

static OPEN: AtomicUsize = AtomicUsize::new(0);

pub struct ImageFile {
    _file: HeldFile,
}

impl ImageFile {
    /// Each edit replaces the bytes at its offset. The file is in memory, unless it is to stay in `folder`. Returns its path for the loader too.
    pub fn new(
        image: &[u8],
        edits: &[(u64, &[u8])],
        device: DeviceNum,
        folder: Option<&Path>,
    ) -> Result<(Self, CString)> {
        Self::write(image, edits, device, folder).map_err(|error| match folder {
            Some(folder) => DeviceError::with_help(
                format!("cannot write the device image to {}: {error}", folder.display()),
                "set FERRY_IMAGE_FOLDER to a folder of your own",
            ),
            None => DeviceError::with_help(
                format!("cannot hold the device image in memory: {error}"),
                "CPU devices need /proc, memfd_create and a free file descriptor",
            ),
        })
    }

    fn write(
        image: &[u8],
        edits: &[(u64, &[u8])],
        device: DeviceNum,
        folder: Option<&Path>,
    ) -> io::Result<(Self, CString)> {
        let file = match folder {
            Some(folder) => in_folder(folder, image, device)?,
            None => files::in_memory(c"ferry-image")?,
        };
        file.write_all_at(image, 0)?;
        edits.iter().try_for_each(|&(offset, bytes)| file.write_all_at(bytes, offset))?;
        let file = HeldFile::new(file)?;
        let path = files::unique_path(file.descriptor().ok_or(io::ErrorKind::NotFound)?)?;
        OPEN.fetch_add(1, Relaxed);
        Ok((Self { _file: file }, path))
    }

    pub fn is_path_of_one(path: &CStr) -> bool {
        path.to_str().is_ok_and(|path| path.starts_with("/proc/") && path.contains("/fd/"))
    }

    /// Whether it should be closed once it is mapped.
    pub fn is_surplus(&self) -> bool {
        OPEN.load(Relaxed) > MOST_KEPT
    }
}

impl Drop for ImageFile {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

/// The name follows from the image, so each run replaces the file of the last, which had the same symbols.
fn in_folder(folder: &Path, image: &[u8], device: DeviceNum) -> io::Result<File> {
    let hash = foldhash::quality::FixedState::default().hash_one(image);
    let path = folder.join(format!("kernels-{hash:016x}-{device}.so"));
    std::fs::create_dir_all(folder)?;
    loop {
        // Another process may have the old file mapped, so it is never written.
        std::fs::remove_file(&path)
            .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) })?;
        match File::options().write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created,
        }
    }
}
