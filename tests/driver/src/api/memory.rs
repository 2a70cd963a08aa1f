//! Allocation. Freeing does not wait for queued work, so work that still needs the memory is found out.

use std::ffi::{c_int, c_uint};

use super::{Out, give};
use crate::error::{HOST_MEMORY_ALREADY_REGISTERED, INVALID_VALUE, Result, misuse};
use crate::memory::{CAPACITY, Kind};

#[doc(alias = "CU_POINTER_ATTRIBUTE_MEMORY_TYPE")]
const MEMORY_TYPE: c_int = 2;

fn positive(len: usize) -> Result<usize> {
    if len > 0 { Ok(len) } else { Err(INVALID_VALUE) }
}

api! { driver;
    fn cuMemAlloc_v2(address: Out<'_, u64>, len: usize) {
        give(address, driver.memory.allocate(driver.current()?, positive(len)?)?)
    }

    fn cuMemAllocManaged(address: Out<'_, u64>, len: usize, _flags: c_uint) {
        driver.current()?;
        give(address, driver.memory.allocate_host(Kind::Managed, positive(len)?, driver.settings.zeroed)?)
    }

    fn cuMemFree_v2(address: u64) {
        let gpu = driver.current()?;
        driver.memory.release(address, |kind| kind == Kind::Device(gpu) || kind == Kind::Managed);
        Ok(())
    }

    fn cuMemGetInfo_v2(available: Out<'_, usize>, total: Out<'_, usize>) {
        available.write(driver.memory.available(driver.current()?));
        give(total, CAPACITY)
    }

    fn cuMemGetAllocationGranularity(bytes: Out<'_, usize>) { give(bytes, 2 << 20) }

    // The last of these takes no flags, and none makes a difference.
    fn cuMemHostAlloc | cuMemAllocHost_v2 | cuMemAllocHost(address: Out<'_, u64>, len: usize) {
        driver.current()?;
        give(address, driver.memory.allocate_host(Kind::Pinned, positive(len)?, driver.settings.zeroed)?)
    }

    fn cuMemFreeHost(address: u64) {
        driver.current()?;
        driver.memory.release(address, |kind| kind == Kind::Pinned);
        Ok(())
    }

    fn cuMemHostRegister_v2(address: u64, len: usize, _flags: c_uint) {
        driver.current()?;
        if driver.memory.register(address, positive(len)?) { Ok(()) } else { Err(HOST_MEMORY_ALREADY_REGISTERED) }
    }

    fn cuMemHostUnregister(address: u64) {
        driver.current()?;
        driver.memory.release(address, |kind| kind == Kind::Registered);
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<'_, u64>, host: u64, _flags: c_uint) {
        driver.current()?;
        match driver.memory.kind_of(host) {
            Some(Kind::Pinned | Kind::Registered) => give(address, host),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuPointerGetAttribute(value: Out<'_, c_uint>, attribute: c_int, address: u64) {
        if attribute != MEMORY_TYPE {
            misuse!("the stand-in does not model attribute {attribute}");
        }
        give(value, match driver.memory.kind_of(address).ok_or(INVALID_VALUE)? {
            Kind::Pinned | Kind::Registered => super::copies::HOST_MEMORY,
            Kind::Device(_) | Kind::Managed => super::copies::DEVICE_MEMORY,
        })
    }
}
