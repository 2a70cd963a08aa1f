//! Worksharing loops: static shares, chunks on demand, `ordered`, and dependences between iterations.
//!
//! All threads of a team meet the same loops in the same order. So the iterations of all its dynamic loops are numbered
//! through, and one counter serves them all, however far apart `nowait` lets the threads drift. Ordered loops have a
//! second counter of that kind.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use crate::schedule::{Schedule, ScheduleKind, Share};
use crate::team::{Need, Team};
use crate::thread::Thread;
use crate::wait::lock;

/// The values that a loop's variable takes, as bits: iteration `i` has `start + i * step`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Iterations {
    pub start: u64,
    pub step: i64,
    pub count: u64,
}

impl Iterations {
    #[inline]
    pub fn value(self, iteration: u64) -> u64 {
        self.start.wrapping_add(iteration.wrapping_mul(self.step as u64))
    }
}

#[derive(Default)]
pub struct SharedLoops {
    /// The iterations that have been handed out, and those that are past their `ordered` block.
    claimed: AtomicU64,
    ordered: AtomicU64,
    /// The loops with dependences that some thread has begun and another has not, by their number in the region.
    doacross: Mutex<Vec<(u32, u32, Arc<Doacross>)>>,
}

/// One thread's view.
#[derive(Default)]
pub struct Loops {
    pub singles: Cell<u32>,
    /// Most threads run only static loops, and pay nothing for this.
    dispatch: RefCell<Option<Dispatch>>,
}

#[derive(Default)]
struct Dispatch {
    iterations: Iterations,
    schedule: Schedule,
    /// What is left of a static schedule.
    share: Share,
    /// Where the current loop starts in each of the team's counters, and where the next will.
    claimed: Range<u64>,
    ordered: Range<u64>,
    /// Whether the thread is in a loop with an `ordered` clause, its iteration, and whether that has had its turn.
    is_ordered: bool,
    iteration: u64,
    has_had_turn: bool,
    doacross_loops: u32,
    doacross: Option<Arc<Doacross>>,
}

/// A bit for each iteration of a nest, set once it has posted.
struct Doacross {
    nest: Vec<Iterations>,
    posted: Vec<AtomicU64>,
}

impl Doacross {
    /// `None` for values outside the nest, which nobody waits for.
    fn index(&self, values: impl Iterator<Item = i64>) -> Option<u64> {
        self.nest.iter().zip(values).try_fold(0, |index, (dimension, value)| {
            let iteration =
                u64::try_from(value.wrapping_sub(dimension.start as i64).checked_div(dimension.step)?).ok()?;
            (iteration < dimension.count).then(|| index * dimension.count + iteration)
        })
    }

    fn bit(&self, index: u64) -> (&AtomicU64, u64) {
        (&self.posted[(index / 64) as usize], 1 << (index % 64))
    }
}

