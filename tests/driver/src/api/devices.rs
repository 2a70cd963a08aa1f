//! The driver, its GPUs and their contexts.

use std::ffi::{c_char, c_int, c_uint};

use super::{Out, give};
use crate::error::{self, INVALID_VALUE, NO_DEVICE, PEER_ACCESS_ALREADY_ENABLED, PEER_ACCESS_UNSUPPORTED, misuse};
use crate::memory::CAPACITY;
use crate::{CURRENT, Driver};

const FIRST_CONTEXT: usize = 5 << 32;
pub const MAX_THREADS: u32 = 1024;
/// The shared memory of a block, without and with asking.
pub const DEFAULT_SHARED: usize = 48 << 10;
pub const MAX_SHARED: usize = 227 << 10;
#[doc(alias = "CU_LIMIT_STACK_SIZE")]
const STACK_LIMIT: c_int = 0;
#[doc(alias = "CU_LIMIT_MALLOC_HEAP_SIZE")]
const HEAP_LIMIT: c_int = 2;

impl Driver {
    fn gpu(&self, device: c_int) -> usize {
        usize::try_from(device).ok().filter(|&it| it < self.gpus.len()).unwrap_or_else(|| misuse!("no GPU {device}"))
    }

    fn owner_of(&self, context: usize) -> usize {
        let gpu = context.wrapping_sub(FIRST_CONTEXT);
        if self.gpus.get(gpu).is_none_or(|gpu| gpu.retained == 0) {
            misuse!("{context:#x} is not a retained context");
        }
        gpu
    }
}

/// Those of an H100.
fn attribute(number: c_int, sm: u32) -> c_int {
    match number {
        1..=3 => MAX_THREADS as c_int,
        4 => 64,
        5 => c_int::MAX,
        6 | 7 => 65535,
        8 => DEFAULT_SHARED as c_int,
        10 => 32,
        16 => 132,
        39 => 2048,
        75 => (sm / 10) as c_int,
        76 => (sm % 10) as c_int,
        // Kernels cannot use pageable memory.
        88 => 0,
        97 => MAX_SHARED as c_int,
        // liboffload gathers these for display.
        9 | 11..=15 | 17..=20 | 36..=38 | 40 | 41 | 83 | 84 | 89 | 90 | 95 | 31 | 32 => 0,
        _ => misuse!("the stand-in does not model attribute {number}"),
    }
}

/// These two work before `cuInit`, and are not logged.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: c_int, name: Out<'_, *const c_char>) -> c_int {
    error::describe(code).map(|[found, _]| name.write(found.as_ptr())).is_none().into()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: c_int, text: Out<'_, *const c_char>) -> c_int {
    error::describe(code).map(|[_, found]| text.write(found.as_ptr())).is_none().into()
}

