//! Questions about devices, and settings that apply to all of them.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

use ferry_core::Fault;
use ferry_device::DeviceNum;
use ferry_inspect::Info;

use crate::policy::{self, routine};
use crate::process::{self, runtime};

const INVALID_DEVICE: c_int = -2;
/// What libomp passes for `omp_pause_resource_all`.
const ALL_DEVICES: c_int = -11;
const HOST_UID: &CStr = c"HOST";

/// libomp asks for this name first, and finds it in whatever order the two libraries were loaded.
pub extern "C" fn __tgt_get_num_devices() -> c_int {
    ferry_remote::served_device_count().unwrap_or_else(policy::device_count_for_program) as c_int
}

pub use self::__tgt_get_num_devices as omp_get_num_devices;
pub use self::__tgt_get_num_devices as omp_get_initial_device;
/// Device images have their own, so only the host calls this one.
pub use self::__tgt_get_num_devices as omp_get_device_num;

pub extern "C" fn omp_get_uid_from_device(number: c_int) -> *const c_char {
    static UIDS: [OnceLock<CString>; DeviceNum::LIMIT] = [const { OnceLock::new() }; DeviceNum::LIMIT];
    if number == INVALID_DEVICE {
        return std::ptr::null();
    }
    routine("omp_get_uid_from_device", std::ptr::null(), || {
        let Some(environment) = policy::device(number)? else { return Ok(HOST_UID.as_ptr()) };
        let uid = || CString::new(environment.device().info().uid.clone()).unwrap_or_default();
        Ok(UIDS[environment.number().index()].get_or_init(uid).as_ptr())
    })
}

pub unsafe extern "C" fn omp_get_device_from_uid(uid: *const c_char) -> c_int {
    if uid.is_null() {
        return INVALID_DEVICE;
    }
    // SAFETY: the program passes a C string.
    let (uid, count) = (unsafe { CStr::from_ptr(uid) }, policy::device_count());
    let devices = runtime().environments().take(count).map(|environment| environment.device().info().uid.as_bytes());
    let mut uids = devices.chain([HOST_UID.to_bytes()]);
    uids.position(|known| known == uid.to_bytes()).map_or(INVALID_DEVICE, |number| number as c_int)
}

/// Both kinds of pause give back unused memory and keep what is mapped.
pub extern "C" fn tgt_pause_resource(_kind: c_int, number: c_int) -> c_int {
    routine("omp_pause_resource", 1, || {
        let count = policy::device_count();
        if number != ALL_DEVICES && !(-1..=count as c_int).contains(&number) {
            return Err(Fault::NoSuchDevice { number: number.into(), count }.into());
        }
        let paused = runtime().environments().filter(|it| number == ALL_DEVICES || it.number().0 as c_int == number);
        paused.for_each(|environment| environment.trim());
        Ok(0)
    })
}

pub extern "C" fn __tgt_set_info_flag(bits: u32) {
    process::set_info(Info::from_mask(bits));
}

/// Returns 1 if there was a device to describe.
pub extern "C" fn __tgt_print_device_info(number: i64) -> c_int {
    routine("__tgt_print_device_info", 0, || {
        let Some(environment) = policy::device(number as c_int)? else { return Ok(0) };
        let (info, details) = (environment.device().info(), environment.device().details());
        let title =
            format!("device {number}: {}\n  uid: {}\n  memory: {} MiB\n", info.name, info.uid, info.memory >> 20);
        let text = details.iter().fold(title, |text, (label, value)| format!("{text}  {label}: {value}\n"));
        // SAFETY: the length keeps `printf` inside the text. The C library's stream keeps the program's order.
        unsafe { libc::printf(c"%.*s".as_ptr(), text.len() as c_int, text.as_ptr()) };
        Ok(1)
    })
}

pub extern "C" fn ompx_dump_mapping_tables() {
    process::dump_tables();
}

/// The most bytes of `groupprivate` memory that a team can have. Both access groups have the one limit.
pub extern "C" fn omp_get_gprivate_limit(number: c_int, _access_group: c_int) -> usize {
    routine("omp_get_gprivate_limit", 0, || Ok(policy::device(number)?.map_or(0, |it| it.device().team_memory())))
}

/// Flang's runtime offers to serve a GPU's calls to the host. Only liboffload's server can take that up.
pub extern "C" fn __tgt_register_rpc_callback(callback: Option<ferry_process::RpcCallback>) {
    callback.into_iter().for_each(ferry_process::add_rpc_callback);
}

/// A CPU image links against this, and is then bound to its device's own. On the host, an address stays as it is.
pub extern "C" fn __llvm_omp_indirect_call_lookup(address: usize) -> usize {
    address
}