impl Thread<'_> {
    /// The calling thread's part of a loop with a static schedule. See [`Share`] for the arguments.
    #[inline]
    pub fn static_loop(&self, iterations: u64, chunk: u64, reach: u64) -> Share {
        Share::of(self.number, self.worksharing_threads(), iterations, chunk, reach)
    }

    /// The size of the team, for a caller that is about to share work in it.
    #[inline]
    pub fn worksharing_threads(&self) -> u32 {
        self.team.map_or(1, |team| team.size(Need::Worksharing))
    }

    /// No program code may run inside `body`.
    fn dispatch<T>(&self, body: impl FnOnce(&mut Dispatch) -> T) -> T {
        body(self.loops.dispatch.borrow_mut().get_or_insert_default())
    }

    /// Begins a loop whose chunks come from [`next_chunk`](Self::next_chunk).
    pub fn begin_loop(&self, iterations: Iterations, mut schedule: Schedule, is_ordered: bool) {
        let (threads, count) = (self.worksharing_threads(), iterations.count);
        if threads == 1 {
            schedule = Schedule::default();
        } else if self.fibers().is_some() && schedule.kind != ScheduleKind::Static {
            // The first thread to come might take all chunks, and race with nobody.
            schedule = Schedule::new(ScheduleKind::Static, schedule.chunk.max(1).into());
        }
        let is_static = schedule.kind == ScheduleKind::Static;
        let advance = |range: &mut Range<u64>| *range = range.end..range.end.wrapping_add(count);
        self.dispatch(|dispatch| {
            (dispatch.iterations, dispatch.schedule, dispatch.is_ordered) = (iterations, schedule, is_ordered);
            if is_static {
                dispatch.share = Share::of(self.number, threads, count, schedule.chunk.into(), u64::MAX);
            } else {
                advance(&mut dispatch.claimed);
            }
            if is_ordered {
                advance(&mut dispatch.ordered);
            }
        });
    }

    /// The loop that has begun, and the iterations of it that the calling thread is to run next.
    #[inline]
    pub fn next_chunk(&self) -> Option<(Iterations, Range<u64>)> {
        self.dispatch(|dispatch| {
            let count = dispatch.iterations.count;
            let chunk = match self.team.filter(|_| dispatch.schedule.kind != ScheduleKind::Static) {
                Some(team) => dispatch.claim(team),
                None => {
                    let Share { first, len, stride, .. } = dispatch.share;
                    dispatch.share.first = first.saturating_add(stride);
                    (first < count).then(|| first..first.saturating_add(len).min(count))
                }
            };
            match &chunk {
                Some(chunk) => dispatch.iteration = chunk.start,
                None => dispatch.is_ordered = false,
            }
            chunk.map(|chunk| (dispatch.iterations, chunk))
        })
    }

    /// Leaves nothing of a cancelled loop, so that the next one finds the counter where it expects.
    pub(crate) fn exhaust_loop(&self, team: &Team<'_>) {
        let Range { start, end } = self.dispatch(|dispatch| dispatch.claimed.clone());
        let is_inside = |claimed: u64| claimed.wrapping_sub(start) < end.wrapping_sub(start);
        _ = team.shared.loops.claimed.fetch_update(Relaxed, Relaxed, |claimed| is_inside(claimed).then_some(end));
    }

    /// Waits until all earlier iterations are past their `ordered` blocks.
    pub fn begin_ordered(&self) {
        self.await_turn();
        self.fibers().inspect(|fibers| fibers.ordered.acquire());
    }

    pub fn end_ordered(&self) {
        self.fibers().inspect(|fibers| fibers.ordered.release());
        self.pass_turn();
    }

    fn await_turn(&self) {
        let Some((team, _)) = self.company(Need::Worksharing) else { return };
        match self.dispatch(|dispatch| dispatch.turn()) {
            Some(turn) => team.wait_until(|| team.shared.loops.ordered.load(Acquire) == turn),
            None => self.await_earlier_blocks(team),
        }
    }

    fn pass_turn(&self) {
        let Some((team, _)) = self.company(Need::Worksharing) else { return };
        if let Some(turn) = self.dispatch(|dispatch| dispatch.turn().inspect(|_| dispatch.has_had_turn = true)) {
            team.shared.loops.ordered.store(turn.wrapping_add(1), Release);
            team.signal().notify();
        }
    }

    /// Ends an iteration of an ordered loop, which must pass its turn on even if it had no `ordered` block.
    pub fn end_iteration(&self) {
        if self.dispatch(|dispatch| dispatch.is_ordered && !dispatch.has_had_turn) {
            self.await_turn();
            self.pass_turn();
        }
        self.dispatch(|dispatch| (dispatch.iteration, dispatch.has_had_turn) = (dispatch.iteration + 1, false));
    }

    /// Begins a nest of loops whose iterations wait for each other.
    pub fn begin_doacross(&self, nest: Vec<Iterations>) {
        let Some((team, size)) = self.company(Need::Worksharing) else { return };
        self.dispatch(|dispatch| {
            dispatch.doacross_loops += 1;
            let mut begun = lock(&team.shared.loops.doacross);
            let index = begun.iter().position(|it| it.0 == dispatch.doacross_loops).unwrap_or_else(|| {
                let bits = nest.iter().fold(1, |bits: u64, dimension| bits.saturating_mul(dimension.count));
                let posted = (0..bits.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
                begun.push((dispatch.doacross_loops, size, Arc::new(Doacross { nest, posted })));
                begun.len() - 1
            });
            let (_, absent, doacross) = &mut begun[index];
            (dispatch.doacross, *absent) = (Some(Arc::clone(doacross)), *absent - 1);
            begun.retain(|&(_, absent, _)| absent != 0);
        });
    }

    /// Waits for the iteration in which the variables have the values that `value` gives for each depth.
    pub fn await_iteration(&self, value: impl Fn(usize) -> i64) {
        self.with_iteration(value, |team, index, (word, bit)| {
            team.wait_until(|| word.load(Acquire) & bit != 0);
            self.fibers().inspect(|fibers| fibers.iteration(index).acquire());
        });
    }

    pub fn post_iteration(&self, value: impl Fn(usize) -> i64) {
        self.with_iteration(value, |team, index, (word, bit)| {
            self.fibers().inspect(|fibers| fibers.iteration(index).release());
            word.fetch_or(bit, Release);
            team.signal().notify();
        });
    }

    fn with_iteration(&self, value: impl Fn(usize) -> i64, body: impl FnOnce(&Team<'_>, u64, (&AtomicU64, u64))) {
        self.dispatch(|dispatch| {
            let doacross = dispatch.doacross.as_ref()?;
            let index = doacross.index((0..doacross.nest.len()).map(value))?;
            body(self.team?, index, doacross.bit(index));
            Some(())
        });
    }

    pub fn end_doacross(&self) {
        self.dispatch(|dispatch| dispatch.doacross = None);
    }
}

impl Dispatch {
    fn turn(&self) -> Option<u64> {
        self.is_ordered.then(|| self.ordered.start.wrapping_add(self.iteration))
    }

    #[inline]
    fn claim(&self, team: &Team<'_>) -> Option<Range<u64>> {
        let (base, count, least) = (self.claimed.start, self.iterations.count, u64::from(self.schedule.chunk));
        let parts = (self.schedule.kind != ScheduleKind::Dynamic).then(|| 2 * u64::from(team.size_so_far()));
        let chunk_at = |claimed: u64| {
            let start = claimed.wrapping_sub(base);
            let left = count.checked_sub(start).filter(|&left| left != 0)?;
            Some(start..start + parts.map_or(least, |parts| left.div_ceil(parts).max(least)).min(left))
        };
        let advance = |claimed| chunk_at(claimed).map(|chunk| base.wrapping_add(chunk.end));
        chunk_at(team.shared.loops.claimed.fetch_update(Relaxed, Relaxed, advance).ok()?)
    }
}
