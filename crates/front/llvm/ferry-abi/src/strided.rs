//! Strided sections of `target update`.
//!
//! A section is a list of records, outermost first: offset, count and stride. A stride is in bytes, and includes the
//! user's step. For `int m[6][8]` and `m[1:2][1:3:2]`:
//!
//! | Dialect | Records | The item's size |
//! |---|---|---|
//! | Up to 22 | `(1, 2, 32) (1, 3, 8) (0, 1, 4)` | 3, or the innermost bytes if that length is a variable |
//! | Since 23 | `(32, 2, 32) (4, 3, 8) (0, 4, 1)` | 3 |
//!
//! Up to 22 an offset is an index, so the innermost is scaled by the element size. An outer dimension's row size is not
//! sent: its stride stands in, which is exact unless that dimension has both an offset and a step.

use ferry_model::{
    ConstructKind, DecodeError, Dimension, HostAddr, HostRange, Item, Items, Location, MAX_DIMENSIONS, Role, Strided,
};

use crate::dialect::Dialect;
use crate::error::malformed;
use crate::flags::MapType;
use crate::item::{RawItem, expand};
use crate::layout::{Mapper, StridedRecord};

/// A size above this is taken for bytes if it can be, and not for a number of records.
const USUAL_RECORDS: u64 = 8;

