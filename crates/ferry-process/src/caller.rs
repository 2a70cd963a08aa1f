//! Where the program has called into this library. The stack is read on demand, so that exports need not keep it.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use ferry_model::{HostAddr, HostRange};
use ferry_sys::objects;
use ferry_sys::stack::{self, Caller};

thread_local! {
    /// The caller of the `_async` routine whose task this thread is running.
    static DEFERRED: Cell<HostAddr> = const { Cell::new(HostAddr::NULL) };
    /// The stack of the thread that made the task that this one is running. It has no destructor.
    static MADE_BY: Cell<Option<ManuallyDrop<Vec<Caller>>>> = const { Cell::new(None) };
}

/// A deeper stack is cut off.
const MAX_CALLERS: usize = 128;

fn library() -> HostRange {
    let code = objects::own_code();
    HostRange { begin: HostAddr(code.start), end: HostAddr(code.end) }
}

/// The return address of the innermost export on this thread's stack. It takes about a microsecond.
pub fn caller() -> HostAddr {
    let (mut found, made_by) = (DEFERRED.get(), MADE_BY.take());
    if let Some(first) = made_by.as_ref().and_then(|stack| stack.first()) {
        found = HostAddr(first.return_address);
    }
    MADE_BY.set(made_by);
    if found.is_null() {
        stack::walk(&mut |frame| {
            found = HostAddr(frame.resume_address().0);
            !library().holds(found)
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

/// Fills `callers` with the program's calls that have led to the running construct, innermost first.
pub fn callers(callers: &mut Vec<Caller>) {
    callers.clear();
    let made_by = MADE_BY.take();
    match &made_by {
        Some(stack) => callers.extend_from_slice(stack),
        None => stack::callers(callers, MAX_CALLERS),
    }
    MADE_BY.set(made_by);
    let own = callers.iter().take_while(|it| library().holds(HostAddr(it.return_address))).count();
    callers.drain(..own);
}

/// Gives a `nowait` construct the [`callers`] of the place that defers it.
pub fn with_callers(task: Box<dyn FnOnce() + Send>) -> Box<dyn FnOnce() + Send> {
    let mut stack = Vec::new();
    callers(&mut stack);
    Box::new(move || {
        let outer = MADE_BY.replace(Some(ManuallyDrop::new(stack)));
        task();
        drop(MADE_BY.replace(outer).map(ManuallyDrop::into_inner));
    })
}
