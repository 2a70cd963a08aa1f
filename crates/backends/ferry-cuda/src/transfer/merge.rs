//! Joins the steps of a batch into few runs of device bytes, each of which is one driver call.
//!
//! With `x` new, uploads to 0x100..0x108 and 0x200..0x240 and a pointer stored at 0x210 make one run:
//!
//! ```text
//! 0x100     0x108      0x200   0x210   0x218   0x240
//!   | upload  | xxxxxxxx | upload | store | upload |
//! ```

#![forbid(unsafe_code)]

use std::ops::Range;

use ferry_device::{DeviceAddr, Op};
use ferry_model::HostAddr;

/// Copying this many needless bytes costs less than one more call.
const MAX_GAP: usize = 16 << 10;
pub const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Up,
    Down,
}

/// Device bytes, and their place on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub device: DeviceAddr,
    pub host: HostAddr,
    pub len: usize,
}

impl Piece {
    pub fn end(&self) -> DeviceAddr {
        self.device + self.len
    }

    /// The part that lies in `range`, which it must overlap.
    pub fn within(&self, range: &Range<DeviceAddr>) -> Self {
        let (device, end) = (self.device.max(range.start), self.end().min(range.end));
        Self { device, host: self.host + device.since(self.device), len: end.since(device) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Run {
    /// One piece, which is copied from or to where it is.
    Direct(Piece),
    /// Device bytes that pass through pinned memory.
    Staged(Range<DeviceAddr>),
}

/// What merging must know about the memory on both sides.
pub trait Memory {
    /// The allocation that holds `address`, if it is known.
    fn block_of(&self, address: DeviceAddr) -> Option<Range<DeviceAddr>>;

    /// Whether staging `piece` would cost more than a call of its own.
    fn needs_own_call(&self, piece: &Piece) -> bool;
}

#[derive(Clone, Copy)]
enum Span {
    /// Bytes that a run may cross, but need not.
    Free,
    Word,
    Bytes(HostAddr),
}

/// One direction of a batch. The vectors are reused.
#[derive(Default)]
pub struct Merged {
    spans: Vec<(Range<DeviceAddr>, Span)>,
    pub runs: Vec<Run>,
    /// The pieces of all runs, in address order. Those of an upload do not overlap.
    pieces: Vec<Piece>,
    /// Pointers that are laid over the pieces, in address order; the last at one address wins.
    words: Vec<Word>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Word {
    at: DeviceAddr,
    /// The place of its `Store` in the batch. One that is only held has none, and so loses to any.
    order: Option<usize>,
    value: u64,
}

impl Merged {
    pub fn uploads(&mut self, batch: &[Op], memory: &impl Memory) {
        self.clear();
        for (order, &op) in batch.iter().enumerate() {
            let (start, len, span) = match op {
                Op::Upload { to, from, len } => (to, len, Span::Bytes(from)),
                Op::Undefined { at, len } => (at, len, Span::Free),
                Op::Store { to, word } => {
                    self.words.push(Word { at: to, order: Some(order), value: word });
                    (to, WORD, Span::Word)
                }
                Op::Holds { at, word } => {
                    self.words.push(Word { at, order: None, value: word });
                    (at, WORD, Span::Free)
                }
                _ => continue,
            };
            self.spans.push((start..start + len, span));
        }
        self.words.sort_unstable();
        self.join(memory, Direction::Up);
        let mut covered = DeviceAddr::NULL;
        self.pieces.retain_mut(|piece| {
            let adds = covered < piece.end();
            if adds {
                *piece = piece.within(&(covered..piece.end()));
                covered = piece.end();
            }
            adds
        });
    }

    pub fn downloads(&mut self, batch: &[Op], memory: &impl Memory) {
        self.clear();
        for &op in batch {
            if let Op::Download { to, from, len } = op {
                self.spans.push((from..from + len, Span::Bytes(to)));
            }
        }
        self.join(memory, Direction::Down);
    }

    fn clear(&mut self) {
        self.spans.clear();
        self.runs.clear();
        self.pieces.clear();
        self.words.clear();
    }

    /// Reading may cross any bytes. Writing may cross only those that some span covers.
    fn join(&mut self, memory: &impl Memory, direction: Direction) {
        self.spans.sort_unstable_by_key(|(range, _)| range.start);
        // How far the last run could grow: its allocation's end, and the end of the spans that leave no gap after it.
        let (mut block, mut covered, mut unbroken) = (DeviceAddr::NULL..DeviceAddr::NULL, DeviceAddr::NULL, false);
        for (range, span) in self.spans.iter().filter(|(range, _)| !range.is_empty()) {
            unbroken &= direction == Direction::Down || range.start <= covered;
            covered = covered.max(range.end);
            let piece = match *span {
                Span::Free => continue,
                Span::Word => None,
                Span::Bytes(host) => Some(Piece { device: range.start, host, len: range.end.since(range.start) }),
            };
            self.pieces.extend(piece);
            let direct = piece.filter(|piece| memory.needs_own_call(piece));
            match self.runs.last_mut() {
                Some(Run::Direct(last)) if range.start < last.end() => {
                    let joined = last.device..last.end().max(range.end);
                    *self.runs.last_mut().expect("it was just matched") = Run::Staged(joined);
                }
                Some(Run::Staged(last)) if range.start < last.end => last.end = last.end.max(range.end),
                Some(Run::Staged(last)) if direct.is_none() && unbroken && range.start.since(last.end) <= MAX_GAP => {
                    if !block.contains(&last.start) {
                        block = memory.block_of(last.start).unwrap_or(last.clone());
                    }
                    if range.end <= block.end {
                        last.end = range.end
                    } else {
                        self.runs.push(Run::Staged(range.clone()))
                    }
                }
                _ => self.runs.push(direct.map_or(Run::Staged(range.clone()), Run::Direct)),
            }
            unbroken = true;
        }
    }

    /// The parts of an upload's pieces that lie in `range`.
    pub fn uploads_in(&self, range: &Range<DeviceAddr>) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.end() <= range.start);
        self.pieces[first..].iter().take_while(|piece| piece.device < range.end).map(|piece| piece.within(range))
    }

    /// The parts of a download's pieces that lie in `range`, which is part of `run`.
    pub fn downloads_in(&self, run: &Range<DeviceAddr>, range: &Range<DeviceAddr>) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.device < run.start);
        let begun = self.pieces[first..].iter().take_while(|piece| piece.device < range.end);
        begun.filter(|piece| range.start < piece.end()).map(|piece| piece.within(range))
    }

    /// Lays the pointers over `bytes`, which stand for the device bytes from `start` on.
    pub fn write_words(&self, start: DeviceAddr, bytes: &mut [u8]) {
        let first = self.words.partition_point(|word| word.at + WORD <= start);
        let end = start + bytes.len();
        for &Word { at, value, .. } in self.words[first..].iter().take_while(|word| word.at < end) {
            let (from, to) = (at.max(start), (at + WORD).min(end));
            bytes[from.since(start)..to.since(start)]
                .copy_from_slice(&value.to_ne_bytes()[from.since(at)..to.since(at)]);
        }
    }
}

#[cfg(test)]
mod tests;
