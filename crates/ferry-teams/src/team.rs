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
//! Threads that run one after another become real as soon as one of them has to wait.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferry_sys::sanitizer::seeks_races;

use crate::config::Config;
use crate::fork::{Fork, Helpers, Work};
use crate::history::{History, Site};
use crate::launchers::Launcher;
use crate::league::Member;
use crate::places::{Placement, ProcBind};
use crate::pool::MAX_SEATS;
use crate::races::FiberGroup;
use crate::sync::Shared;
use crate::target_tasks;
use crate::thread::{Icvs, Thread};
use crate::wait::{Cores, now};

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
    /// Real threads, as far as workers are free and other launches leave cores.
    AtMost(u32),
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
    fork: Fork,
    pub shared: Shared,
    /// Only under ThreadSanitizer.
    pub fibers: Option<Arc<FiberGroup>>,
}

impl Thread<'_> {
    /// Runs `body` on each thread of a new team.
    #[inline]
    pub fn parallel(&self, site: Site, clauses: ParallelClauses, body: &(dyn Fn(&Thread<'_>) + Sync)) {
        let (icvs, wanted) = (self.icvs.get(), self.size_of_team(clauses));
        if let Size::Exactly(1) | Size::AtMost(1) = wanted {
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
            fork: Fork::new(),
            shared: Shared::default(),
            fibers: seeks_races().then(FiberGroup::start),
        };
        if let Size::Open(_) = wanted {
            team.run_undecided()
        } else {
            team.run_decided()
        }
        team.fibers.as_ref().inspect(|fibers| fibers.join());
    }

    #[inline]
    fn size_of_team(&self, clauses: ParallelClauses) -> Size {
        let active = if self.level == 0 { 0 } else { self.active_level() };
        if active >= self.max_active_levels() {
            return Size::Exactly(1);
        }
        let asked = Some(clauses.num_threads).filter(|&it| it != 0).or(self.icvs.get().threads);
        let budget = self.thread_budget().min(MAX_SEATS);
        match (self.member.filter(|_| active == 0), asked) {
            (_, Some(asked)) if clauses.strict => Size::Exactly(asked.min(MAX_SEATS)),
            (Some(member), _) => member.size_of_team(self, asked.map(|it| it.min(budget)), budget),
            (None, Some(asked)) => Size::Exactly(asked.min(budget)),
            (None, None) if active == 0 => Size::AtMost(Config::get().threads_at(self.level).min(budget)),
            (None, None) => Size::Exactly(Config::get().threads_at(self.level).min(budget)),
        }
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
            return if is_open { Size::Open(choice) } else { Size::AtMost(cores) };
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
            Need::Size if for_region => in_turn,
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
            Size::AtMost(most) if self.fibers.is_some() => Size::Exactly(most),
            size => size,
        };
        let (most, real) = match size {
            Size::Exactly(size) | Size::AtMost(size) => (size, size),
            Size::InTurn { size, real } => (size, real),
            Size::Open(_) => unreachable!("the size has been chosen"),
        };
        let capacity = self.parent.member.map_or(real, |member| member.league.capacity);
        let helpers = Helpers { wanted: real - 1, among: capacity - 1 + target_tasks::runners(), guest: None };
        // SAFETY: a size is decided once, and the team is joined before it is dropped.
        let seated = 1 + unsafe { self.fork.start(self, most, helpers) };
        let (count, first_unseated) = if let Size::AtMost(_) = size { (seated, most) } else { (most, seated) };
        self.shared.set_in_turn(matches!(size, Size::InTurn { .. }));
        self.size.store(count, Release);
        self.fork.release_from(first_unseated);
        if let Size::Exactly(_) = size {
            self.fork.seat_all();
        }
        count
    }

    #[inline]
    fn run_undecided(&self) {
        self.run(0, 0);
        if self.size.load(Acquire) > 1 {
            self.fork.join(None, self.cores());
        }
    }

    fn run_decided(&self) {
        // A league of several teams has already counted as a launch, and divided the cores.
        let is_outermost = self.parent.level == 0 && self.parent.team_count() == 1;
        let launcher = is_outermost.then(Launcher::current).inspect(|launcher| launcher.begin());
        let size = match (self.wanted, launcher) {
            (Size::AtMost(most), Some(launcher)) if self.fibers.is_none() => {
                Size::AtMost((most / launcher.active(now())).max(1))
            }
            (size, _) => size,
        };
        if !(is_outermost && self.run_on_host_threads(size)) {
            self.start(size);
            self.run_undecided();
        }
        launcher.inspect(|launcher| launcher.end());
    }

    fn run_on_host_threads(&self, size: Size) -> bool {
        struct Seating<'a>(&'a Team<'a>, u32);
        // SAFETY: the closure below uses only the team's atomics.
        unsafe impl Sync for Seating<'_> {}
        let (Size::Exactly(size @ 2..) | Size::AtMost(size @ 2..)) = size else { return false };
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
