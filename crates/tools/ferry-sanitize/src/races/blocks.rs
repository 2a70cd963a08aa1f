//! Device memory under ThreadSanitizer.
//!
//! The block of a mapping is kept for the next mapping of the same bytes. Two constructs that nothing orders would have
//! shared one copy had they overlapped, and this way they race even if they happen not to.
//!
//! Whoever gets the host's storage next has nothing to do with its last owner. So a block is kept only if the end of that
//! storage will be noticed: for the heap, static variables, and known stacks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ferry_device::Result;
use ferry_model::{HostAddr, HostRange};
use ferry_sys::sanitizer::stacks::{self, StackId};
use ferry_sys::{objects, sanitizer, unpoisoned};

use super::mute;
use super::sharing::Sharing;
use crate::{construct, heap};

const MOST_KEPT: usize = 256;
const MOST_KEPT_BYTES: usize = 256 << 20;

/// What makes two allocations alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub len: usize,
    pub align: usize,
}

/// The bytes that a mapping is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Purpose {
    pub device: usize,
    pub host: HostRange,
    stack: Option<StackId>,
}

/// Words that stand for the host's bytes of one [`Purpose`], as its copies have read and written them.
#[derive(Default)]
pub struct Tokens {
    pub read: AtomicU64,
    pub written: AtomicU64,
}

impl Tokens {
    pub fn extent(&self) -> Range<usize> {
        let start = std::ptr::from_ref(self).addr();
        start..start + size_of::<Self>()
    }
}

pub struct Block {
    start: usize,
    shape: Shape,
    /// The program's call that has asked for it.
    caller: HostAddr,
    pub purpose: Option<Purpose>,
    pub tokens: Option<Arc<Tokens>>,
    pub sharing: Sharing,
}

struct Blocks {
    /// Those that are handed out, each with the number of its holders.
    held: BTreeMap<usize, (Arc<Block>, usize)>,
    kept: [Option<Arc<Block>>; MOST_KEPT],
    oldest: usize,
    kept_bytes: usize,
}

static BLOCKS: Mutex<Blocks> =
    Mutex::new(Blocks { held: BTreeMap::new(), kept: [const { None }; _], oldest: 0, kept_bytes: 0 });
/// The host address of each kept block, or zero once the program has freed that. The hook can take no lock.
static HOSTS: [AtomicUsize; MOST_KEPT] = [const { AtomicUsize::new(0) }; _];
/// An address stays muted for good, so its block is given only to the call that has had it.
static MUTED: Mutex<Vec<(HostAddr, Shape, usize)>> = Mutex::new(Vec::new());

impl Block {
    fn new(shape: Shape, caller: HostAddr, purpose: Option<Purpose>, tokens: Option<Arc<Tokens>>) -> Result<Arc<Self>> {
        let muted = unpoisoned(MUTED.lock()).extract_if(.., |it| (it.0, it.1) == (caller, shape)).next();
        let start = muted.map_or_else(|| heap::allocate(shape.len, shape.align), |(_, _, start)| Ok(start))?;
        Ok(Arc::new(Self { start, shape, caller, purpose, tokens, sharing: Sharing::default() }))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // `fork` waits for this lock, so the one in `touches` is never inherited.
        let mut muted = unpoisoned(MUTED.lock());
        if mute::touches(self.start..self.start + self.shape.len) {
            muted.push((self.caller, self.shape, self.start));
        } else {
            // SAFETY: the storage is this block's own, and its last holder has gone.
            unsafe { heap::free(self.start) }
        }
    }
}

pub fn watch_host_heap() {
    extern "C" fn allocated(_: usize, _: usize) {}
    unsafe extern "C" fn freeing(block: usize) {
        // SAFETY: the hook runs while the block is still live.
        let block = block..block + unsafe { sanitizer!(__sanitizer_get_allocated_size(block)) };
        HOSTS.iter().filter(|host| block.contains(&host.load(Relaxed))).for_each(|host| host.store(0, Relaxed));
    }
    sanitizer!(__sanitizer_install_malloc_and_free_hooks(allocated, freeing));
}

