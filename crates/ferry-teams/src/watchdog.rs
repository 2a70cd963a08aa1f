//! Gives threads that run one after another a real thread each, when they stand still.
//!
//! Code that knows the size of its team may wait for the others in a loop or a barrier of its own, which the engine cannot see.

use std::time::Duration;

use crate::fork::Fork;
use crate::signals;
use crate::wait::Replaceable;

/// A thread that works for this long makes the cost of real ones small.
const PATIENCE: Duration = Duration::from_millis(2);
/// The watchdog ends after so many looks at nothing, so that it never keeps the process alive.
const IDLE_LOOKS: u32 = 50;

struct Watched {
    fork: *const Fork,
    /// Its first item that had no thread, at the latest look.
    seen: Option<u32>,
}

// SAFETY: the watchdog uses only the fork's atomics, and what they publish.
unsafe impl Send for Watched {}

#[derive(Default)]
struct State {
    forks: Vec<Watched>,
    is_running: bool,
}

static STATE: Replaceable<State> = Replaceable::new();

pub fn forget_in_child() {
    STATE.replace();
}

/// # Safety
/// `fork` must have released its items, and be given to [`unwatch`] before it is joined.
pub unsafe fn watch(fork: &Fork) {
    let mut state = STATE.lock();
    state.forks.push(Watched { fork, seen: None });
    if !state.is_running {
        let spawn = || std::thread::Builder::new().name("ferry-watchdog".into()).spawn(run).is_ok();
        state.is_running = signals::with_workers_signals(spawn);
    }
}

pub fn unwatch(fork: &Fork) {
    STATE.lock().forks.retain(|it| !std::ptr::eq(it.fork, fork));
}

fn run() {
    let mut idle_looks = 0;
    loop {
        std::thread::sleep(PATIENCE);
        let mut state = STATE.lock();
        idle_looks = if state.forks.is_empty() { idle_looks + 1 } else { 0 };
        if idle_looks == IDLE_LOOKS {
            return state.is_running = false;
        }
        for Watched { fork, seen } in &mut state.forks {
            // SAFETY: a fork is not joined while it is in the list.
            let fork = unsafe { &**fork };
            let next = fork.first_unseated();
            if seen.replace(next) == Some(next) {
                fork.seat_all();
            }
        }
    }
}
