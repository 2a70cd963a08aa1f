//! One sparse segment that holds all device memory, and a [mark](crate::marks) for each byte of it. The program and
//! its devices each map all of it, so the program's agent copies and compares without faults and without messages.
//!
//! ```text
//! | round | instructions that write | data | a mark for each byte of data |
//! ```

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferry_check_wire::{PAGE, Span};
use ferry_sys::segment::Segment;

use crate::marks::{self, POISON};
use crate::platform::{gate, memory};

pub const CAPACITY: usize = 1 << 40;
const DATA: usize = 1 << 30;
const MARKS: usize = DATA + CAPACITY;
const LEN: usize = MARKS + CAPACITY;

/// The start of the segment.
#[repr(C)]
struct Header {
    /// Counts the kernels that have started.
    round: AtomicU64,
    writer_count: AtomicU64,
    /// A process and an address in it.
    writers: [[AtomicU64; 2]; marks::WRITERS as usize],
}

/// All spans and offsets count from the start of the data.
#[derive(Clone, Copy)]
pub struct Arena(Segment);

impl Arena {
    pub fn create() -> io::Result<Self> {
        Segment::create(LEN).map(Self)
    }

    pub fn open(id: i32) -> io::Result<Self> {
        Segment::attach(id, LEN).map(Self)
    }

    pub fn id(self) -> i32 {
        self.0.id
    }

    fn header(self) -> &'static Header {
        // SAFETY: the segment is never unmapped, and any bytes are valid atomic integers.
        unsafe { &*memory::pointer(self.0.base) }
    }

    pub fn round(self) -> &'static AtomicU64 {
        &self.header().round
    }

    /// The marks that the instruction at `code`, in this process, is to leave.
    pub fn add_writer(self, process: u32, code: usize) -> [u8; 4] {
        let number = self.header().writer_count.fetch_add(1, Relaxed);
        let Some(entry) = self.header().writers.get(number as usize) else { return marks::UNKNOWN_WRITER };
        entry[0].store(process.into(), Relaxed);
        entry[1].store(code as u64, Relaxed);
        marks::of_writer(number as u32)
    }

    /// The process and the instruction that have last written the byte at `offset`.
    pub fn writer(self, offset: usize) -> Option<(u32, usize)> {
        let number = marks::writer(*self.marks(Span::new(offset & !3, 4)).first_chunk()?)?;
        let [process, code] = self.header().writers[number as usize].each_ref().map(|word| word.load(Relaxed));
        (code != 0).then_some((process as u32, code as usize))
    }

    /// Shows the data from `offset` on at `pages`.
    ///
    /// # Safety
    /// Nothing may use what is at `pages` now.
    pub unsafe fn show_data(self, pages: Span, offset: usize) -> bool {
        // SAFETY: nothing uses the pages.
        unsafe { self.show(pages, DATA + offset) }
    }

    /// # Safety
    /// As for [`show_data`](Self::show_data).
    pub unsafe fn show_marks(self, pages: Span, offset: usize) -> bool {
        // SAFETY: nothing uses the pages.
        unsafe { self.show(pages, MARKS + offset) }
    }

    unsafe fn show(self, pages: Span, start: usize) -> bool {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        // SAFETY: an old length of zero makes a second view, which replaces only unused pages. The advice takes its
        // page faults in one go.
        unsafe {
            let is_shown = gate::call(libc::SYS_mremap, &[self.0.base + start, 0, pages.len(), flags, pages.begin]) > 0;
            gate::call(libc::SYS_madvise, &[pages.begin, pages.len(), libc::MADV_POPULATE_READ as usize]);
            is_shown
        }
    }

    /// Other processes write these bytes at any time, which a checker of racing programs has to live with.
    fn part(self, start: usize, span: Span) -> &'static mut [u8] {
        assert!(span.end <= CAPACITY);
        // SAFETY: the segment is never unmapped.
        unsafe { memory::bytes_mut(Span::new(self.0.base + start + span.begin, span.len())) }
    }

    pub fn data(self, span: Span) -> &'static mut [u8] {
        self.part(DATA, span)
    }

    pub fn marks(self, span: Span) -> &'static mut [u8] {
        self.part(MARKS, span)
    }

    pub fn mark(self, offset: usize) -> u8 {
        self.marks(Span::new(offset, 1))[0]
    }

    pub fn update_marks(self, span: Span, new: impl Fn(u8) -> u8) {
        self.marks(span).iter_mut().for_each(|mark| *mark = new(*mark));
    }

    /// See [`marks::settle`].
    pub fn settle(self, span: Span) {
        if marks::any(self.marks(span), |mark| mark & marks::INVALID != 0) {
            let words = Span { begin: span.begin & !7, end: span.end.next_multiple_of(8) };
            marks::settle(self.data(words), self.marks(words));
        }
    }

    pub fn poison(self, pages: Span) {
        self.data(pages).as_chunks_mut().0.fill(POISON);
    }

    pub fn is_poison(self, span: Span) -> bool {
        static POISONED: [[u8; 4]; PAGE / 4] = [POISON; _];
        span.pieces()
            .all(|piece| self.data(piece) == &POISONED.as_flattened()[piece.offsets_from(piece.begin & !(PAGE - 1))])
    }

    /// Gives pages their memory in one go.
    pub fn populate(self, pages: Span) {
        self.advise(pages, libc::MADV_POPULATE_WRITE);
    }

    /// Gives the memory of pages that are no longer in use back to the system.
    pub fn discard(self, pages: Span) {
        self.advise(pages, libc::MADV_REMOVE);
    }

    fn advise(self, pages: Span, advice: i32) {
        for start in [DATA, MARKS].map(|part| self.0.base + part + pages.begin) {
            // SAFETY: the pages are the arena's, and stay mapped.
            unsafe { gate::call(libc::SYS_madvise, &[start, pages.len(), advice as usize]) };
        }
    }
}

#[test]
fn another_process_sees_the_marks_and_their_writers() {
    let arena = Arena::create().unwrap();
    let other = Arena::open(arena.id()).unwrap();
    arena.poison(Span::new(0, 2 * PAGE));
    arena.add_writer(1, 1);
    arena.marks(Span::new(8, 4)).copy_from_slice(&arena.add_writer(7, 0x1234));
    assert_eq!([7, 9].map(|offset| other.writer(offset)), [None, Some((7, 0x1234))]);
    assert!(other.is_poison(Span::new(3, PAGE + 70)) && !other.is_poison(Span::new(PAGE, PAGE + 1)));
}