/// # Safety
/// `raw` must be an item with `NON_CONTIG` set, of an update that has the items `all`, and `mapper` its mapper.
#[inline(never)]
pub unsafe fn decode(
    items: &mut Items,
    raw: RawItem,
    all: impl Iterator<Item = RawItem> + Clone,
    mapper: Option<Mapper>,
    dialect: Dialect,
    at: Location,
) -> Result<(), DecodeError> {
    let flags = raw.flags - MapType::NON_CONTIG - MapType::PTR_AND_OBJ;
    let item = Item { index: raw.index, name: raw.name, ..Item::new(HostRange::new(raw.base, 0), flags.decode()) };
    // SAFETY: the begin of a strided item is its list of records.
    let found =
        unsafe { if dialect == Dialect::Since23 { counted_records(raw) } else { search_records(raw, dialect) } };
    let (records, element) = found.ok_or_else(|| malformed("strided update"))?;
    if let Some(record) = records.iter().find(|record| (record.count as i64) < 0) {
        items.push(Item { role: Role::Negative, len: (record.count as usize).wrapping_mul(element.size), ..item });
        return Ok(());
    }
    let offset = element.offset(records);
    if dialect == Dialect::Unknown
        && element.size == 1
        && offset != (Element { byte_offsets: true, ..element }).offset(records)
    {
        return Err(DecodeError {
            what: "clang 22 and 23 mean different bytes by this strided update, and either may have built it".into(),
            help: "build the whole file with one compiler, and leave its .comment section in it",
        });
    }
    let first = match raw.flags.parent() {
        // SAFETY: the base of a `PTR_AND_OBJ` item is a pointer that the program has just used.
        _ if raw.flags.contains(MapType::PTR_AND_OBJ) => Some(unsafe { raw.base.read_pointer() } + offset),
        Some(parent) => first_of_member(all, raw, parent, element.size),
        None => Some(raw.base + offset),
    };
    let Some(first) = first else {
        items.push(Item { role: Role::Undecodable, ..item });
        return Ok(());
    };
    let dimensions = records.iter().rev().map(|r| Dimension { count: r.count as usize, stride: r.stride as usize });
    let shape = Strided::new(first, element.size, dimensions).ok_or_else(|| malformed("strided update"))?;
    match mapper {
        None => items.push_strided(item, shape),
        Some(mapper) => {
            for run in shape.runs() {
                let part = RawItem { base: run.begin, begin: run.begin, size: run.len() as i64, flags, ..raw };
                // SAFETY: each run is an array of the mapper's type.
                unsafe { expand(items, mapper, part, ConstructKind::Update, at) };
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Element {
    size: usize,
    byte_offsets: bool,
}

impl Element {
    fn of_closing(record: StridedRecord, dialect: Dialect) -> Option<Self> {
        match (record.offset, record.count, record.stride) {
            (0, 1, size) if dialect != Dialect::Since23 => Some(Self { size: size as usize, byte_offsets: false }),
            (0, size, 1) if dialect != Dialect::UpTo22 => Some(Self { size: size as usize, byte_offsets: true }),
            _ => None,
        }
    }

    /// The distance from the array's start to the section's first element.
    fn offset(self, records: &[StridedRecord]) -> usize {
        records.iter().enumerate().fold(0, |sum: usize, (index, record)| {
            let unit = match index + 1 == records.len() {
                _ if self.byte_offsets => 1,
                true => self.size,
                false => record.stride as usize,
            };
            sum.wrapping_add((record.offset as usize).wrapping_mul(unit))
        })
    }
}

/// The records of the dimensions and what the closing one says, where the item's size is their number.
///
/// # Safety
/// The item's begin must be a list of that many records.
unsafe fn counted_records<'a>(raw: RawItem) -> Option<(&'a [StridedRecord], Element)> {
    let count = usize::try_from(raw.size).ok().filter(|count| (2..=MAX_DIMENSIONS + 1).contains(count))?;
    // SAFETY: the list has `count` records.
    let (&closing, records) =
        unsafe { std::slice::from_raw_parts(raw.begin.as_ptr::<StridedRecord>(), count) }.split_last()?;
    // `ferry lower` writes no offsets, so its records mean the same in any library.
    let dialect = if records.iter().all(|record| record.offset == 0) { Dialect::Unknown } else { Dialect::Since23 };
    Some((records, Element::of_closing(closing, dialect)?))
}

/// As [`counted_records`], up to clang 22.
///
/// The item's size should be the number of records. When the innermost length is a variable, clang leaves that
/// dimension's size in bytes there instead, so the closing record is the first that agrees with either reading.
///
/// # Safety
/// The item's begin must be a list of records with a closing one, on the stack.
unsafe fn search_records<'a>(raw: RawItem, dialect: Dialect) -> Option<(&'a [StridedRecord], Element)> {
    let (first, size) = (raw.begin.as_ptr::<StridedRecord>(), raw.size as u64);
    (1..=MAX_DIMENSIONS).find_map(|rank| {
        // SAFETY: no record before the closing one ends the list, and the search stops at that one.
        let (records, closing) = unsafe { (std::slice::from_raw_parts(first, rank), *first.add(rank)) };
        let (element, innermost) = (Element::of_closing(closing, dialect)?, records[rank - 1]);
        let counted = size == rank as u64 + 1;
        let as_bytes = size == innermost.count.wrapping_mul(element.size as u64);
        // A dimension of one element, or one of bytes, looks like a closing record. Where the size fits both readings,
        // only the next record tells. Past the list's end, that is other memory of the compiled code's frame.
        let fits_more = (rank as u64 + 2..=USUAL_RECORDS).contains(&size) || size == element.size as u64;
        let doubtful = fits_more && (!counted || element.byte_offsets);
        // SAFETY: the next record is either the list's own, or lies in the stack frame that holds the list.
        let goes_on = || doubtful && unsafe { first.add(rank + 1).read_volatile() }.lies_within(closing.stride);
        ((counted || as_bytes) && !goes_on()).then_some((records, element))
    })
}

impl StridedRecord {
    /// Whether this can be the next dimension inside a row of at most `bytes`.
    fn lies_within(self, bytes: u64) -> bool {
        let reach = self.count.wrapping_sub(1).saturating_mul(self.stride).saturating_add(self.offset);
        (1..=bytes).contains(&self.stride) && reach < bytes
    }
}

/// The base of a member is its struct, and the member's own address is not sent. The parent item spans the first
/// elements of its lowest and highest member, so a member at either end of that span can still be found.
fn first_of_member(
    all: impl Iterator<Item = RawItem> + Clone,
    raw: RawItem,
    parent: usize,
    element: usize,
) -> Option<HostAddr> {
    let span = all.clone().nth(parent).map(|parent| HostRange::new(parent.begin, parent.size as usize))?;
    let last = HostAddr(span.end.0.checked_sub(element)?);
    let (mut lowest, mut highest) = (true, true);
    for other in all.filter(|other| other.flags.parent() == Some(parent) && other.index != raw.index) {
        let begin = match other.flags {
            flags if flags.contains(MapType::PTR_AND_OBJ) => other.base,
            flags if flags.contains(MapType::NON_CONTIG) => return None,
            _ => other.begin,
        };
        lowest &= begin != span.begin;
        highest &= begin + other.size as usize <= last;
    }
    lowest.then_some(span.begin).or(highest.then_some(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: usize = 0x10000;

    /// The runs of one strided item, as (offset, length).
    fn runs_in(dialect: Dialect, size: i64, records: &[[u64; 3]]) -> Result<Vec<(usize, usize)>, DecodeError> {
        let frame = [records, &[[0; 3]]].concat();
        let (base, begin, flags) = (HostAddr(BASE), HostAddr::of(frame.as_ptr()), MapType::TO | MapType::NON_CONTIG);
        let (raw, mut items) =
            (RawItem { index: 0, base, begin, size, flags, name: Default::default() }, Items::default());
        // SAFETY: the records are live, and an update reads no host data.
        unsafe { decode(&mut items, raw, std::iter::once(raw), None, dialect, Location::default()) }?;
        Ok(items.strided(&items[0]).runs().map(|run| (run.begin.0 - BASE, run.len())).collect())
    }

    fn runs(size: i64, records: &[[u64; 3]]) -> Vec<(usize, usize)> {
        runs_in(Dialect::UpTo22, size, records).unwrap()
    }

    #[test]
    fn an_innermost_offset_counts_elements() {
        assert_eq!(runs(2, &[[1, 3, 8], [0, 1, 4]]), [(4, 4), (12, 4), (20, 4)]);
    }

    #[test]
    fn whole_rows_become_one_run_each() {
        assert_eq!(runs(3, &[[0, 2, 32], [0, 4, 4], [0, 1, 4]]), [(0, 16), (32, 16)]);
    }

    #[test]
    fn a_byte_size_in_place_of_the_record_count_is_recognised() {
        assert_eq!(runs(12, &[[1, 3, 8], [0, 1, 4]]), [(4, 4), (12, 4), (20, 4)]);
        assert_eq!(runs(8, &[[0, 2, 192], [0, 1, 32], [1, 2, 8], [0, 1, 4]]), [(4, 4), (12, 4), (196, 4), (204, 4)]);
        assert_eq!(runs(0, &[[1, 0, 8], [0, 1, 4]]), []);
    }

    #[test]
    fn only_the_dialect_tells_what_offsets_into_bytes_count() {
        let records = [[8, 2, 8], [1, 1, 2], [0, 1, 1]];
        assert_eq!(runs_in(Dialect::UpTo22, 3, &records).unwrap(), [(65, 1), (73, 1)]);
        assert_eq!(runs_in(Dialect::Since23, 3, &records).unwrap(), [(9, 1), (17, 1)]);
        assert!(runs_in(Dialect::Unknown, 3, &records).unwrap_err().what.contains("different bytes"));
    }

    #[test]
    fn records_of_another_dialect_are_refused() {
        assert_eq!(runs_in(Dialect::Since23, 2, &[[1, 3, 8], [0, 1, 4]]), Err(malformed("strided update")));
    }
}
