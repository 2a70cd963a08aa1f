//! `parallel`: how many threads a team gets, and which of them are real.
//!
//! Outside `teams`, and wherever the cores suffice, a team has the threads that it asks for. But code for a GPU names a
//! hundred threads for each of a thousand teams. Most of it shares a loop or asks for the team's size, and so is right
//! with any number; some indexes a tile by thread number, and is right only with the number that it names. Such a team
//! starts with one thread and no size, and the first thing that depends on the size decides it:
//!
//! | The first thread | The team gets |
//! |---|---|
//! | Shares a loop | Its share of the cores; or a modest `num_threads`, one thread after another |
//! | Asks for the size | Its share of the cores; or a modest named number, one thread after another |
//! | Reaches a barrier | The named number, each a real thread |
//! | Ends | The named number, one thread after another |
//!
//! Threads that run one after another become real as soon as one of them has to wait, or the `watchdog` sees them stand still.
//!
//! A team outside `teams` that names no number is in the same plight while other threads' kernels take some of the cores.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use ferry_sys::sanitizer::seeks_races;

use crate::config::{Config, host};
use crate::fork::{Fork, Helpers, Work};
use crate::history::{History, Site};
use crate::launchers::Launcher;
use crate::league::Member;
use crate::places::{Placement, ProcBind};
use crate::pool::{self, MAX_SEATS};
use crate::races::FiberGroup;
use crate::sync::Shared;
use crate::thread::{Icvs, Thread};
use crate::wait::{Cores, now};
use crate::{target_tasks, watchdog};

/// A named number of threads is modest up to this many in a team, and up to that many in the whole launch.
pub const MODEST_TEAM: u32 = 64;
const MODEST_LAUNCH: u64 = 1024;

#[derive(Debug, Clone, Copy, Default)]
pub struct ParallelClauses {
    /// Zero if the clause is not given.
    pub num_threads: u32,
    pub strict: bool,
    pub proc_bind: Option<ProcBind>,
    /// Whether the body may make tasks, which threads that have finished must then stay for.
    pub may_have_tasks: bool,
}

/// What a thread is about to do that depends on the size of its team.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Worksharing,
    Size,
    Barrier,
    End,
}

#[derive(Clone, Copy)]
enum Size {
    /// Real threads, however many must be made.
    Exactly(u32),
    /// Real threads, as far as workers are free.
    AtMost(u32),
    /// Real threads as far as workers are free, and the others in turn. The program may know the number.
    Known {
        size: u32,
        real: u32,
    },
    /// Threads that run one after another, on up to `real` real ones.
    InTurn {
        size: u32,
        real: u32,
    },
    Open(Choice),
}

/// A team that names more threads than it has cores.
#[derive(Clone, Copy)]
struct Choice {
    named: u32,
    cores: u32,
    /// Whether the number is modest for a loop that spans all teams, and for any other region.
    for_loop: bool,
    for_region: bool,
}

pub struct Team<'a> {
    parent: &'a Thread<'a>,
    body: &'a (dyn Fn(&Thread<'_>) + Sync),
    icvs: Icvs,
    site: Site,
    wanted: Size,
    binding: Option<(Placement, ProcBind)>,
    may_have_tasks: bool,
    pub thread_limit: u32,
    /// Zero until it is decided.
    size: AtomicU32,
    /// The threads that the teams within this one have added.
    nested: AtomicU32,
    is_watched: AtomicBool,
    fork: Fork,
    pub shared: Shared,
    /// Only under ThreadSanitizer.
    pub fibers: Option<Arc<FiberGroup>>,
}

