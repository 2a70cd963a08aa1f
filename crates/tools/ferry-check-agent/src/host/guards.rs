//! Makes chosen pages fault, and lets single accesses through.
//!
//! With a protection key, a guarded page carries the key, and a thread gets through by opening the key for itself.
//! Without one it is `PROT_NONE`, and getting through takes a *window*, in which other threads get through unseen.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferry_check_wire::Span;

use crate::platform::memory::READ_WRITE;
use crate::platform::thread::Thread;
use crate::platform::{gate, keys};

/// Whether any thread has been started that is not ferry's own.
pub static HAS_THREADS: AtomicBool = AtomicBool::new(false);

/// Whether another thread's writes could pass through a window.
pub fn windows_leak() -> bool {
    keys::key().is_none() && HAS_THREADS.load(Relaxed)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guard {
    Open,
    /// Only writes fault, and no key gets them through.
    ReadOnly,
    Closed,
}

/// Runs of pages that are not open, by their start.
#[derive(Default)]
struct Runs(BTreeMap<usize, (usize, Guard)>);

impl Runs {
    fn within(&self, span: Span) -> impl Iterator<Item = (Span, Guard)> {
        let runs = self.0.range(..span.end).rev().take_while(move |(_, (end, _))| *end > span.begin);
        runs.map(|(&begin, &(end, guard))| (Span { begin, end }, guard))
    }

    fn set(&mut self, mut pages: Span, guard: Guard) {
        let neighbourhood = Span { begin: pages.begin.saturating_sub(1), end: pages.end + 1 };
        for (run, old) in self.within(neighbourhood).collect::<Vec<_>>() {
            self.0.remove(&run.begin);
            if old == guard {
                pages = pages.hull(run);
                continue;
            }
            let rests =
                [Span { end: run.end.min(pages.begin), ..run }, Span { begin: run.begin.max(pages.end), ..run }];
            self.0.extend(rests.iter().filter(|rest| rest.begin < rest.end).map(|rest| (rest.begin, (rest.end, old))));
        }
        if guard != Guard::Open {
            self.0.insert(pages.begin, (pages.end, guard));
        }
    }
}

pub struct Guards {
    runs: Runs,
    /// By thread.
    windows: Vec<(usize, Span)>,
    /// The protection of an open page.
    access: i32,
    /// The kernel has run out of memory areas. Everything is open, for good.
    out_of_areas: bool,
}

impl Guards {
    pub fn new(executable: bool) -> Self {
        let access = READ_WRITE | if executable { libc::PROT_EXEC } else { 0 };
        Self { runs: Runs::default(), windows: Vec::new(), access, out_of_areas: false }
    }

    pub fn is_out_of_areas(&self) -> bool {
        self.out_of_areas
    }

    pub fn guard_at(&self, address: usize) -> Guard {
        self.runs.within(Span::new(address, 1)).next().map_or(Guard::Open, |(_, guard)| guard)
    }

    /// The pages that `span` touches and that are not open.
    pub fn guarded(&self, span: Span) -> Vec<Span> {
        let pages = span.whole_pages();
        self.runs.within(pages).map(|(run, _)| run.clipped(pages)).filter(|run| !run.is_empty()).collect()
    }

    /// The pages must be writable when they are open.
    pub fn set(&mut self, span: Span, guard: Guard) {
        let pages = span.whole_pages();
        let is_so = || self.runs.within(pages).next().is_some_and(|(run, old)| old == guard && run.covers(pages));
        if guard == Guard::Open {
            let guarded = self.guarded(pages);
            guarded.into_iter().for_each(|run| self.change(run, guard));
        } else if !pages.is_empty() && !self.out_of_areas && !is_so() {
            self.change(pages, guard);
        }
    }

    /// Sets many pages, in rising order, with one call for each run.
    pub fn set_each(&mut self, pages: impl IntoIterator<Item = (Span, Guard)>) {
        let mut run = (Span::default(), Guard::Open);
        for (page, guard) in pages {
            if (run.0.end, run.1) == (page.begin, guard) {
                run.0.end = page.end;
            } else {
                self.set(run.0, run.1);
                run = (page, guard);
            }
        }
        self.set(run.0, run.1);
    }

    fn change(&mut self, pages: Span, guard: Guard) {
        self.runs.set(pages, guard);
        self.apply(pages, guard);
    }

    fn apply(&mut self, pages: Span, guard: Guard) {
        // A window is never closed, even for a moment: a system call may be using it.
        let window = self.windows.iter().map(|(_, window)| window.clipped(pages)).find(|part| !part.is_empty());
        if let Some(window) = window.filter(|_| guard != Guard::Open) {
            let rests = [Span { end: window.begin, ..pages }, Span { begin: window.end, ..pages }];
            return rests.into_iter().filter(|rest| !rest.is_empty()).for_each(|rest| self.apply(rest, guard));
        }
        if !protect(pages, guard, self.access) && !self.out_of_areas {
            self.out_of_areas = true;
            // Opening a run merges areas, which makes room for the others.
            let runs: Vec<_> = std::mem::take(&mut self.runs).within(Span::EVERYTHING).collect();
            runs.into_iter()
                .map(|(run, _)| run)
                .chain([pages])
                .for_each(|run| _ = protect(run, Guard::Open, self.access));
        }
    }

    /// Lets the calling thread at `span`, if its key is open, until it closes its windows.
    pub fn open_window(&mut self, span: Span) {
        self.lower(Thread::current().id(), span, Guard::Open);
    }

    /// As [`open_window`](Self::open_window), for reading. No write slips through it.
    pub fn open_window_to_read(&mut self, span: Span) {
        self.lower(Thread::current().id(), span, Guard::ReadOnly);
    }

    fn lower(&mut self, owner: usize, span: Span, guard: Guard) {
        if keys::key().is_none() && !span.is_empty() {
            self.guarded(span).into_iter().for_each(|run| self.apply(run, guard));
            self.windows.push((owner, span.whole_pages()));
        }
    }

    pub fn close_windows(&mut self) {
        self.close_windows_of(Thread::current().id());
    }

    /// Replaces the calling thread's one window that outlasts its steps and system calls.
    pub fn hold_open(&mut self, span: Option<Span>) {
        let owner = Thread::current().id() + 1;
        self.close_windows_of(owner);
        span.into_iter().for_each(|span| self.lower(owner, span, Guard::Open));
    }

    fn close_windows_of(&mut self, me: usize) {
        let mine: Vec<_> = self.windows.extract_if(.., |(thread, _)| *thread == me).collect();
        mine.into_iter().for_each(|(_, window)| self.restore(window));
    }

    /// Runs the engine's own accesses to `span`.
    pub fn through<T>(&mut self, span: Span, body: impl FnOnce() -> T) -> T {
        let before = self.windows.len();
        self.open_window(span);
        let result = body();
        if self.windows.drain(before..).count() != 0 {
            self.restore(span.whole_pages());
        }
        result
    }

    /// Guards pages again that were opened behind the table's back.
    pub fn restore(&mut self, pages: Span) {
        let runs: Vec<_> = self.runs.within(pages).collect();
        runs.into_iter().for_each(|(run, guard)| self.apply(run.clipped(pages), guard));
    }
}

/// Changes the protection of pages, and not the table.
pub fn protect(pages: Span, guard: Guard, access: i32) -> bool {
    let (access, key) = match (guard, keys::key()) {
        (Guard::Open, _) => (access, 0),
        (Guard::ReadOnly, _) => (libc::PROT_READ, 0),
        (Guard::Closed, Some(key)) => (access, key),
        (Guard::Closed, None) => (libc::PROT_NONE, 0),
    };
    let number = if keys::key().is_some() { libc::SYS_pkey_mprotect } else { libc::SYS_mprotect };
    // SAFETY: the handlers resolve every fault that this causes.
    unsafe { gate::call(number, &[pages.begin, pages.len(), access as usize, key as usize]) == 0 }
}

#[test]
fn runs_agree_with_a_plain_array() {
    let (mut runs, mut model, mut seed) = (Runs::default(), [Guard::Open; 24], 1_usize);
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % below
    };
    for _ in 0..2000 {
        let (span, guard) =
            (Span::new(random(16), 1 + random(8)), [Guard::Open, Guard::ReadOnly, Guard::Closed][random(3)]);
        runs.set(span, guard);
        model[span.range()].fill(guard);
        let at = |index| runs.within(Span::new(index, 1)).next().map_or(Guard::Open, |(_, guard)| guard);
        assert_eq!(std::array::from_fn(at), model);
        assert_eq!(runs.0.len(), model.chunk_by(PartialEq::eq).filter(|run| run[0] != Guard::Open).count());
    }
}
