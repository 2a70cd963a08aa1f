//! What each thread and each queue did when. Past a limit, short neighbours merge, so the whole run always fits.

use std::collections::BTreeMap;

use ferry_core::ConstructKind;
use ferry_device::DeviceNum;

use super::Direction;
use super::names::{SiteId, VariableId};

const MAX_SPANS: usize = 200_000;
/// Threads and queues after this many are counted in the totals only.
const MAX_TRACKS: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// Numbered in the order in which they first offloaded.
    Thread(u32),
    Queue(DeviceNum, u32),
}

/// One word wide, which keeps a span small.
pub type RoutineName = &'static &'static str;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Label {
    Load,
    Target {
        kernel: u32,
        nowait: bool,
    },
    Data {
        kind: ConstructKind,
        nowait: bool,
        site: SiteId,
    },
    Routine {
        name: RoutineName,
        site: SiteId,
    },
    Kernel(u32),
    /// No variable for a batch of several.
    Copy(Direction, Option<VariableId>),
    /// Merged from spans with different labels.
    Mixed,
}

/// Times are nanoseconds since the profile began.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub begin: u64,
    pub end: u64,
    pub label: Label,
    pub bytes: u64,
    /// The spans that this one was merged from, and the sum of their lengths.
    pub count: u64,
    pub busy: u64,
}

impl Span {
    pub fn new(begin: u64, end: u64, label: Label, bytes: u64) -> Self {
        Self { begin, end, label, bytes, count: 1, busy: end - begin }
    }

    fn absorb(&mut self, next: &Self, grain: u64) -> bool {
        let fits = next.end.saturating_sub(self.begin) < grain;
        if fits {
            let label = if self.label == next.label { self.label } else { Label::Mixed };
            let (bytes, count, busy) = (self.bytes + next.bytes, self.count + next.count, self.busy + next.busy);
            *self = Self { begin: self.begin, end: next.end, label, bytes, count, busy };
        }
        fits
    }
}

#[derive(Clone, Default)]
pub struct Timeline {
    /// The spans of a track are in order, and do not overlap.
    pub tracks: BTreeMap<Track, Vec<Span>>,
    /// Neighbours that together are shorter than this are one span.
    pub grain: u64,
    spans: usize,
}

impl Timeline {
    pub fn new(grain: u64) -> Self {
        Self { grain, ..Self::default() }
    }

    pub fn add(&mut self, track: Track, span: Span) {
        if self.tracks.len() >= MAX_TRACKS && !self.tracks.contains_key(&track) {
            return;
        }
        let spans = self.tracks.entry(track).or_default();
        if !spans.last_mut().is_some_and(|last| last.absorb(&span, self.grain)) {
            spans.push(span);
            self.spans += 1;
        }
        if self.spans > MAX_SPANS {
            self.coarsen(MAX_SPANS / 2);
        }
    }

    pub fn coarsen(&mut self, limit: usize) {
        while self.spans > limit.max(self.tracks.len()) {
            self.grain = self.grain.saturating_mul(2).max(1000);
            for spans in self.tracks.values_mut() {
                spans.dedup_by(|next, last| last.absorb(next, self.grain));
                spans.shrink_to_fit();
            }
            self.spans = self.tracks.values().map(Vec::len).sum();
        }
    }
}

#[test]
fn a_long_run_keeps_its_totals_and_its_long_spans() {
    let (mut timeline, track, short) = (Timeline::default(), Track::Thread(0), 3 * MAX_SPANS as u64);
    timeline.add(track, Span::new(0, 1_000_000, Label::Load, 0));
    for number in 0..short {
        let begin = 1_000_000 + 100 * number;
        timeline.add(track, Span::new(begin, begin + 60, Label::Kernel(7), 8));
    }
    let (long, rest) = timeline.tracks[&track].split_first().unwrap();
    assert_eq!((long.label, long.count), (Label::Load, 1));
    assert!(rest.len() < MAX_SPANS && rest.is_sorted_by(|first, next| first.end <= next.begin));
    assert!(rest.iter().all(|span| span.label == Label::Kernel(7)));
    let sum = |field: fn(&Span) -> u64| rest.iter().map(field).sum::<u64>();
    assert_eq!((sum(|it| it.count), sum(|it| it.busy), sum(|it| it.bytes)), (short, 60 * short, 8 * short));
}
