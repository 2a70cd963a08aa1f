//! What liboffload is told of the environment.
//!
//! Its plugins read the variables of LLVM's OpenMP runtime, which are ferry's to act on. They would abort on a word in
//! `LIBOMPTARGET_INFO`, take `64K` for 64 bytes, and cut short a grid that must cover its loop. The program's own
//! environment must stay as it is, so the library's `getenv` is replaced.

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;

use ferry_device::{DeviceError, Result};
use ferry_gpu::GpuOptions;

/// `None` hides a variable.
static REPLACED: OnceLock<Vec<(&CStr, Option<CString>)>> = OnceLock::new();

/// # Safety
/// `address` must lie in liboffload, which the loader has finished with.
pub unsafe fn take_over(address: usize, options: &GpuOptions) -> Result<()> {
    let number = |value: Option<usize>| CString::new(value?.to_string()).ok();
    REPLACED.get_or_init(|| {
        vec![
            (c"LIBOMPTARGET_INFO", None),
            (c"LIBOMPTARGET_SHARED_MEMORY_SIZE", None),
            (c"OMP_NUM_TEAMS", None),
            (c"OMP_TEAMS_THREAD_LIMIT", None),
            (c"LIBOMPTARGET_STACK_SIZE", number(options.stack_bytes)),
            (c"LIBOMPTARGET_HEAP_SIZE", number(options.heap_bytes)),
            // ferry's own pool is on top.
            (c"LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD", number(Some(0))),
        ]
    });
    let mut written = Ok(());
    ferry_sys::objects::for_each(|object| {
        if object.holds(address) {
            let imports = object.imports().filter(|import| import.name == c"getenv");
            let changes = Vec::from_iter(imports.map(|import| (import.slot, getenv as *const () as usize)));
            // SAFETY: the library is relocated, and the replacement does what `getenv` does.
            written = unsafe { object.write_slots(&changes) };
        }
    });
    written.map_err(|error| DeviceError::new(format!("liboffload cannot be given its settings: {error}")))
}

unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the name is a C string.
    unsafe {
        match REPLACED.get().into_iter().flatten().find(|(known, _)| *known == CStr::from_ptr(name)) {
            Some((_, value)) => value.as_deref().map_or(std::ptr::null(), CStr::as_ptr),
            None => libc::getenv(name),
        }
    }
}
