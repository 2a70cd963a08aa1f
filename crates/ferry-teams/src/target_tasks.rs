//! Deferred target tasks: `nowait` constructs and the `_async` routines, for every kind of device.
//!
//! A ready task gets a worker, which goes on to the task's successors. So a chain runs while the thread that made it does
//! other work, and when that thread comes to wait, it helps with the teams of the kernel that is running.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use ferry_sys::sanitizer::{Clock, seeks_races};

use crate::config::Config;
use crate::depend::{Dependence, Graph, Node};
use crate::fork::FloatControl;
use crate::launchers::Launcher;
use crate::pool::{self, Job, Mailbox};
use crate::races::{self, ChildOrder};
use crate::wait::{Cores, Replaceable, lock};

type Body = Box<dyn FnOnce() + Send>;

/// The thread that has made some tasks.
struct Creator {
    mailbox: Mailbox,
    unfinished: AtomicU32,
    launcher: Launcher,
    /// The [`FORKS`] when it was made.
    process: u32,
}

struct Deferred {
    body: Mutex<Option<Body>>,
    float_control: FloatControl,
    launcher: Launcher,
    creator: Option<Arc<Creator>>,
}

type Task = Arc<Node<Deferred>>;

/// Sibling tasks, which one thread makes and waits for.
pub struct TargetTasks {
    creator: RefCell<Arc<Creator>>,
    graph: RefCell<Graph<Deferred>>,
    /// Those that may be unfinished, each with the mark from before it was made.
    pending: RefCell<Vec<(Mark, Task)>>,
    made: Cell<Mark>,
    /// Only under ThreadSanitizer, which must hear of a wait even if the tasks have finished by then.
    order: RefCell<Option<Box<ChildOrder>>>,
}

/// A moment among sibling tasks. The default lies before them all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// A task that someone else orders and waits for.
pub struct Held(Task, Option<Arc<Clock>>);

impl Held {
    pub fn new(body: Body) -> Self {
        if seeks_races() {
            let (start, body) = races::apart(body);
            return Self(new_task(body, None), Some(start));
        }
        Self(new_task(body, None), None)
    }

    pub fn release(self) {
        self.1.inspect(|start| start.release());
        make_ready(self.0);
    }
}

fn new_task(body: Body, creator: Option<Arc<Creator>>) -> Task {
    // The workers must outlast this thread's tasks, even those that another thread releases.
    pool::enlist();
    let launcher = creator.as_ref().map_or_else(Launcher::current, |creator| creator.launcher);
    Node::new(Deferred { body: Mutex::new(Some(body)), float_control: FloatControl::get(), launcher, creator })
}

impl Creator {
    fn new() -> Arc<Self> {
        let (launcher, process) = (Launcher::current(), FORKS.load(Relaxed));
        Arc::new(Self { mailbox: Mailbox::open(), unfinished: AtomicU32::new(0), launcher, process })
    }

    fn help_until(&self, done: impl Fn() -> bool) {
        while !done() {
            self.mailbox.signal.wait_until(Cores::Enough, || self.mailbox.has_job() || done());
            self.mailbox.serve();
        }
    }
}

impl Default for TargetTasks {
    fn default() -> Self {
        let (graph, pending, made, order) = Default::default();
        Self { creator: RefCell::new(Creator::new()), graph, pending, made, order }
    }
}

impl TargetTasks {
    /// The tasks of a parent process never finish in its child, so there they are forgotten.
    fn creator(&self) -> Arc<Creator> {
        if self.creator.borrow().process != FORKS.load(Relaxed) {
            std::mem::forget((self.creator.replace(Creator::new()), self.graph.take(), self.order.take()));
            std::mem::forget(self.pending.take());
        }
        Arc::clone(&self.creator.borrow())
    }

    pub fn submit(&self, dependences: impl Iterator<Item = Dependence> + Clone, mut body: Body) {
        let creator = self.creator();
        if seeks_races() {
            body = self.order.borrow_mut().get_or_insert_with(ChildOrder::new).add(dependences.clone(), body);
        }
        creator.unfinished.fetch_add(1, Relaxed);
        let task = new_task(body, Some(creator));
        self.graph.borrow_mut().add(&task, dependences);
        if task.unblock() {
            make_ready(Arc::clone(&task));
        }
        let mut pending = self.pending.borrow_mut();
        if pending.len() == pending.capacity() {
            pending.retain(|(_, task)| !task.is_finished());
            let len = pending.len();
            pending.reserve(len);
        }
        pending.push((self.made.replace(Mark(self.mark().0 + 1)), task));
    }

    /// Runs what `body` makes once the tasks that were made after `mark` have finished, unless they already have.
    pub fn follow_since(&self, mark: Mark, body: impl FnOnce() -> Body) {
        let pending = self.pending.borrow();
        let since = pending.iter().rev().take_while(|(made, _)| *made >= mark).map(|(_, task)| task);
        if self.creator.borrow().process == FORKS.load(Relaxed) && since.clone().any(|task| !task.is_finished()) {
            let last = new_task(body(), None);
            since.for_each(|task| task.precede(&last));
            if last.unblock() {
                make_ready(last);
            }
        }
    }

