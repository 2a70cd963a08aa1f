//! Runs the `_async` routines as libomp tasks, so that they are ordered with the program's own.

use std::ffi::c_int;

use ferry_libomp::{Dependence, Task, here};

type Job = Box<dyn FnOnce() + Send>;

/// The `depend` objects that a routine was given.
pub struct Dependences(Vec<Dependence>);

impl Dependences {
    /// # Safety
    /// `objects` must hold `count` initialised `omp_depend_t`.
    pub unsafe fn of_objects(count: c_int, objects: *const *const Dependence) -> Self {
        let count = if objects.is_null() { 0 } else { count.max(0) as usize };
        // SAFETY: the caller's promise. The record before an object's first holds the number of its records.
        let records = |index| unsafe {
            let first = *objects.add(index);
            std::slice::from_raw_parts(first, (*first.sub(1)).address)
        };
        Self((0..count).flat_map(records).copied().collect())
    }
}

/// Runs `job` once its dependences are met. Without libomp there can be none, and it runs at once.
pub fn defer(mut dependences: Dependences, job: impl FnOnce() + Send + 'static) {
    unsafe extern "C" fn run(_: c_int, task: *mut Task) -> c_int {
        // SAFETY: `defer` left a job in the task's shared block, and libomp runs a task once.
        unsafe { (*task).shared.cast::<Job>().read()() };
        0
    }
    let (Some(thread), Some(allocate), Some(submit)) = (
        ferry_libomp::__kmpc_global_thread_num(),
        ferry_libomp::__kmpc_omp_target_task_alloc(),
        ferry_libomp::__kmpc_omp_task_with_deps(),
    ) else {
        return job();
    };
    let records = &mut dependences.0;
    // SAFETY: these are the calls that a compiler makes for a target task. libomp copies the records.
    unsafe {
        let thread = thread(here());
        let task = allocate(here(), thread, 0, size_of::<Task>(), size_of::<Job>(), run, -1);
        (*task).shared.cast::<Job>().write(Box::new(crate::caller::remembered(job)));
        submit(here(), thread, task, records.len() as c_int, records.as_mut_ptr(), 0, std::ptr::null_mut());
    }
}

/// Waits for the tasks that `count` dependences name.
///
/// # Safety
/// `records` must hold that many.
pub unsafe fn wait_for(count: c_int, records: *mut Dependence) {
    if let (1.., Some(thread), Some(wait)) =
        (count, ferry_libomp::__kmpc_global_thread_num(), ferry_libomp::__kmpc_omp_wait_deps())
    {
        // SAFETY: the caller's promise.
        unsafe { wait(here(), thread(here()), count, records, 0, std::ptr::null_mut()) };
    }
}
