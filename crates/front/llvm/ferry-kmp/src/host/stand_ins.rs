//! Tasks of libomp's own, through which it orders and waits for the target tasks that ferry runs.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use ferry_libomp::{Dependence as Record, Task as Compiled, here};
use ferry_sys::sanitizer::{Clock, seeks_races};
use ferry_teams::Held;

use super::observer::Body;
use crate::block::{DETACHABLE, HAS_DESTRUCTORS, TIED};
use crate::libomp;
use crate::routines::libomp_thread;

/// A task of libomp's that runs `body` as its destructor, which unlike its routine a cancelled task has run too.
fn new_host_task(flags: c_int, body: Body) -> *mut Compiled {
    extern "C" fn nothing(_: c_int, _: *mut Compiled) -> c_int {
        0
    }
    let (thread, len, shared_len) = (libomp_thread(), size_of::<Compiled>(), size_of::<Body>());
    // SAFETY: these are the call and the stores that a compiler makes for a task with destructors.
    unsafe {
        let task = libomp!(__kmpc_omp_task_alloc(here(), thread, flags | HAS_DESTRUCTORS, len, shared_len, nothing));
        (*task).shared.cast::<Body>().write(body);
        (*task).destructors = Some(run_body);
        task
    }
}

pub unsafe extern "C" fn run_body(_: c_int, task: *mut Compiled) -> c_int {
    // SAFETY: a body has been left in the task's shared block, and libomp calls this once.
    unsafe { (*task).shared.cast::<Body>().read()() };
    0
}

/// # Safety
/// `task` must be a new one of libomp's, from this thread.
pub unsafe fn give_to_libomp(task: *mut Compiled, records: &[Record]) {
    // libomp edits the list.
    let (mut list, count, none) = (records.to_vec(), records.len() as c_int, std::ptr::null_mut());
    // SAFETY: libomp is done with the list when it returns.
    unsafe { libomp!(__kmpc_omp_task_with_deps(here(), libomp_thread(), task, count, list.as_mut_ptr(), 0, none)) };
}

/// The stand-in that waits. A task without dependences starts at once all the same.
pub fn submit_with_waiter(records: &[Record], body: Body) {
    let ended = Arc::new((OnceLock::new(), seeks_races().then(Clock::default)));
    let end = Arc::clone(&ended);
    let mut held = Some(Held::new(Box::new(move || {
        body();
        end.1.iter().for_each(Clock::release);
        _ = end.0.set(());
    })));
    held.take_if(|_| records.is_empty()).into_iter().for_each(Held::release);
    let wait = move || {
        held.into_iter().for_each(Held::release);
        ended.0.wait();
        ended.1.iter().for_each(Clock::acquire);
    };
    // SAFETY: the task is new.
    unsafe { give_to_libomp(new_host_task(TIED, Box::new(wait)), records) };
}

/// A detached task of libomp's. It is untied, since libomp queues the end of every such task on the team's first thread,
/// and a waiting thread may take a tied one only if it is its own. Two threads' ends would then block each other.
pub struct StandIn {
    task: *mut Compiled,
    event: usize,
    /// Only under ThreadSanitizer: Archer cannot bear the event of a task that it has not heard of yet.
    submitted: Option<Arc<OnceLock<()>>>,
}

impl StandIn {
    pub fn new() -> Self {
        let task = new_host_task(DETACHABLE, Box::new(|| {}));
        // SAFETY: this is the call that a compiler makes for a task with a `detach` clause.
        let event = unsafe { libomp!(__kmpc_task_allow_completion_event(here(), libomp_thread(), task)) };
        Self { task, event, submitted: seeks_races().then(Arc::default) }
    }

    pub fn completed_by(&self, body: Body) -> Body {
        let (event, submitted) = (self.event, self.submitted.clone());
        Box::new(move || {
            body();
            submitted.inspect(|submitted| _ = submitted.wait());
            // SAFETY: the event lives until it is fulfilled, which any thread may do.
            unsafe { libomp!(omp_fulfill_event(event)) }
        })
    }

    /// `held` is released once the dependences are met.
    pub fn submit(self, records: &[Record], held: Option<Held>) {
        // SAFETY: the task is new, and its shared block holds a body.
        unsafe {
            if let Some(held) = held {
                *(*self.task).shared.cast::<Body>() = Box::new(|| held.release());
            }
            give_to_libomp(self.task, records);
        }
        self.submitted.inspect(|submitted| _ = submitted.set(()));
    }
}