    pub fn mark(&self) -> Mark {
        self.made.get()
    }

    /// Waits for the tasks that were made after `mark`.
    pub fn wait_since(&self, mark: Mark) {
        if mark == Mark::default() || seeks_races() {
            return self.wait();
        }
        let creator = self.creator();
        let pop = || self.pending.borrow_mut().pop_if(|(made, _)| *made >= mark);
        while let Some((_, task)) = pop() {
            creator.help_until(|| task.is_finished());
        }
    }

    /// Whether [`wait`](Self::wait) has nothing to do.
    #[inline]
    pub fn are_finished(&self) -> bool {
        self.creator.borrow().unfinished.load(Acquire) == 0 && self.order.borrow().is_none()
    }

    pub fn wait(&self) {
        let creator = self.creator();
        creator.help_until(|| creator.unfinished.load(Acquire) == 0);
        self.graph.borrow_mut().clear();
        self.pending.borrow_mut().clear();
        self.order.take().inspect(|order| order.join());
    }

    /// Whether a new task with these `dependences` would have to wait.
    pub fn would_delay(&self, dependences: impl Iterator<Item = Dependence>) -> bool {
        if let Some(order) = &*self.order.borrow() {
            return order.may_precede(dependences);
        }
        self.creator().unfinished.load(Acquire) != 0 && !self.graph.borrow().predecessors(dependences).is_empty()
    }

    pub fn wait_for(&self, dependences: impl Iterator<Item = Dependence> + Clone) {
        let creator = self.creator();
        let earlier = self.graph.borrow().predecessors(dependences.clone());
        earlier.iter().for_each(|task| creator.help_until(|| task.is_finished()));
        self.order.borrow_mut().iter_mut().for_each(|order| order.follow(dependences.clone()));
    }
}

#[derive(Default)]
struct Ready {
    tasks: VecDeque<Task>,
    /// The runners that have been called and have not come yet.
    called: usize,
}

static READY: Replaceable<Ready> = Replaceable::new();
static RUNNERS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);
static RUNNER: Job = Job { run: run_ready_tasks };

/// For the child of a `fork`, in which no task of the parent will finish.
pub fn forget_tasks() {
    READY.replace();
    RUNNERS.store(0, Relaxed);
    FORKS.fetch_add(1, Relaxed);
}

/// The workers that are running target tasks.
#[inline]
pub fn runners() -> u32 {
    RUNNERS.load(Relaxed)
}

thread_local! {
    /// The creator of the task that this worker is running.
    static CREATOR: Cell<*const Creator> = const { Cell::new(std::ptr::null()) };
}

/// Gives `body` the mailbox of the thread whose task the calling one is running, if there is one.
#[inline]
pub fn with_creator(body: impl FnOnce(Option<&Mailbox>)) {
    // SAFETY: the pointer is set only while `run`, further up this stack, holds the creator.
    body(unsafe { CREATOR.get().as_ref() }.map(|creator| &creator.mailbox));
}

fn make_ready(task: Task) {
    let most = Config::get().concurrent_tasks;
    let mut ready = READY.lock();
    ready.tasks.push_back(task);
    if ready.tasks.len() > ready.called && runners() < most {
        ready.called += 1;
        RUNNERS.fetch_add(1, Relaxed);
        drop(ready);
        // SAFETY: the job is static.
        unsafe { pool::assign(&RUNNER, 0) };
    }
}

fn run_ready_tasks(_: *const Job, _seat: u32, mailbox: &Mailbox) {
    let take = |mut ready: MutexGuard<'_, Ready>| {
        let task = ready.tasks.pop_front();
        if task.is_none() {
            mailbox.reopen();
            RUNNERS.fetch_sub(1, Relaxed);
        }
        task
    };
    let mut first = READY.lock();
    first.called -= 1;
    let mut next = take(first);
    while let Some(task) = next {
        run(&task.task);
        let mut successors = task.finish();
        next = successors.next();
        successors.for_each(make_ready);
        // Before the creator hears, so that its next task finds this worker free.
        next = next.or_else(|| take(READY.lock()));
        if let Some(creator) = &task.task.creator {
            creator.unfinished.fetch_sub(1, AcqRel);
            creator.mailbox.signal.notify();
        }
    }
}

fn run(task: &Deferred) {
    // The last place is the furthest from the program's first thread.
    if let Some(last) = Config::get().places.len().checked_sub(1) {
        pool::move_to(last as u32);
    }
    task.float_control.install();
    task.launcher.act_as();
    CREATOR.set(task.creator.as_ref().map_or(std::ptr::null(), Arc::as_ptr));
    let body = lock(&task.body).take();
    body.into_iter().for_each(|body| body());
    CREATOR.set(std::ptr::null());
}
