//! Finds the calling thread's bindings.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;

use crate::bindings::Bindings;

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl ferry_idle_bindings",
    ".hidden ferry_idle_bindings",
    ".balign 8",
    "ferry_idle_bindings: .zero 8",
    ".popsection",
);

/// This thread's bindings while they are not in use, or null. The reference must not leave the thread.
///
/// `thread_local!` would call `__tls_get_addr` in every construct. A TLS descriptor costs a third of that, and unlike
/// static TLS it cannot make `dlopen` fail.
#[inline(always)]
fn idle() -> &'static Cell<*mut Bindings> {
    let cell: *const Cell<*mut Bindings>;
    // SAFETY: this is the ABI's sequence for the address of a thread's variable, which lives as long as the thread.
    unsafe {
        std::arch::asm!(
            "lea rax, [rip + ferry_idle_bindings@tlsdesc]",
            "call [rax + ferry_idle_bindings@tlscall]",
            "add rax, fs:[0]",
            out("rax") cell,
            // Before version 2.40, glibc does not keep vector registers when it allocates the variable.
            clobber_abi("C"),
        );
        &*cell
    }
}

/// A kernel or an observer may call back in, and then finds the bindings taken and gets others.
#[inline(always)]
pub fn with_bindings<T>(body: impl FnOnce(&mut Bindings) -> T) -> T {
    let idle = idle();
    let mut bindings = idle.replace(std::ptr::null_mut());
    if bindings.is_null() {
        bindings = new_bindings();
    }
    // SAFETY: the pointer is a leaked box, and taking it out of the cell made it ours alone.
    let result = body(unsafe { &mut *bindings });
    let other = idle.replace(bindings);
    if !other.is_null() {
        drop_bindings(other);
    }
    result
}

/// Also has the thread's idle bindings dropped when the thread ends.
#[cold]
fn new_bindings() -> *mut Bindings {
    extern "C" fn at_thread_exit(_: *mut c_void) {
        drop_bindings(idle().replace(std::ptr::null_mut()));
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
fn drop_bindings(bindings: *mut Bindings) {
    if !bindings.is_null() {
        // SAFETY: the pointer came from `new_bindings`, and is no longer in the cell.
        drop(unsafe { Box::from_raw(bindings) });
    }
}
