//! Who runs on which fiber.
//!
//! A new fiber costs a fifth of a millisecond, and the sanitizer soon forgets what a destroyed one has done. So fibers are
//! used again. That orders the new work after the old, so it is done first with fibers whose work has been waited for
//! anyway. Otherwise a team follows the earlier ones of its lane, and all else what has finished a [`WINDOW`] ago.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use ferry_sys::sanitizer::{Clock, own_thread_name, stacks};

use super::fiber::Fiber;
use crate::wait::lock;

/// Most of the 256 threads that the sanitizer can tell apart.
const WINDOW: usize = 192;
/// Teams that are this far apart share their fibers, so that a large league leaves room in the window for other kernels.
/// It is odd, since indices often differ by powers of two.
const LANES: usize = 17;
/// The first team has one more to itself, since a periodic boundary joins it with the last, whatever their count.
const FIRST_LANE: usize = LANES;
/// A team with more fibers passes them on through the window.
const MOST_IN_LANE: usize = 8;
/// Iterations of a `doacross` loop that lie this far apart share a clock.
const ITERATION_CLOCKS: u64 = 4096;

/// A point in the process's time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        static MOMENTS: AtomicU64 = AtomicU64::new(0);
        Self(MOMENTS.fetch_add(1, Relaxed))
    }
}

#[derive(Clone, Copy)]
pub enum Role {
    HostThread(u32),
    TargetTask(u64),
    Team(u32),
    Thread(u32),
    Task(u64),
}

/// A team, a thread or a task while it runs, or a thread of the program.
struct Context {
    /// Such as `target task 2, team 3, thread 1`.
    name: String,
    /// The group that it runs in, and when it was made.
    origin: Option<(Arc<FiberGroup>, Moment)>,
    /// The fibers that it has waited for, and since when.
    spares: Mutex<VecDeque<(Moment, Fiber)>>,
    /// `critical` and locks exclude only the threads of one contention group.
    locks: Arc<Mutex<foldhash::HashMap<usize, Box<Clock>>>>,
    /// Orders the tasks that one thread takes turns with, as far as they know their thread.
    thread: Arc<Clock>,
    knows_thread: AtomicBool,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Context>>> = const { RefCell::new(None) };
}

impl Context {
    fn new(name: String, origin: Option<(Arc<FiberGroup>, Moment)>) -> Self {
        let (spares, locks, thread) = Default::default();
        Self { name, origin, spares, locks, thread, knows_thread: AtomicBool::new(true) }
    }

    fn current() -> Arc<Self> {
        let new = || {
            // Its target tasks may map its locals.
            stacks::note_thread();
            Arc::new(Self::new(own_thread_name(), None))
        };
        CURRENT.try_with(|current| Arc::clone(current.borrow_mut().get_or_insert_with(new))).unwrap_or_else(|_| new())
    }

    /// The groups that it is part of, innermost first, each with the moment at which its part in them was made.
    fn origins(&self) -> impl Iterator<Item = &(Arc<FiberGroup>, Moment)> {
        std::iter::successors(self.origin.as_ref(), |(group, _)| group.parent.origin.as_ref())
    }

    fn find_fiber(&self) -> Fiber {
        let spare = |(group, made): &(Arc<FiberGroup>, Moment)| {
            let (mut spares, is_earlier) = (lock(&group.parent.spares), |spare: &mut (Moment, _)| spare.0 < *made);
            spares.pop_back_if(is_earlier).or_else(|| spares.pop_front_if(is_earlier)).map(|(_, fiber)| fiber)
        };
        let oldest = |(group, _): &(Arc<FiberGroup>, Moment)| {
            let mut finished = lock(&group.finished);
            (finished.len() >= WINDOW).then(|| finished.pop_front())?
        };
        self.origins().find_map(spare).or_else(|| self.origins().find_map(oldest)).unwrap_or_else(Fiber::new)
    }

    /// Does `action` with the thread's clock, if this context has to be ordered by that.
    fn with_thread(&self, action: fn(&Clock)) {
        if self.knows_thread.load(Relaxed) {
            action(&self.thread);
        }
    }
}

/// The fibers that one construct starts: a league, a team with its tasks, or a thread's target tasks.
pub struct FiberGroup {
    parent: Arc<Context>,
    made: Moment,
    finished: Mutex<VecDeque<Fiber>>,
    lanes: [Mutex<Vec<Fiber>>; LANES + 1],
    start: Clock,
    end: Clock,
    /// No thread can be two barriers ahead of another, so two clocks take turns.
    barriers: [Clock; 2],
    pub reduction: Clock,
    pub ordered: Clock,
    iterations: OnceLock<Box<[Clock]>>,
}

impl FiberGroup {
    /// All that runs in the group follows what the caller has done so far.
    #[cold]
    pub fn start() -> Arc<Self> {
        let (finished, lanes, start, end, barriers, reduction, ordered, iterations) = Default::default();
        let (parent, made) = (Context::current(), Moment::now());
        let group =
            Arc::new(Self { parent, made, finished, lanes, start, end, barriers, reduction, ordered, iterations });
        group.start.release();
        group
    }

    #[cold]
    pub fn run_team(self: &Arc<Self>, number: u32, body: &mut dyn FnMut()) {
        self.run(Role::Team(number), self.made, body);
    }

