//! What a server's process needs, whatever its transport.
//!
//! The library is also an executable, which the dynamic loader runs: `ld.so libomptarget.so ROLE ...`. So a server
//! needs no other file, and is always the same build as the program's runtime.

mod crash;
mod faults;
mod layout;
mod shared;
pub mod stdio;

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use crash::{Activity, CrashRecord};
pub use faults::{catch_faults, die_of, watch_thread};
use ferry_device::{DeviceError, Result};
pub use ferry_sys::files::MappedFiles;
pub use layout::{block_heap, kernel_stack_size, leave_addresses_of, stack_top};
pub use shared::{Shared, SharedId, create_shared, inherit_shared};

/// The path that the x86-64 ABI gives the dynamic loader.
const USUAL_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// A command that runs `library`.
pub fn run_library(library: &Path) -> Command {
    // SAFETY: `getauxval` has no preconditions. The entry is zero in a process that the loader was asked to run.
    let base = unsafe { libc::getauxval(libc::AT_BASE) } as usize;
    let mut command = Command::new(MappedFiles::read().at(base).unwrap_or(Path::new(USUAL_LOADER)));
    command.arg(library);
    command
}

/// The file that this code was loaded from.
pub fn own_library() -> Result<PathBuf> {
    let is_library = |path: &&Path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        name.starts_with(b"libomptarget") || name.starts_with(b"libferry_gnu")
    };
    let files = MappedFiles::read();
    files.at(own_library as *const () as usize).filter(is_library).map(Path::to_owned).ok_or_else(|| {
        let help = "it needs /proc, and a program that runs on ferry's libomptarget.so";
        DeviceError::with_help("cannot find the library that would serve the device", help)
    })
}

/// Keeps from a server what is meant for the program alone.
pub fn for_serving(command: &mut Command) -> &mut Command {
    command.env_remove("LD_PRELOAD").env("OMP_TOOL", "disabled")
}

/// What `ps` and `top` show.
pub fn set_name(name: &str) {
    // SAFETY: the kernel copies the first 15 bytes of the C string.
    unsafe { libc::prctl(libc::PR_SET_NAME, CString::new(name).unwrap_or_default().as_ptr()) };
}

pub fn print_message(text: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("ferry: {text}\n").as_bytes());
}

pub fn report(error: &DeviceError) {
    stdio::flush();
    let help = error.help().map_or_else(String::new, |help| format!("\n  help: {help}"));
    print_message(format_args!("error: {error}{help}"));
}

/// Ends a server that cannot go on. Its parent sees that.
pub fn fail(error: &DeviceError) -> ! {
    report(error);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

/// Ends a server whose program is ending. The images' destructors run.
pub fn finish() -> ! {
    std::process::exit(0)
}
