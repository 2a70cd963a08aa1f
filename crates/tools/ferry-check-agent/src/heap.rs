//! The blocks of the program's heap.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_check_wire::Span;

use crate::platform::memory::is_in_file;
use crate::platform::spin::SpinLock;
use crate::platform::thread::Thread;
use crate::platform::unwind;

/// Blocks of these lengths get pages of their own. Longer ones have few pages to share.
const ISOLATED_LENGTHS: Range<usize> = 32..1 << 20;
/// Below this length that is wasteful, so only some do at a time.
const SMALL: usize = 32 << 10;
const MOST_SMALL_ISOLATED: usize = 2048;
const SMALLEST_ARRAY: usize = 256;

/// A block, its length, and the calls that have allocated it.
static ORIGINS: [[AtomicUsize; 2 + unwind::CALLERS]; 8192] = [const { [const { AtomicUsize::new(0) }; _] }; _];
static ORIGIN_COUNT: AtomicUsize = AtomicUsize::new(0);
static OWN_CODE: OnceLock<[Span; 2]> = OnceLock::new();
static SMALL_ISOLATED: AtomicUsize = AtomicUsize::new(0);

/// The C library gives each thread's arena a region of this size, so threads seldom meet at a lock.
const REGION: usize = 64 << 20;

#[derive(Clone, Copy)]
pub struct Allocation {
    len: usize,
    /// Whether the engine must hear of its end.
    was_mapped: bool,
    /// Whether it is one of [`SMALL_ISOLATED`].
    is_counted: bool,
}

/// Its holder may fault, so the engine never takes this lock.
struct Shard(SpinLock, UnsafeCell<BTreeMap<usize, Allocation>>);

// SAFETY: the table is used only under the lock.
unsafe impl Sync for Shard {}

static SHARDS: [Shard; 16] = [const { Shard(SpinLock::new(), UnsafeCell::new(BTreeMap::new())) }; _];

impl Shard {
    fn of(address: usize) -> &'static Self {
        &SHARDS[address / REGION % SHARDS.len()]
    }

    fn with<T>(&self, body: impl FnOnce(&mut BTreeMap<usize, Allocation>) -> T) -> T {
        // SAFETY: the lock is held, here or since the start of a fork whose other handlers allocate.
        let locked = || body(unsafe { &mut *self.1.get() });
        if Thread::current().is_forking.get() { locked() } else { self.0.hold(locked) }
    }
}

pub extern "C" fn before_fork() {
    SHARDS.iter().for_each(|shard| shard.0.acquire());
    Thread::current().is_forking.set(true);
}

pub extern "C" fn after_fork() {
    Thread::current().is_forking.set(false);
    SHARDS.iter().for_each(|shard| shard.0.release());
}

/// What a section lies in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// The block that it starts in, or else the one that it ends in.
    Heap(Span),
    /// An executable or a library.
    Static,
    Other,
}

/// `visit` gets the block's entry.
pub fn block_holding(address: usize, visit: impl Fn(&mut Allocation)) -> Option<Span> {
    SHARDS.iter().find_map(|shard| {
        shard.with(|table| {
            let (&begin, allocation) = table.range_mut(..=address).next_back()?;
            let block = Some(Span::new(begin, allocation.len)).filter(|it| it.holds(address) || begin == address)?;
            visit(allocation);
            Some(block)
        })
    })
}

/// The end of a block that is found here will be told to the engine.
pub fn note_mapped(section: Span) -> Storage {
    let holding = |address| block_holding(address, |allocation| allocation.was_mapped = true);
    match holding(section.begin).or_else(|| holding(section.end.checked_sub(1)?)) {
        Some(block) => Storage::Heap(block),
        None if is_in_file(section.begin, "") => Storage::Static,
        None => Storage::Other,
    }
}

/// From now on, blocks that this code allocates are isolated.
pub fn isolate_blocks_of(code: [Span; 2]) {
    OWN_CODE.get_or_init(|| code);
}

fn is_own_code(caller: usize) -> bool {
    OWN_CODE.get().is_some_and(|code| code.iter().any(|code| code.holds(caller)))
        && !Thread::current().is_in_runtime.get()
}

pub fn should_isolate(len: usize, caller: usize) -> bool {
    is_own_code(caller)
        && ISOLATED_LENGTHS.contains(&len)
        && (len >= SMALL || SMALL_ISOLATED.load(Relaxed) < MOST_SMALL_ISOLATED)
}

/// Remembers where the program has allocated a block, if it is among the first that could hold an array.
pub fn record_origin(block: usize, len: usize, caller: usize) {
    if block == 0 || len < SMALLEST_ARRAY || !is_own_code(caller) || ORIGIN_COUNT.load(Relaxed) >= ORIGINS.len() {
        return;
    }
    let Some(entry) = ORIGINS.get(ORIGIN_COUNT.fetch_add(1, Relaxed)) else { return };
    let stack = unwind::callers_from(caller);
    entry.iter().zip([block, len].into_iter().chain(stack)).for_each(|(word, value)| word.store(value, Relaxed));
}

/// The call stack that has last allocated `address`. It takes no lock.
pub fn origin(address: usize) -> Option<Vec<usize>> {
    let entries =
        ORIGINS.iter().take(ORIGIN_COUNT.load(Relaxed)).map(|entry| entry.each_ref().map(|it| it.load(Relaxed)));
    let [_, _, stack @ ..] = entries.rev().find(|&[block, len, ..]| Span::new(block, len).holds(address))?;
    Some(stack.into_iter().take_while(|&code| code != 0).collect())
}

/// Returns `block`.
pub fn record_allocation(block: usize, len: usize, is_isolated: bool) -> usize {
    if block != 0 && !Thread::current().is_in_runtime.get() {
        let is_counted = is_isolated && len < SMALL;
        if is_counted {
            SMALL_ISOLATED.fetch_add(1, Relaxed);
        }
        Shard::of(block).with(|table| table.insert(block, Allocation { len, was_mapped: false, is_counted }));
    }
    block
}

/// Returns the block's length, and whether the engine must hear of its end.
pub fn record_free(block: usize) -> Option<(usize, bool)> {
    let allocation = Shard::of(block).with(|table| table.remove(&block))?;
    if allocation.is_counted {
        SMALL_ISOLATED.fetch_sub(1, Relaxed);
    }
    Some((allocation.len, allocation.was_mapped))
}