    #[cold]
    pub fn run_thread(self: &Arc<Self>, number: u32, body: &mut dyn FnMut()) {
        // The first is the thread that has met the construct.
        if number == 0 { body() } else { self.run(Role::Thread(number), self.made, body) }
    }

    /// For a team of the host's runtime.
    pub fn run_host_thread(self: &Arc<Self>, number: u32, body: &mut dyn FnMut()) {
        if number == 0 { body() } else { self.run(Role::HostThread(number), self.made, body) }
    }

    pub(super) fn run(self: &Arc<Self>, role: Role, made: Moment, body: &mut dyn FnMut()) {
        let (context, suspended) = self.context_for(role, made);
        let context = Arc::new(context);
        let lane = match role {
            Role::Team(0) => Some(FIRST_LANE),
            Role::Team(number) => Some(number as usize % LANES),
            _ => None,
        };
        let mut inherited =
            lane.map(|lane| std::mem::take(&mut *lock(&self.lanes[lane]))).unwrap_or_default().into_iter();
        let mut fiber = inherited.next().unwrap_or_else(|| context.find_fiber());
        lock(&context.spares).extend(inherited.map(|fiber| (made, fiber)));
        let outer = CURRENT.try_with(|current| current.replace(Some(Arc::clone(&context))));
        suspended.iter().for_each(|suspended| suspended.with_thread(Clock::release));
        fiber.run(&context.name, &mut || {
            self.start.acquire();
            body();
            suspended.iter().for_each(|_| context.with_thread(Clock::release));
            self.end.release();
        });
        suspended.iter().for_each(|suspended| suspended.with_thread(Clock::acquire));
        _ = outer.map(|outer| CURRENT.set(outer));
        let spares = std::mem::take(&mut *lock(&context.spares));
        let lane = lane.filter(|_| spares.len() < MOST_IN_LANE);
        let fibers = [fiber].into_iter().chain(spares.into_iter().map(|(_, fiber)| fiber));
        match lane {
            Some(lane) => lock(&self.lanes[lane]).extend(fibers),
            None => lock(&self.finished).extend(fibers),
        }
    }

    /// Also returns what a task suspends on its thread.
    fn context_for(self: &Arc<Self>, role: Role, made: Moment) -> (Context, Option<Arc<Context>>) {
        let own = match role {
            Role::HostThread(number) => format!("host thread {number}"),
            Role::TargetTask(number) => format!("target task {number}"),
            Role::Team(number) => format!("team {number}"),
            Role::Thread(number) => format!("thread {number}"),
            Role::Task(number) => format!("task {number}"),
        };
        let name = if self.parent.name.is_empty() { own } else { format!("{}, {own}", self.parent.name) };
        let (context, locks) = (Context::new(name, Some((Arc::clone(self), made))), Arc::clone(&self.parent.locks));
        match role {
            Role::HostThread(_) | Role::TargetTask(_) | Role::Team(_) => (context, None),
            Role::Thread(_) => (Context { locks, ..context }, None),
            Role::Task(_) => {
                let suspended = Context::current();
                let (thread, knows_thread) = (Arc::clone(&suspended.thread), AtomicBool::new(false));
                (Context { locks, thread, knows_thread, ..context }, Some(suspended))
            }
        }
    }

    /// For the caller of [`start`](Self::start), once all that runs in the group has finished.
    #[cold]
    pub fn join(&self) {
        self.end.acquire();
        let (mut finished, now) = (std::mem::take(&mut *lock(&self.finished)), Moment::now());
        self.lanes.iter().for_each(|lane| finished.append(&mut std::mem::take(&mut *lock(lane)).into()));
        // The next construct then gives each fiber the role that it had, by which a report names it.
        lock(&self.parent.spares).extend(finished.into_iter().rev().map(|fiber| (now, fiber)));
    }

    /// In place of [`join`](Self::join), for a caller that ends without waiting. Its fibers go to the outermost window.
    #[cold]
    pub fn abandon(&self) {
        let mut finished = std::mem::take(&mut *lock(&self.finished));
        self.parent.origins().last().inspect(|(group, _)| lock(&group.finished).append(&mut finished));
    }

    /// The clock of the barrier that ends `generation`.
    pub fn barrier(&self, generation: u32) -> &Clock {
        &self.barriers[generation as usize % 2]
    }

    pub fn iteration(&self, index: u64) -> &Clock {
        let clocks = self.iterations.get_or_init(|| (0..ITERATION_CLOCKS).map(|_| Clock::default()).collect());
        &clocks[(index % ITERATION_CLOCKS) as usize]
    }
}

fn with_lock(address: usize, action: fn(&Clock)) {
    action(lock(&Context::current().locks).entry(address).or_default());
}

/// Under ThreadSanitizer, this must follow the taking of the `critical` name or the lock at `address`.
#[cold]
pub fn acquired_lock(address: usize) {
    with_lock(address, Clock::acquire);
}

#[cold]
pub fn releasing_lock(address: usize) {
    with_lock(address, Clock::release);
}

/// Tasks of one thread never overlap, and one that asks for the thread's number may rely on that.
#[cold]
pub fn note_thread_number() {
    let context = Context::current();
    if !context.knows_thread.swap(true, Relaxed) {
        context.thread.acquire();
    }
}
