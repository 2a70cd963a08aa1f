//! `teams`, `parallel`, and what the threads of a team synchronise with.

use std::ffi::{c_int, c_void};

use ferry_libomp::{Loc, Microtask};
use ferry_sys::call;
use ferry_sys::sanitizer::seeks_races;
use ferry_teams::{Cancel, Lock, ParallelClauses, ProcBind, Site, TeamsClauses, Thread};

crate::entries! {
    __kmpc_global_thread_num => zero, __kmpc_push_num_teams, __kmpc_push_num_teams_51, __kmpc_fork_teams,
    __kmpc_push_num_threads, __kmpc_push_num_threads_strict, __kmpc_push_num_threads_list,
    __kmpc_push_num_threads_list_strict, __kmpc_push_proc_bind, __kmpc_fork_call, __kmpc_fork_call_if,
    __kmpc_serialized_parallel, __kmpc_end_serialized_parallel, __kmpc_set_thread_limit => zero,
    __kmpc_flush, __kmpc_barrier, __kmpc_cancel_barrier => __kmpc_barrier, __kmpc_cancel, __kmpc_cancellationpoint,
    __kmpc_single, __kmpc_end_single => zero, __kmpc_copyprivate, __kmpc_master, __kmpc_end_master => zero,
    __kmpc_masked, __kmpc_end_masked => zero, __kmpc_scope => zero, __kmpc_end_scope => zero,
    __kmpc_critical, __kmpc_critical_with_hint => __kmpc_critical, __kmpc_end_critical,
    __kmpc_reduce, __kmpc_reduce_nowait => __kmpc_reduce, __kmpc_end_reduce, __kmpc_end_reduce_nowait => __kmpc_end_reduce,
}

/// For the calls that need nothing done, whatever their arguments.
pub extern "C" fn zero() -> c_int {
    0
}

/// Defines the entry for `fn(location, count, microtask, ...)`, which hands its variable part to `$body` as a
/// [`Frame`]. Rust cannot define a variadic function.
macro_rules! variadic_entry {
    ($name:ident => $body:path) => {
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push r9",
                "push r8",
                "push rcx",
                ".cfi_adjust_cfa_offset 24",
                "mov rcx, rsp",
                "call {body}",
                "add rsp, 24",
                ".cfi_adjust_cfa_offset -24",
                "ret",
                ".cfi_endproc",
                body = sym $body,
            )
        }
    };
}

variadic_entry!(__kmpc_fork_teams => fork_teams);
variadic_entry!(fork_host_teams => host_teams);
variadic_entry!(__kmpc_fork_call => fork::<true>);
variadic_entry!(fork_call_without_tasks => fork::<false>);

/// The stack as [`variadic_entry`] leaves it.
#[repr(C)]
struct Frame {
    registers: [u64; 3],
    return_address: u64,
    stack: [u64; 0],
}

/// An outlined body with its captured variables.
struct Outlined<'a> {
    microtask: Microtask,
    first: [u64; 4],
    rest: &'a [u64],
}

// SAFETY: the compiler has outlined the body to be run by several threads at once.
unsafe impl Sync for Outlined<'_> {}

impl Outlined<'_> {
    /// # Safety
    /// `frame` must hold the `count` arguments of `microtask`, and outlive the result.
    #[inline(always)]
    unsafe fn new(microtask: Microtask, count: c_int, frame: *const Frame) -> Self {
        // SAFETY: the arguments after the first three lie above the return address.
        let ([a, b, c], stack) = unsafe {
            let stack = (&raw const (*frame).stack).cast::<u64>();
            ((*frame).registers, std::slice::from_raw_parts(stack, (count as usize).saturating_sub(3)))
        };
        Self { microtask, first: [a, b, c, stack.first().copied().unwrap_or(0)], rest: stack.get(1..).unwrap_or(&[]) }
    }

    #[inline(always)]
    fn run(&self, thread: &Thread<'_>) {
        self.run_as([0, thread.number() as c_int]);
    }

    /// `numbers` are the thread's in the process and in its team.
    #[inline(always)]
    fn run_as(&self, numbers: [c_int; 2]) {
        let [global, own] = numbers.each_ref().map(|number| std::ptr::from_ref(number).expose_provenance() as u64);
        let [a, b, c, d] = self.first;
        // SAFETY: a microtask takes pointers to two thread numbers, and then the variables that `new` was given.
        unsafe { call::split(self.microtask, [global, own, a, b, c, d], self.rest) }
    }

    #[inline(always)]
    fn fork(&self, may_have_tasks: bool) {
        Thread::with(|thread| {
            let clauses = ParallelClauses { may_have_tasks, ..thread.parallel_clauses.take() };
            thread.parallel(Site(self.microtask.addr()), clauses, &|thread| self.run(thread));
        });
    }
}

