//! Where the program has called into this library. The stack is read on demand, so that exports need not keep it.

use std::cell::Cell;

use ferry_model::{HostAddr, HostRange};
use ferry_sys::stack;

thread_local! {
    /// The caller of the `_async` routine whose task this thread is running.
    static DEFERRED: Cell<HostAddr> = const { Cell::new(HostAddr::NULL) };
}

/// The return address of the innermost export on this thread's stack. It takes about a microsecond.
pub fn caller() -> HostAddr {
    unsafe extern "C" {
        /// The linker puts these at the start of the library and at the end of its code.
        static __ehdr_start: u8;
        static _etext: u8;
    }
    let library = HostRange { begin: HostAddr::of(&raw const __ehdr_start), end: HostAddr::of(&raw const _etext) };
    let mut found = DEFERRED.get();
    if found.is_null() {
        stack::walk(&mut |frame| {
            found = HostAddr(frame.resume_address().0);
            !library.holds(found)
        });
    }
    found
}

/// Makes `job`, wherever it runs later, count as called from here, if anybody is `listening`.
pub fn remembered(listening: bool, job: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let caller = if listening { caller() } else { HostAddr::NULL };
    move || {
        let outer = DEFERRED.replace(caller);
        job();
        DEFERRED.set(outer);
    }
}
