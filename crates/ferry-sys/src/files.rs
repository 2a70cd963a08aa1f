//! The files behind a process's memory, and files that are only memory.

use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

/// The loader reuses any object whose path it knows, and descriptor numbers are recycled while an old file may still
/// be mapped. So each path spells a serial number in steps that lead nowhere.
pub fn unique_path(descriptor: RawFd) -> std::io::Result<CString> {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    let serial = SERIAL.fetch_add(1, Relaxed);
    let steps: String = (0..serial.ilog2()).map(|bit| if serial >> bit & 1 == 0 { "/" } else { "./" }).collect();
    // A debugger would take `self` for its own process.
    let owner = std::fs::read_link(if crate::threads::main_has_ended() { "/proc/thread-self" } else { "/proc/self" })?;
    Ok(CString::new(format!("/proc/{}/fd/{steps}{}", owner.display(), descriptor))?)
}

/// Makes `folder`, and says whether this process can write files there and map them as code.
pub fn make_folder_for_code(folder: &Path) -> bool {
    let Ok(path) = CString::new(folder.as_os_str().as_bytes()) else { return false };
    // SAFETY: the path is a C string, and all zeros is a valid description of a file system.
    unsafe {
        let mut mount = std::mem::zeroed();
        std::fs::create_dir_all(folder).is_ok()
            && libc::access(path.as_ptr(), libc::W_OK) == 0
            && libc::statvfs(path.as_ptr(), &mut mount) == 0
            && mount.f_flag & libc::ST_NOEXEC == 0
    }
}

/// A file that stays open while the program runs. The program may close the descriptor and open a file of its own under
/// the same number, so the file is never read or written, and is closed only if the number is still its own.
pub struct HeldFile {
    file: ManuallyDrop<File>,
    identity: (u64, u64),
}

impl HeldFile {
    /// Out of the way of the standard streams, and of programs that count on low numbers. Numbers from 64 on would
    /// make the kernel grow the table, which takes milliseconds in a process that has threads.
    const LOWEST: RawFd = 40;

    pub fn new(file: File) -> std::io::Result<Self> {
        // SAFETY: a new descriptor has no other owner.
        let file = match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, Self::LOWEST) } {
            // SAFETY: as above.
            moved @ 0.. => unsafe { File::from_raw_fd(moved) },
            _ => file,
        };
        Ok(Self { identity: identity(&file)?, file: ManuallyDrop::new(file) })
    }

    /// `None` if the program has closed it.
    pub fn descriptor(&self) -> Option<RawFd> {
        identity(&self.file).is_ok_and(|now| now == self.identity).then(|| self.file.as_raw_fd())
    }
}

fn identity(file: &File) -> std::io::Result<(u64, u64)> {
    file.metadata().map(|it| (it.dev(), it.ino()))
}

impl Drop for HeldFile {
    fn drop(&mut self) {
        if self.descriptor().is_some() {
            // SAFETY: the file is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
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
        let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
        Self(maps.split(|&byte| byte == b'\n').filter_map(mapping).collect())
    }

    pub fn at(&self, address: usize) -> Option<&Path> {
        self.0.iter().find(|(range, _)| range.contains(&address)).map(|(_, path)| &**path)
    }

    /// A file comes once for each of its mappings.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|(_, path)| &**path)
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
