//! `task`, `taskloop` and what waits for them, inside a region.

use std::ffi::c_int;

use ferry_libomp::{Dependence as Record, Loc, Task as Compiled, TaskEntry};
use ferry_teams::{Event, Task, Thread};

use crate::block::{Block, dependences, records};
use crate::libomp;
use crate::loops::Index;
use crate::parallel::zero;

crate::entries! {
    __kmpc_omp_task_alloc, __kmpc_omp_target_task_alloc => __kmpc_omp_task_alloc, __kmpc_omp_task,
    __kmpc_omp_task_with_deps, __kmpc_omp_task_begin_if0, __kmpc_omp_task_complete_if0, __kmpc_omp_taskwait,
    __kmpc_omp_wait_deps, __kmpc_omp_taskwait_deps_51 => __kmpc_omp_wait_deps, __kmpc_omp_taskyield,
    __kmpc_omp_reg_task_with_affinity => zero, __kmpc_taskgroup, __kmpc_task_allow_completion_event, omp_fulfill_event,
    __kmpc_taskloop, __kmpc_taskloop_5,
}

pub extern "C" fn __kmpc_omp_task_alloc(
    _: Loc,
    _: c_int,
    flags: c_int,
    len: usize,
    shared_len: usize,
    entry: TaskEntry,
) -> *mut Compiled {
    Block::new(flags, len, shared_len, entry).lend()
}

/// The engine's task for `block`, which may have been made early for a `detach` clause.
fn task_of(thread: &Thread<'_>, block: &Block) -> Task {
    // SAFETY: the block is live, and only its creator knows of it yet.
    unsafe { (*Block::header(block.compiled())).task.take() }.unwrap_or_else(|| thread.new_task(block.is_final()))
}

fn spawn(thread: &Thread<'_>, block: Block, records: &[Record]) {
    let task = task_of(thread, &block);
    let body = move |is_wanted: bool| {
        if is_wanted {
            block.run(0);
        }
        block.finish(0);
    };
    thread.spawn(task, dependences(records), Box::new(body));
}

unsafe extern "C" fn __kmpc_omp_task(at: Loc, _: c_int, task: *mut Compiled) -> c_int {
    // SAFETY: the task is one of `__kmpc_omp_task_alloc`. One that is running belongs to the calling thread.
    unsafe {
        if (*Block::header(task)).is_running {
            (*Block::header(task)).has_more_parts = true;
            return 0;
        }
        __kmpc_omp_task_with_deps(at, 0, task, 0, std::ptr::null())
    }
}

unsafe extern "C" fn __kmpc_omp_task_with_deps(
    _: Loc,
    _: c_int,
    task: *mut Compiled,
    count: c_int,
    list: *const Record,
) -> c_int {
    // SAFETY: compiled code hands back a task that it has filled, and passes `count` records.
    let (block, records) = unsafe { (Block::reclaim(task), records(count, list)) };
    Thread::with(|thread| spawn(thread, block, records));
    0
}

unsafe extern "C" fn __kmpc_omp_task_begin_if0(_: Loc, _: c_int, task: *mut Compiled) {
    // SAFETY: the task is one of `__kmpc_omp_task_alloc`, and is lent out again for compiled code to run it.
    unsafe {
        let block = Block::reclaim(task);
        Thread::with(|thread| thread.begin_undeferred(&task_of(thread, &block)));
        (*Block::header(block.lend())).is_running = true;
    }
}

unsafe extern "C" fn __kmpc_omp_task_complete_if0(_: Loc, _: c_int, task: *mut Compiled) {
    // SAFETY: compiled code is done with the task.
    let block = unsafe { Block::reclaim(task) };
    block.run_remaining_parts(0);
    block.finish(0);
    Thread::with(|thread| thread.end_undeferred());
}

extern "C" fn __kmpc_omp_taskwait() -> c_int {
    Thread::with(|thread| thread.taskwait());
    0
}

pub unsafe extern "C" fn __kmpc_omp_wait_deps(_: Loc, _: c_int, count: c_int, list: *const Record) {
    // SAFETY: compiled code passes `count` records.
    let records = unsafe { records(count, list) };
    Thread::with(|thread| thread.await_dependences(dependences(records)));
}

extern "C" fn __kmpc_omp_taskyield() -> c_int {
    Thread::with(|thread| thread.taskyield());
    0
}

extern "C" fn __kmpc_taskgroup() {
    Thread::with(|thread| thread.begin_taskgroup());
}