/// A count that is not positive is no clause.
fn count(value: c_int) -> u32 {
    value.max(0) as u32
}

extern "C" fn __kmpc_push_num_teams(_: Loc, _: c_int, teams: c_int, limit: c_int) {
    Thread::with(|thread| {
        thread.teams_clauses.set(TeamsClauses { num_teams: count(teams), thread_limit: count(limit) })
    });
}

extern "C" fn __kmpc_push_num_teams_51(location: Loc, _: c_int, least: c_int, most: c_int, limit: c_int) {
    __kmpc_push_num_teams(location, 0, least.max(most), limit);
}

unsafe extern "C" fn fork_teams(_: Loc, count: c_int, microtask: Microtask, frame: *const Frame) {
    // SAFETY: the compiler has passed `count` arguments for this microtask.
    let body = unsafe { Outlined::new(microtask, count, frame) };
    Thread::with(|thread| thread.teams(Site(microtask.addr()), thread.teams_clauses.take(), &|team| body.run(team)));
}

/// A `teams` construct outside any region stays libomp's, but each team waits for its target tasks.
unsafe extern "C" fn host_teams(location: Loc, count: c_int, microtask: Microtask, frame: *const Frame) {
    extern "C" fn team(global: &c_int, own: &c_int, body: &Outlined<'_>) {
        crate::host::as_host_team(|| body.run_as([*global, *own]));
    }
    // SAFETY: the compiler has passed `count` arguments for its microtask. `team` takes the one that outlives the fork.
    unsafe {
        let body = Outlined::new(microtask, count, frame);
        crate::libomp!(__kmpc_fork_teams(location, 1, team as Microtask, &raw const body));
    }
}

fn push_threads(threads: c_int, strict: bool) {
    Thread::with(|thread| {
        thread.parallel_clauses.update(|it| ParallelClauses { num_threads: count(threads), strict, ..it })
    });
}

extern "C" fn __kmpc_push_num_threads(_: Loc, _: c_int, threads: c_int) {
    push_threads(threads, false);
}

extern "C" fn __kmpc_push_num_threads_strict(_: Loc, _: c_int, threads: c_int) {
    push_threads(threads, true);
}

extern "C" fn __kmpc_push_num_threads_list(_: Loc, _: c_int, _len: u32, first: &c_int) {
    push_threads(*first, false);
}

extern "C" fn __kmpc_push_num_threads_list_strict(_: Loc, _: c_int, _len: u32, first: &c_int) {
    push_threads(*first, true);
}

/// The policies in the order of `omp_proc_bind_t`, from its value 2 on.
pub const POLICIES: [ProcBind; 3] = [ProcBind::Primary, ProcBind::Close, ProcBind::Spread];

extern "C" fn __kmpc_push_proc_bind(_: Loc, _: c_int, policy: c_int) {
    let proc_bind = POLICIES.get((policy as usize).wrapping_sub(2)).copied();
    Thread::with(|thread| thread.parallel_clauses.update(|clauses| ParallelClauses { proc_bind, ..clauses }));
}

