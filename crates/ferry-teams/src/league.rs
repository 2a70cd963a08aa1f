//! `teams`. A team is a work item, not a thread: each runs to its end on whichever thread takes it.
//!
//! Where the program leaves the number open, a kernel that is one `distribute` loop gets a few teams for each core, which
//! evens out the load. Any other gets one team, since each team would repeat its code.
//!
//! Many teams that each get a few iterations are a waste. OpenMP does not say which team runs an iteration, so once a
//! launch has shown that a kernel never asks for its team's number and has no chunks, its teams form a few *runs*, and the first team of
//! each gets the iterations of them all.
//!
//! Neither choice depends on timing, so a reduction adds up the same partial results every time. Timing only decides how
//! many threads share the teams.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use ferry_sys::sanitizer::seeks_races;

use crate::config::Config;
use crate::fork::{Fork, Helpers, Work};
use crate::history::{History, Site};
use crate::launchers::Launcher;
use crate::places::{Placement, ProcBind};
use crate::races::{self, FiberGroup};
use crate::schedule::{Share, block};
use crate::target_tasks;
use crate::team::MODEST_TEAM;
use crate::thread::{Icvs, Region, Thread};
use crate::wait::{Cores, Lock, MICROSECOND, now};

/// The least work that pays for bringing in one more thread, and for moving data to its cache.
const GRAIN: u64 = MICROSECOND;
/// From here on, an even load matters more than warm caches, and the kernel's scheduler can divide the cores.
const LONG: u64 = 1000 * MICROSECOND;
/// Enough pieces for each thread to even out the load.
const PIECES_PER_THREAD: u32 = 8;
/// The iterations that make it worth having more than one run for each core, where the program has not asked for that.
const ITERATIONS_PER_RUN: u64 = 1 << 15;
/// The stack of a team that has no large private array.
const PLAIN_FRAMES: usize = 8 << 10;

/// Zero stands for a clause that is not given.
#[derive(Debug, Clone, Copy, Default)]
pub struct TeamsClauses {
    pub num_teams: u32,
    pub thread_limit: u32,
}

pub struct League<'a> {
    region: &'a Region<'a>,
    body: &'a (dyn Fn(&Thread<'_>) + Sync),
    icvs: Icvs,
    history: Option<&'static History>,
    placement: Option<Placement>,
    pub count: u32,
    is_count_open: bool,
    /// As many as `count`, unless teams are merged.
    runs: u32,
    /// The work items that the runs are dealt into.
    pieces: u32,
    /// The threads that the whole league may keep busy, and the part of them that falls to each team.
    pub capacity: u32,
    pub threads_per_team: u32,
    pub thread_limit: u32,
    /// The `thread_limit` clause, or zero.
    pub named_threads: u32,
    pub reduction_lock: Lock,
    /// Only under ThreadSanitizer.
    pub fibers: Option<Arc<FiberGroup>>,
}

/// One team of a league.
pub struct Member<'a> {
    pub league: &'a League<'a>,
    number: u32,
    /// The run whose iterations this team takes.
    run: Option<u32>,
    /// The length of its latest `distribute` loop, each iteration of which may fork threads.
    pub distributed: Cell<u64>,
    /// Whether it has been told how many threads it can have.
    pub is_adaptive: Cell<bool>,
}

impl Member<'_> {
    /// A program that asks for the number may size its storage by it, so it holds from then on.
    pub fn threads_for_adaptive_code(&self) -> u32 {
        self.is_adaptive.set(true);
        self.league.threads_per_team
    }

    /// For the team's own thread, above whose frames this value lies.
    #[inline]
    pub fn note_reduction(&self) {
        let here = 0_u8;
        let bytes = std::ptr::from_ref(self).addr().saturating_sub((&raw const here).addr());
        self.league.history.filter(|_| bytes > PLAIN_FRAMES).inspect(|history| history.note_private_bytes(bytes));
    }
}

