//! Stands in front of the program's allocator, to know the extent of each block and when it is freed.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use ferry_check_wire::Span;

use crate::platform::memory::{address_of, is_in_file, pointer};
use crate::platform::spin::SpinLock;

/// The C library gives each thread's arena a region of this size, so threads seldom meet at a lock.
const REGION: usize = 64 << 20;

#[derive(Clone, Copy)]
pub struct Allocation {
    len: usize,
    /// Whether the engine must hear of its end.
    was_mapped: bool,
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
        // SAFETY: the lock is held.
        self.0.hold(|| body(unsafe { &mut *self.1.get() }))
    }
}

pub extern "C" fn before_fork() {
    SHARDS.iter().for_each(|shard| shard.0.acquire());
}

pub extern "C" fn after_fork() {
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

fn record_allocation(block: *mut c_void, len: usize) -> *mut c_void {
    if !block.is_null() {
        Shard::of(address_of(block))
            .with(|table| table.insert(address_of(block), Allocation { len, was_mapped: false }));
    }
    block
}

fn record_free(block: *mut c_void) -> Option<usize> {
    let allocation = Shard::of(address_of(block)).with(|table| table.remove(&address_of(block)))?;
    if allocation.was_mapped {
        crate::freeing(Span::new(address_of(block), allocation.len));
    }
    Some(allocation.len)
}

/// The definition that ours hides. Old C libraries allocate while they look, and cope with a failure.
pub fn next(name: &CStr, cache: &AtomicUsize) -> Option<*const ()> {
    static LOOKING: AtomicBool = AtomicBool::new(false);
    if cache.load(Relaxed) == 0 && (name != c"calloc" || !LOOKING.swap(true, Relaxed)) {
        // SAFETY: the name is a C string.
        cache.store(address_of(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }), Relaxed);
    }
    Some(pointer::<()>(cache.load(Relaxed)).cast_const()).filter(|function| !function.is_null())
}

/// The hidden definition of a function, as an `Option`.
macro_rules! hidden {
    ($name:literal: fn($($parameter:ty),*) $(-> $result:ty)?) => {{
        static CACHE: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        $crate::heap::next($name, &CACHE)
            .map(|it| std::mem::transmute::<*const (), unsafe extern "C" fn($($parameter),*) $(-> $result)?>(it))
    }};
}
pub(crate) use hidden;

/// Defines functions that return a new block of `$len` bytes.
macro_rules! allocators {
    ($($symbol:literal $name:ident($($parameter:ident),*) => $len:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: usize),*) -> *mut c_void {
            // SAFETY: the program's own call.
            let block = unsafe {
                hidden!($symbol: fn($(allocators!(@word $parameter)),*) -> *mut c_void).map(|it| it($($parameter),*))
            };
            record_allocation(block.unwrap_or_default(), $len)
        }
    )*};
    (@word $parameter:ident) => { usize };
}

allocators! {
    c"malloc" malloc(len) => len;
    c"calloc" calloc(count, size) => count.wrapping_mul(size);
    c"aligned_alloc" aligned_alloc(align, len) => len;
    c"memalign" memalign(align, len) => len;
    c"valloc" valloc(len) => len;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(block: *mut *mut c_void, align: usize, len: usize) -> c_int {
    // SAFETY: the program's own call.
    unsafe {
        let function = hidden!(c"posix_memalign": fn(*mut *mut c_void, usize, usize) -> c_int);
        let status = function.map_or(libc::ENOMEM, |function| function(block, align, len));
        if status == 0 {
            record_allocation(*block, len);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(block: *mut c_void, len: usize) -> *mut c_void {
    let old_len = record_free(block);
    // SAFETY: the program's own call.
    let new = unsafe { hidden!(c"realloc": fn(*mut c_void, usize) -> *mut c_void).map(|it| it(block, len)) }
        .unwrap_or_default();
    if let Some(old_len) = old_len.filter(|_| new.is_null() && len != 0) {
        record_allocation(block, old_len);
    }
    record_allocation(new, len)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: *mut c_void) {
    if !block.is_null() {
        record_free(block);
        // SAFETY: the program's own call.
        unsafe { hidden!(c"free": fn(*mut c_void)).map(|it| it(block)) };
    }
}
