//! What the threads of a team wait for each other with: barriers, `single`, reductions and cancellation.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};

use ferry_sys::sanitizer::{Clock, hide_accesses, seeks_races, show_accesses};

use crate::config::Config;
use crate::loops::SharedLoops;
use crate::tasks::Queue;
use crate::team::{Need, Team};
use crate::thread::Thread;
use crate::wait::{Lock, Signal};

/// What the threads of a team write. It lies apart from what they only read.
#[derive(Default)]
#[repr(align(64))]
pub struct Shared {
    arrived: AtomicU32,
    /// The number of barriers that have been passed.
    generation: AtomicU32,
    /// The number of `single` constructs that have been taken.
    singles: AtomicU32,
    /// In a static loop that has met `ordered`: one more than the number of the thread whose turn it is.
    turn: AtomicU32,
    reduction_lock: Lock,
    in_turn: AtomicBool,
    region_cancelled: AtomicBool,
    worksharing_cancelled: AtomicBool,
    broadcast: AtomicUsize,
    pub loops: SharedLoops,
    pub tasks: OnceLock<Arc<Queue>>,
}

impl Shared {
    /// Whether the threads run one after another, for as long as none has to wait.
    #[inline]
    pub fn is_in_turn(&self) -> bool {
        self.in_turn.load(Relaxed)
    }

    pub fn set_in_turn(&self, in_turn: bool) {
        self.in_turn.store(in_turn, Relaxed);
    }

    pub fn generation(&self) -> u32 {
        self.generation.load(Acquire)
    }

    pub fn is_cancelled(&self) -> bool {
        self.region_cancelled.load(Acquire)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cancel {
    Parallel,
    Worksharing,
    Taskgroup,
}

impl Team<'_> {
    #[inline]
    pub fn signal(&self) -> &'static Signal {
        Signal::of(self)
    }

    /// Waits for another thread of the team, unless the region is cancelled.
    pub fn wait_until(&self, mut done: impl FnMut() -> bool) {
        if !done() {
            self.make_threads_real();
            self.signal().wait_until(self.cores(), || done() || self.shared.is_cancelled());
        }
    }
}

impl<'a> Thread<'a> {
    /// The team, if it has other threads.
    #[inline]
    pub(crate) fn company(&self, need: Need) -> Option<(&'a Team<'a>, u32)> {
        self.team.map(|team| (team, team.size(need))).filter(|&(_, size)| size > 1)
    }

    /// Waits for the team and its tasks. Says whether the region has been cancelled.
    pub fn barrier(&self) -> bool {
        let Some((team, size)) = self.company(Need::Barrier) else {
            self.run_all_tasks();
            self.follow_tasks(0);
            return false;
        };
        team.make_threads_real();
        let generation = team.shared.generation();
        let clock = team.fibers.as_ref().map(|fibers| fibers.barrier(generation));
        clock.inspect(|clock| clock.release());
        self.await_team(team, size, generation);
        if let Some(clock) = clock {
            clock.acquire();
            self.follow_tasks(generation);
        }
        team.shared.is_cancelled()
    }

    #[inline]
    fn await_team(&self, team: &Team<'_>, size: u32, generation: u32) {
        let shared = &team.shared;
        if shared.arrived.fetch_add(1, AcqRel) + 1 == size && !shared.is_cancelled() {
            self.run_all_tasks();
            shared.arrived.store(0, Relaxed);
            shared.turn.store(0, Relaxed);
            shared.worksharing_cancelled.store(false, Relaxed);
            shared.generation.store(generation.wrapping_add(1), Release);
            return team.signal().notify();
        }
        self.run_tasks_until(|| {
            let has_turn = shared.turn.load(Acquire) == self.number + 1;
            let is_over = shared.generation.load(Acquire) != generation;
            if has_turn
                && !is_over
                && shared.turn.compare_exchange(self.number + 1, self.number + 2, AcqRel, Relaxed).is_ok()
            {
                team.signal().notify();
            }
            is_over || shared.is_cancelled()
        });
    }

    /// `flush`, which atomics that order memory call too. A thread that keeps at it is waiting for another of its team.
    pub fn flush(&self) {
        const WAITING: u32 = 1000;
        fence(SeqCst);
        self.flushes.update(|count| count.wrapping_add(1));
        if self.flushes.get() == WAITING {
            self.company(Need::Barrier).inspect(|(team, _)| team.make_threads_real());
        }
    }

