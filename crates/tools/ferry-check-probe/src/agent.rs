//! Finds the agent in this process, and calls it.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use ferry_check_wire::{AGENT_VARIABLE, Call, Entry, HostCall, Reply, decode, encode};
use ferry_device::{DeviceError, Result};

static ENTRY: OnceLock<Entry> = OnceLock::new();

/// The program has the agent preloaded. A device's process has not.
pub fn load() -> Result<()> {
    let path = CString::new(std::env::var_os(AGENT_VARIABLE).unwrap_or_default().into_vec()).unwrap_or_default();
    // SAFETY: the library is ferry's own, and its entry has that type.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        let entry = if library.is_null() { library } else { libc::dlsym(library, c"ferry_check_call".as_ptr()) };
        if entry.is_null() {
            let what = format!("cannot load the checker: {}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
            return Err(DeviceError::with_help(
                what,
                "start the program with `ferry check`, and keep the FERRY_INTERNAL_ variables in its environment",
            ));
        }
        ENTRY.get_or_init(|| std::mem::transmute::<*mut c_void, Entry>(entry));
    }
    Ok(())
}

pub fn call(call: &Call) -> Result<Reply> {
    unsafe extern "C" fn take(slot: *mut (), bytes: *const u8, len: usize) {
        // SAFETY: the slot is the one below, and the agent has passed `len` bytes.
        unsafe { *slot.cast::<Option<Reply>>() = decode(std::slice::from_raw_parts(bytes, len)) };
    }
    let (bytes, mut reply) = (encode(call), None::<Reply>);
    // SAFETY: the bytes and the slot outlive the call.
    ENTRY.get().inspect(|entry| unsafe { entry(bytes.as_ptr(), bytes.len(), take, (&raw mut reply).cast()) });
    match reply {
        Some(Reply::OutOfMemory) => Err(DeviceError::OutOfMemory),
        Some(Reply::Refused(why)) => Err(DeviceError::new(why)),
        reply => reply.ok_or_else(|| DeviceError::new("the checker does not answer")),
    }
}

/// For an event. If the agent has given up, the next allocation, copy or launch says so.
pub fn tell(call: HostCall) {
    _ = ask(call);
}

pub fn ask(call: HostCall) -> Result<Reply> {
    self::call(&Call::Host(call))
}
