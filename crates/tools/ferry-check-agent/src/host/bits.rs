//! Sets of bytes within one page.

#![forbid(unsafe_code)]

use ferry_check_wire::{PAGE, Span};

/// The lowest bit of each byte.
const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// One bit for each byte of a page. Addresses and spans must lie in that page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bits([u8; PAGE / 8]);

impl Bits {
    pub const NONE: Self = Self([0; _]);

    /// `flags` are those of the bytes of `piece`. Flags that come from slices are gathered a vector at a time.
    pub fn of(piece: Span, flags: impl Iterator<Item = bool>) -> Self {
        let mut bytes = [0; PAGE];
        bytes[piece.begin % PAGE..][..piece.len()].iter_mut().zip(flags).for_each(|(byte, flag)| *byte = flag.into());
        let words = bytes.as_chunks().0;
        Self(std::array::from_fn(|at| (u64::from_le_bytes(words[at]).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8))
    }

    pub fn all(piece: Span) -> Self {
        let mut bits = Self::NONE;
        bits.set(piece, true);
        bits
    }

    /// A byte for each bit, which is zero or one.
    pub fn flags(&self) -> [u8; PAGE] {
        let spread =
            |bits: u8| (((u64::from(bits) * LOW_BITS) & 0x8040_2010_0804_0201) + 0x7f * LOW_BITS) >> 7 & LOW_BITS;
        let mut flags = [0; PAGE];
        flags.as_chunks_mut().0.iter_mut().zip(self.0).for_each(|(word, bits)| *word = spread(bits).to_le_bytes());
        flags
    }

    pub fn has(&self, address: usize) -> bool {
        self.0[address % PAGE / 8] >> (address % 8) & 1 != 0
    }

    pub fn has_any(&self, span: Span) -> bool {
        masks(span).any(|(at, mask)| self.0[at] & mask != 0)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    /// The lowest offset in the page.
    pub fn first(&self) -> Option<usize> {
        self.0.iter().position(|&bits| bits != 0).map(|at| at * 8 + self.0[at].trailing_zeros() as usize)
    }

    pub fn set(&mut self, span: Span, value: bool) {
        if span.len() == PAGE {
            return self.0.fill(if value { !0 } else { 0 });
        }
        masks(span).for_each(|(at, mask)| self.0[at] = if value { self.0[at] | mask } else { self.0[at] & !mask });
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own |= other);
    }

    pub fn remove(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own &= !other);
    }
}

/// The bits of `span` in each byte of a set.
fn masks(span: Span) -> impl Iterator<Item = (usize, u8)> {
    let (begin, end) = (span.begin % PAGE, span.begin % PAGE + span.len());
    let below = |limit: usize, at: usize| ((1_u32 << limit.saturating_sub(at * 8).min(8)) - 1) as u8;
    (begin / 8..end.div_ceil(8)).map(move |at| (at, below(end, at) & !below(begin, at)))
}

#[test]
fn flags_become_bits_and_flags_again() {
    let piece = Span::new(PAGE + 5, 300);
    let mut bits = Bits::of(piece, piece.range().map(|byte| byte % 3 == 0));
    bits.set(Span::new(PAGE + 13, 20), false);
    let is_in = |byte: usize| piece.holds(byte) && byte.is_multiple_of(3) && !Span::new(PAGE + 13, 20).holds(byte);
    assert!(
        (PAGE..2 * PAGE)
            .zip(bits.flags())
            .all(|(byte, flag)| bits.has(byte) == is_in(byte) && flag == u8::from(is_in(byte)))
    );
    assert!(!bits.has_any(Span::new(PAGE + 12, 23)) && bits.has_any(Span::new(PAGE + 12, 24)));
    assert_eq!((bits.first(), Bits::all(Span::new(9, 0)).first()), (Some(5), None));
}
