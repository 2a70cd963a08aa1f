//! `omp_target_alloc` and `omp_target_free`.

#![forbid(unsafe_code)]

use ferry_device::{DeviceAddr, DeviceError};

use crate::{Environment, Fault, Result, Routine};

/// The alignment of explicit allocations, unless the device asks for more: a cache line.
const ALIGNMENT: usize = 64;

impl Environment {
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<DeviceAddr> {
        self.routine(
            Routine::Allocate { len },
            #[inline(always)]
            move || {
                let align = if len < ALIGNMENT { len.next_power_of_two() } else { ALIGNMENT }.max(self.info.alignment);
                self.pool.lock().lend(len, align).map_err(|error| match error {
                    DeviceError::OutOfMemory => self.fail(Fault::NoMemory { item: None, bytes: len }),
                    error => self.fail(error),
                })
            },
        )
    }

    #[inline]
    pub fn free(&self, address: DeviceAddr) -> Result<()> {
        self.await_splits();
        self.routine(
            Routine::Free(address),
            #[inline(always)]
            move || match self.pool.lock().take_back(address) {
                true => Ok(()),
                false => Err(self.fail(Fault::BadFree { address, owner: None })),
            },
        )
    }

    pub fn has_allocated(&self, address: DeviceAddr) -> bool {
        self.pool.lock().has_lent(address)
    }
}
