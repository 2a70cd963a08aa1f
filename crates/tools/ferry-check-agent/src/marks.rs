//! What is known of each byte of device memory. Kernels test and set these marks as they run.
//!
//! | Mark       | The byte                                                                           |
//! |------------|------------------------------------------------------------------------------------|
//! | `1.......` | lies outside every object                                                          |
//! | `011h....` | is undefined and holds poison; with `h`, the host has written its own since        |
//! | `0101dddd` | is stale; `d` is a digest of its value, which shows a write by unchecked code      |
//! | `001wwwww` | was written by a kernel; the `w` of four bytes spell the number of the instruction |
//! | `000.....` | is [`SYNCED`], part of a [`POINTER`], or [`UNSURE`]                                |

#![forbid(unsafe_code)]

use ferry_check_wire::Span;

/// The two copies were the same after the last transfer.
pub const SYNCED: u8 = 0;
/// Part of an attached pointer, whose two values are meant to differ.
pub const POINTER: u8 = 1;
/// It is not known which side wrote last.
pub const UNSURE: u8 = 2;
const WRITTEN: u8 = 0x20;
/// Set in every mark of a byte that may be written and not read.
pub const INVALID: u8 = 0x40;
const STALE: u8 = 0x50;
pub const UNDEFINED: u8 = 0x60;
pub const OUTSIDE: u8 = 0x80;

/// The last digit is kept for writers that are not known.
const DIGITS: u32 = 31;
pub const WRITERS: u32 = DIGITS.pow(4);
pub const UNKNOWN_WRITER: [u8; 4] = [WRITTEN | DIGITS as u8; 4];

/// What unwritten memory holds: a NaN as a `float` or a `double`, a huge integer, and no valid address.
pub const POISON: [u8; 4] = 0x7ff4_a5c3_u32.to_le_bytes();
/// The size of the smallest vector register.
pub const VECTOR: usize = 16;
/// The largest struct whose unwritten parts are recognised.
const LARGEST_STRUCT: usize = 256;

pub fn poison(address: usize) -> u8 {
    POISON[address % POISON.len()]
}

pub fn is_undefined(mark: u8) -> bool {
    mark & 0xe0 == UNDEFINED
}

pub fn is_stale(mark: u8) -> bool {
    mark & 0xf0 == STALE
}

pub fn is_written(mark: u8) -> bool {
    mark & 0xe0 == WRITTEN
}

/// Whether the host has the newer value, of a byte that is stale or undefined.
pub fn host_has_written(mark: u8) -> bool {
    mark & 0xd0 == STALE
}

fn digest(value: u8) -> u8 {
    (value ^ value >> 4) & 0xf
}

/// The mark of a byte that holds `value`, once the host has another.
pub fn outdated(old: u8, value: u8) -> u8 {
    if is_undefined(old) { UNDEFINED | STALE } else { STALE | digest(value) }
}

/// Whether any mark passes `test`. It does not stop at each byte, so that it can be vectorised.
pub fn any(marks: &[u8], test: impl Fn(u8) -> bool) -> bool {
    marks.chunks(512).any(|chunk| chunk.iter().fold(0, |found, &mark| found | u8::from(test(mark))) != 0)
}

pub fn of_writer(number: u32) -> [u8; 4] {
    std::array::from_fn(|place| WRITTEN | (number / DIGITS.pow(place as u32) % DIGITS) as u8)
}

/// Gives the marks of the bytes from `address` on their `writer`.
pub fn fill(marks: &mut [u8], address: usize, mut writer: [u8; 4]) {
    writer.rotate_left(address % 4);
    let (words, rest) = marks.as_chunks_mut();
    words.fill(writer);
    rest.copy_from_slice(&writer[..rest.len()]);
}

pub fn writer(word: [u8; 4]) -> Option<u32> {
    let digit = |mark: u8| Some(u32::from(mark ^ WRITTEN)).filter(|&digit| digit < DIGITS);
    word.into_iter().rev().try_fold(0, |number, mark| Some(number * DIGITS + digit(mark)?))
}

/// Finds the bytes that unchecked code, such as a library's, has written. Both slices start at a multiple of eight.
pub fn settle(data: &[u8], marks: &mut [u8]) {
    let unknown = UNKNOWN_WRITER[0];
    for (data, marks) in data.as_chunks::<8>().0.iter().zip(marks.as_chunks_mut::<8>().0) {
        let (seen, is_untouched) = (*marks, data.as_chunks().0 == [POISON; 2]);
        if u64::from_ne_bytes(seen) & u64::from_ne_bytes([INVALID; 8]) == 0
            || is_untouched && !seen.into_iter().any(is_stale)
        {
            continue;
        }
        let has_changed = (0..8).any(|at| is_stale(seen[at]) && seen[at] & 0xf != digest(data[at]));
        let has_value = [0..4, 4..8].map(|mut word| word.any(|at| is_undefined(seen[at]) && data[at] != poison(at)));
        for at in (0..8).filter(|&at| has_changed && is_stale(seen[at]) || has_value[at / 4] && is_undefined(seen[at]))
        {
            marks[at] = unknown;
        }
    }
}

/// Whether `object` looks like an array of structs, each of which has an unwritten part where `byte` lies: padding,
/// or the rest of a union. That is so if the next element or the one before has the same words unwritten.
pub fn is_repeated_hole(object: Span, byte: usize, is_unwritten_word: impl Fn(usize) -> bool) -> bool {
    let holes = |element: Span| element.range().step_by(4).map(&is_unwritten_word);
    let repeats = |len: usize| {
        let begin = byte - (byte - object.begin) % len;
        let element = Span::new(begin, len);
        let mut neighbours = [begin.wrapping_sub(len), begin + len].into_iter().map(|begin| Span::new(begin, len));
        holes(element).any(|is_hole| !is_hole)
            && neighbours.any(|other| other.len() == len && object.covers(other) && holes(other).eq(holes(element)))
    };
    let sizes = (VECTOR..=LARGEST_STRUCT).step_by(4).filter(|&len| object.len().is_multiple_of(len));
    object.holds(byte) && object.begin.is_multiple_of(4) && sizes.into_iter().any(repeats)
}

#[test]
fn a_writer_is_read_back_from_its_marks() {
    for number in [0, 30, 31, 12_345, WRITERS - 1] {
        assert!(of_writer(number).into_iter().all(is_written));
        assert_eq!(writer(of_writer(number)), Some(number));
    }
    assert_eq!([UNKNOWN_WRITER, [SYNCED; 4], [UNDEFINED; 4]].map(writer), [None; 3]);
}

#[test]
fn unchecked_writes_show_in_the_data() {
    let mut data = [POISON, POISON, [1, 2, 3, 4], [5, 6, 7, 8]].concat();
    let mut marks: Vec<_> = (0..16).map(|at| if at < 8 { UNDEFINED } else { outdated(SYNCED, data[at]) }).collect();
    settle(&data, &mut marks);
    assert!(!any(&marks, is_written));
    (data[5], data[15]) = (0, 9);
    settle(&data, &mut marks);
    assert!(marks[..4].iter().copied().all(is_undefined) && marks[4..].iter().copied().all(is_written));
}
