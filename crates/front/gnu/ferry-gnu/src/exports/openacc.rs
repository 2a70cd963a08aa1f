//! OpenACC's constructs, and the routines that choose a device.
//!
//! The work of an `async` queue is done at once, so every wait finds it finished, and the variable arguments that name
//! queues and gangs are never read.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use ferry_core::{Fault, Lifetime};
use ferry_model::{ConstructKind, HostAddr};
use ferry_process::policy::{self, Target};
use ferry_process::process::runtime;

use super::{declare, omp_get_num_devices};
use crate::clauses::{Entries, Form, Model};
use crate::construct::{self, Launch};
use crate::libgomp::Region;

// `acc_device_t`.
const ACC_DEVICE_CURRENT: c_int = -1;
pub const ACC_DEVICE_NONE: c_int = 0;
const ACC_DEVICE_DEFAULT: c_int = 1;
pub const ACC_DEVICE_HOST: c_int = 2;
const ACC_DEVICE_NOT_HOST: c_int = 4;
const ACC_DEVICE_NVIDIA: c_int = 5;
const ACC_DEVICE_RADEON: c_int = 8;

/// A construct's flags come inverted. These are `if(false)` and `self`.
const ON_HOST: c_int = 0b11;

/// The current device of a thread. The number stays while the type is the host.
#[derive(Clone, Copy)]
struct Choice {
    is_host: bool,
    number: c_int,
}

static INITIAL: LazyLock<Choice> = LazyLock::new(|| {
    let read = |name| std::env::var(name).unwrap_or_default().trim().to_lowercase();
    let warn = |name, expected| {
        let value = read(name);
        ferry_inspect::print(format_args!("warning: {name} is {value:?}, and is ignored; it should be {expected}"));
    };
    let kind = read("ACC_DEVICE_TYPE");
    if !["", "host", "default", "not_host", "nvidia", "nvptx", "radeon", "gcn"].contains(&kind.as_str()) {
        warn("ACC_DEVICE_TYPE", "host, not_host, nvidia or radeon");
    }
    // `--device-per-rank` sets OpenMP's variable.
    let text = Some(read("ACC_DEVICE_NUM")).filter(|text| !text.is_empty());
    let number = text.map_or_else(
        || read("OMP_DEFAULT_DEVICE").parse().unwrap_or(0),
        |text| text.parse::<u16>().inspect_err(|_| warn("ACC_DEVICE_NUM", "a device's number")).unwrap_or(0),
    );
    Choice { is_host: kind == "host", number: number.into() }
});

thread_local!(static CHOICE: Cell<Option<Choice>> = const { Cell::new(None) });

fn choice() -> Choice {
    CHOICE.get().unwrap_or_else(|| *INITIAL)
}

/// The calling thread's current device.
pub fn current_device() -> Target {
    let Choice { is_host, number } = choice();
    if is_host {
        return None;
    }
    declare::unmap_dead_locals();
    // Unlike in OpenMP, the number after the last device's does not stand for the host.
    construct::device(number).or_else(|| {
        require_device(number);
        None
    })
}

fn require_device(number: c_int) {
    let count = omp_get_num_devices();
    if count != 0 && number >= count {
        let what = format!("there is no device {number}: the devices are 0 to {}", count - 1);
        let help = "check acc_set_device_num and ACC_DEVICE_NUM, or ask for more with --cpu-devices";
        policy::fatal(Fault::Argument { what, help }.into());
    }
}

fn device(flags: c_int) -> Target {
    if !flags & ON_HOST == 0 { current_device() } else { None }
}

pub fn form(kind: ConstructKind, is_structured: bool) -> Form {
    Form { model: Model::OpenAcc, kind, is_structured }
}

pub unsafe extern "C" fn GOACC_parallel_keyed(
    flags: c_int,
    region: Region,
    count: usize,
    addresses: *mut HostAddr,
    sizes: *const usize,
    kinds: *const u16,
) {
    let launch = Launch { function: HostAddr(region as usize), thread_limit: None };
    let entries = Entries { count, addresses, sizes, kinds };
    // SAFETY: the compiler's own arguments.
    unsafe {
        match device(flags) {
            Some(device) => construct::run(device, form(ConstructKind::Target, true), entries, Some(launch)),
            None => region(addresses),
        }
    }
}

/// Defines the entry points that take flags and entries, and have no region.
macro_rules! data_constructs {
    ($($name:ident => |$device:ident, $entries:ident| $body:expr;)*) => {$(
        pub unsafe extern "C" fn $name(
            flags: c_int,
            count: usize,
            addresses: *mut HostAddr,
            sizes: *const usize,
            kinds: *const u16,
        ) {
            let ($device, $entries) = (device(flags), Entries { count, addresses, sizes, kinds });
            // SAFETY: the compiler's own arguments.
            unsafe { $body }
        }
    )*};
}

data_constructs! {
    GOACC_data_start => |device, entries| construct::open_data(device, form(ConstructKind::Enter, true), entries);
    GOACC_enter_data => |device, entries| run(device, form(ConstructKind::Enter, false), entries);
    GOACC_exit_data => |device, entries| run(device, form(ConstructKind::Exit, false), entries);
    GOACC_update => |device, entries| run(device, form(ConstructKind::Update, false), entries);
    GOACC_declare => |device, entries| device.into_iter().for_each(|device| declare::run(device, entries));
}

