//! Explicit tasks inside a region. A team has one queue, and a task that finds it full runs at once.

#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_sys::sanitizer::{Clock, seeks_races};

use crate::depend::{Dependence, Graph, Node};
use crate::races::TaskOrder;
use crate::team::Need;
use crate::thread::{Icvs, Thread};
use crate::wait::{Cores, Signal, lock};

const QUEUED_PER_THREAD: u32 = 16;

/// Its argument says whether the task is to run; a cancelled one only cleans up.
type Body = Box<dyn FnOnce(bool) + Send>;

pub struct Queue {
    ready: Mutex<VecDeque<Task>>,
    /// The length of `ready`, and how often it has grown, for a look without the lock.
    len: AtomicU32,
    pushes: AtomicU32,
    unfinished: AtomicU32,
    signal: &'static Signal,
    /// Released by the tasks of even and of odd generations.
    completed: [Clock; 2],
}

/// A `taskgroup`.
pub struct Group {
    outer: Option<Arc<Group>>,
    unfinished: AtomicU32,
    cancelled: AtomicBool,
    completed: Clock,
    /// The front end's record of its task reductions.
    pub reductions: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Group {
    /// This group and those around it.
    pub fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |group| group.outer.as_deref())
    }
}

struct State {
    queue: Arc<Queue>,
    /// `None` for an implicit task.
    parent: Option<Task>,
    depth: u32,
    is_final: bool,
    icvs: Icvs,
    /// The group that counts this task.
    group: Option<Arc<Group>>,
    /// Its body, and its event if it is detached.
    parts_left: AtomicU32,
    children: AtomicU32,
    own: Mutex<Own>,
    /// Only under ThreadSanitizer.
    order: Option<Box<TaskOrder>>,
}

impl Drop for State {
    /// A chain of tasks that each make the next is too long for recursion.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut node) = next.and_then(|task| Arc::into_inner(task.0)) {
            next = node.task.parent.take();
        }
    }
}

/// What only the thread that runs the task uses.
#[derive(Default)]
struct Own {
    body: Option<Body>,
    innermost_group: Option<Arc<Group>>,
    graph: Option<Box<Graph<State>>>,
    /// The task that this one has suspended, with its control variables.
    suspended: Option<(Option<Task>, Icvs)>,
}

#[derive(Clone)]
pub struct Task(Arc<Node<State>>);

/// Completes a task that has a `detach` clause, once its body has run too.
pub struct Event(Task);

impl Event {
    pub fn fulfil(self) {
        self.0.finish_part();
    }
}

impl Task {
    fn new(thread: &Thread<'_>, queue: Arc<Queue>, parent: Option<Task>, is_final: bool) -> Self {
        let group = parent.as_ref().and_then(|parent| lock(&parent.state().own).innermost_group.clone());
        let order = seeks_races().then(|| TaskOrder::new(thread.team.map_or(0, |team| team.shared.generation())));
        let own = Mutex::new(Own { innermost_group: group.clone(), ..Own::default() });
        let depth = parent.as_ref().map_or(0, |parent| parent.state().depth + 1);
        let (icvs, parts_left, children) = (thread.icvs.get(), AtomicU32::new(1), AtomicU32::new(0));
        Self(Node::new(State { queue, parent, depth, is_final, icvs, group, parts_left, children, own, order }))
    }

    fn state(&self) -> &State {
        &self.0.task
    }

    pub fn detach(&self) -> Event {
        self.state().parts_left.fetch_add(1, Relaxed);
        Event(self.clone())
    }

    /// The counts that include this task until it is complete.
    fn counters(&self) -> impl Iterator<Item = &AtomicU32> {
        let State { queue, parent, group, .. } = self.state();
        let parent = parent.iter().map(|parent| &parent.state().children);
        parent.chain(group.iter().map(|group| &group.unfinished)).chain([&queue.unfinished])
    }

    fn descends_from(&self, other: &Self) -> bool {
        let mut ancestors = std::iter::successors(Some(self), |task| task.state().parent.as_ref());
        ancestors.find(|task| task.state().depth <= other.state().depth).is_some_and(|it| Arc::ptr_eq(&it.0, &other.0))
    }

    fn is_cancelled(&self) -> bool {
        self.state().group.iter().flat_map(|group| group.and_outer()).any(|group| group.cancelled.load(Acquire))
    }

    fn order(&self) -> Option<&TaskOrder> {
        self.state().order.as_deref()
    }

    fn finish_part(&self) {
        let State { queue, parts_left, parent, group, .. } = self.state();
        if let Some(order) = self.order() {
            order.release_successors();
            parent.as_ref().and_then(Self::order).inspect(|parent| parent.children.release());
            group.as_ref().inspect(|group| group.completed.release());
            queue.completed[order.generation as usize % 2].release();
        }
        if parts_left.fetch_sub(1, AcqRel) == 1 {
            self.0.finish().for_each(|successor| queue.push(Self(successor)));
            self.counters().for_each(|counter| _ = counter.fetch_sub(1, Release));
            queue.signal.notify();
        }
    }
}

