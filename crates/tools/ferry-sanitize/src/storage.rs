//! Device memory: one heap block of the exact size for each allocation.
//!
//! AddressSanitizer puts margins around such a block, and keeps it out of use for a while after its end.
//!
//! For ThreadSanitizer, the block of a mapping is kept for the next mapping of the same bytes. Two constructs that nothing
//! orders would have shared one copy had they overlapped, and this way they race even if they happen not to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_model::{HostAddr, HostRange};
use ferry_sys::{sanitizer, unpoisoned};

const MOST_KEPT: usize = 256;
const MOST_KEPT_BYTES: usize = 256 << 20;

/// What makes two allocations the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Purpose {
    pub device: usize,
    pub host: HostRange,
    pub len: usize,
    pub align: usize,
}

#[derive(Default)]
struct Kept {
    slots: Vec<Option<(Purpose, DeviceAddr)>>,
    oldest: usize,
    bytes: usize,
    /// The holders of each block that has been kept, its slot among them.
    holders: foldhash::HashMap<DeviceAddr, usize>,
}

static KEPT: LazyLock<Mutex<Kept>> =
    LazyLock::new(|| Mutex::new(Kept { slots: vec![None; MOST_KEPT], ..Kept::default() }));
/// The host address of each slot, or zero once the program has freed that. The hook can take no lock.
static HOSTS: [AtomicUsize; MOST_KEPT] = [const { AtomicUsize::new(0) }; _];

/// Whoever gets a freed block next has nothing to do with its last owner.
pub fn watch_host_heap() {
    extern "C" fn allocated(_: usize, _: usize) {}
    unsafe extern "C" fn freeing(block: usize) {
        // SAFETY: the hook runs while the block is still live.
        let block = block..block + unsafe { sanitizer!(__sanitizer_get_allocated_size(block)) };
        HOSTS.iter().filter(|host| block.contains(&host.load(Relaxed))).for_each(|host| host.store(0, Relaxed));
    }
    sanitizer!(__sanitizer_install_malloc_and_free_hooks(allocated, freeing));
}

/// For `fork`.
pub fn lock() -> impl Sized {
    KEPT.lock()
}

pub fn allocate(len: usize, align: usize) -> Result<DeviceAddr> {
    let mut block = std::ptr::null_mut();
    // A sanitizer would end the program for a request that is plainly too large.
    // SAFETY: the alignment is a power of two, and at least a word.
    let has_failed = len > ferry_sys::pages::physical_memory()
        || unsafe { libc::posix_memalign(&mut block, align.max(size_of::<usize>()), len) } != 0;
    if has_failed { Err(DeviceError::OutOfMemory) } else { Ok(DeviceAddr::from_host(HostAddr::of(block))) }
}

/// The result may be in use: the table lets only one mapping of those bytes exist at a time.
pub fn allocate_again(purpose: Purpose) -> Result<DeviceAddr> {
    if purpose.len > MOST_KEPT_BYTES {
        return allocate(purpose.len, purpose.align);
    }
    let kept = &mut *unpoisoned(KEPT.lock());
    let live = kept.slots.iter().zip(&HOSTS).filter(|(_, host)| host.load(Relaxed) == purpose.host.begin.0);
    let known = live.filter_map(|(slot, _)| *slot).find(|(known, _)| *known == purpose);
    let block = known.map_or_else(|| kept.add(purpose), |(_, block)| Ok(block))?;
    *kept.holders.entry(block).or_default() += 1;
    Ok(block)
}

/// Keeps the block for the mapping of `host` from being handed out again. It fails if that has just happened.
pub fn retire(device: usize, host: HostAddr) -> bool {
    let kept = unpoisoned(KEPT.lock());
    let slots = kept.slots.iter().zip(&HOSTS).filter_map(|(slot, address)| Some(((*slot)?, address)));
    slots.filter(|((purpose, _), _)| purpose.device == device && purpose.host.holds(host)).all(
        |((_, block), address)| {
            address.store(0, Relaxed);
            // The slot, and the mapping.
            kept.holders.get(&block).is_none_or(|&holders| holders <= 2)
        },
    )
}

/// # Safety
/// The block must come from one of the functions above, and its holder must be done with it.
pub unsafe fn release(block: DeviceAddr) {
    // SAFETY: the caller is one holder.
    unsafe { unpoisoned(KEPT.lock()).release(block) }
}

impl Kept {
    fn add(&mut self, purpose: Purpose) -> Result<DeviceAddr> {
        let block = allocate(purpose.len, purpose.align)?;
        let slot = self.oldest;
        self.oldest = (slot + 1) % MOST_KEPT;
        self.bytes += purpose.len;
        for index in (slot..MOST_KEPT).chain(0..slot) {
            if let Some((old, block)) = self.slots[index].take() {
                self.bytes -= old.len;
                // SAFETY: the slot was a holder.
                unsafe { self.release(block) };
            }
            if self.bytes <= MOST_KEPT_BYTES {
                break;
            }
        }
        self.slots[slot] = Some((purpose, block));
        self.holders.insert(block, 1);
        HOSTS[slot].store(purpose.host.begin.0, Relaxed);
        Ok(block)
    }

    /// # Safety
    /// As for [`release`].
    unsafe fn release(&mut self, block: DeviceAddr) {
        match self.holders.get_mut(&block) {
            Some(holders @ 2..) => *holders -= 1,
            _ => {
                self.holders.remove(&block);
                // SAFETY: the block is from `posix_memalign`, and this was its last holder.
                unsafe { libc::free(block.to_host().as_ptr()) }
            }
        }
    }
}