/// # Safety
/// The entries must be those of a call of this form.
unsafe fn run(device: Target, form: Form, entries: Entries) {
    if let Some(device) = device {
        // SAFETY: they are.
        unsafe { construct::run(device, form, entries, None) }
    }
}

pub extern "C" fn GOACC_data_end() {
    construct::close_data();
}

pub extern "C" fn acc_async_test() -> c_int {
    1
}

/// Whether a type stands for ferry's devices. A program that insists on a GPU gets one of them.
fn is_ours(kind: c_int) -> bool {
    match kind {
        ACC_DEVICE_CURRENT | ACC_DEVICE_NONE => !choice().is_host,
        ACC_DEVICE_DEFAULT => !INITIAL.is_host,
        ACC_DEVICE_HOST => false,
        ACC_DEVICE_NOT_HOST | ACC_DEVICE_NVIDIA | ACC_DEVICE_RADEON => true,
        _ => policy::abort(format_args!("{kind} is not a type of OpenACC device")),
    }
}

/// A program that is told of a GPU may go on to call its driver, so none is counted.
pub extern "C" fn acc_get_num_devices(kind: c_int) -> c_int {
    match kind {
        ACC_DEVICE_NONE | ACC_DEVICE_NVIDIA | ACC_DEVICE_RADEON => 0,
        ACC_DEVICE_NOT_HOST => omp_get_num_devices(),
        _ if is_ours(kind) => omp_get_num_devices().max(1),
        _ => 1,
    }
}

pub extern "C" fn acc_set_device_type(kind: c_int) {
    CHOICE.set(Some(Choice { is_host: !is_ours(kind), ..choice() }));
}

pub extern "C" fn acc_get_device_type() -> c_int {
    if choice().is_host || omp_get_num_devices() == 0 { ACC_DEVICE_HOST } else { ACC_DEVICE_NOT_HOST }
}

pub extern "C" fn acc_set_device_num(number: c_int, kind: c_int) {
    acc_set_device_type(kind);
    if is_ours(kind) {
        require_device(number);
        CHOICE.set(Some(Choice { is_host: false, number: if number < 0 { INITIAL.number } else { number } }));
    }
}

pub extern "C" fn acc_get_device_num(kind: c_int) -> c_int {
    if is_ours(kind) { choice().number } else { 0 }
}

pub extern "C" fn acc_init(kind: c_int) {
    acc_set_device_type(kind);
    current_device();
}

/// Gives back unused memory, and keeps what is mapped.
pub extern "C" fn acc_shutdown(kind: c_int) {
    if is_ours(kind) && omp_get_num_devices() != 0 {
        runtime().environments().for_each(|environment| environment.trim());
    }
}

fn described(number: c_int, kind: c_int) -> Target {
    (is_ours(kind) && (0..omp_get_num_devices()).contains(&number)).then(|| construct::device(number))?
}

pub extern "C" fn acc_get_property(number: c_int, kind: c_int, property: c_int) -> usize {
    const MEMORY: c_int = 1;
    const FREE_MEMORY: c_int = 2;
    let Some(device) = described(number, kind) else { return 0 };
    let memory = device.device().info().memory;
    match property {
        MEMORY => memory,
        FREE_MEMORY => {
            let mapped = device.mappings().into_iter().filter(|mapping| mapping.lifetime != Lifetime::Associated);
            memory.saturating_sub(mapped.map(|mapping| mapping.host.len()).sum::<usize>() + super::allocated_on(number))
        }
        _ => 0,
    }
}

fn property_text(number: c_int, kind: c_int, property: c_int) -> Option<&'static CStr> {
    const VERSION: &[u8] = concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes();
    match property {
        0x10001 => Some(if described(number, kind).is_some() { c"CPU" } else { c"host" }),
        0x10002 => Some(c"ferry"),
        0x10003 => CStr::from_bytes_with_nul(VERSION).ok(),
        _ => None,
    }
}

pub extern "C" fn acc_get_property_string(number: c_int, kind: c_int, property: c_int) -> *const c_char {
    property_text(number, kind, property).map_or(std::ptr::null(), CStr::as_ptr)
}

pub unsafe extern "C" fn acc_get_property_string_h_(
    number: c_int,
    kind: c_int,
    property: c_int,
    text: *mut u8,
    len: usize,
) {
    let found = property_text(number, kind, property).unwrap_or_default().to_bytes();
    // SAFETY: gfortran passes a string's length after the other arguments.
    let text = unsafe { std::slice::from_raw_parts_mut(text, len) };
    text.iter_mut().zip(found.iter().chain(std::iter::repeat(&b' '))).for_each(|(to, from)| *to = *from);
}

/// Fortran's forms, which take their arguments by reference.
macro_rules! by_reference {
    ($($name:ident => $function:ident($($argument:ident),*) -> $result:ty;)*) => {$(
        pub extern "C" fn $name($($argument: &c_int),*) -> $result {
            $function($(*$argument),*)
        }
    )*};
}

by_reference! {
    acc_get_num_devices_h_ => acc_get_num_devices(kind) -> c_int;
    acc_set_device_type_h_ => acc_set_device_type(kind) -> ();
    acc_set_device_num_h_ => acc_set_device_num(number, kind) -> ();
    acc_get_device_num_h_ => acc_get_device_num(kind) -> c_int;
    acc_init_h_ => acc_init(kind) -> ();
    acc_shutdown_h_ => acc_shutdown(kind) -> ();
}
