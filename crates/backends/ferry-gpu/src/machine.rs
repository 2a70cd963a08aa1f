//! The GPUs that the kernel offers this process, which can be told with no vendor's library.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ferry_device::{Cause, DeviceError};
use ferry_model::Vendor;

/// The device file of each GPU. A container or a batch job is denied those that it has not asked for.
pub fn gpus(vendor: Vendor) -> Vec<PathBuf> {
    let numbered = |folder: &str, prefix: &str| {
        let is_numbered = |name: &str| name.strip_prefix(prefix).is_some_and(|number| number.parse::<u32>().is_ok());
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        Vec::from_iter(entries.filter(|it| it.file_name().to_str().is_some_and(is_numbered)).map(|it| it.path()))
    };
    let rendering = |pci_vendor: &str| {
        let is_vendors = |file: &PathBuf| {
            let about = Path::new("/sys/class/drm").join(file.file_name().unwrap_or_default());
            std::fs::read_to_string(about.join("device/vendor")).is_ok_and(|it| it.trim() == pci_vendor)
        };
        Vec::from_iter(numbered("/dev/dri", "renderD").into_iter().filter(is_vendors))
    };
    let mut files = match vendor {
        Vendor::Nvidia if !hides_all("CUDA_VISIBLE_DEVICES") => numbered("/dev", "nvidia"),
        // Kernels go through the one compute device that all of AMD's GPUs share.
        Vendor::Amd if !hides_all("ROCR_VISIBLE_DEVICES") && is_usable(Path::new("/dev/kfd")) => rendering("0x1002"),
        Vendor::Intel => rendering("0x8086"),
        _ => Vec::new(),
    };
    files.retain(|file| is_usable(file));
    files.sort_by_key(|file| (file.as_os_str().len(), file.clone()));
    files
}

/// For a library that is missing or sees no GPU, which is no loss on a machine that has none.
pub fn unless_present(vendor: Vendor, error: DeviceError) -> DeviceError {
    if gpus(vendor).is_empty() { error.caused_by(Cause::Absent) } else { error }
}

/// The drivers stop reading their list at the first entry that names no GPU. Slurm has a word of its own.
fn hides_all(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|list| matches!(list.split(',').next(), Some("" | "-1" | "NoDevFiles")))
}

fn is_usable(file: &Path) -> bool {
    let Ok(path) = CString::new(file.as_os_str().as_bytes()) else { return false };
    // SAFETY: the path is a C string.
    unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}
