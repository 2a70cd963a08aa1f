//! Keeps a variable that several images define, such as a header's `inline` one, one variable on the device.
//!
//! The first image's copy is the mapped one. Code reaches its own image's copy by a fixed distance, which no relocation
//! changes. So changes are carried between the two before and after each kernel that can see the duplicate.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex};

use ferry_model::HostAddr;
use ferry_sys::unpoisoned;

use crate::module::Loaded;

struct Duplicate {
    image: Arc<Loaded>,
    extent: Range<usize>,
    own: HostAddr,
    first: HostAddr,
    /// Keeps `first` mapped.
    _first_image: Arc<Loaded>,
    /// What both copies held when they last agreed.
    agreed: Vec<u8>,
    /// What the image's constructor left, and so what its destructor may free.
    constructed: Vec<u8>,
}

#[derive(Default)]
pub struct Duplicates {
    any: AtomicBool,
    list: Mutex<Vec<Duplicate>>,
}

/// # Safety
/// The bytes must be a variable of an image that stays loaded.
unsafe fn bytes<'a>(address: HostAddr, len: usize) -> &'a [AtomicU8] {
    // SAFETY: the caller's promise. Other threads' kernels may write them meanwhile.
    unsafe { std::slice::from_raw_parts(address.as_ptr(), len) }
}

/// Most of a large variable is unchanged, which is found out for this many bytes at a time.
const STRETCH: usize = 4096;

fn holds(variable: &[AtomicU8], value: &[u8]) -> bool {
    // SAFETY: both have this length. A write that this misses is found after the kernel that makes it.
    unsafe { libc::memcmp(variable.as_ptr().cast(), value.as_ptr().cast(), value.len().min(variable.len())) == 0 }
}

fn merge(own: &[AtomicU8], first: &[AtomicU8], agreed: &mut [u8]) {
    for ((own, first), agreed) in own.iter().zip(first).zip(agreed) {
        let (to, value) = match (own.load(Relaxed), first.load(Relaxed)) {
            (value, _) if value != *agreed => (first, value),
            (_, value) if value != *agreed => (own, value),
            _ => continue,
        };
        to.store(value, Relaxed);
        *agreed = value;
    }
}

impl Duplicates {
    /// # Safety
    /// Each address must be that of a writable variable of `len` bytes in its image.
    pub unsafe fn add(&self, (image, own): (Arc<Loaded>, HostAddr), first: (Arc<Loaded>, HostAddr), len: usize) {
        // SAFETY: the caller's promise.
        let constructed: Vec<u8> = unsafe { bytes(own, len) }.iter().map(|byte| byte.load(Relaxed)).collect();
        let (extent, agreed, (_first_image, first)) = (image.extent(), constructed.clone(), first);
        unpoisoned(self.list.lock()).push(Duplicate { image, extent, own, first, _first_image, agreed, constructed });
        self.any.store(true, Release);
    }

    #[inline(always)]
    pub fn exist(&self) -> bool {
        self.any.load(Acquire)
    }

    /// Brings the duplicates that `kernel` can reach into agreement with their first copies.
    #[cold]
    pub fn reconcile(&self, kernel: HostAddr) {
        let mut list = unpoisoned(self.list.lock());
        for duplicate in list.iter_mut().filter(|it| it.extent.contains(&kernel.0) || it.image.is_imported()) {
            // SAFETY: the duplicate holds both images.
            let [own, first] = [duplicate.own, duplicate.first].map(|it| unsafe { bytes(it, duplicate.agreed.len()) });
            for ((own, first), agreed) in
                own.chunks(STRETCH).zip(first.chunks(STRETCH)).zip(duplicate.agreed.chunks_mut(STRETCH))
            {
                if !(holds(own, agreed) && holds(first, agreed)) {
                    merge(own, first, agreed);
                }
            }
        }
    }

    /// Gives `image` its own variables back, before its destructors run.
    pub fn remove(&self, image: &Arc<Loaded>) {
        let removed: Vec<_> = unpoisoned(self.list.lock()).extract_if(.., |it| Arc::ptr_eq(&it.image, image)).collect();
        for Duplicate { own, constructed, .. } in &removed {
            // SAFETY: the duplicate holds its image.
            let own = unsafe { bytes(*own, constructed.len()) };
            own.iter().zip(constructed).for_each(|(byte, &value)| byte.store(value, Relaxed));
        }
    }
}
