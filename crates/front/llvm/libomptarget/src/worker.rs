//! What one thread needs to run constructs without allocating: a list of items, and a lane to each device.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;

use ferry_abi::Items;

use crate::routes::Routes;

#[derive(Default)]
pub struct Worker {
    pub items: Items,
    pub routes: Routes,
}

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl ferry_idle_worker",
    ".hidden ferry_idle_worker",
    ".balign 8",
    "ferry_idle_worker: .zero 8",
    ".popsection",
);

/// This thread's worker while it is not in use, or null. The reference must not leave the thread.
///
/// `thread_local!` would call `__tls_get_addr` in every construct. A TLS descriptor costs a third of that, and unlike
/// static TLS it cannot make `dlopen` fail.
#[inline(always)]
fn idle() -> &'static Cell<*mut Worker> {
    let cell: *const Cell<*mut Worker>;
    // SAFETY: this is the ABI's sequence for the address of a thread's variable, which lives as long as the thread.
    unsafe {
        std::arch::asm!(
            "lea rax, [rip + ferry_idle_worker@tlsdesc]",
            "call [rax + ferry_idle_worker@tlscall]",
            "add rax, fs:[0]",
            out("rax") cell,
            // Before version 2.40, glibc does not keep vector registers when it allocates the variable.
            clobber_abi("C"),
        );
        &*cell
    }
}

/// A kernel or an observer may call back in, and then finds the worker taken and gets another.
#[inline(always)]
pub fn with_worker<T>(body: impl FnOnce(&mut Worker) -> T) -> T {
    let idle = idle();
    let mut worker = idle.replace(std::ptr::null_mut());
    if worker.is_null() {
        worker = new_worker();
    }
    // SAFETY: the pointer is a leaked box, and taking it out of the cell made it ours alone.
    let result = body(unsafe { &mut *worker });
    let other = idle.replace(worker);
    if !other.is_null() {
        drop_worker(other);
    }
    result
}

/// Also has the thread's idle worker dropped when the thread ends.
#[cold]
fn new_worker() -> *mut Worker {
    extern "C" fn at_thread_exit(_: *mut c_void) {
        drop_worker(idle().replace(std::ptr::null_mut()));
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    // SAFETY: the key is used only if it was made, and its value only has to be other than null.
    unsafe {
        let mut key = 0;
        let key = KEY.get_or_init(|| (libc::pthread_key_create(&mut key, Some(at_thread_exit)) == 0).then_some(key));
        key.inspect(|&key| _ = libc::pthread_setspecific(key, std::ptr::dangling()));
    }
    Box::into_raw(Box::default())
}

#[cold]
fn drop_worker(worker: *mut Worker) {
    if !worker.is_null() {
        // SAFETY: the pointer came from `new_worker`, and is no longer in the cell.
        drop(unsafe { Box::from_raw(worker) });
    }
}