impl Queue {
    fn new(signal: &'static Signal) -> Arc<Self> {
        let [len, pushes, unfinished] = [0; 3].map(AtomicU32::new);
        Arc::new(Self { ready: Mutex::default(), len, pushes, unfinished, signal, completed: Default::default() })
    }

    fn push(&self, task: Task) {
        let mut ready = lock(&self.ready);
        ready.push_back(task);
        self.len.store(ready.len() as u32, Relaxed);
        self.pushes.fetch_add(1, Release);
    }

    /// The oldest task, which is likely the largest. A task that waits may only be suspended for its own descendants,
    /// as it may hold a lock, and takes the newest of those.
    fn pop(&self, under: Option<&Task>) -> Option<Task> {
        if self.len.load(Relaxed) == 0 {
            return None;
        }
        let mut ready = lock(&self.ready);
        let index = under.map_or(Some(0), |waiting| ready.iter().rposition(|task| task.descends_from(waiting)))?;
        let task = ready.remove(index);
        self.len.store(ready.len() as u32, Relaxed);
        task
    }
}

impl Thread<'_> {
    fn running(&self) -> Option<Task> {
        self.task.borrow().clone()
    }

    fn running_or_implicit(&self) -> Task {
        self.running().unwrap_or_else(|| {
            let queue = match self.team {
                Some(team) => Arc::clone(team.shared.tasks.get_or_init(|| Queue::new(team.signal()))),
                None => Queue::new(Signal::of(self)),
            };
            self.task.borrow_mut().insert(Task::new(self, queue, None, false)).clone()
        })
    }

    /// A child of the running task. It counts for nothing until it is [spawned](Self::spawn) or
    /// [begun](Self::begin_undeferred).
    pub fn new_task(&self, is_final: bool) -> Task {
        let parent = self.running_or_implicit();
        let (queue, is_final) = (Arc::clone(&parent.state().queue), is_final || parent.state().is_final);
        Task::new(self, queue, Some(parent), is_final)
    }

    /// `body` is told whether to run, or only to clean up because the task is cancelled.
    pub fn spawn(&self, task: Task, dependences: impl Iterator<Item = Dependence> + Clone, body: Body) {
        let State { queue, parent: Some(parent), own, .. } = task.state() else { return };
        let is_included = parent.state().is_final;
        if is_included {
            self.await_dependences(dependences.clone());
        }
        if let Some((order, parent)) = task.order().zip(parent.order()) {
            order.spawn(parent, dependences.clone());
        }
        lock(own).body = Some(body);
        task.counters().for_each(|counter| _ = counter.fetch_add(1, Relaxed));
        if dependences.clone().next().is_some() {
            lock(&parent.state().own).graph.get_or_insert_default().add(&task.0, dependences);
        }
        if !task.0.unblock() {
            return;
        }
        match self.company(Need::Size) {
            Some((_, size)) if !is_included && queue.len.load(Relaxed) < QUEUED_PER_THREAD * size => {
                queue.push(task.clone());
                queue.signal.notify();
            }
            _ => self.execute(&task),
        }
    }

    /// The caller runs the task's body itself, and then calls [`end_undeferred`](Self::end_undeferred).
    pub fn begin_undeferred(&self, task: &Task) {
        task.counters().for_each(|counter| _ = counter.fetch_add(1, Relaxed));
        self.switch_to(task);
    }

    pub fn end_undeferred(&self) {
        let Some(task) = self.running() else { return };
        let mut own = lock(&task.state().own);
        // Its children refer to it, so the graph must let go of them.
        let (_graph, suspended) = (own.graph.take(), own.suspended.take());
        drop(own);
        let (outer, icvs) = suspended.unwrap_or_default();
        self.task.replace(outer);
        self.icvs.set(icvs);
        task.finish_part();
    }

    fn switch_to(&self, task: &Task) -> Option<Body> {
        let mut own = lock(&task.state().own);
        own.suspended = Some((self.task.replace(Some(task.clone())), self.icvs.replace(task.state().icvs)));
        own.body.take()
    }

    fn execute(&self, task: &Task) {
        let mut run = || {
            if let Some(body) = self.switch_to(task) {
                body(!self.is_task_cancelled());
            }
            self.end_undeferred();
        };
        let Some(order) = task.order() else { return run() };
        let is_included = task.state().parent.as_ref().is_some_and(|parent| parent.state().is_final);
        order.run(self.fibers().filter(|_| !is_included && self.company(Need::Size).is_some()), &mut run);
    }

    /// Runs any of the team's tasks until `done`.
    pub(crate) fn run_tasks_until(&self, done: impl FnMut() -> bool) {
        self.run_tasks_under(None, done);
    }

    fn run_tasks_under(&self, waiting: Option<&Task>, mut done: impl FnMut() -> bool) {
        let own = self.running();
        let queue = || self.team.map_or(own.as_ref().map(|task| &task.state().queue), |team| team.shared.tasks.get());
        let pushes = || queue().map_or(0, |queue| queue.pushes.load(Acquire));
        let (signal, cores) = self.team.map_or((Signal::of(self), Cores::Enough), |team| (team.signal(), team.cores()));
        while !done() {
            let seen = pushes();
            match queue().and_then(|queue| queue.pop(waiting)) {
                Some(task) => self.execute(&task),
                None => signal.wait_until(cores, || done() || pushes() != seen),
            }
        }
    }

    /// Finishes the tasks of the whole team.
    pub(crate) fn run_all_tasks(&self) {
        if let Some(queue) = self.queue() {
            self.run_tasks_until(|| queue.unfinished.load(Acquire) == 0);
        }
    }

    fn queue(&self) -> Option<Arc<Queue>> {
        let own = || self.running().map(|task| Arc::clone(&task.state().queue));
        self.team.map_or_else(own, |team| team.shared.tasks.get().cloned())
    }

    /// Tells ThreadSanitizer that this thread has waited for the team's tasks of that `generation`.
    pub(crate) fn follow_tasks(&self, generation: u32) {
        seeks_races()
            .then(|| self.queue())
            .flatten()
            .inspect(|queue| queue.completed[generation as usize % 2].acquire());
    }

    /// Ends the implicit task.
    #[inline]
    pub(crate) fn finish_tasks(&self) {
        #[cold]
        fn finish(thread: &Thread<'_>) {
            thread.run_all_tasks();
            (0..2).for_each(|generation| thread.follow_tasks(generation));
            thread.task.take().inspect(|implicit| lock(&implicit.state().own).graph = None);
        }
        if self.task.borrow().is_some() {
            finish(self);
        }
    }

    pub fn taskwait(&self) {
        if let Some(task) = self.running() {
            self.run_tasks_under(Some(&task), || task.state().children.load(Acquire) == 0);
            task.order().inspect(|order| order.children.acquire());
        }
    }

    /// Waits for the children that a new task with these `dependences` would wait for.
    pub fn await_dependences(&self, dependences: impl Iterator<Item = Dependence> + Clone) {
        let Some(task) = self.running() else { return };
        let earlier = lock(&task.state().own).graph.as_ref().map(|graph| graph.predecessors(dependences.clone()));
        for node in earlier.unwrap_or_default() {
            self.run_tasks_under(Some(&task), || node.is_finished());
        }
        task.order().inspect(|order| order.follow(dependences));
    }

    pub fn taskyield(&self) {
        let Some(task) = self.running() else { return };
        task.state().queue.pop(Some(&task)).inspect(|other| self.execute(other));
    }

    pub fn begin_taskgroup(&self) {
        let task = self.running_or_implicit();
        let innermost = &mut lock(&task.state().own).innermost_group;
        let (unfinished, cancelled, completed, reductions) = Default::default();
        *innermost = Some(Arc::new(Group { outer: innermost.take(), unfinished, cancelled, completed, reductions }));
    }

    /// Waits for the innermost group's tasks and their descendants, and returns the group.
    pub fn end_taskgroup(&self) -> Option<Arc<Group>> {
        let (task, group) = (self.running()?, self.taskgroup()?);
        self.run_tasks_under(Some(&task), || group.unfinished.load(Acquire) == 0);
        task.order().inspect(|_| group.completed.acquire());
        lock(&task.state().own).innermost_group.clone_from(&group.outer);
        Some(group)
    }

    pub fn taskgroup(&self) -> Option<Arc<Group>> {
        lock(&self.task.borrow().as_ref()?.state().own).innermost_group.clone()
    }

    pub(crate) fn cancel_taskgroup(&self) -> bool {
        self.taskgroup().inspect(|group| group.cancelled.store(true, Release)).is_some()
    }

    pub(crate) fn is_task_cancelled(&self) -> bool {
        self.team.is_some_and(|team| team.shared.is_cancelled())
            || self.task.borrow().as_ref().is_some_and(Task::is_cancelled)
    }

    pub fn is_in_explicit_task(&self) -> bool {
        self.task.borrow().as_ref().is_some_and(|task| task.state().parent.is_some())
    }

    pub fn is_in_final_task(&self) -> bool {
        self.task.borrow().as_ref().is_some_and(|task| task.state().is_final)
    }
}