fn is_on_heap(address: usize) -> bool {
    let (mut frame, mut thread, mut system_id) = (0, 0, 0);
    // SAFETY: the routine writes at most one frame, and the two numbers.
    unsafe { sanitizer!(__tsan_get_alloc_stack(address, &mut frame, 1, &mut thread, &mut system_id)) != 0 }
}

/// For `fork`.
pub fn lock() -> impl Sized {
    (BLOCKS.lock(), MUTED.lock(), stacks::lock())
}

pub fn allocate(shape: Shape, caller: HostAddr) -> Result<usize> {
    let block = Block::new(shape, caller, None, None)?;
    Ok(unpoisoned(BLOCKS.lock()).hold(block))
}

/// The result may be in use: the table lets only one mapping of those bytes exist at a time.
pub fn allocate_for(device: usize, host: HostRange, shape: Shape, caller: HostAddr) -> Result<usize> {
    stacks::note_thread();
    let purpose = Purpose { device, host, stack: stacks::at(host.begin.0) };
    let is_watched = purpose.stack.is_some() || is_on_heap(host.begin.0) || objects::at(host.begin.0).is_some();
    let new = |tokens| Block::new(shape, caller, Some(purpose), tokens);
    let blocks = &mut *unpoisoned(BLOCKS.lock());
    let known = blocks.live().find(|(_, it)| it.purpose == Some(purpose) && it.shape == shape);
    let block = match known.map(|(slot, block)| (slot, Arc::clone(block))) {
        Some((_, block)) if construct::request(host).is_none_or(|it| block.sharing.suits(&it)) => block,
        Some((slot, block)) => Arc::clone(blocks.kept[slot].insert(new(block.tokens.clone())?)),
        None if is_watched && shape.len <= MOST_KEPT_BYTES => blocks.keep(host, new(Some(Arc::default()))?),
        None => new(None)?,
    };
    Ok(blocks.hold(block))
}

pub fn release(start: usize) {
    let held = &mut unpoisoned(BLOCKS.lock()).held;
    match held.get_mut(&start) {
        Some((_, holders @ 2..)) => *holders -= 1,
        _ => drop(held.remove(&start)),
    }
}

/// The block that is handed out and holds `address`.
pub fn at(address: usize) -> Option<Arc<Block>> {
    let blocks = unpoisoned(BLOCKS.lock());
    let (_, (block, _)) = blocks.held.range(..=address).next_back()?;
    (address < block.start + block.shape.len).then(|| Arc::clone(block))
}

/// The tokens of other mappings that have a part of `bytes`: those of other devices, and of other sections.
pub fn rivals(own: Purpose, bytes: HostRange) -> Vec<Arc<Tokens>> {
    let is_rival =
        |it: Purpose| it != own && it.stack == own.stack && it.host.begin < bytes.end && bytes.begin < it.host.end;
    let blocks = unpoisoned(BLOCKS.lock());
    blocks.live().filter(|(_, it)| it.purpose.is_some_and(is_rival)).filter_map(|(_, it)| it.tokens.clone()).collect()
}

impl Blocks {
    /// The kept blocks whose host storage has not been freed, with their slots.
    fn live(&self) -> impl Iterator<Item = (usize, &Arc<Block>)> {
        let slots = self.kept.iter().enumerate().filter(|&(slot, _)| HOSTS[slot].load(Relaxed) != 0);
        slots.filter_map(|(slot, block)| Some((slot, block.as_ref()?)))
    }

    fn hold(&mut self, block: Arc<Block>) -> usize {
        let start = block.start;
        self.held.entry(start).or_insert((block, 0)).1 += 1;
        start
    }

    fn keep(&mut self, host: HostRange, block: Arc<Block>) -> Arc<Block> {
        let slot = self.oldest;
        self.oldest = (slot + 1) % MOST_KEPT;
        self.kept_bytes += block.shape.len;
        for index in (slot..MOST_KEPT).chain(0..slot) {
            self.kept_bytes -= self.kept[index].take().map_or(0, |old| old.shape.len);
            if self.kept_bytes <= MOST_KEPT_BYTES {
                break;
            }
        }
        HOSTS[slot].store(host.begin.0, Relaxed);
        Arc::clone(self.kept[slot].insert(block))
    }
}