unsafe extern "C" fn fork<const TASKS: bool>(_: Loc, count: c_int, microtask: Microtask, frame: *const Frame) {
    // SAFETY: the compiler has passed `count` arguments for this microtask.
    unsafe { Outlined::new(microtask, count, frame) }.fork(TASKS);
}

/// In this form the captured variables are in one block.
unsafe extern "C" fn __kmpc_fork_call_if(
    _: Loc,
    _: c_int,
    microtask: Microtask,
    condition: c_int,
    shared: *mut c_void,
) {
    if condition == 0 {
        push_threads(1, false);
    }
    Outlined { microtask, first: [shared.expose_provenance() as u64, 0, 0, 0], rest: &[] }.fork(true);
}

unsafe extern "C" fn __kmpc_serialized_parallel() {
    Thread::with(|thread| {
        thread.parallel_clauses.take();
        // SAFETY: the compiler pairs this call with the next one.
        unsafe { thread.begin_serialized() }
    });
}

unsafe extern "C" fn __kmpc_end_serialized_parallel() {
    // SAFETY: the compiler pairs this call with the one above.
    unsafe { Thread::end_serialized() }
}

extern "C" fn __kmpc_barrier() -> c_int {
    Thread::with(|thread| thread.barrier().into())
}

extern "C" fn __kmpc_flush() {
    Thread::with(|thread| thread.flush());
}

fn construct(kind: c_int) -> Cancel {
    match kind {
        1 => Cancel::Parallel,
        4 => Cancel::Taskgroup,
        _ => Cancel::Worksharing,
    }
}

extern "C" fn __kmpc_cancel(_: Loc, _: c_int, kind: c_int) -> c_int {
    Thread::with(|thread| thread.cancel(construct(kind)).into())
}

extern "C" fn __kmpc_cancellationpoint(_: Loc, _: c_int, kind: c_int) -> c_int {
    Thread::with(|thread| thread.is_cancelled(construct(kind)).into())
}

extern "C" fn __kmpc_single() -> c_int {
    Thread::with(|thread| thread.single().into())
}

type Copy = unsafe extern "C" fn(to: usize, from: usize);

unsafe extern "C" fn __kmpc_copyprivate(_: Loc, _: c_int, _len: usize, own: usize, copy: Copy, is_source: c_int) {
    // SAFETY: both lists are the compiler's for this construct, and the source's thread waits meanwhile.
    Thread::with(|thread| thread.broadcast((is_source != 0).then_some(own), |source| unsafe { copy(own, source) }));
}

extern "C" fn __kmpc_master(location: Loc, _: c_int) -> c_int {
    __kmpc_masked(location, 0, 0)
}

extern "C" fn __kmpc_masked(_: Loc, _: c_int, filter: c_int) -> c_int {
    Thread::with(|thread| (thread.number() as c_int == filter).into())
}

/// The 32 bytes that a compiler sets aside for each name of `critical`. Host code shares them with libomp, which keeps
/// to the first word.
#[repr(C)]
struct CriticalName {
    libomp: std::cell::UnsafeCell<[u32; 7]>,
    lock: Lock,
}

extern "C" fn __kmpc_critical(_: Loc, _: c_int, name: &CriticalName) {
    name.lock.acquire();
    if seeks_races() {
        ferry_teams::races::acquired_lock(std::ptr::from_ref(name).addr());
    }
}

extern "C" fn __kmpc_end_critical(_: Loc, _: c_int, name: &CriticalName) {
    if seeks_races() {
        ferry_teams::races::releasing_lock(std::ptr::from_ref(name).addr());
    }
    name.lock.release();
}

/// The barrier that ends a construct is a call of its own, so the two kinds of reduction are the same here.
extern "C" fn __kmpc_reduce() -> c_int {
    /// Tells compiled code to add its own result to the original, and then to end the reduction.
    const COMBINE: c_int = 1;
    Thread::with(|thread| thread.begin_reduction());
    COMBINE
}

extern "C" fn __kmpc_end_reduce() {
    Thread::with(|thread| thread.end_reduction());
}
