//! The host memory that routines have handed out: plain, pinned or managed.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use ferry_core::{Environment, Fault, Result};
use ferry_device::{DeviceError, HostMemory};
use ferry_model::{HostAddr, HostRange};

pub struct HostBlock {
    len: usize,
    /// Without a device, the block is the C library's.
    device: Option<&'static Environment>,
    kind: HostMemory,
}

static BLOCKS: Mutex<BTreeMap<HostAddr, HostBlock>> = Mutex::new(BTreeMap::new());

pub type Guard = MutexGuard<'static, BTreeMap<HostAddr, HostBlock>>;

pub fn lock() -> Guard {
    ferry_sys::unpoisoned(BLOCKS.lock())
}

pub fn allocate(device: Option<&'static Environment>, kind: HostMemory, len: usize) -> Result<HostAddr> {
    let address = match device.map(|environment| environment.device().allocate_host(kind, len)) {
        Some(Ok(address)) => address,
        Some(Err(DeviceError::OutOfMemory)) => HostAddr::NULL,
        Some(Err(error)) => return Err(error.into()),
        // SAFETY: `malloc` has no preconditions.
        None => HostAddr::of(unsafe { libc::malloc(len) }),
    };
    if address.is_null() {
        return Err(Fault::NoMemory { item: None, bytes: len }.into());
    }
    lock().insert(address, HostBlock { len, device, kind });
    Ok(address)
}

/// Says whether there was such a block.
///
/// # Safety
/// Nothing may use the block any more.
pub unsafe fn free(address: HostAddr) -> bool {
    let Some(HostBlock { len, device, kind }) = lock().remove(&address) else { return false };
    // SAFETY: the block goes back to where it came from, and nothing uses it any more.
    unsafe {
        match device {
            Some(environment) => environment.device().release_host(kind, address, len),
            None => libc::free(address.as_ptr()),
        }
    }
    true
}

/// Whether `range` lies in pinned or managed memory.
pub fn is_shared(range: HostRange) -> bool {
    let blocks = lock();
    let block = blocks.range(..=range.begin).next_back();
    block.is_some_and(|(&start, block)| block.device.is_some() && HostRange::new(start, block.len).covers(range))
}
