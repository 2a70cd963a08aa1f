//! Has libomp find Archer, LLVM's tool that tells ThreadSanitizer how the host's own OpenMP threads are ordered.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ferry_sys::objects;

use crate::conceal::{conceal_library, look_up, rebind};

const ARCHER: &str = "libarcher.so";
/// How far below LLVM's `lib` the sanitizers lie, as in `clang/22/lib/linux/FILE`.
const DEPTH: usize = 6;

/// libomp asks the loader for Archer by its name alone, and gets it if it is loaded already.
pub fn introduce(libomp: usize) {
    let neighbours = [libomp, look_up(libc::RTLD_DEFAULT, c"__tsan_init").unwrap_or(0)].map(file_at);
    let folders = neighbours.iter().flatten().flat_map(|file| file.ancestors().skip(1).take(DEPTH));
    let Some(archer) = [ARCHER.into()].into_iter().chain(folders.map(|folder| folder.join(ARCHER))).find_map(load)
    else {
        if has_host_threads() {
            ferry_inspect::print(format_args!(
                "warning: {ARCHER} is missing, so ThreadSanitizer will report races in the host's own parallel regions\n  \
                 help: install libomp's development package, or add that library's folder to LD_LIBRARY_PATH"
            ));
        }
        return;
    };
    conceal_library(archer);
    // SAFETY: the library is loaded, and the replacement differs only in one answer.
    unsafe { rebind(archer, |name| (name == c"getenv").then_some((variable_for_archer as *const ()).addr())) };
}

/// Archer reads the sanitizer's options only to ask for one that concealing the runtimes has made needless.
unsafe extern "C" fn variable_for_archer(name: *const c_char) -> *const c_char {
    // SAFETY: `getenv` takes a C string.
    unsafe {
        if CStr::from_ptr(name) == c"TSAN_OPTIONS" {
            c"ignore_noninstrumented_modules=1".as_ptr()
        } else {
            libc::getenv(name)
        }
    }
}

fn file_at(address: usize) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the structure when it succeeds, with a path that lives as long as the library.
    unsafe {
        let mut info = std::mem::zeroed();
        let is_found = libc::dladdr(std::ptr::without_provenance(address), &mut info) != 0;
        is_found.then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())).to_owned())
    }
}

/// Returns an address inside it.
fn load(path: PathBuf) -> Option<usize> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: libomp would load the same library. Reading the error clears it for the program.
    let handle = unsafe { (libc::dlopen(path.as_ptr(), libc::RTLD_LAZY), libc::dlerror()).0 };
    (!handle.is_null()).then(|| look_up(handle, c"ompt_start_tool"))?
}

/// The host's version of a region counts too.
fn has_host_threads() -> bool {
    let mut forks = false;
    objects::for_each(|object| forks |= object.imports().any(|import| import.name == c"__kmpc_fork_call"));
    forks
}
