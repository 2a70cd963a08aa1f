//! Which kernels the copies at a mapping's start and end race with, whatever order the constructs happen to run in.
//!
//! OpenMP makes such a copy one atomic step with the change of the count. A construct that maps the data for itself is
//! therefore ordered after it. A kernel that relies on a data construct's copy is not, and needs `depend` or a wait.

#![forbid(unsafe_code)]

use std::sync::Mutex;

use ferry_model::{ConstructKind, HostRange};
use ferry_sys::sanitizer::Clock;
use ferry_sys::unpoisoned;

use crate::construct::Request;

/// What a block has served so far.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Past {
    #[default]
    Unused,
    /// Only kernels that copy nothing in. Any copy into the block races with those that it does not follow.
    Blank,
    /// Only constructs without `nowait`.
    Synchronous,
    Deferred,
}

#[derive(Default)]
struct State {
    past: Past,
    /// The thread that has made the latest mapping, and whether a data construct has.
    creator: usize,
    is_entered: bool,
    /// Whether the program has taken counts in a way that lets any of several constructs be the last to leave.
    is_shared: bool,
    /// Whether a `nowait` kernel would copy the data back by itself, if it were the last to leave.
    has_deferred_copy_back: bool,
    is_closed: bool,
}

/// How the mappings in one block have been used.
#[derive(Default)]
pub struct Sharing {
    state: Mutex<State>,
    /// Released after a copy at the start, and at the end, that was shown to the sanitizer.
    opened: Clock,
    closed: Clock,
}

impl Request {
    fn brings_data(&self) -> bool {
        self.kind == ConstructKind::Enter || !self.to.is_empty()
    }

    fn returns_data(&self) -> bool {
        self.kind == ConstructKind::Enter || !self.to.is_empty() && !self.from.is_empty()
    }

    fn is_deferred_upload(&self) -> bool {
        self.kind == ConstructKind::Enter && self.nowait && !self.to.is_empty()
    }
}

impl Sharing {
    /// Whether a new mapping should get this block, and with it the accesses of the earlier ones.
    pub fn suits(&self, request: &Request) -> bool {
        let state = unpoisoned(self.state.lock());
        match state.is_closed {
            true => !request.returns_data(),
            // Its copy can be shown only in a block that no other thread's kernels may have used rightly.
            false => !(request.is_deferred_upload() && state.past == Past::Synchronous),
        }
    }

    /// A construct has made the mapping, or taken a count on it. `write` shows the sanitizer a copy to the device.
    pub fn enter(&self, request: &Request, is_new: bool, write: impl Fn(HostRange)) {
        let state = &mut *unpoisoned(self.state.lock());
        let (is_foreign, is_enter) = (state.creator != request.thread, request.kind == ConstructKind::Enter);
        if request.brings_data() {
            self.opened.acquire();
        }
        if request.returns_data() {
            self.closed.acquire();
        }
        // A kernel that has come first has kept the copy from happening, which is the same fault.
        if request.is_deferred_upload() && state.past <= Past::Blank {
            request.to.iter().copied().for_each(write);
            self.opened.release();
        }
        if is_new {
            state.is_shared |= state.past != Past::Unused && (is_foreign || request.nowait);
            (state.creator, state.is_entered) = (request.thread, is_enter);
            (state.has_deferred_copy_back, state.is_closed) = (false, false);
        } else {
            state.is_shared |= is_enter || is_foreign && !request.nowait && request.brings_data();
            state.has_deferred_copy_back |= request.nowait && request.returns_data();
        }
        state.past = match state.past {
            Past::Unused | Past::Blank if !request.brings_data() => Past::Blank,
            past if past > Past::Blank && !is_new => past,
            past => past.max(if request.nowait { Past::Deferred } else { Past::Synchronous }),
        };
    }

    /// A data construct gives up its count. If that is the only one, every kernel must have been waited for, and `read`
    /// shows the sanitizer the copy to the host. Unless it `is_last`, a kernel is keeping that copy from happening.
    pub fn exit(&self, is_last: bool, read: impl FnOnce()) {
        let state = &mut *unpoisoned(self.state.lock());
        if state.is_entered && !state.is_shared && (is_last || !state.has_deferred_copy_back) {
            read();
            self.closed.release();
            state.is_closed = true;
        }
    }
}
