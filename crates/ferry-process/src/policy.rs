//! The one place that chooses between a device, the host and an abort.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferry_core::{Environment, Error, Fault, Result};
use ferry_inspect::print;
use ferry_model::{DecodeError, HostAddr, Location};
use ferry_sys::float::keeping_flags;

pub use crate::process::device_count;
use crate::process::{self, Offload, offload, runtime};

/// `omp_initial_device` in a routine; in a construct, the default device.
const MINUS_ONE: c_int = -1;

/// A device, or `None` for the host.
pub type Target = Option<&'static Arc<Environment>>;

#[inline(always)]
pub fn default_device() -> c_int {
    ferry_libomp::omp_get_default_device().map_or(0, |get| get())
}

/// The device that a routine names.
#[inline(always)]
pub fn device(number: c_int) -> Result<Target> {
    // No device ever becomes ready while offloading is disabled.
    match runtime().ready(number as usize) {
        Some(environment) => Ok(Some(environment)),
        None => unready_device(number),
    }
}

#[cold]
fn unready_device(number: c_int) -> Result<Target> {
    let count = device_count();
    match usize::try_from(number) {
        Ok(number) if number < count => {
            warn_of_unused_gpus();
            if keeping_flags(ferry_ompt::connect) {
                runtime().observers().refresh();
            }
            runtime().environment(number).inspect(|environment| stop_before_driver(environment)).map(Some)
        }
        Ok(number) if number == count => Ok(None),
        _ if number == MINUS_ONE => Ok(None),
        _ => Err(Fault::NoSuchDevice { number: number.into(), count }.into()),
    }
}

/// For `omp_get_num_devices`. A program that is told of none may never start a construct, which would say why.
pub fn device_count_for_program() -> usize {
    let count = device_count();
    if count == 0 {
        warn_of_unused_gpus();
    }
    count
}

/// `ferry run` may not have started the program, and does not see the libraries that it opens.
fn warn_of_unused_gpus() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let reasons = runtime().unused_gpus();
    if !reasons.is_empty() && !WARNED.swap(true, Relaxed) {
        for why in reasons {
            let help = why.help().map(|help| format!("\n  help: {help}")).unwrap_or_default();
            let note = "the program goes on without it; FERRY_DEVICE=cpu does that without a warning";
            let scope =
                "`ferry run` leaves a GPU to LLVM's runtime only for a program and the libraries it is linked with";
            print(format_args!("warning: a GPU is not used: {why}{help}\n  note: {note}\n  note: {scope}"));
        }
    }
}

/// A driver starts after the program has registered its exit handlers, and so shuts down before the one that would run
/// the device destructors. This handler is registered later still, and so runs first.
fn stop_before_driver(started: &Environment) {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    extern "C" fn stop() {
        routine("running device destructors", (), || runtime().stop_before_drivers());
    }
    if started.device().ends_at_exit() && !REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handler stays valid, because the library is never unloaded.
        unsafe { libc::atexit(stop) };
    }
}

/// The number of the device that a construct names. Some compilers leave the upper half of `number` undefined.
#[inline(always)]
pub fn construct_number(number: i64) -> c_int {
    if number as c_int == MINUS_ONE { default_device() } else { number as c_int }
}

/// The device that a construct runs on.
pub fn construct_device(number: i64, location: Location) -> Target {
    let (is_default, number) = (number as c_int == MINUS_ONE, construct_number(number));
    runtime().ready(number as usize).or_else(|| unready_construct_device(number, is_default, location))
}

#[cold]
fn unready_construct_device(number: c_int, is_default: bool, location: Location) -> Target {
    if device_count() != 0 {
        return unready_device(number).unwrap_or_else(|error| fatal(error.at(location)));
    }
    static EXPLAINED: AtomicBool = AtomicBool::new(false);
    let no_device = |reasons| Error::from(Fault::NoDevice(reasons)).at(location);
    match offload() {
        Offload::Mandatory if is_default || number != 0 => {
            let error = no_device(runtime().missing_devices());
            abort(format_args!("{error:#}\n  note: OMP_TARGET_OFFLOAD is mandatory"))
        }
        Offload::Default if !EXPLAINED.swap(true, Relaxed) => {
            if let reasons @ [_, ..] = &runtime().missing_devices()[..] {
                let note = "target regions run on the host; OMP_TARGET_OFFLOAD=disabled does that without a warning";
                print(format_args!("warning: {:#}\n  note: {note}", no_device(reasons.to_vec())));
            }
        }
        _ => {}
    }
    ferry_setup::note_host_fallback();
    None
}

/// Returns if a region that has no kernel may run on the host, which needs all its data to be there.
#[cold]
pub fn allow_host_for_one_region(error: &Error, why: &str, has_resident_data: bool) {
    static EXPLAINED: AtomicBool = AtomicBool::new(false);
    if has_resident_data {
        abort(format_args!("{error:#}\n  note: {why}\n  note: the host cannot run it, as its data is on the device"));
    } else if offload() == Offload::Mandatory {
        abort(format_args!("{error:#}\n  note: {why}\n  note: OMP_TARGET_OFFLOAD is mandatory"));
    } else if !EXPLAINED.swap(true, Relaxed) {
        print(format_args!("warning: {error:#}\n  note: {why}\n  note: the region runs on the host"));
    }
    ferry_setup::note_host_fallback();
}

/// Once there is a device, a construct that fails cannot fall back: the host's data may be out of date.
#[cold]
pub fn fatal(error: Error) -> ! {
    abort(format_args!("{error:#}"))
}

/// Refuses the library that holds `address`, rather than misread it.
#[cold]
pub fn refuse(error: DecodeError, address: HostAddr) -> ! {
    let files = ferry_sys::files::MappedFiles::read();
    let note = files.at(address.0).map(|path| format!("\n  note: the offload code is that of {}", path.display()));
    abort(format_args!("{:#}{}", Error::from(error), note.unwrap_or_default()))
}

/// Ends in `abort`, as LLVM does, so that debuggers and job schedulers behave as before.
#[cold]
pub fn abort(message: std::fmt::Arguments<'_>) -> ! {
    ferry_sys::flush_stdout();
    print(format_args!("error: {message}"));
    process::dump_tables_if_asked();
    ferry_remote::announce_exit();
    std::process::abort()
}

/// Runs the body of an API routine. If it fails, prints one line and returns `failure`.
#[inline(always)]
pub fn routine<T>(name: &str, failure: T, body: impl FnOnce() -> Result<T>) -> T {
    body().unwrap_or_else(|error| {
        complain(name, &error);
        failure
    })
}

#[cold]
fn complain(routine: &str, error: &Error) {
    print(format_args!("error: {routine}: {error}"));
}

/// Fails unless a pointer argument of a routine is set.
pub fn require(given: bool, argument: &str) -> Result<()> {
    let fault =
        || Fault::Argument { what: format!("{argument} is null"), help: "check the allocation that it came from" };
    if given { Ok(()) } else { Err(fault().into()) }
}
