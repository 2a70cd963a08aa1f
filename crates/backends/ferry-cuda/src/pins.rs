//! Pinned host memory. Pinning belongs to the process, so all GPUs share one record of it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use ferry_device::{DeviceError, Result};
use ferry_model::{HostAddr, HostRange};
use ferry_sys::unpoisoned;

use crate::driver::{Driver, HOST_PORTABLE_MAPPED, PointerAttribute, output};
use crate::failure::DriverResult;

const MAX_CACHED: usize = 4096;

struct Pin {
    end: HostAddr,
    count: usize,
    /// False if the memory was pinned already, by the program or by its allocation.
    ours: bool,
}

/// A context must be current for every method.
pub struct Pins {
    driver: &'static Driver,
    pinned: Mutex<BTreeMap<HostAddr, Pin>>,
    /// Earlier results of `is_pinned`.
    cache: Mutex<foldhash::HashMap<HostAddr, bool>>,
}

impl Pins {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, pinned: Mutex::default(), cache: Mutex::default() }
    }

    /// Whether the driver knows the memory at `address`, and so can copy it with no staging.
    pub fn is_pinned(&self, address: HostAddr) -> bool {
        // SAFETY: the pointer is valid, and the address is only looked up.
        output(|kind| unsafe { self.driver.cuPointerGetAttribute(kind, PointerAttribute::MemoryType, address) }).is_ok()
    }

    /// As [`is_pinned`](Self::is_pinned), but it may be out of date. Either kind of copy is right for any memory.
    pub fn seems_pinned(&self, address: HostAddr) -> bool {
        let mut cache = unpoisoned(self.cache.lock());
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        *cache.entry(address).or_insert_with(|| self.is_pinned(address))
    }

    pub fn allocate(&self, len: usize) -> DriverResult<HostAddr> {
        unpoisoned(self.cache.lock()).clear();
        // SAFETY: the pointer is valid.
        output(|address| unsafe { self.driver.cuMemHostAlloc(address, len, HOST_PORTABLE_MAPPED) })
    }

    /// # Safety
    /// `address` must come from [`allocate`](Self::allocate), and nothing may use it any more.
    pub unsafe fn release(&self, address: HostAddr) {
        // SAFETY: the driver gave this block, and nothing uses it. It fails only when the context is lost.
        let _ = unsafe { self.driver.cuMemFreeHost(address) };
    }

    /// Pinning a part of what is pinned only counts.
    pub fn pin(&self, range: HostRange) -> Result<()> {
        let mut pinned = unpoisoned(self.pinned.lock());
        match pinned.range_mut(..range.end).next_back().filter(|(_, pin)| range.begin < pin.end) {
            Some((&begin, pin)) if begin <= range.begin && range.end <= pin.end => pin.count += 1,
            Some((&begin, pin)) => {
                let other = HostRange { begin, end: pin.end };
                let what = format!("{range} partly overlap {other}, which are locked already");
                return Err(DeviceError::with_help(what, "lock the whole buffer once"));
            }
            None => {
                let ours = !self.is_pinned(range.begin);
                if ours {
                    // SAFETY: the driver checks the range.
                    unsafe { self.driver.cuMemHostRegister_v2(range.begin, range.len(), HOST_PORTABLE_MAPPED) }?;
                    unpoisoned(self.cache.lock()).remove(&range.begin);
                }
                pinned.insert(range.begin, Pin { end: range.end, count: 1, ours });
            }
        }
        Ok(())
    }

    pub fn unpin(&self, address: HostAddr) -> Result<()> {
        let mut pinned = unpoisoned(self.pinned.lock());
        let found = pinned.range_mut(..=address).next_back().filter(|(_, pin)| address < pin.end);
        let (&begin, pin) = found.ok_or_else(|| DeviceError::new(format!("the memory at {address} is not locked")))?;
        pin.count -= 1;
        if pin.count == 0 && pinned.remove(&begin).is_some_and(|pin| pin.ours) {
            unpoisoned(self.cache.lock()).remove(&begin);
            // SAFETY: ferry registered this address.
            unsafe { self.driver.cuMemHostUnregister(begin) }?;
        }
        Ok(())
    }
}
