//! `parallel` inside a region: libomp supplies the threads, and each gets a context before it runs the body.

use std::ffi::{c_int, c_void};

use ferry_libomp::{Loc, Microtask};

use super::{Context, Initial, ParallelClauses, global_thread, libomp, replacements, with_context};
use crate::call;

pub fn replacement(name: &[u8], image_has_tasks: bool) -> Option<usize> {
    if image_has_tasks && name == b"__kmpc_fork_call" {
        return Some(fork_call_with_tasks as *const () as usize);
    }
    replacements! { name;
        b"__kmpc_global_thread_num" => global_thread_num,
        b"__kmpc_fork_call" => fork_call,
        b"__kmpc_fork_call_if" => fork_call_if,
        b"__kmpc_serialized_parallel" => serialized_parallel,
        b"__kmpc_push_num_threads" => push_num_threads,
        b"__kmpc_push_proc_bind" => push_proc_bind,
    }
}

/// Defines the entry for `fn(location, count, microtask, ...)`, which hands its variable part to `$body` as a
/// [`Frame`]. Rust cannot define a variadic function.
macro_rules! variadic_entry {
    ($name:ident => $body:path) => {
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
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
pub(super) use variadic_entry;

/// The stack as [`variadic_entry`] leaves it.
#[repr(C)]
pub struct Frame {
    registers: [u64; 3],
    return_address: u64,
    stack: [u64; 0],
}

/// An outlined body with its captured variables.
pub struct Outlined<'a> {
    microtask: Microtask,
    first: [u64; 4],
    rest: &'a [u64],
}

impl Outlined<'_> {
    /// # Safety
    /// `frame` must hold `count` arguments, and outlive the result.
    pub unsafe fn new(microtask: Microtask, count: c_int, frame: *const Frame) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b, c] = (*frame).registers;
            let stack = (&raw const (*frame).stack).cast::<u64>();
            let stack = std::slice::from_raw_parts(stack, (count as usize).saturating_sub(3));
            Self {
                microtask,
                first: [a, b, c, stack.first().copied().unwrap_or(0)],
                rest: stack.get(1..).unwrap_or(&[]),
            }
        }
    }

    /// # Safety
    /// The calling thread must be where the compiler expects this body to run.
    pub unsafe fn run(&self, global_thread: &c_int, team_thread: &c_int) {
        let word = |number: &c_int| std::ptr::from_ref(number).expose_provenance() as u64;
        let [a, b, c, d] = self.first;
        // SAFETY: a microtask takes two pointers and then its captured variables.
        unsafe { call::split(self.microtask, [word(global_thread), word(team_thread), a, b, c, d], self.rest) }
    }
}

/// Runs `body` on each thread of a new libomp team.
///
/// # Safety
/// `body` is shared between those threads.
pub unsafe fn on_threads<F: Fn(&c_int, &c_int)>(location: Loc, clauses: ParallelClauses, body: F) {
    extern "C" fn microtask<F: Fn(&c_int, &c_int)>(global_thread: &c_int, team_thread: &c_int, body: &F) {
        body(global_thread, team_thread);
    }
    if clauses.num_threads == 1 {
        let thread = global_thread();
        // SAFETY: these are the calls that a compiler makes for `if(0)`, which cost far less than a fork.
        unsafe {
            libomp!(__kmpc_serialized_parallel(location, thread));
            body(&thread, &0);
            return libomp!(__kmpc_end_serialized_parallel(location, thread));
        }
    }
    let binding = Some(clauses.proc_bind).filter(|&it| it != 0).or_else(|| Initial::get().binding_by_level.inherited());
    // SAFETY: the microtask takes the one argument that is passed, which outlives the fork.
    unsafe {
        if clauses.num_threads > 0 {
            libomp!(__kmpc_push_num_threads(location, global_thread(), clauses.num_threads));
        }
        if let Some(binding) = binding {
            libomp!(__kmpc_push_proc_bind(location, global_thread(), binding));
        }
        libomp!(__kmpc_fork_call(location, 1, microtask::<F> as Microtask, &raw const body));
    }
}

/// Compiled code asks for this before any other call that acts on its team.
extern "C" fn global_thread_num(_: Loc) -> c_int {
    with_context(|_| global_thread())
}

extern "C" fn push_num_threads(_: Loc, _: c_int, num_threads: c_int) {
    with_context(|context| context.parallel_clauses.update(|clauses| ParallelClauses { num_threads, ..clauses }));
}

extern "C" fn push_proc_bind(_: Loc, _: c_int, proc_bind: c_int) {
    with_context(|context| context.parallel_clauses.update(|clauses| ParallelClauses { proc_bind, ..clauses }));
}

/// Gives a thread that has just entered a parallel region the number of threads that is listed for its level.
#[inline]
fn set_listed_threads() {
    if let Some(threads) = Initial::get().threads_by_level.listed() {
        libomp!(omp_set_num_threads(threads));
    }
}

unsafe extern "C" fn serialized_parallel(location: Loc, thread: c_int) {
    with_context(|context| context.parallel_clauses.take());
    // SAFETY: the image's own call, passed on.
    unsafe { libomp!(__kmpc_serialized_parallel(location, thread)) };
    set_listed_threads();
}

variadic_entry!(fork_call => fork_frame::<false>);
variadic_entry!(fork_call_with_tasks => fork_frame::<true>);

unsafe extern "C" fn fork_frame<const TASKS: bool>(
    location: Loc,
    count: c_int,
    microtask: Microtask,
    frame: *const Frame,
) {
    // SAFETY: the compiler passed `count` arguments for this microtask.
    unsafe { fork(location, &Outlined::new(microtask, count, frame), TASKS) }
}

unsafe extern "C" fn fork_call_if(
    location: Loc,
    _: c_int,
    microtask: Microtask,
    condition: c_int,
    shared: *mut c_void,
) {
    if condition == 0 {
        push_num_threads(location, 0, 1);
    }
    let body = Outlined { microtask, first: [shared.expose_provenance() as u64, 0, 0, 0], rest: &[] };
    // SAFETY: in this form the captured variables are in one block.
    unsafe { fork(location, &body, true) }
}

unsafe fn fork(location: Loc, body: &Outlined<'_>, tasks: bool) {
    with_context(|context| {
        let (team, width, clauses) = (context.team.get(), context.width, context.parallel_clauses.take());
        let num_threads = match (clauses.num_threads, width) {
            (wanted, 0) => wanted,
            (_, 1) => 1,
            (..=0, width) => libomp!(omp_get_max_threads()).min(team.max_threads).min(width),
            (wanted, width) => wanted.min(width),
        };
        // The threads share what is left of the limit for forks of their own.
        let width = if width == 0 { 0 } else { (width / num_threads).max(1) };
        // SAFETY: the compiler outlined the body to be run by a team.
        unsafe {
            on_threads(location, ParallelClauses { num_threads, ..clauses }, |global_thread, team_thread| {
                Context { width, ..Context::new(team, true) }.scope(|| {
                    set_listed_threads();
                    body.run(global_thread, team_thread);
                    if tasks {
                        // Left to libomp's own barrier, tasks would run after their thread has lost its context.
                        libomp!(__kmpc_barrier(location, *global_thread));
                    }
                });
            });
        }
    });
}
