//! Reductions, in place of those that clang's code calls.
//!
//! In `teams distribute parallel do`, Flang has each thread add its result straight to the original variable. Clang's
//! would keep only the threads of one team apart, so here all take turns under the lock that the compiler provides.
//! The barrier that ends the construct is a call of its own.

use core::ffi::{c_int, c_void};

use crate::imports::{__kmpc_critical, __kmpc_end_critical, Location, Lock};

/// Tells the caller to add its own result to the original, and then to end the reduction.
const COMBINE: c_int = 1;

macro_rules! reduction {
    ($begin:ident, $end:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $begin(
            location: Location,
            thread: c_int,
            _count: c_int,
            _size: usize,
            _results: *mut c_void,
            _combiner: *const c_void,
            lock: Lock,
        ) -> c_int {
            // SAFETY: the compiler's own arguments.
            unsafe { __kmpc_critical(location, thread, lock) };
            COMBINE
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $end(location: Location, thread: c_int, lock: Lock) {
            // SAFETY: the reduction took the lock on this thread.
            unsafe { __kmpc_end_critical(location, thread, lock) }
        }
    };
}

reduction!(__kmpc_reduce, __kmpc_end_reduce);
reduction!(__kmpc_reduce_nowait, __kmpc_end_reduce_nowait);