api! { driver;
    fn cuInit(flags: c_uint) {
        if !driver.initialised {
            // SAFETY: the handler goes with the library.
            unsafe { libc::atexit(crate::shut_down) };
        }
        driver.initialised = flags == 0 && !driver.gpus.is_empty();
        if driver.initialised { Ok(()) } else if flags != 0 { Err(INVALID_VALUE) } else { Err(NO_DEVICE) }
    }

    fn cuDriverGetVersion(version: Out<'_, c_int>) { give(version, driver.settings.version) }

    // They do nothing, but a program can mark a part of the log with them.
    fn cuProfilerStart | cuProfilerStop() { Ok(()) }

    fn cuDeviceGetCount(count: Out<'_, c_int>) { give(count, driver.gpus.len() as c_int) }

    fn cuDeviceGet(device: Out<'_, c_int>, ordinal: c_int) { give(device, driver.gpu(ordinal) as c_int) }

    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) {
        // SAFETY: the caller has room for `len` bytes.
        unsafe { libc::snprintf(name, len as usize, c"Stand-in GPU %zu".as_ptr(), driver.gpu(device)) };
        Ok(())
    }

    fn cuDeviceGetUuid_v2(uuid: Out<'_, [u8; 16]>, device: c_int) { give(uuid, [driver.gpu(device) as u8 + 1; 16]) }

    // As if all GPUs were MIG instances of one.
    fn cuDeviceGetUuid(uuid: Out<'_, [u8; 16]>, device: c_int) {
        driver.gpu(device);
        give(uuid, [0xff; 16])
    }

    fn cuDeviceTotalMem_v2 | cuDeviceTotalMem(bytes: Out<'_, usize>, device: c_int) {
        driver.gpu(device);
        give(bytes, CAPACITY)
    }

    fn cuDeviceGetAttribute(value: Out<'_, c_int>, number: c_int, device: c_int) {
        give(value, attribute(number, driver.gpus[driver.gpu(device)].sm))
    }

    fn cuDeviceCanAccessPeer(can: Out<'_, c_int>, device: c_int, peer: c_int) {
        give(can, (driver.settings.peers && driver.gpu(device) != driver.gpu(peer)).into())
    }

    fn cuDevicePrimaryCtxRetain(context: Out<'_, usize>, device: c_int) {
        let gpu = driver.gpu(device);
        driver.gpus[gpu].retained += 1;
        give(context, FIRST_CONTEXT + gpu)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let gpu = driver.owner_of(FIRST_CONTEXT + driver.gpu(device));
        driver.gpus[gpu].retained -= 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<'_, c_uint>, active: Out<'_, c_int>) {
        flags.write(0);
        give(active, (driver.gpus[driver.gpu(device)].retained > 0).into())
    }

    fn cuDevicePrimaryCtxSetFlags_v2(_device: c_int, _flags: c_uint) { Ok(()) }

    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set((context != 0).then(|| driver.owner_of(context)));
        Ok(())
    }

    fn cuCtxGetDevice(device: Out<'_, c_int>) { give(device, driver.current()? as c_int) }

    fn cuCtxGetLimit(value: Out<'_, usize>, limit: c_int) {
        let gpu = &driver.gpus[driver.current()?];
        give(value, match limit {
            STACK_LIMIT => gpu.stack_limit,
            HEAP_LIMIT => gpu.heap_limit,
            _ => misuse!("the stand-in does not model limit {limit}"),
        })
    }

    fn cuCtxSetLimit(limit: c_int, value: usize) {
        let gpu = driver.current()?;
        match limit {
            STACK_LIMIT if value <= 512 << 10 => driver.gpus[gpu].stack_limit = value,
            HEAP_LIMIT if value <= CAPACITY => driver.gpus[gpu].heap_limit = value,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    }

    fn cuCtxEnablePeerAccess(peer: usize, _flags: c_uint) {
        let pair = (driver.current()?, driver.owner_of(peer));
        if !driver.settings.peers || pair.0 == pair.1 {
            return Err(PEER_ACCESS_UNSUPPORTED);
        }
        if driver.memory.peers.insert(pair) { Ok(()) } else { Err(PEER_ACCESS_ALREADY_ENABLED) }
    }
}

#[test]
fn attributes_have_the_numbers_of_the_header() {
    let mut claims = ferry_tests::cuda_header::Claims::default();
    for (name, number, value) in [
        ("MAX_THREADS_PER_BLOCK", 1, 1024),
        ("MAX_BLOCK_DIM_Z", 4, 64),
        ("MAX_GRID_DIM_X", 5, c_int::MAX),
        ("MAX_GRID_DIM_Z", 7, 65535),
        ("MAX_SHARED_MEMORY_PER_BLOCK", 8, 48 << 10),
        ("WARP_SIZE", 10, 32),
        ("MULTIPROCESSOR_COUNT", 16, 132),
        ("MAX_THREADS_PER_MULTIPROCESSOR", 39, 2048),
        ("COMPUTE_CAPABILITY_MAJOR", 75, 8),
        ("COMPUTE_CAPABILITY_MINOR", 76, 6),
        ("PAGEABLE_MEMORY_ACCESS", 88, 0),
        ("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 97, 227 << 10),
    ] {
        assert_eq!(attribute(number, 86), value, "{name}");
        claims.equal(&format!("CU_DEVICE_ATTRIBUTE_{name}"), number);
    }
    claims.check().unwrap();
}
