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
//! sent. It is the stride divided by the step, which only the item's text has; without `-g` the step is taken for 1.

use ferry_model::{
    ConstructKind, DecodeError, Dimension, HostAddr, HostRange, Item, Items, Location, MAX_DIMENSIONS, Role, Strided,
};

use crate::dialect::Dialect;
use crate::error::malformed;
use crate::flags::MapType;
use crate::item::{RawItem, expand};
use crate::layout::{Mapper, StridedRecord};
use crate::section::{Bracket, Brackets, brackets, literal};

const USE_RECT: &str = "update the enclosing contiguous section, or use omp_target_memcpy_rect";

/// What is known of a strided item besides its records.
#[derive(Clone, Copy)]
pub struct Context {
    pub dialect: Dialect,
    pub size: SizeMeans,
    pub location: Location,
}

/// What an item's size can stand for, up to clang 22.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SizeMeans {
    Records,
    InnermostBytes,
    Either,
}

#[cold]
fn refusal(raw: RawItem, why: &str, help: &'static str) -> DecodeError {
    let name = raw.name.expression().unwrap_or_else(|| "a strided section".into());
    DecodeError { what: format!("cannot update {name}: {why}"), help }
}

/// # Safety
/// `raw` must be an item with `NON_CONTIG` set, of an update that has the items `all`, and `mapper` its mapper.
#[inline(never)]
pub unsafe fn decode(
    items: &mut Items,
    raw: RawItem,
    all: impl Iterator<Item = RawItem> + Clone,
    mapper: Option<Mapper>,
    Context { dialect, size, location }: Context,
) -> Result<(), DecodeError> {
    let flags = raw.flags - MapType::NON_CONTIG - MapType::PTR_AND_OBJ;
    let item = Item { index: raw.index, name: raw.name, ..Item::new(HostRange::new(raw.base, 0), flags.decode()) };
    if raw.size == 0 {
        return Ok(());
    }
    let brackets = brackets(&raw.name);
    let sections = Brackets::from_iter(brackets.iter().copied().filter(|it| matches!(it, Bracket::Section { .. })));
    // SAFETY: the begin of a strided item is its list of records, and clang writes one for each section of the text.
    let found = unsafe {
        match dialect {
            Dialect::Since23 => counted_records(raw),
            _ => search_records(raw, dialect, size, Some(sections.len()).filter(|&rank| rank != 0))?,
        }
    };
    let (records, element) = found.ok_or_else(|| malformed("strided update"))?;
    if records.len() < brackets.len() && !raw.flags.intersects(MapType::PTR_AND_OBJ | MapType::MEMBER_OF) {
        let mut lost =
            brackets.iter().skip_while(|it| matches!(it, Bracket::Subscript(index) if literal(index) == Some(0)));
        if lost.any(|it| matches!(it, Bracket::Subscript(_))) {
            return Err(refusal(raw, "clang does not send its subscript", "write the subscript as a section: [i:1]"));
        }
    }
    if let Some(record) = records.iter().find(|record| (record.count as i64) < 0) {
        items.push(Item { role: Role::Negative, len: (record.count as usize).wrapping_mul(element.size), ..item });
        return Ok(());
    }
    let offset = element
        .offset(records, &sections)
        .ok_or_else(|| refusal(raw, "clang does not send the row size, and the step is not a literal", USE_RECT))?;
    if dialect == Dialect::Unknown
        && element.size == 1
        && Some(offset) != (Element { byte_offsets: true, ..element }).offset(records, &sections)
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
    // SAFETY: the caller's promise.
    unsafe { push(items, RawItem { flags, ..raw }, item, shape, mapper, location) };
    Ok(())
}

/// Clang sends some sections that have a step as if they had none: `x[0:3:k]`, and before version 22 `x[0:3:2]` too.
/// Says whether `raw` is one of those, and has been decoded.
///
/// # Safety
/// `raw` must be an item of an update that lacks `NON_CONTIG`, and `mapper` its mapper.
#[cold]
pub unsafe fn decode_unmarked(
    items: &mut Items,
    raw: RawItem,
    mapper: Option<Mapper>,
    location: Location,
) -> Result<bool, DecodeError> {
    let brackets = brackets(&raw.name);
    let Some((&last, outer)) =
        brackets.split_last().filter(|_| raw.size > 0 && brackets.iter().any(|it| it.has_gaps()))
    else {
        return Ok(false);
    };
    let count = if let Bracket::Section { length, .. } = last { literal(length) } else { None };
    let known = count.zip(last.step()).filter(|&(count, _)| count != 0 && (raw.size as u64).is_multiple_of(count));
    let Some((count, step)) = known.filter(|_| !outer.iter().any(|it| it.has_gaps())) else {
        return Err(refusal(raw, "clang does not send its step", USE_RECT));
    };
    let element = raw.size as usize / count as usize;
    let dimension = Dimension { count: count as usize, stride: element.saturating_mul(step as usize) };
    let shape = Strided::new(raw.begin, element, [dimension]).ok_or_else(|| malformed("strided update"))?;
    let flags = raw.flags - MapType::PTR_AND_OBJ;
    let item = Item { index: raw.index, name: raw.name, ..Item::new(HostRange::new(raw.begin, 0), flags.decode()) };
    // SAFETY: the caller's promise.
    unsafe { push(items, RawItem { flags, ..raw }, item, shape, mapper, location) };
    Ok(true)
}

