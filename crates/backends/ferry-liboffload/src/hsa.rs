//! The facts about AMD's GPUs that the device runtime needs and liboffload does not tell.

use std::ffi::{c_int, c_void};

use ferry_device::{DeviceError, Result};

use crate::api::symbol;
use crate::library;

// `HSA_AGENT_INFO_`, `HSA_AMD_AGENT_INFO_` and `HSA_AMD_SYSTEM_INFO_`.
const FEATURE: c_int = 2;
const WAVEFRONT_SIZE: c_int = 6;
const DEVICE: c_int = 17;
const MAX_WAVES_PER_CU: c_int = 0xa00a;
const TIMESTAMP_FREQUENCY: c_int = 0xa016;
const SVM_ACCESSIBLE_BY_DEFAULT: c_int = 0x202;
// The values of `DEVICE` and `FEATURE` that the plugin makes a device of.
const GPU: u64 = 1;
const KERNEL_DISPATCH: u64 = 1;

type Visit = unsafe extern "C" fn(u64, *mut c_void) -> c_int;

#[derive(Clone, Copy)]
pub struct Agent {
    pub wavefront: u32,
    pub waves_per_unit: u32,
    /// Zero before ROCm 5.3.
    pub clock_hertz: u64,
    pub reaches_host: bool,
}

/// For when there is no liboffload to start `driver`.
pub fn sees_gpu(driver: *mut c_void) -> bool {
    // SAFETY: the type is that of `hsa.h`.
    let has_started =
        unsafe { symbol::<unsafe extern "C" fn() -> c_int>(driver, "hsa_init\0").is_ok_and(|it| it() == 0) };
    has_started && agents().is_ok_and(|agents| !agents.is_empty())
}

/// In the order of liboffload's devices. The library must have been started.
pub fn agents() -> Result<Vec<Agent>> {
    unsafe extern "C" fn push(agent: u64, list: *mut c_void) -> c_int {
        // SAFETY: the data is the list that was passed.
        unsafe { (*list.cast::<Vec<u64>>()).push(agent) };
        0
    }
    // The plugin may have been linked with the library, from a folder that only it searches.
    let library = library::open(c"libhsa-runtime64.so.1").map_err(DeviceError::new)?;
    // SAFETY: the types are those of `hsa.h`, and no value that is asked for has more than 8 bytes.
    unsafe {
        let iterate = symbol::<unsafe extern "C" fn(Visit, *mut c_void) -> c_int>(library, "hsa_iterate_agents\0")?;
        let of_agent = symbol::<unsafe extern "C" fn(u64, c_int, &mut u64) -> c_int>(library, "hsa_agent_get_info\0")?;
        let of_system = symbol::<unsafe extern "C" fn(c_int, &mut u64) -> c_int>(library, "hsa_system_get_info\0")?;
        // What an older library does not know stays zero.
        let info = |agent, name| {
            let mut value = 0;
            of_agent(agent, name, &mut value);
            value
        };
        let (mut handles, mut is_accessible) = (Vec::<u64>::new(), 0);
        iterate(push, (&raw mut handles).cast());
        of_system(SVM_ACCESSIBLE_BY_DEFAULT, &mut is_accessible);
        handles.retain(|&agent| info(agent, DEVICE) == GPU && info(agent, FEATURE) & KERNEL_DISPATCH != 0);
        let describe = |agent| Agent {
            wavefront: info(agent, WAVEFRONT_SIZE) as u32,
            waves_per_unit: info(agent, MAX_WAVES_PER_CU) as u32,
            clock_hertz: info(agent, TIMESTAMP_FREQUENCY),
            reaches_host: is_accessible != 0,
        };
        Ok(handles.into_iter().map(describe).collect())
    }
}