impl Region<'_> {
    /// The threads that the teams of this region may keep busy.
    #[inline]
    fn capacity(&self) -> u32 {
        let config = Config::get();
        self.device.team_threads.unwrap_or(config.cores).min(config.threads_at(0))
    }

    /// The number of teams that a construct with these clauses gets.
    pub fn teams_for(&self, clauses: TeamsClauses) -> u32 {
        self.count_teams(clauses, self.device.for_teams().0)
    }

    #[inline]
    fn count_teams(&self, clauses: TeamsClauses, nteams_var: u32) -> u32 {
        if let Some(count) = [clauses.num_teams, nteams_var].into_iter().find(|&count| count != 0) {
            return count;
        }
        if seeks_races() {
            return if self.trip_count == 0 { races::TEAMS } else { races::teams_for(self.trip_count, None) };
        }
        let most = match (self.capacity(), self.threads) {
            // A number of threads that is not the limit comes from `num_threads`, and those threads need cores too.
            (capacity, threads @ 2..=MODEST_TEAM) if threads != clauses.thread_limit => capacity / threads,
            (1, _) => 1,
            (capacity, _) => capacity.saturating_mul(PIECES_PER_THREAD),
        };
        self.trip_count.min(most.into()).max(1) as u32
    }
}

impl Thread<'_> {
    /// Runs `body` on the initial thread of each team.
    pub fn teams(&self, site: Site, clauses: TeamsClauses, body: &(dyn Fn(&Thread<'_>) + Sync)) {
        let (region, (nteams_var, limit_var)) = (self.region, self.region.device.for_teams());
        let (count, capacity) = (region.count_teams(clauses, nteams_var), region.capacity());
        let thread_limit = match (clauses.thread_limit, limit_var) {
            (0, 0) => capacity.max(region.threads).max(MODEST_TEAM).min(Config::get().thread_limit),
            (0, limit) | (limit, _) => limit,
        };
        let mut league = League {
            region,
            body,
            icvs: self.icvs.get(),
            history: None,
            placement: self.placed(),
            count,
            is_count_open: clauses.num_teams == 0 && nteams_var == 0,
            runs: count,
            pieces: 1,
            capacity,
            threads_per_team: if count < capacity { (capacity / count).min(thread_limit) } else { 1 },
            thread_limit,
            named_threads: clauses.thread_limit,
            reduction_lock: Lock::new(),
            fibers: None,
        };
        if seeks_races() {
            return league.run_in_fibers(site);
        }
        if count == 1 { league.run(0, 0) } else { league.share_out(History::of(site)) }
    }

    #[inline]
    pub fn team_number(&self) -> u32 {
        let Some(member) = self.member else { return 0 };
        member.league.history.inspect(|history| history.note_asking());
        member.number
    }

    #[inline]
    pub fn team_count(&self) -> u32 {
        self.member.map_or(1, |member| member.league.count)
    }

    /// The calling team's part of a `distribute` loop. See [`Share`] for the arguments.
    #[inline]
    pub fn distribute(&self, iterations: u64, chunk: u64, reach: u64) -> Share {
        let Some(Member { league, run, distributed, .. }) = self.member else {
            return Share::of(0, 1, iterations, 0, reach);
        };
        if self.level == 0 {
            distributed.set(iterations);
        }
        // Here the program has said which team runs an iteration.
        if chunk != 0 {
            league.history.inspect(|history| history.note_asking());
        }
        let chunk = if league.runs < league.count || league.count == 1 { 0 } else { chunk };
        run.map_or(Share::none(iterations), |run| Share::of(run, league.runs, iterations, chunk, reach))
    }
}

impl League<'_> {
    /// A few teams that are no loop's may wait for each other, as the blocks of one wave on a GPU do.
    #[inline]
    fn may_wait(&self) -> bool {
        self.region.trip_count == 0 && !self.is_count_open && self.count <= self.capacity
    }

    #[cold]
    fn run_in_fibers(&mut self, site: Site) {
        let (fibers, history, iterations) = (FiberGroup::start(), History::of(site), self.region.trip_count);
        let ticks = history.estimate(iterations);
        if self.is_count_open && iterations != 0 {
            self.count = races::teams_for(iterations, ticks);
            self.runs = self.count;
        }
        // One team after another gives the same report each time, and spares the sanitizer finding one race without end.
        if ticks.is_none() && !self.may_wait() {
            self.capacity = 1;
        }
        self.threads_per_team = (Config::get().threads_at(0) / self.count).max(2).min(self.thread_limit);
        self.fibers = Some(Arc::clone(&fibers));
        // Teams that are merged would not race.
        history.note_asking();
        self.share_out(history);
        fibers.join();
    }

    fn share_out(&mut self, history: &'static History) {
        let iterations = if self.region.trip_count == 0 { self.count.into() } else { self.region.trip_count };
        let (estimate, launcher, start) = (history.estimate(iterations), Launcher::current(), now());
        self.history = Some(history);
        if estimate.is_some() && !history.asks() {
            let for_count = if self.is_count_open { iterations / ITERATIONS_PER_RUN } else { u64::MAX };
            // Each run fills and adds up a copy of every array in a reduction.
            let worthwhile = for_count.min(iterations.checked_div(history.private_bytes()).unwrap_or(u64::MAX));
            let per_thread = worthwhile.min(u32::MAX.into()) as u32 / self.capacity;
            self.runs = self.count.min(self.capacity.saturating_mul(per_thread.clamp(1, PIECES_PER_THREAD)));
        }
        let (runners, most) = (target_tasks::runners(), self.capacity.min(self.runs));
        let short = estimate.filter(|&ticks| ticks < LONG && !self.may_wait());
        let threads = match short {
            Some(..=GRAIN) => 1,
            Some(ticks) => {
                let launchers = launcher.active(start) + runners.saturating_sub(1);
                ((ticks / GRAIN) as u32).min(self.capacity / launchers).clamp(1, most)
            }
            None => most,
        };
        self.pieces = if short.is_some() { threads } else { self.runs.min(threads.saturating_mul(PIECES_PER_THREAD)) };
        launcher.begin();
        let ticks = if self.pieces == 1 {
            self.run(0, 0);
            now().wrapping_sub(start)
        } else {
            self.run_on(threads, runners, short.is_some()).saturating_mul(self.pieces.into())
        };
        history.record(iterations, ticks);
        launcher.end();
    }

    /// Returns the ticks of one piece.
    fn run_on(&self, threads: u32, runners: u32, is_short: bool) -> u64 {
        struct Timed<'a>(&'a League<'a>, std::sync::atomic::AtomicU64);
        impl Work for Timed<'_> {
            fn run(&self, piece: u32, seat: u32) {
                let start = if piece == 0 { now() } else { 0 };
                self.0.run(piece, seat);
                if piece == 0 {
                    self.1.store(now().wrapping_sub(start), std::sync::atomic::Ordering::Relaxed);
                }
            }
        }
        let (fork, work) = (Fork::new(), Timed(self, 0.into()));
        if !fork.run_on_host_threads(&work, self.pieces, threads, &|| {}) {
            target_tasks::with_creator(|guest| {
                // The thread that has started a `nowait` region has a core. If it is not waiting, a short kernel
                // does without that core, and a long one shares it.
                let wanted = threads - 1 + u32::from(guest.is_some() && !is_short);
                let helpers = Helpers { wanted, among: self.capacity - 1 + runners, guest };
                // SAFETY: the fork is new, and is joined below.
                fork.release_from(1 + unsafe { fork.start(&work, self.pieces, helpers) });
                work.run(0, 0);
                fork.join(guest, Cores::Enough);
            });
        }
        work.1.into_inner()
    }

    #[inline]
    fn run(&self, piece: u32, seat: u32) {
        let seats = self.count.min(self.capacity);
        let placement = self.placement.map(|it| it.of_child(ProcBind::Spread, seat % seats, seats));
        for run in part(piece, self.pieces, self.runs) {
            let teams = if self.runs == self.count { run..run + 1 } else { part(run, self.runs, self.count) };
            self.run_team(teams.start, Some(run), placement);
            // Where the kernel is nothing but the loop, a team without iterations has nothing to do.
            if self.region.trip_count == 0 {
                teams.skip(1).for_each(|number| self.run_team(number, None, placement));
            }
        }
    }

    #[inline]
    fn run_team(&self, number: u32, run: Option<u32>, placement: Option<Placement>) {
        let member = Member { league: self, number, run, distributed: Cell::new(0), is_adaptive: Cell::new(false) };
        let thread = Thread::initial(self.region, Some(&member));
        thread.icvs.set(self.icvs);
        placement.inspect(|&placement| thread.settle(placement));
        match &self.fibers {
            None => thread.scope(self.body),
            Some(fibers) => fibers.run_team(number, &mut || thread.scope(self.body)),
        }
    }
}

#[inline]
fn part(index: u32, count: u32, total: u32) -> Range<u32> {
    let Range { start, end } = block(index.into(), count.into(), total.into());
    start as u32..end as u32
}
