//! Finds and loads the liboffload of the program's own LLVM.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use ferry_device::{DeviceError, Result};
use ferry_gpu::GpuOptions;
use ferry_gpu::Llvm;
use ferry_model::Vendor;
use ferry_sys::files::MappedFiles;

use crate::api::{Api, Release, symbol};
use crate::variables;

const HELP: &str = "install the liboffload of LLVM 22 or 23, or set FERRY_LLVM to the folder of an LLVM that has it";

/// The name by which liboffload's plugin opens the vendor's library.
pub fn driver_name(vendor: Vendor) -> &'static CStr {
    match vendor {
        Vendor::Nvidia => c"libcuda.so",
        Vendor::Amd => c"libhsa-runtime64.so",
        Vendor::Intel => c"libze_loader.so",
    }
}

/// The library is never unloaded, and unless it is loaded already, it shuts down after the program's exit handlers.
pub fn open(name: &CStr) -> Result<*mut c_void, String> {
    let library = ferry_sys::exit::open_driver(name);
    if library.is_null() {
        // SAFETY: `dlopen` has just failed on this thread.
        return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into_owned());
    }
    Ok(library)
}

/// Whether the vendor's `driver` shuts down only after the program's exit handlers.
pub fn outlives_program(vendor: Vendor, driver: *mut c_void) -> bool {
    let function = match vendor {
        Vendor::Nvidia => "cuInit\0",
        Vendor::Amd => "hsa_init\0",
        // Intel's library loads the driver proper only when it is started.
        Vendor::Intel => return false,
    };
    // SAFETY: the address is not called.
    unsafe { symbol(driver, function) }.is_ok_and(ferry_sys::exit::is_held_back)
}

/// Threads race to this, since no lock may be held in the dynamic loader.
pub fn load(options: &GpuOptions) -> Result<&'static Api> {
    static API: OnceLock<Api> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let mut failure = None;
    let opened = candidates(options.llvm)?.into_iter().find_map(|(name, release)| {
        let name = CString::new(name.into_os_string().into_vec()).ok()?;
        Some((open(&name).map_err(|why| _ = failure.get_or_insert(why)).ok()?, release))
    });
    let Some((library, release)) = opened else {
        let what = format!("LLVM's liboffload cannot be loaded ({})", failure.unwrap_or_default());
        return Err(DeviceError::with_help(what, HELP));
    };
    // SAFETY: the address is not called, and the library's name has said which release it is.
    unsafe {
        let address = symbol::<usize>(library, "olInit\0")?;
        let path = MappedFiles::read().at(address).map_or_else(|| release.soname().into(), PathBuf::from);
        let api = Api::resolve(library, release, path)?;
        variables::take_over(address, options)?;
        Ok(API.get_or_init(|| api))
    }
}

/// The files to try. A folder of the program's LLVM that has any liboffload decides, and otherwise the loader searches.
fn candidates(llvm: Llvm) -> Result<Vec<(PathBuf, Release)>> {
    // The GPU C library's server is of use only to programs of its own release.
    let mut releases = Release::ALL;
    releases.sort_by_key(|&release| Some(release as u32) != llvm.release());
    let files = llvm.libraries("libLLVMOffload.so.");
    let file_of =
        |release: Release| Some((files.iter().find(|file| file.ends_with(release.soname()))?.clone(), release));
    let known = Vec::from_iter(releases.into_iter().filter_map(file_of));
    let what = match (files.last(), llvm.named) {
        _ if !known.is_empty() => return Ok(known),
        (None, None) => return Ok(releases.map(|release| (release.soname().into(), release)).into()),
        (None, Some(folder)) => format!("{} has no liboffload", folder.display()),
        (Some(other), _) => format!("this ferry does not know the interface of {}", other.display()),
    };
    Err(DeviceError::with_help(what, HELP))
}
