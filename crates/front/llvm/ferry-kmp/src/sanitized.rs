//! The routines that a region leaves to libomp, as they are served under ThreadSanitizer.
//!
//! Locks order only the threads of one team, whatever libomp or its tool would announce. And libomp hands memory out again
//! without the sanitizer's knowledge, so that two owners of one block would seem to race. Each of its blocks therefore
//! gets a twin from `malloc`, which the program uses, while libomp's own counts against the allocator's traits.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use ferry_sys::sanitizer::{Clock, ignoring_order};
use ferry_sys::unpoisoned;
use ferry_teams::races::{acquired_lock, releasing_lock};

use crate::libomp;
use crate::routines::{libomp_thread, or_default};

crate::entries! {
    omp_set_lock, omp_unset_lock, omp_test_lock, omp_set_nest_lock, omp_unset_nest_lock, omp_test_nest_lock,
    omp_alloc, omp_aligned_alloc, omp_calloc, omp_aligned_calloc, omp_realloc, omp_free,
    __kmpc_alloc, __kmpc_aligned_alloc, __kmpc_free, __kmpc_flush,
}

/// Two flushes order their threads if an atomic value has passed between them. That cannot be seen, so it is assumed.
extern "C" fn __kmpc_flush() {
    static FLUSHES: Clock = Clock::new();
    FLUSHES.release();
    ferry_teams::Thread::with(|thread| thread.flush());
    FLUSHES.acquire();
}

macro_rules! locks {
    ($($set:ident, $test:ident, $unset:ident;)*) => {$(
        unsafe extern "C" fn $set(lock: usize) {
            // SAFETY: the program's own call.
            ignoring_order(|| unsafe { libomp!($set(lock)) });
            acquired_lock(lock);
        }

        unsafe extern "C" fn $test(lock: usize) -> c_int {
            // SAFETY: the program's own call.
            let depth = ignoring_order(|| unsafe { libomp!($test(lock)) });
            if depth != 0 {
                acquired_lock(lock);
            }
            depth
        }

        unsafe extern "C" fn $unset(lock: usize) {
            releasing_lock(lock);
            // SAFETY: the program's own call.
            ignoring_order(|| unsafe { libomp!($unset(lock)) });
        }
    )*};
}

locks! {
    omp_set_lock, omp_test_lock, omp_unset_lock;
    omp_set_nest_lock, omp_test_nest_lock, omp_unset_nest_lock;
}

#[derive(Clone, Copy)]
struct Original {
    block: usize,
    len: usize,
    allocator: usize,
}

static BY_TWIN: Mutex<BTreeMap<usize, Original>> = Mutex::new(BTreeMap::new());

/// A block that libomp has aligned further than this, and than was asked for, is taken to be so by chance.
const MOST_ALIGNMENT: usize = 64 << 10;

unsafe extern "C" fn omp_aligned_alloc(align: usize, len: usize, allocator: usize) -> usize {
    let (allocator, mut twin) = (or_default(allocator), std::ptr::null_mut());
    // SAFETY: the first call is the program's own, and the others only allocate and free.
    unsafe {
        let block = libomp!(omp_aligned_alloc(align, len, allocator));
        let align = align.max(1 << (block | MOST_ALIGNMENT).trailing_zeros()).max(size_of::<usize>());
        if block == 0 || libc::posix_memalign(&mut twin, align, len) != 0 {
            return block;
        }
        unpoisoned(BY_TWIN.lock()).insert(twin.addr(), Original { block, len, allocator });
    }
    twin.expose_provenance()
}

unsafe extern "C" fn omp_free(block: usize, allocator: usize) {
    let original = unpoisoned(BY_TWIN.lock()).remove(&block);
    // SAFETY: the program is done with the block, which is a twin or else libomp's own.
    unsafe {
        libomp!(__kmpc_free(libomp_thread(), original.map_or(block, |it| it.block), allocator));
        original.inspect(|_| libc::free(std::ptr::with_exposed_provenance_mut(block)));
    }
}

unsafe extern "C" fn omp_aligned_calloc(align: usize, count: usize, len: usize, allocator: usize) -> usize {
    let Some(len) = count.checked_mul(len) else { return 0 };
    // SAFETY: a block that is not null has this many bytes.
    unsafe {
        let block = omp_aligned_alloc(align, len, allocator);
        if block != 0 {
            std::ptr::with_exposed_provenance_mut::<u8>(block).write_bytes(0, len);
        }
        block
    }
}

unsafe extern "C" fn omp_realloc(old: usize, len: usize, allocator: usize, freer: usize) -> usize {
    let original = unpoisoned(BY_TWIN.lock()).get(&old).copied();
    // SAFETY: the program's own call; a twin has its original's length, and the new block has `len` bytes.
    unsafe {
        let Some(original) = original else {
            return if old == 0 { omp_alloc(len, allocator) } else { libomp!(omp_realloc(old, len, allocator, freer)) };
        };
        let new = omp_alloc(len, if allocator == 0 { original.allocator } else { allocator });
        if new != 0 {
            let source = std::ptr::with_exposed_provenance::<u8>(old);
            source.copy_to_nonoverlapping(std::ptr::with_exposed_provenance_mut(new), len.min(original.len));
        }
        if new != 0 || len == 0 {
            omp_free(old, freer);
        }
        new
    }
}

macro_rules! other_forms {
    ($($name:ident($($parameter:tt: $type:ty),*) $(-> $result:ty)? = $call:expr;)*) => {$(
        unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? {
            // SAFETY: the program's own call, in its general form.
            unsafe { $call }
        }
    )*};
}

other_forms! {
    omp_alloc(len: usize, allocator: usize) -> usize = omp_aligned_alloc(1, len, allocator);
    omp_calloc(count: usize, len: usize, allocator: usize) -> usize = omp_aligned_calloc(1, count, len, allocator);
    __kmpc_alloc(_: c_int, len: usize, allocator: usize) -> usize = omp_alloc(len, allocator);
    __kmpc_aligned_alloc(_: c_int, align: usize, len: usize, allocator: usize) -> usize =
        omp_aligned_alloc(align, len, allocator);
    __kmpc_free(_: c_int, block: usize, allocator: usize) = omp_free(block, allocator);
}
