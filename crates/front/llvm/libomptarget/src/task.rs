//! Runs the `_async` routines as target tasks, so that they are ordered with the program's own.

use std::ffi::c_int;

use ferry_libomp::Dependence;

/// The `depend` objects that a routine was given.
pub struct Dependences(Vec<Dependence>);

impl Dependences {
    /// # Safety
    /// `objects` must hold `count` initialised `omp_depend_t`.
    pub unsafe fn of_objects(count: c_int, objects: *const *const Dependence) -> Self {
        let count = if objects.is_null() { 0 } else { count.max(0) as usize };
        // SAFETY: each object is initialised, and the record before its first holds the number of its records.
        let records = |index| unsafe {
            let first = *objects.add(index);
            std::slice::from_raw_parts(first, (*first.sub(1)).address)
        };
        Self((0..count).flat_map(records).copied().collect())
    }
}

/// Runs `job` once its dependences are met.
pub fn defer(mut dependences: Dependences, job: impl FnOnce() + Send + 'static) {
    ferry_kmp::defer(
        &mut dependences.0,
        crate::caller::remembered(crate::process::runtime().observers().is_listening(), job),
    );
}

/// Waits for the tasks that `count` dependences name.
///
/// # Safety
/// `records` must hold that many.
pub unsafe fn wait_for(count: c_int, records: *mut Dependence) {
    if count > 0 {
        // SAFETY: the list holds `count` records, and is the calling construct's own.
        ferry_kmp::await_dependences(unsafe { std::slice::from_raw_parts_mut(records, count as usize) });
    }
}
