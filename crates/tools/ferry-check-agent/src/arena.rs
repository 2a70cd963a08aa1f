//! One sparse segment that holds all device memory and what is known about each byte of it. The program and its
//! devices each map all of it, unguarded, so the agents copy and compare without faults and without messages.
//!
//! ```text
//! | lock | a summary for each page | data | a mark for each byte of data |
//! ```

use std::io;

use ferry_check_wire::{PAGE, Segment, Span};

use crate::platform::spin::SpinLock;
use crate::platform::{gate, memory};

pub const CAPACITY: usize = 1 << 40;
const SUMMARIES: usize = PAGE;
const DATA: usize = 1 << 30;
const MARKS: usize = DATA + CAPACITY;
const LEN: usize = MARKS + CAPACITY;

/// What unwritten memory holds: a NaN as a `float` or a `double`, a huge integer, and no valid address.
const POISON: [u8; 4] = 0x7ff4_a5c3_u32.to_le_bytes();
static POISON_PAGE: [[u8; 4]; PAGE / 4] = [POISON; _];

/// The bits of a mark. A byte without any is up to date on the device, so where the host differs, the host is stale.
pub mod mark {
    /// Nothing has written it, as long as it still holds poison.
    pub const UNDEFINED: u8 = 1;
    /// The host has a newer value.
    pub const STALE: u8 = 2;
    /// It is not known which side wrote last.
    pub const UNSURE: u8 = 4;
    /// It belongs to an attached pointer, whose two values are meant to differ.
    pub const POINTER: u8 = 8;
    /// It lies outside its section, and a write to it has been reported.
    pub const OVERRUN: u8 = 16;
}

/// A summary is the union of its page's marks. Without this bit they are all alike, and are not stored.
const MIXED: u8 = 128;

pub fn poison(offset: usize) -> u8 {
    POISON[offset % POISON.len()]
}

/// All spans and offsets count from the start of the data.
pub struct Arena {
    pub id: i32,
    base: usize,
}

impl Arena {
    pub fn create() -> io::Result<Self> {
        Segment::create(LEN).map(|Segment { id, base }| Self { id, base })
    }

    pub fn open(id: i32) -> io::Result<Self> {
        Segment::attach(id, LEN).map(|Segment { id, base }| Self { id, base })
    }

    /// Shows the data from `offset` on at `pages`.
    ///
    /// # Safety
    /// Nothing may use what is at `pages` now.
    pub unsafe fn map_at(&self, pages: Span, offset: usize) -> bool {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        // SAFETY: an old length of zero makes a second view, which replaces only unused pages.
        unsafe { gate::call(libc::SYS_mremap, &[self.base + DATA + offset, 0, pages.len(), flags, pages.begin]) > 0 }
    }

    /// Other processes write these bytes at any time, which a checker of racing programs has to live with.
    #[allow(clippy::mut_from_ref)]
    fn part(&self, start: usize, span: Span) -> &mut [u8] {
        assert!(span.end <= CAPACITY);
        // SAFETY: the whole file stays mapped.
        unsafe { memory::bytes_mut(Span::new(self.base + start + span.begin, span.len())) }
    }

    #[allow(clippy::mut_from_ref)]
    pub fn data(&self, span: Span) -> &mut [u8] {
        self.part(DATA, span)
    }

    #[allow(clippy::mut_from_ref)]
    fn summary(&self, offset: usize) -> &mut u8 {
        &mut self.part(SUMMARIES, Span::new(offset / PAGE, 1))[0]
    }

    /// Makes pages as good as new: poisoned, and without marks.
    pub fn reset(&self, pages: Span) {
        let start = self.base + DATA + pages.begin;
        // SAFETY: this only takes the page faults in one go.
        unsafe { gate::call(libc::SYS_madvise, &[start, pages.len(), libc::MADV_POPULATE_WRITE as usize]) };
        for page in pages.pages() {
            self.data(page).copy_from_slice(POISON_PAGE.as_flattened());
            *self.summary(page.begin) = 0;
        }
    }

