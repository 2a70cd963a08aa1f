//! A fiber of ThreadSanitizer's, with a stack of its own: locals of two fibers at one address would look like a race.

use std::ffi::CString;

use ferry_sys::sanitizer;
use ferry_sys::sanitizer::stacks::LiveStack;
use ferry_sys::sanitizer::{FiberHandle, ignoring_order};
use ferry_sys::stack::Stack;

use crate::config::Config;

/// `__tsan_switch_to_fiber_no_sync`.
const UNORDERED: u32 = 1;

pub struct Fiber {
    handle: FiberHandle,
    /// It must go before the stack, whose address the next may get.
    _live: LiveStack,
    stack: Stack,
}

// SAFETY: the sanitizer lets any thread run a fiber that no other is running, and `run` needs the only reference.
unsafe impl Send for Fiber {}

impl Fiber {
    /// It is ordered after nothing.
    pub fn new() -> Self {
        let stack = Stack::new(Config::get().stack_size).unwrap_or_else(|error| {
            eprintln!("ferry: error: cannot make a stack for a team, a thread or a task: {error}");
            eprintln!("  help: ask for fewer threads or a smaller OMP_STACKSIZE, or raise vm.max_map_count");
            std::process::abort()
        });
        Self {
            handle: ignoring_order(|| sanitizer!(__tsan_create_fiber(0))),
            _live: LiveStack::new(stack.extent()),
            stack,
        }
    }

    /// The switches order nothing.
    pub fn run(&mut self, name: &str, body: &mut dyn FnMut()) {
        let (outer, name) = (sanitizer!(__tsan_get_current_fiber()), CString::new(name).unwrap_or_default());
        // SAFETY: both fibers are live and no other thread runs them, and the sanitizer copies the name.
        unsafe {
            sanitizer!(__tsan_set_fiber_name(self.handle, name.as_ptr()));
            sanitizer!(__tsan_switch_to_fiber(self.handle, UNORDERED));
            self.stack.run(body);
            sanitizer!(__tsan_switch_to_fiber(outer, UNORDERED));
        }
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: the fiber is this value's own, and is not running.
        unsafe { sanitizer!(__tsan_destroy_fiber(self.handle)) };
    }
}