/// # Safety
/// `shape` must be made of the elements of `raw`, and `mapper` be its mapper.
unsafe fn push(items: &mut Items, raw: RawItem, item: Item, shape: Strided, mapper: Option<Mapper>, at: Location) {
    let Some(mapper) = mapper else { return items.push_strided(item, shape) };
    for run in shape.runs() {
        let part = RawItem { base: run.begin, begin: run.begin, size: run.len() as i64, ..raw };
        // SAFETY: each run is an array of the mapper's type.
        unsafe { expand(items, mapper, part, ConstructKind::Update, at) };
    }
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

    /// The distance from the array's start to the section's first element. `sections` is empty without `-g`.
    fn offset(self, records: &[StridedRecord], sections: &[Bracket<'_>]) -> Option<usize> {
        records.iter().enumerate().try_fold(0, |sum: usize, (index, record)| {
            let unit = match index + 1 == records.len() {
                _ if self.byte_offsets || record.offset == 0 => 1,
                true => self.size,
                false => (record.stride / sections.get(index).map_or(Some(1), |section| section.step())?) as usize,
            };
            Some(sum.wrapping_add((record.offset as usize).wrapping_mul(unit)))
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

/// As [`counted_records`], up to clang 22. `known_rank` is what the item's text says.
///
/// A first element of a row, `[0:1]`, looks like a closing record. Without a text, the list ends at the first such
/// record that agrees with the item's size. Nothing is read past a record that may be the last.
///
/// # Safety
/// The item's begin must be a list of records with a closing one, and of `known_rank` others.
unsafe fn search_records<'a>(
    raw: RawItem,
    dialect: Dialect,
    means: SizeMeans,
    known_rank: Option<usize>,
) -> Result<Option<(&'a [StridedRecord], Element)>, DecodeError> {
    let (first, size) = (raw.begin.as_ptr::<StridedRecord>(), raw.size as u64);
    let (may_count, may_be_bytes) = (means != SizeMeans::InnermostBytes, means != SizeMeans::Records);
    for rank in known_rank.map_or(1..=MAX_DIMENSIONS, |rank| rank..=rank) {
        // SAFETY: no earlier record has ended the list.
        let (records, closing) = unsafe { (std::slice::from_raw_parts(first, rank), *first.add(rank)) };
        let Some(element) = Element::of_closing(closing, dialect) else { continue };
        if known_rank.is_some() || may_count && size == rank as u64 + 1 {
            return Ok(Some((records, element)));
        }
        let StridedRecord { offset, count, stride } = records[rank - 1];
        if may_be_bytes && size == count.wrapping_mul(closing.stride) {
            // `m[0:2][i:n:2]` with `n` of 1 has the records with which `m[0:2][i:1][0:1][0:n]` starts.
            if rank > 1 && count == 1 && offset != 0 && stride != closing.stride {
                return Err(refusal(raw, "clang does not send its number of dimensions", "build with -g"));
            }
            return Ok(Some((records, element)));
        }
        let counts_more = may_count && (rank as u64 + 2..=MAX_DIMENSIONS as u64 + 1).contains(&size);
        if !(counts_more || may_be_bytes && size <= closing.stride) {
            break;
        }
    }
    Ok(None)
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
        let (base, begin, flags) = (HostAddr(BASE), HostAddr::of(records.as_ptr()), MapType::TO | MapType::NON_CONTIG);
        let (raw, mut items) =
            (RawItem { index: 0, base, begin, size, flags, name: Default::default() }, Items::default());
        let context = Context { dialect, size: SizeMeans::Either, location: Location::default() };
        // SAFETY: the records are live, and an update reads no host data.
        unsafe { decode(&mut items, raw, std::iter::once(raw), None, context) }?;
        Ok(items
            .iter()
            .flat_map(|item| items.strided(item).runs())
            .map(|run| (run.begin.0 - BASE, run.len()))
            .collect())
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