/// Set in the handles of ferry's events. libomp's are aligned addresses.
pub const OWN_EVENT: usize = 1;

unsafe extern "C" fn __kmpc_task_allow_completion_event(_: Loc, _: c_int, task: *mut Compiled) -> usize {
    // SAFETY: the task is one of `__kmpc_omp_task_alloc` that has not been submitted, and is lent out again.
    let event = unsafe {
        let block = Block::reclaim(task);
        let own = Thread::with(|thread| task_of(thread, &block));
        (*Block::header(block.lend())).task.insert(own).detach()
    };
    Box::into_raw(Box::new(event)).expose_provenance() | OWN_EVENT
}

pub unsafe extern "C" fn omp_fulfill_event(handle: usize) {
    // SAFETY: a program fulfils each event once, and the bit tells whose it is.
    unsafe {
        match handle & OWN_EVENT {
            0 => libomp!(omp_fulfill_event(handle)),
            _ => Box::from_raw(std::ptr::with_exposed_provenance_mut::<Event>(handle - OWN_EVENT)).fulfil(),
        }
    }
}

/// Constructs the private variables of a copy, and tells it whether it has the loop's last iteration.
type Duplicate = unsafe extern "C" fn(copy: *mut Compiled, pattern: *mut Compiled, is_last: c_int);

const BY_GRAINSIZE: c_int = 1;
const BY_NUM_TASKS: c_int = 2;
const TASKS_PER_THREAD: u64 = 10;

#[allow(clippy::too_many_arguments, reason = "libomp's signature")]
unsafe extern "C" fn __kmpc_taskloop(
    at: Loc,
    _: c_int,
    task: *mut Compiled,
    condition: c_int,
    lower: *mut u64,
    upper: *mut u64,
    step: i64,
    nogroup: c_int,
    clause: c_int,
    value: u64,
    duplicate: Option<Duplicate>,
) {
    // SAFETY: the same arguments, without the `strict` modifier.
    unsafe { __kmpc_taskloop_5(at, 0, task, condition, lower, upper, step, nogroup, clause, value, 0, duplicate) }
}

/// `lower` and `upper` point into the task, which is the pattern for those that run.
#[allow(clippy::too_many_arguments, reason = "libomp's signature")]
unsafe extern "C" fn __kmpc_taskloop_5(
    at: Loc,
    _: c_int,
    task: *mut Compiled,
    condition: c_int,
    lower: *mut u64,
    upper: *mut u64,
    step: i64,
    nogroup: c_int,
    clause: c_int,
    value: u64,
    strict: c_int,
    duplicate: Option<Duplicate>,
) {
    // SAFETY: compiled code hands back a task that it has filled, bounds included.
    let (pattern, iterations) = unsafe { (Block::reclaim(task), (*lower as i64).through(*upper as i64, step)) };
    let (count, value) = (iterations.count, value.max(1));
    let tasks = match clause {
        BY_GRAINSIZE if strict != 0 => count.div_ceil(value),
        BY_GRAINSIZE => (count / value).max(1),
        BY_NUM_TASKS => value,
        _ => Thread::with(|thread| TASKS_PER_THREAD * u64::from(thread.team_size())),
    }
    .min(count);
    if nogroup == 0 {
        __kmpc_taskgroup();
    }
    let mut start = 0;
    for index in 0..tasks {
        let even = count / tasks + u64::from(index < count % tasks);
        let end = count.min(start + if clause == BY_GRAINSIZE && strict != 0 { value } else { even });
        let copy = pattern.duplicate();
        // SAFETY: the bounds lie at the same offsets in the copy, which is filled before it runs.
        unsafe {
            let in_copy = |field: *mut u64| copy.compiled().byte_offset(field.byte_offset_from(task)).cast::<u64>();
            (*in_copy(lower), *in_copy(upper)) = (iterations.value(start), iterations.value(end - 1));
            duplicate.inspect(|duplicate| duplicate(copy.compiled(), task, (end == count).into()));
            if condition == 0 {
                let copy = copy.lend();
                __kmpc_omp_task_begin_if0(at, 0, copy);
                (*Block::header(copy)).has_more_parts = true;
                __kmpc_omp_task_complete_if0(at, 0, copy);
            } else {
                Thread::with(|thread| spawn(thread, copy, &[]));
            }
        }
        start = end;
    }
    pattern.finish(0);
    if nogroup == 0 {
        crate::task_reductions::__kmpc_end_taskgroup();
    }
}
