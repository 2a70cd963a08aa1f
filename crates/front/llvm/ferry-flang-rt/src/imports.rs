//! What the archive calls of libomp's interface and of the C library.

use core::ffi::{c_char, c_int, c_void};

/// A source position, which is only passed on.
pub type Location = *const c_void;
/// The storage of a critical section's lock.
pub type Lock = *mut [c_int; 8];

pub const RTLD_LAZY: c_int = 1;

unsafe extern "C" {
    pub fn __kmpc_global_thread_num(location: Location) -> c_int;
    pub fn __kmpc_push_num_threads(location: Location, thread: c_int, threads: c_int);
    pub fn __kmpc_fork_call(location: Location, count: c_int, body: *const c_void, ...);
    pub fn __kmpc_barrier(location: Location, thread: c_int);
    pub fn __kmpc_critical(location: Location, thread: c_int, lock: Lock);
    pub fn __kmpc_end_critical(location: Location, thread: c_int, lock: Lock);
    pub fn __kmpc_for_static_init_8u(
        location: Location,
        thread: c_int,
        schedule: c_int,
        has_last: &mut c_int,
        lower: &mut u64,
        upper: &mut u64,
        stride: &mut i64,
        step: i64,
        chunk: i64,
    );

    pub fn malloc(bytes: usize) -> *mut c_void;
    pub fn free(block: *mut c_void);
    pub fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    pub fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}
