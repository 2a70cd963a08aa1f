//! Runs the tasks of `nowait` constructs and `_async` routines on ferry's workers, in place of libomp's hidden helpers.
//!
//! Each thread orders the target tasks that it makes by itself, and waits for them where the program does. libomp is told
//! of a task only where it has to know, by a *stand-in*: a detached task of its own that completes with the real one.
//!
//! | The task is made | Ordered by | Stand-in |
//! |---|---|---|
//! | Outside parallel regions | ferry | None |
//! | In a parallel region, whose closing barrier is no call | ferry | Without dependences |
//! | Beside host tasks that may be unfinished | libomp | With the task's dependences |
//! | In a task that a lone thread runs at once | ferry | One for all that outlast that task, made when it has ended |
//! | In any other explicit task | libomp | An ordinary task that waits, since a barrier misses a detached one whose parent has ended |

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Once, OnceLock};

use ferry_libomp::{Dependence as Record, Loc, Task as Compiled, here};
use ferry_sys::sanitizer::seeks_races;
use ferry_teams::{Held, Mark, TargetTasks, Thread};

use super::observer::{self, Body};
use super::stand_ins::{StandIn, give_to_libomp, run_body, submit_with_waiter};
use super::{Hook, Registers, redirect};
use crate::block::{Block, dependences, records};
use crate::routines::libomp_thread;
use crate::{libomp, parallel, tasks};

pub static HAS_TOOL: OnceLock<fn() -> bool> = OnceLock::new();
/// Whether the program has begun to load a library since its code was last redirected.
static HAS_LOADED: AtomicBool = AtomicBool::new(false);

/// Is given each task on the thread that makes it, so that a tool can note where that was.
pub static TASK_WRAPPER: OnceLock<fn(Body) -> Body> = OnceLock::new();

/// What one thread has made at one level of parallel regions.
#[derive(Default)]
struct Siblings {
    tasks: OnceCell<TargetTasks>,
    /// Whether libomp may have unfinished tasks with dependences among them.
    has_host_tasks: Cell<bool>,
    /// Whether libomp would end their parallel region without waiting for a stand-in.
    cannot_defer: Cell<bool>,
    /// Whether their thread is alone in a parallel region, and has run an explicit task where it was made.
    is_in_own_task: Cell<bool>,
    /// For a thread that is alone: where the latest host task and the open task groups began. Those that began unseen are
    /// the outermost, and wait for everything.
    latest_host_task: Cell<Mark>,
    groups: RefCell<Vec<Mark>>,
}

