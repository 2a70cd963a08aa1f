//! Ranges of addresses, in any process.

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub const PAGE: usize = 4096;

/// The bytes from `begin` up to, and without, `end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub begin: usize,
    pub end: usize,
}

impl Span {
    pub const EVERYTHING: Self = Self { begin: 0, end: usize::MAX - PAGE + 1 };

    /// A span that would wrap is cut short.
    pub fn new(begin: usize, len: usize) -> Self {
        let end = begin.saturating_add(len).min(Self::EVERYTHING.end);
        Self { begin: begin.min(end), end }
    }

    pub fn page_of(address: usize) -> Self {
        Self::new(address / PAGE * PAGE, PAGE)
    }

    pub fn len(self) -> usize {
        self.end - self.begin
    }

    pub fn is_empty(self) -> bool {
        self.begin == self.end
    }

    pub fn range(self) -> Range<usize> {
        self.begin..self.end
    }

    /// The span as indices into something that starts at `origin`.
    pub fn offsets_from(self, origin: usize) -> Range<usize> {
        self.begin - origin..self.end - origin
    }

    pub fn holds(self, address: usize) -> bool {
        self.range().contains(&address)
    }

    pub fn covers(self, other: Self) -> bool {
        self.begin <= other.begin && other.end <= self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        !self.clipped(other).is_empty()
    }

    /// The part that lies in `bounds`, which may be empty.
    pub fn clipped(self, bounds: Self) -> Self {
        let begin = self.begin.max(bounds.begin);
        Self { begin, end: self.end.min(bounds.end).max(begin) }
    }

    pub fn hull(self, other: Self) -> Self {
        Self { begin: self.begin.min(other.begin), end: self.end.max(other.end) }
    }

    /// How far `address` lies outside.
    pub fn distance(self, address: usize) -> usize {
        self.begin.saturating_sub(address).max(address.saturating_sub(self.end))
    }

    pub fn whole_pages(self) -> Self {
        if self.is_empty() {
            self
        } else {
            Self { begin: self.begin / PAGE * PAGE, end: self.end.next_multiple_of(PAGE) }
        }
    }

    /// The whole pages that the span touches.
    pub fn pages(self) -> impl Iterator<Item = Self> {
        self.whole_pages().range().step_by(PAGE).map(Self::page_of)
    }

    /// The span, cut at page boundaries.
    pub fn pieces(self) -> impl Iterator<Item = Self> {
        self.pages().map(move |page| page.clipped(self))
    }
}

#[test]
fn a_span_is_cut_at_pages_and_never_wraps() {
    let pieces: Vec<_> = Span::new(PAGE - 1, PAGE + 2).pieces().map(Span::len).collect();
    assert_eq!(pieces, [1, PAGE, 1]);
    assert_eq!(Span::new(5, 0).pages().count(), 0);
    assert_eq!(Span::new(PAGE, usize::MAX).whole_pages().end, Span::EVERYTHING.end);
}