    /// For `ordered` in a loop that gives each thread one block, and ends in a barrier: waits until the threads of all
    /// earlier blocks are there.
    pub(crate) fn await_earlier_blocks(&self, team: &Team<'_>) {
        if self.number != 0 {
            if team.shared.turn.compare_exchange(0, 1, AcqRel, Relaxed).is_ok() {
                team.signal().notify();
            }
            team.wait_until(|| team.shared.turn.load(Acquire) == self.number + 1);
        }
    }

    /// Says whether this thread is the one to run a `single` construct.
    pub fn single(&self) -> bool {
        let Some((team, size)) = self.company(Need::Worksharing) else { return true };
        let seen = self.loops.singles.replace(self.loops.singles.get().wrapping_add(1));
        // The first thread to come would take them all, and race with nobody.
        if team.fibers.is_some() {
            return seen.wrapping_add(1) % size == self.number;
        }
        team.shared.singles.compare_exchange(seen, seen.wrapping_add(1), AcqRel, Relaxed).is_ok()
    }

    /// `copyprivate`: one thread has a `word`, and each of the others runs `receive` with it while that thread waits.
    pub fn broadcast(&self, word: Option<usize>, receive: impl FnOnce(usize)) {
        let Some((team, _)) = self.company(Need::Worksharing) else { return };
        word.inspect(|&word| team.shared.broadcast.store(word, Relaxed));
        if !self.barrier() && word.is_none() {
            receive(team.shared.broadcast.load(Relaxed));
        }
        self.barrier();
    }

    /// The lock under which this thread adds its result to the original: among the threads of its team, or among the
    /// teams of its league. `None` if it is alone.
    #[inline]
    fn reduction_lock(&self) -> Option<&Lock> {
        match (self.team, self.member) {
            (Some(team), _) => (team.size_so_far() != 1).then_some(&team.shared.reduction_lock),
            (None, Some(member)) if self.level == 0 && member.league.count > 1 => Some(&member.league.reduction_lock),
            _ => None,
        }
    }

    /// Lets this thread add its result to the original.
    #[inline]
    pub fn begin_reduction(&self) {
        let Some(lock) = self.reduction_lock() else { return };
        self.member.filter(|_| self.level == 0).inspect(|member| member.note_reduction());
        lock.acquire();
        if seeks_races() {
            self.announce_reduction(Clock::acquire, hide_accesses);
        }
    }

    #[inline]
    pub fn end_reduction(&self) {
        let Some(lock) = self.reduction_lock() else { return };
        if seeks_races() {
            self.announce_reduction(Clock::release, show_accesses);
        }
        lock.release();
    }

    /// Threads take turns. Teams that did would hand that order on with their fibers, so only the first is seen at all.
    #[cold]
    fn announce_reduction(&self, among_threads: fn(&Clock), among_teams: fn()) {
        match self.fibers() {
            Some(fibers) => among_threads(&fibers.reduction),
            None if self.team_number() != 0 => among_teams(),
            None => {}
        }
    }

    /// Says whether cancellation is on, so that the thread must leave the construct.
    pub fn cancel(&self, construct: Cancel) -> bool {
        if !Config::get().cancellation {
            return false;
        }
        match (construct, self.company(Need::Size)) {
            (Cancel::Taskgroup, _) => return self.cancel_taskgroup(),
            (Cancel::Parallel, Some((team, _))) => {
                team.shared.region_cancelled.store(true, Release);
                team.signal().notify();
            }
            (Cancel::Worksharing, Some((team, _))) => {
                team.shared.worksharing_cancelled.store(true, Release);
                self.exhaust_loop(team);
            }
            (_, None) => {}
        }
        true
    }

    pub fn is_cancelled(&self, construct: Cancel) -> bool {
        match construct {
            Cancel::Parallel => self.team.is_some_and(|team| team.shared.is_cancelled()),
            Cancel::Worksharing => self.team.is_some_and(|team| team.shared.worksharing_cancelled.load(Acquire)),
            Cancel::Taskgroup => self.is_task_cancelled(),
        }
    }
}