impl Thread<'_> {
    /// Runs `body` on each thread of a new team.
    #[inline]
    pub fn parallel(&self, site: Site, clauses: ParallelClauses, body: &(dyn Fn(&Thread<'_>) + Sync)) {
        let icvs = self.icvs.get();
        let (wanted, _reserved) = self.size_of_team(clauses);
        if let Size::Exactly(1) | Size::AtMost(1) | Size::Known { size: 1, .. } = wanted {
            let thread = self.child(None, 0, icvs);
            thread.placement.set(self.placement.get());
            return thread.scope(body);
        }
        let team = Team {
            parent: self,
            body,
            icvs,
            site,
            wanted,
            binding: self.placed().map(|it| (it, clauses.proc_bind.or(self.proc_bind()).unwrap_or(ProcBind::Spread))),
            may_have_tasks: clauses.may_have_tasks,
            thread_limit: self.thread_limit(),
            size: AtomicU32::new(0),
            nested: AtomicU32::new(0),
            is_watched: AtomicBool::new(false),
            fork: Fork::new(),
            shared: Shared::default(),
            fibers: seeks_races().then(FiberGroup::start),
        };
        // A league of several teams has already counted as a launch, and divided the cores.
        let is_outermost = self.level == 0 && self.team_count() == 1;
        let launcher = is_outermost.then(Launcher::current).inspect(|launcher| launcher.begin());
        if let Size::Open(_) = wanted {
            team.run_started();
        } else if !(is_outermost && team.run_on_host_threads(wanted)) {
            team.start(wanted);
            team.run_started();
        }
        launcher.inspect(|launcher| launcher.end());
        team.fibers.as_ref().inspect(|fibers| fibers.join());
    }

    #[inline]
    fn size_of_team(&self, clauses: ParallelClauses) -> (Size, Option<Reserved<'_>>) {
        let active = if self.level == 0 { 0 } else { self.active_level() };
        if active >= self.max_active_levels() {
            return (Size::Exactly(1), None);
        }
        let asked = Some(clauses.num_threads).filter(|&it| it != 0).or(self.icvs.get().threads);
        let (limit, default) = (self.thread_limit().min(MAX_SEATS), || Config::get().threads_at(self.level));
        let size = match (self.member, asked) {
            (_, Some(asked)) if clauses.strict => Size::Exactly(asked.min(MAX_SEATS)),
            _ if active != 0 => return self.size_of_nested(asked.unwrap_or_else(default), limit),
            (Some(member), _) => member.size_of_team(self, asked.map(|it| it.min(limit)), limit),
            (None, Some(asked)) => Size::Exactly(asked.min(limit)),
            (None, None) => {
                let size = default().min(limit);
                match self.part_of(size) {
                    real if real == size || !self.may_get_fewer() => Size::Known { size, real },
                    cores => Size::Open(Choice { named: size, cores, for_loop: false, for_region: false }),
                }
            }
        };
        (size, None)
    }

    /// All teams within the outermost one draw on what that leaves of the `limit`.
    #[cold]
    fn size_of_nested(&self, asked: u32, limit: u32) -> (Size, Option<Reserved<'_>>) {
        let teams = self.ancestors().filter_map(|thread| thread.team);
        let Some(outermost) = teams.filter(|team| team.size_so_far() > 1).last() else {
            return (Size::Exactly(1), None);
        };
        let more = |busy: u32| (asked - 1).min(limit.saturating_sub(outermost.size_so_far() + busy));
        let (Ok(busy) | Err(busy)) = outermost.nested.fetch_update(Relaxed, Relaxed, |busy| Some(busy + more(busy)));
        (Size::Exactly(1 + more(busy)), Some(Reserved(&outermost.nested, more(busy))))
    }

    /// This thread's part of some `threads`, while other threads of the program launch kernels too.
    #[inline]
    fn part_of(&self, threads: u32) -> u32 {
        let shares = threads > 1 && self.level == 0 && self.team_count() == 1 && !seeks_races();
        if shares { (threads / Launcher::current().active(now())).max(1) } else { threads }
    }

    /// Other runtimes give one thread to a kernel that is deferred, or launched from a parallel region. So its code is
    /// right with fewer than usual, unless it has asked how many it will get.
    fn may_get_fewer(&self) -> bool {
        let counts_on_size = self.has_asked_size.get() || self.icvs.get().dynamic == Some(false);
        !counts_on_size && (pool::is_worker() || host().is_in_parallel())
    }
}

/// Threads that count against the limit until this is dropped.
struct Reserved<'a>(&'a AtomicU32, u32);