    /// Gives the memory of pages back to the system.
    pub fn discard(&self, pages: Span) {
        for start in [DATA, MARKS].map(|part| self.base + part + pages.begin) {
            // SAFETY: the pages are no longer in use.
            unsafe { gate::call(libc::SYS_madvise, &[start, pages.len(), libc::MADV_REMOVE as usize]) };
        }
    }

    pub fn is_poison(&self, piece: Span) -> bool {
        self.data(piece) == &POISON_PAGE.as_flattened()[piece.offsets_from(piece.begin / PAGE * PAGE)]
    }

    /// The union of the marks on the page that holds `offset`.
    pub fn page_marks(&self, offset: usize) -> u8 {
        *self.summary(offset) & !MIXED
    }

    /// The mark that every byte has on the page that holds `offset`, if that is known.
    pub fn uniform_mark(&self, offset: usize) -> Option<u8> {
        Some(*self.summary(offset)).filter(|summary| summary & MIXED == 0)
    }

    pub fn mark(&self, offset: usize) -> u8 {
        self.uniform_mark(offset).unwrap_or_else(|| self.part(MARKS, Span::new(offset, 1))[0])
    }

    fn lock(&self) -> &SpinLock {
        // SAFETY: the file starts with the lock.
        unsafe { &*memory::pointer(self.base) }
    }

    /// Replaces each mark in `span`. Says whether any may have changed.
    pub fn update_marks(&self, span: Span, new: impl Fn(u8) -> u8) -> bool {
        let mut changed = false;
        for piece in span.pieces() {
            self.lock().hold(|| match self.uniform_mark(piece.begin) {
                Some(old) if new(old) == old => {}
                Some(old) if piece.len() == PAGE => (*self.summary(piece.begin), changed) = (new(old), true),
                _ => changed |= self.edit_piece(piece, |_, old| new(old)),
            });
        }
        changed
    }

    /// As [`update_marks`](Self::update_marks), for marks that depend on their offset.
    pub fn update_each_mark(&self, span: Span, new: impl Fn(usize, u8) -> u8) -> bool {
        span.pieces().fold(false, |changed, piece| changed | self.lock().hold(|| self.edit_piece(piece, &new)))
    }

    fn edit_piece(&self, piece: Span, new: impl Fn(usize, u8) -> u8) -> bool {
        let page = Span::page_of(piece.begin);
        let (marks, mut changes) = (self.part(MARKS, page), 0);
        if let Some(old) = self.uniform_mark(page.begin) {
            marks.fill(old);
        }
        for (offset, mark) in piece.range().zip(&mut marks[piece.offsets_from(page.begin)]) {
            let old = std::mem::replace(mark, new(offset, *mark));
            changes |= old ^ *mark;
        }
        if changes != 0 {
            let words = marks.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            let union =
                words.fold(0, |union, word| union | word).to_ne_bytes().iter().fold(0, |union, mark| union | mark);
            *self.summary(page.begin) = if union == 0 { 0 } else { union | MIXED };
        }
        changes != 0
    }
}

#[test]
fn marks_are_summarised_by_page_and_seen_by_all() {
    let arena = Arena::create().unwrap();
    let other = Arena::open(arena.id).unwrap();
    arena.reset(Span::new(0, 2 * PAGE));
    assert!(arena.update_marks(Span::new(8, 2 * PAGE - 8), |_| mark::UNDEFINED));
    assert_eq!((other.uniform_mark(0), other.uniform_mark(PAGE)), (None, Some(mark::UNDEFINED)));
    assert_eq!([7, 8].map(|offset| other.mark(offset)), [0, mark::UNDEFINED]);
    assert!(other.update_each_mark(Span::new(0, PAGE), |_, _| 0) && !other.update_marks(Span::new(0, 9), |_| 0));
    assert_eq!((arena.uniform_mark(0), arena.is_poison(Span::new(3, 70))), (Some(0), true));
}
