//! The arithmetic of static schedules. Iterations count from zero.

#![forbid(unsafe_code)]

use std::ops::Range;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ScheduleKind {
    #[default]
    Static,
    Dynamic,
    Guided,
    Auto,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Schedule {
    pub kind: ScheduleKind,
    /// Zero gives each thread of a static schedule one block.
    pub chunk: u32,
    /// Every schedule here is monotonic. This is only what the program has said.
    pub monotonic: bool,
}

impl Schedule {
    /// A `chunk` of zero is the default of its kind.
    pub fn new(kind: ScheduleKind, chunk: u64) -> Self {
        let chunk = chunk.max((kind != ScheduleKind::Static).into());
        Self { kind, chunk: chunk.try_into().unwrap_or(u32::MAX), monotonic: false }
    }
}

/// Block `index` of `count` that differ in length by at most one.
#[inline]
pub fn block(index: u64, count: u64, iterations: u64) -> Range<u64> {
    let (each, extra) = if count == 1 { (iterations, 0) } else { (iterations / count, iterations % count) };
    let start = index * each + index.min(extra);
    start..start + each + u64::from(index < extra)
}

/// The part of a loop that falls to one team or thread: chunks of `len` iterations, `stride` apart, up to the loop's end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Share {
    pub first: u64,
    pub len: u64,
    pub stride: u64,
    pub has_last: bool,
}

impl Share {
    /// The share of `number` of `count`, with one block each if `chunk` is zero.
    ///
    /// Compiled code adds the stride to its counter before it compares, and `reach` is the highest iteration that the
    /// counter can hold. Chunks that would carry it further are given up, since it would wrap and run them again.
    #[inline]
    pub(crate) fn of(number: u32, count: u32, iterations: u64, chunk: u64, reach: u64) -> Self {
        if chunk == 0 || count == 1 && chunk > 1 {
            return Self::single(block(number.into(), count.into(), iterations), iterations);
        }
        Self::chunked(number.into(), count.into(), iterations, chunk, reach)
    }

    #[inline(never)]
    fn chunked(number: u64, count: u64, iterations: u64, chunk: u64, reach: u64) -> Self {
        let chunks = iterations.div_ceil(chunk);
        if chunks <= count {
            let start = number.saturating_mul(chunk).min(iterations);
            return Self::single(start..start.saturating_add(chunk).min(iterations), iterations);
        }
        let stride = chunk * count;
        if (iterations - 1).checked_add(stride).is_some_and(|furthest| furthest <= reach) {
            return Self { first: number * chunk, len: chunk, stride, has_last: number == (chunks - 1) % count };
        }
        match (chunk, number) {
            // Code for a chunk of one may ignore the length, and take one iteration for each stride.
            (1, 0) => Self { first: 0, len: 1, stride: 1, has_last: true },
            (1, _) => Self::none(iterations),
            _ => Self::single(block(number, count, iterations), iterations),
        }
    }

    /// One chunk, whose stride leads exactly to the loop's end.
    #[inline]
    fn single(range: Range<u64>, iterations: u64) -> Self {
        if range.is_empty() {
            return Self::none(iterations);
        }
        let Range { start, end } = range;
        Self { first: start, len: end - start, stride: iterations - start, has_last: end == iterations }
    }

    #[inline]
    pub(crate) fn none(iterations: u64) -> Self {
        Self { first: iterations, len: 0, stride: 1, has_last: false }
    }
}