thread_local! {
    /// Whether a library has registered on this thread, and its constructors may still be running.
    pub static MAY_BE_LOADING: Cell<bool> = const { Cell::new(false) };
    /// It has no destructor, so that exit handlers still find it.
    static BY_LEVEL: RefCell<ManuallyDrop<Vec<Rc<Siblings>>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

fn level() -> usize {
    libomp!(omp_get_level()) as usize
}

/// `None` if libomp is too old to tell.
fn is_in_explicit_task() -> Option<bool> {
    ferry_libomp::omp_in_explicit_task().map(|ask| ask() != 0)
}

impl Siblings {
    fn at(level: usize) -> Rc<Self> {
        static KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();
        extern "C" fn at_thread_exit(_: *mut c_void) {
            wait_outside_parallel();
            BY_LEVEL.with_borrow_mut(|levels| **levels = Vec::new());
        }
        BY_LEVEL.with_borrow_mut(|levels| {
            if levels.len() <= level {
                levels.resize_with(level + 1, Rc::default);
                ferry_teams::at_thread_exit(&KEY, at_thread_exit);
            }
            Rc::clone(&levels[level])
        })
    }

    /// Those of the calling task, unless the thread has never made any.
    fn current() -> Option<Rc<Self>> {
        BY_LEVEL.with_borrow(|levels| if levels.is_empty() { None } else { levels.get(level()).cloned() })
    }

    fn tasks(&self) -> &TargetTasks {
        static AT_EXIT: Once = Once::new();
        extern "C" fn at_exit() {
            if !Thread::is_in_region() {
                wait_outside_parallel();
            }
        }
        // SAFETY: the handler is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        self.tasks.get_or_init(TargetTasks::default)
    }

    /// As [`current`](Self::current), for a thread that is alone in its team, and so keeps all its tasks.
    fn if_alone() -> Option<Rc<Self>> {
        Self::current().filter(|_| level() == 0 || libomp!(omp_get_num_threads()) == 1)
    }

    fn mark(&self) -> Mark {
        self.tasks.get().map_or_else(Mark::default, TargetTasks::mark)
    }

    fn wait(&self) {
        self.wait_since(Mark::default());
    }

    fn wait_since(&self, mark: Mark) {
        observer::note_wait();
        self.tasks.get().filter(|tasks| !tasks.are_finished()).inspect(|tasks| tasks.wait_since(mark));
    }

    /// Makes libomp hold back its next task with these dependences for the target tasks that it must follow.
    fn show_to_libomp(&self, records: &[Record]) {
        observer::note_wait();
        let Some(tasks) = self.tasks.get().filter(|tasks| tasks.would_delay(dependences(records))) else { return };
        // In a team of one, libomp has not counted a task that had no unfinished sibling when it was allocated, and
        // `taskwait` would miss it.
        if libomp!(omp_get_num_threads()) == 1 {
            return tasks.wait_for(dependences(records));
        }
        let stand_in = StandIn::new();
        tasks.submit(dependences(records), stand_in.completed_by(Box::new(|| {})));
        let as_writer = |&record: &Record| match record.flags {
            Record::ALL_MEMORY => record,
            _ => Record { flags: Record::INOUT, ..record },
        };
        stand_in.submit(&records.iter().map(as_writer).collect::<Vec<_>>(), None);
        self.has_host_tasks.set(true);
    }
}

fn wait_outside_parallel() {
    BY_LEVEL.with_borrow(|levels| levels.first().cloned()).inspect(|siblings| siblings.wait());
}

/// Runs the body of one of the host's teams, whose end waits for its tasks.
pub fn as_host_team(body: impl FnOnce()) {
    let mark = Siblings::if_alone().map_or_else(Mark::default, |siblings| siblings.mark());
    body();
    Siblings::if_alone().inspect(|siblings| siblings.wait_since(mark));
}

/// Runs `job` on a worker once its dependences are met. It is given the number that libomp knows that worker by.
fn submit(records: &[Record], job: impl FnOnce(c_int) + Send + 'static) {
    if HAS_LOADED.load(Relaxed) && HAS_LOADED.swap(false, Relaxed) {
        redirect::redirect_libraries();
    }
    // A worker could not load the library's image while this thread holds the loader's lock.
    if MAY_BE_LOADING.get() {
        if ferry_sys::stack::called_from_dlopen() {
            await_dependences(&mut records.to_vec());
            return job(libomp_thread());
        }
        MAY_BE_LOADING.set(false);
    }
    let device = libomp!(omp_get_default_device());
    let mut body: Body = Box::new(move || on_worker(device, job));
    if let Some(wrap) = TASK_WRAPPER.get() {
        body = wrap(body);
    }
    let level = level();
    let siblings = Siblings::at(level);
    let is_alone = level == 0 || siblings.is_in_own_task.get();
    if (!is_alone || siblings.has_host_tasks.get()) && is_in_explicit_task().unwrap_or(level > 0) {
        siblings.show_to_libomp(records);
        submit_with_waiter(records, body);
    } else if siblings.has_host_tasks.get() {
        siblings.show_to_libomp(records);
        let stand_in = StandIn::new();
        let held = Held::new(stand_in.completed_by(body));
        if records.is_empty() {
            held.release();
            stand_in.submit(&[], None);
        } else {
            stand_in.submit(records, Some(held));
        }
    } else if !is_alone {
        let stand_in = StandIn::new();
        siblings.tasks().submit(dependences(records), stand_in.completed_by(body));
        stand_in.submit(&[], None);
    } else if level > 0 {
        siblings.tasks().submit(dependences(records), body);
    } else {
        observer::submit(body, |body| siblings.tasks().submit(dependences(records), body));
    }
    // The children of a final task are not deferred.
    if libomp!(omp_in_final()) != 0 || siblings.cannot_defer.get() && libomp!(omp_get_num_threads()) == 1 {
        siblings.wait();
        // SAFETY: the location is static, and the thread is the calling one.
        unsafe { libomp!(__kmpc_omp_taskwait(here(), libomp_thread())) };
    }
}

fn on_worker(default_device: c_int, job: impl FnOnce(c_int)) {
    let thread = libomp_thread();
    libomp!(omp_set_default_device(default_device));
    // A `target` construct sets its `thread_limit` on the task that encloses it, which here is the worker's own.
    let limit = libomp!(omp_get_thread_limit());
    job(thread);
    if let Some(set) = ferry_libomp::__kmpc_set_thread_limit().filter(|_| libomp!(omp_get_thread_limit()) != limit) {
        // SAFETY: the location is static, and the thread is the calling one.
        unsafe { set(here(), thread, limit) };
    }
    // A region that has run on the host may have made target tasks of its own.
    wait_outside_parallel();
}

fn takes_tasks() -> bool {
    // Under ThreadSanitizer the tool is Archer, and each task needs a fiber.
    redirect::is_complete() && HAS_TOOL.get().is_some_and(|has_tool| !has_tool() || seeks_races())
}

/// Runs the `job` of an `_async` routine as a target task. Without libomp there can be no dependences, and it runs at once.
pub fn defer(records: &mut [Record], job: impl FnOnce() + Send + 'static) {
    if Thread::is_in_region() || ferry_libomp::__kmpc_omp_target_task_alloc().is_none() {
        await_dependences(records);
        return job();
    }
    // Code that was not loaded from a file, as a JIT compiler's, would wait for the task in libomp alone.
    if takes_tasks() && redirect::has_seen_async_routines() {
        return submit(records, |_| job());
    }
    let (thread, len, shared_len) = (libomp_thread(), size_of::<Compiled>(), size_of::<Body>());
    // SAFETY: these are the calls that a compiler makes for a target task.
    unsafe {
        let task = libomp!(__kmpc_omp_target_task_alloc(here(), thread, 0, len, shared_len, run_body, -1));
        (*task).shared.cast::<Body>().write(Box::new(job));
        give_to_libomp(task, records);
    }
}

/// Waits for the earlier tasks that one with these dependences would wait for.
pub fn await_dependences(records: &mut [Record]) {
    let Some(wait) = ferry_libomp::__kmpc_omp_wait_deps().filter(|_| !records.is_empty()) else { return };
    if Thread::is_in_region() {
        return Thread::with(|thread| thread.await_dependences(dependences(records)));
    }
    await_target_tasks(records);
    // SAFETY: the location is static, the thread is the calling one, and the list has that many records.
    unsafe { wait(here(), libomp_thread(), records.len() as c_int, records.as_mut_ptr(), 0, std::ptr::null_mut()) };
}

fn await_target_tasks(records: &[Record]) {
    observer::note_wait();
    Siblings::current().inspect(|it| _ = it.tasks.get().inspect(|tasks| tasks.wait_for(dependences(records))));
}

/// Each hook's invariant: the registers hold the arguments of the function that it is listed for.
pub fn hook(name: &[u8]) -> Option<Hook> {
    Some(match name {
        b"__kmpc_omp_target_task_alloc" => |_| takes_tasks().then_some(tasks::__kmpc_omp_task_alloc as *const ()),
        b"__kmpc_omp_task" => before_task,
        b"__kmpc_omp_task_with_deps" => before_task_with_deps,
        b"__kmpc_omp_task_begin_if0" => before_begin_if0,
        b"__kmpc_omp_task_complete_if0" => before_complete_if0,
        b"__kmpc_omp_wait_deps" | b"__kmpc_omp_taskwait_deps_51" => before_wait_deps,
        b"__kmpc_omp_taskwait" => before_taskwait,
        b"__kmpc_task_allow_completion_event" => |_| {
            Siblings::at(level()).has_host_tasks.set(true);
            None
        },
        b"omp_fulfill_event" => {
            |&[handle, ..]| (handle & tasks::OWN_EVENT != 0).then_some(tasks::omp_fulfill_event as _)
        }
        b"__kmpc_barrier" | b"__kmpc_cancel_barrier" | b"__kmpc_copyprivate" => before_barrier,
        b"GOMP_barrier" | b"GOMP_loop_end" | b"GOMP_sections_end" | b"GOMP_single_copy_end" => before_barrier,
        b"__kmpc_taskgroup" | b"GOMP_taskgroup_start" => |_| {
            Siblings::if_alone().inspect(|siblings| siblings.groups.borrow_mut().push(siblings.mark()));
            None
        },
        b"__kmpc_end_taskgroup" | b"GOMP_taskgroup_end" => |_| {
            observer::note_wait();
            let siblings = Siblings::if_alone()?;
            let mark = siblings.groups.borrow_mut().pop();
            siblings.wait_since(mark.unwrap_or_default());
            None
        },
        b"GOMP_taskwait" => before_other_wait,
        b"__kmpc_fork_teams" => |_| takes_tasks().then_some(parallel::fork_host_teams as *const ()),
        // GCC's tasks have their dependences in another form, so they are taken to depend on everything.
        b"GOMP_task" | b"GOMP_taskwait_depend" => |_| {
            let siblings = Siblings::at(level());
            siblings.wait();
            siblings.has_host_tasks.set(true);
            None
        },
        // The new library's calls will not be redirected until the next target task.
        b"dlopen" => |_| {
            wait_outside_parallel();
            HAS_LOADED.store(true, Relaxed);
            None
        },
        // A worker may still have to load an image, for which it needs the lock that this call holds.
        b"dlclose" => |_| {
            wait_outside_parallel();
            None
        },
        b"omp_pause_resource" | b"omp_pause_resource_all" => before_pause,
        _ => return None,
    })
}

/// `replacement`, if the call's third argument is a task of ferry's.
unsafe fn if_ours(&[_, _, task, ..]: &Registers, replacement: *const ()) -> Option<*const ()> {
    // SAFETY: the hooks that call this are for functions whose third argument is a live task.
    unsafe { Block::is_ours(std::ptr::with_exposed_provenance_mut(task)) }.then_some(replacement)
}

unsafe extern "C" fn submit_block(_: Loc, _: c_int, task: *mut Compiled, count: c_int, list: *const Record) -> c_int {
    // SAFETY: compiled code hands back a task that it has filled, and passes `count` records.
    let (block, records) = unsafe { (Block::reclaim(task), records(count, list)) };
    submit(records, move |thread| {
        block.run(thread);
        block.finish(thread);
    });
    0
}

unsafe fn before_task(registers: &Registers) -> Option<*const ()> {
    unsafe extern "C" fn submit_alone(at: Loc, thread: c_int, task: *mut Compiled) -> c_int {
        // SAFETY: the same arguments, and no records.
        unsafe { submit_block(at, thread, task, 0, std::ptr::null()) }
    }
    unsafe extern "C" fn run_here(at: Loc, thread: c_int, task: *mut Compiled) -> c_int {
        // SAFETY: the program's own call.
        as_own_task(|| unsafe { libomp!(__kmpc_omp_task(at, thread, task)) })
    }
    // SAFETY: the third argument is the task.
    unsafe { if_ours(registers, submit_alone as _) }
        .or_else(note_host_task)
        .or_else(|| runs_at_once().then_some(run_here as _))
}

/// Whether the calling thread is the implicit task of a parallel region that has no other.
fn runs_at_once() -> bool {
    let is_lone = || libomp!(omp_get_num_threads()) == 1 && level() > 0 && is_in_explicit_task() == Some(false);
    !seeks_races() && is_lone() && takes_tasks()
}

/// `submit` gives libomp a host task. The target tasks that it leaves behind get a stand-in that barriers do wait for.
fn as_own_task(submit: impl FnOnce() -> c_int) -> c_int {
    let siblings = Siblings::at(level());
    let mark = siblings.mark();
    siblings.latest_host_task.set(mark);
    siblings.is_in_own_task.set(true);
    let status = submit();
    siblings.is_in_own_task.set(false);
    let mut stand_in = None;
    let complete = || stand_in.insert(StandIn::new()).completed_by(Box::new(|| {}));
    siblings.tasks.get().inspect(|tasks| tasks.follow_since(mark, complete));
    stand_in.into_iter().for_each(|stand_in| stand_in.submit(&[], None));
    status
}

unsafe fn before_task_with_deps(registers @ &[_, _, _, count, list, _]: &Registers) -> Option<*const ()> {
    type List = *mut Record;
    unsafe extern "C" fn run_here(
        at: Loc,
        thread: c_int,
        task: *mut Compiled,
        n: c_int,
        list: List,
        m: c_int,
        more: List,
    ) -> c_int {
        // SAFETY: the program's own call.
        as_own_task(|| unsafe { libomp!(__kmpc_omp_task_with_deps(at, thread, task, n, list, m, more)) })
    }
    // SAFETY: the arguments are the task, and its `count` records.
    let (ours, records) = unsafe {
        (if_ours(registers, submit_block as _), records(count as c_int, std::ptr::with_exposed_provenance(list)))
    };
    if ours.is_none() {
        let level = level();
        let siblings = Siblings::at(level);
        siblings.show_to_libomp(records);
        note_host_task();
        // In a team of one, libomp runs a task at once unless a detached one holds it back. No stand-in may do that:
        // it stops being counted before it lets its successors go, and libomp would not count those.
        siblings.has_host_tasks.update(|before| before || level > 0 && libomp!(omp_get_num_threads()) > 1);
    }
    ours.or_else(|| runs_at_once().then_some(run_here as _))
}

unsafe fn before_begin_if0(registers: &Registers) -> Option<*const ()> {
    // SAFETY: the third argument is the task.
    unsafe { if_ours(registers, parallel::zero as _) }.or_else(note_host_task)
}

/// A `taskwait` in this task, or in any that runs before the next one is made, is for no older target task.
fn note_host_task() -> Option<*const ()> {
    let siblings = Siblings::if_alone().filter(|_| is_in_explicit_task() == Some(false))?;
    siblings.latest_host_task.set(siblings.mark());
    None
}

unsafe fn before_complete_if0(registers: &Registers) -> Option<*const ()> {
    unsafe extern "C" fn finish(_: Loc, thread: c_int, task: *mut Compiled) {
        // SAFETY: compiled code is done with the task.
        unsafe { Block::reclaim(task) }.finish(thread);
    }
    // SAFETY: the third argument is the task.
    unsafe { if_ours(registers, finish as _) }
}

unsafe fn before_wait_deps(&[_, _, count, list, ..]: &Registers) -> Option<*const ()> {
    // SAFETY: the arguments are `count` records.
    await_target_tasks(unsafe { records(count as c_int, std::ptr::with_exposed_provenance(list)) });
    None
}

fn before_taskwait(_: &Registers) -> Option<*const ()> {
    let siblings = Siblings::current()?;
    let is_explicit = is_in_explicit_task();
    if is_explicit != Some(true) {
        siblings.wait();
    } else if level() == 0 || siblings.is_in_own_task.get() {
        siblings.wait_since(siblings.latest_host_task.get());
    }
    if is_explicit == Some(false) {
        siblings.has_host_tasks.set(false);
    }
    None
}

fn before_barrier(registers: &Registers) -> Option<*const ()> {
    // Before version 19, which brought this function, libomp loses count of the detached tasks of a team of one here.
    if ferry_libomp::__kmpc_dispatch_deinit().is_none()
        && let Some(siblings) = Siblings::current().filter(|_| level() > 0 && libomp!(omp_get_num_threads()) == 1)
    {
        siblings.cannot_defer.set(true);
    }
    before_other_wait(registers)
}

/// Inside parallel regions, the stand-ins make libomp wait.
fn before_other_wait(_: &Registers) -> Option<*const ()> {
    observer::note_wait();
    let are_finished = BY_LEVEL.with_borrow(|levels| levels.first()?.tasks.get().map(TargetTasks::are_finished));
    if are_finished == Some(false) && level() == 0 {
        wait_outside_parallel();
    }
    None
}

fn before_pause(_: &Registers) -> Option<*const ()> {
    wait_outside_parallel();
    // libomp cannot shut down while threads that it knows of are left.
    ferry_teams::end_workers();
    // It also refuses to pause twice with no parallel region between, and has not seen those of kernels.
    // SAFETY: these are the calls that a compiler makes for `parallel if(0)`.
    unsafe {
        libomp!(__kmpc_serialized_parallel(here(), libomp_thread()));
        libomp!(__kmpc_end_serialized_parallel(here(), libomp_thread()));
    }
    None
}