impl Drop for Reserved<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Member<'_> {
    #[inline]
    fn size_of_team(&self, thread: &Thread<'_>, asked: Option<u32>, budget: u32) -> Size {
        let (league, cores) = (self.league, self.league.threads_per_team);
        let limit = Some(league.named_threads.min(budget)).filter(|&it| it != 0 && !self.is_adaptive.get());
        let Some(named) = asked.or(limit) else {
            let choice = Choice { named: cores, cores, for_loop: false, for_region: false };
            let is_open = league.fibers.is_some() && thread.region.trip_count != 0;
            return match thread.part_of(cores) {
                _ if is_open => Size::Open(choice),
                real if self.is_adaptive.get() => Size::Known { size: cores, real },
                real => Size::AtMost(real),
            };
        };
        let is_modest = |teams: u64| named <= MODEST_TEAM && teams.saturating_mul(named.into()) <= MODEST_LAUNCH;
        // Each iteration of `distribute` may be a region of its own.
        let for_region = is_modest(self.distributed.get().max(thread.region.trip_count).max(league.count.into()));
        if named <= cores || asked.is_some() && for_region {
            return Size::Exactly(named);
        }
        Size::Open(Choice { named, cores, for_loop: asked.is_some() && is_modest(league.count.into()), for_region })
    }
}

