//! A team that fits the stack of the thread that launches it must fit that of every thread that helps.

use std::cell::Cell;

use ferry_sys::sanitizer::Sanitizer;
use ferry_sys::stack::{self, Stack};

use crate::config::Config;

/// What a worker has at the least.
const LEAST: usize = 8 << 20;
/// Under a limit on addresses, a worker without a core gets no more than this part of them.
const CROWDED_PART: usize = 256;

thread_local! {
    /// The size of the stack that this thread is on, or zero until it is needed.
    static SIZE: Cell<usize> = const { Cell::new(0) };
    /// A larger one, with its size, that it keeps for the next time.
    static SPARE: Cell<Option<(usize, Stack)>> = const { Cell::new(None) };
}

pub fn of_worker(has_core: bool) -> usize {
    let most = if has_core { usize::MAX } else { ferry_sys::limits::addresses() / CROWDED_PART };
    Config::get().stack_size.min(most.max(LEAST))
}

/// For a worker that starts. It counts as having the usual size.
pub fn note_worker() {
    SIZE.set(Config::get().stack_size);
}

#[inline]
fn size() -> usize {
    #[cold]
    fn find() -> usize {
        // SAFETY: neither call has preconditions.
        let is_main = unsafe { libc::gettid() == libc::getpid() };
        // Asking for the main thread's would open a file, and the workers' size is made to cover it.
        SIZE.set(if is_main { Config::get().stack_size } else { stack::of_thread().len().max(1) });
        SIZE.get()
    }
    if let size @ 1.. = SIZE.get() { size } else { find() }
}

/// What the work that the calling thread shares out may count on.
#[inline]
pub fn promised() -> usize {
    size().max(Config::get().stack_size)
}

/// Runs `body` on a stack of at least `needed` bytes, if one can be had.
#[inline]
pub fn with_room(needed: usize, body: &mut dyn FnMut()) {
    if size() >= needed { body() } else { on_spare(needed, body) }
}

fn on_spare(needed: usize, body: &mut dyn FnMut()) {
    // No sanitizer can follow a change of stacks.
    let kept = SPARE.try_with(Cell::take).ok().filter(|_| Sanitizer::active().is_none());
    let spare =
        kept.and_then(|kept| kept.filter(|it| it.0 >= needed).or_else(|| Some((needed, Stack::new(needed).ok()?))));
    let Some((size, mut stack)) = spare else { return body() };
    let own = SIZE.replace(size);
    stack.run(body);
    SIZE.set(own);
    SPARE.set(Some((size, stack)));
}
