//! `parallel`.

use core::ffi::{c_int, c_void};

use crate::imports::{__kmpc_fork_call, __kmpc_push_num_threads, Location, free, malloc};

/// Flang gathers the shared variables in one block, and leaves the block out if there are none.
type Body = unsafe extern "C" fn(global_thread: &c_int, team_thread: &c_int, shared: *mut c_void);

#[unsafe(no_mangle)]
unsafe extern "C" fn __kmpc_parallel_60(
    location: Location,
    thread: c_int,
    condition: c_int,
    threads: c_int,
    _binding_already_pushed: c_int,
    body: Body,
    _gpu_wrapper: *const c_void,
    blocks: *const *mut c_void,
    block_count: usize,
    _strict: c_int,
) {
    let threads = if condition == 0 { 1 } else { threads };
    // SAFETY: the compiler has outlined the body to be run by a team, with the one argument that is passed.
    unsafe {
        if threads > 0 {
            __kmpc_push_num_threads(location, thread, threads);
        }
        let shared = if block_count == 0 { core::ptr::null_mut() } else { *blocks };
        __kmpc_fork_call(location, 1, body as *const c_void, shared);
    }
}

/// Since Flang 23, a variable that a team's threads may share lies here and not on the stack, which a GPU keeps private.
#[unsafe(no_mangle)]
extern "C" fn __kmpc_alloc_shared(bytes: usize) -> *mut c_void {
    // SAFETY: `malloc` has no preconditions.
    unsafe { malloc(bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __kmpc_free_shared(block: *mut c_void, _bytes: usize) {
    // SAFETY: the block came from `__kmpc_alloc_shared`, and its variable's scope has ended.
    unsafe { free(block) }
}

/// Only the GPU's wrapper of a body asks for these, and no team here runs that.
#[unsafe(no_mangle)]
extern "C" fn __kmpc_get_shared_variables(blocks: &mut *const *mut c_void) {
    *blocks = core::ptr::null();
}