impl Team<'_> {
    /// Only the first thread can find the size open, since no other exists by then.
    #[inline]
    pub fn size(&self, need: Need) -> u32 {
        match (self.size.load(Acquire), self.wanted) {
            (0, Size::Open(choice)) => self.decide(choice, need),
            (size @ 2.., Size::Open(_)) if matches!(need, Need::Worksharing | Need::Size) => {
                History::of(self.site).note_asking();
                size
            }
            (size, _) => size,
        }
    }

    /// Zero while it is open.
    #[inline]
    pub fn size_so_far(&self) -> u32 {
        self.size.load(Acquire)
    }

    #[inline]
    fn decide(&self, Choice { named, cores, for_loop, for_region }: Choice, need: Need) -> u32 {
        // Fibers race without running at once.
        let (has_fibers, is_loop) = (self.fibers.is_some(), self.parent.region.trip_count != 0);
        let in_turn = Size::InTurn { size: named, real: if has_fibers { 1 } else { cores } };
        self.start(match need {
            Need::Worksharing if for_loop => in_turn,
            Need::Worksharing if has_fibers && is_loop => Size::InTurn { size: cores, real: 1 },
            Need::Size if for_region => Size::Known { size: named, real: cores },
            Need::Worksharing | Need::Size => Size::AtMost(cores),
            // An earlier team went on to share a loop or to ask for its size.
            Need::Barrier if !for_region && History::of(self.site).asks() => Size::AtMost(cores),
            Need::Barrier => Size::Exactly(named),
            Need::End => in_turn,
        })
    }

    /// Starts the other threads, and returns the size.
    #[inline]
    fn start(&self, size: Size) -> u32 {
        if let Size::AtMost(1) = size {
            self.size.store(1, Release);
            return 1;
        }
        self.start_several(size)
    }

    #[inline(never)]
    fn start_several(&self, size: Size) -> u32 {
        let size = match size {
            // Races must show however few the cores are.
            Size::AtMost(size) | Size::Known { size, .. } if self.fibers.is_some() => Size::Exactly(size),
            size => size,
        };
        let (most, real) = match size {
            Size::Exactly(size) | Size::AtMost(size) => (size, size),
            Size::InTurn { size, real } | Size::Known { size, real } => (size, real),
            Size::Open(_) => unreachable!("the size has been chosen"),
        };
        let capacity = self.parent.member.map_or(real, |member| member.league.capacity);
        let helpers = Helpers { wanted: real - 1, among: capacity - 1 + target_tasks::runners(), guest: None };
        // SAFETY: a size is decided once, and the team is joined before it is dropped.
        let seated = 1 + unsafe { self.fork.start(self, most, helpers) };
        let (count, first_unseated) = match size {
            Size::AtMost(_) => (seated, most),
            Size::Exactly(_) => {
                (seated..most).for_each(|number| self.fork.assign(number));
                (most, most)
            }
            _ => (most, seated),
        };
        self.shared.set_in_turn(first_unseated < most || matches!(size, Size::InTurn { .. }));
        self.fork.release_from(first_unseated);
        if first_unseated < most && matches!(size, Size::Known { .. }) {
            self.is_watched.store(true, Relaxed);
            // SAFETY: the items are released, and `run_started` ends the watch.
            unsafe { watchdog::watch(&self.fork) };
        }
        self.size.store(count, Release);
        count
    }

    #[inline]
    fn run_started(&self) {
        self.run(0, 0);
        if self.size.load(Acquire) == 1 {
            return;
        }
        if self.is_watched.load(Relaxed) {
            self.fork.run_unseated(0);
            watchdog::unwatch(&self.fork);
        }
        // A real thread has storage, locks and a place of its own, so no other may stand in for it.
        if self.shared.is_in_turn() || self.parent.member.is_some() && matches!(self.wanted, Size::AtMost(_)) {
            self.fork.join(None, self.cores());
        } else {
            self.fork.await_seats(self.cores());
        }
    }

    fn run_on_host_threads(&self, size: Size) -> bool {
        struct Seating<'a>(&'a Team<'a>, u32);
        // SAFETY: the closure below uses only the team's atomics.
        unsafe impl Sync for Seating<'_> {}
        let size = match size {
            Size::Exactly(size) | Size::AtMost(size) => size,
            Size::Known { size, real } if size == real => size,
            _ => return false,
        };
        let seating = &Seating(self, size);
        // The host's threads cannot be moved to where a clause wants them.
        self.binding.is_none_or(|(_, policy)| Some(policy) == self.parent.proc_bind())
            && self.fork.run_on_host_threads(self, size, size, &|| {
                seating.0.size.store(seating.1, Release);
                seating.0.fork.seat_all();
            })
    }

    /// Must come before a thread waits for another.
    #[inline]
    pub fn make_threads_real(&self) {
        if self.shared.is_in_turn() {
            self.fork.seat_all();
        }
    }

    pub fn cores(&self) -> Cores {
        let teams = self.parent.member.map_or(1, |member| member.league.count.min(member.league.capacity));
        let threads = self.size.load(Acquire).saturating_mul(teams);
        if threads > Config::get().cores { Cores::Crowded } else { Cores::Enough }
    }
}

impl Work for Team<'_> {
    #[inline]
    fn run(&self, number: u32, _seat: u32) {
        // The size is known a moment after the last seat has been offered.
        while number != 0 && self.size.load(Acquire) == 0 {
            std::thread::yield_now();
        }
        let thread = self.parent.child(Some(self), number, self.icvs);
        if let Some((placement, policy)) = self.binding {
            thread.settle(placement.of_child(policy, number, self.size.load(Acquire).max(1)));
        }
        let body = |thread: &Thread<'_>| {
            (self.body)(thread);
            if self.size(Need::End) > 1 && self.may_have_tasks && !self.shared.is_in_turn() {
                thread.barrier();
            }
        };
        match &self.fibers {
            None => thread.scope(body),
            Some(fibers) => fibers.run_thread(number, &mut || thread.scope(body)),
        }
    }
}
