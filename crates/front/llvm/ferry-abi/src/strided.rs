//! Strided sections of `target update`.
//!
//! For `int m[6][8]`, clang describes `m[1:2][1:3:2]` by the records `(1, 2, 32) (1, 3, 8) (0, 1, 4)`: offset,
//! count and stride, outermost first, closed by the element size. A stride includes the user's step and an offset
//! is an index, so the innermost offset is scaled by the element size. An outer dimension's row size is not sent:
//! its stride stands in, which is exact unless that dimension has both an offset and a step.

use crate::clauses::RawItem;
use crate::layout::{Mapper, StridedRecord};
use crate::{AbiError, Clauses, Direction, HostAddr, HostRange, Item, Items, Location, MapType, Role, mapper};

/// The most dimensions that a strided section or a rectangular copy may have.
pub const MAX_DIMENSIONS: usize = 32;

/// A size above this is taken for bytes if it can be, and not for a number of records.
const USUAL_RECORDS: u64 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dimension {
    pub count: usize,
    pub stride: usize,
}

/// Runs of contiguous bytes at regular distances.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Strided {
    pub first: HostAddr,
    /// The bytes in each run; zero if the section is empty.
    pub run: usize,
    rank: usize,
    dimensions: [Dimension; MAX_DIMENSIONS],
}

impl Strided {
    /// Takes dimensions innermost first and joins those that are contiguous. `None` if there are too many, or if
    /// the section would reach past the end of the address space.
    pub fn new(first: HostAddr, element: usize, dimensions: impl IntoIterator<Item = Dimension>) -> Option<Self> {
        let mut shape = Self { first, run: element, rank: 0, dimensions: [Dimension::default(); MAX_DIMENSIONS] };
        let mut end = first.0.checked_add(element)?;
        for dimension in dimensions {
            if dimension.count == 0 {
                return Some(Self { run: 0, rank: 0, ..shape });
            }
            end = end.checked_add((dimension.count - 1).checked_mul(dimension.stride)?)?;
            if shape.rank == 0 && dimension.stride == shape.run {
                shape.run *= dimension.count;
            } else if dimension.count > 1 {
                *shape.dimensions.get_mut(shape.rank)? = dimension;
                shape.rank += 1;
            }
        }
        Some(shape)
    }

    /// Innermost first.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.rank]
    }

    /// From the first byte of the section to its last.
    pub fn extent(&self) -> HostRange {
        let span: usize = self.dimensions().iter().map(|dimension| (dimension.count - 1) * dimension.stride).sum();
        HostRange::new(self.first, span + self.run)
    }

    /// The start of every block that is made of the `inner` innermost dimensions.
    pub fn starts(&self, inner: usize) -> impl Iterator<Item = HostAddr> {
        let outer = self.dimensions().get(inner..).unwrap_or_default();
        let blocks = outer.iter().fold(1_usize, |blocks, dimension| blocks.saturating_mul(dimension.count));
        (0..if self.run == 0 { 0 } else { blocks }).map(move |mut number| {
            outer.iter().fold(self.first, |start, dimension| {
                let index = number % dimension.count;
                number /= dimension.count;
                start + index * dimension.stride
            })
        })
    }

    pub fn runs(&self) -> impl Iterator<Item = HostRange> {
        self.starts(0).map(|start| HostRange::new(start, self.run))
    }
}

/// # Safety
/// `raw` must be an item of `clauses` with `NON_CONTIG` set, and `mapper` its mapper.
#[inline(never)]
pub(crate) unsafe fn decode(
    items: &mut Items,
    clauses: &Clauses,
    raw: RawItem,
    mapper: Option<Mapper>,
    at: Location,
) -> Result<(), AbiError> {
    let flags = raw.flags - MapType::NON_CONTIG - MapType::PTR_AND_OBJ;
    let item = Item { index: raw.index, name: raw.name, ..Item::new(HostRange::new(raw.base, 0), flags) };
    // SAFETY: the caller's promise.
    let (records, element) = unsafe { records(raw) }.ok_or(AbiError::Malformed("strided update"))?;
    if let Some(record) = records.iter().find(|record| (record.count as i64) < 0) {
        items.push(Item { role: Role::Negative, len: (record.count as usize).wrapping_mul(element.size), ..item });
        return Ok(());
    }
    // SAFETY: the caller's promise; the base of a `PTR_AND_OBJ` item is a pointer that the program has just used.
    let first = unsafe {
        match raw.flags.parent() {
            _ if raw.flags.contains(MapType::PTR_AND_OBJ) => Some(raw.base.read_pointer() + element.offset(records)),
            Some(parent) => first_of_member(clauses, raw, parent, element.size),
            None => Some(raw.base + element.offset(records)),
        }
    };
    let Some(first) = first else {
        items.push(Item { role: Role::Undecodable, ..item });
        return Ok(());
    };
    let dimensions = records.iter().rev().map(|r| Dimension { count: r.count as usize, stride: r.stride as usize });
    let shape = Strided::new(first, element.size, dimensions).ok_or(AbiError::Malformed("strided update"))?;
    match mapper {
        None => items.push_strided(item, shape),
        Some(mapper) => {
            for run in shape.runs() {
                let part = RawItem { base: run.begin, begin: run.begin, size: run.len() as i64, flags, ..raw };
                // SAFETY: each run is an array of the mapper's type.
                unsafe { mapper::expand(items, mapper, part, Direction::Update, at) };
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Element {
    size: usize,
    /// After clang 22, offsets are in bytes and the closing record is `(0, size, 1)`.
    byte_offsets: bool,
}

impl Element {
    fn of_closing(record: StridedRecord) -> Option<Self> {
        match (record.offset, record.count, record.stride) {
            (0, 1, size) => Some(Self { size: size as usize, byte_offsets: false }),
            (0, size, 1) => Some(Self { size: size as usize, byte_offsets: true }),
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

/// The records of the dimensions, and what the closing one says.
///
/// The item's size should be the number of records. When the innermost length is a variable, clang leaves that
/// dimension's size in bytes there instead, so the closing record is the first that agrees with either reading.
unsafe fn records<'a>(raw: RawItem) -> Option<(&'a [StridedRecord], Element)> {
    let (first, size) = (raw.begin.as_ptr::<StridedRecord>(), raw.size as u64);
    (1..=MAX_DIMENSIONS).find_map(|rank| {
        // SAFETY: no record before the closing one ends the list, and the search stops at that one.
        let (records, closing) = unsafe { (std::slice::from_raw_parts(first, rank), *first.add(rank)) };
        let (element, innermost) = (Element::of_closing(closing)?, records[rank - 1]);
        let counted = size == rank as u64 + 1;
        let as_bytes = size == innermost.count.wrapping_mul(element.size as u64);
        // A dimension of one element, or one of bytes, looks like a closing record. Where the size fits both readings,
        // only the next record tells. Past the list's end, that is other memory of the compiled code's frame.
        let fits_more = (rank as u64 + 2..=USUAL_RECORDS).contains(&size) || size == element.size as u64;
        let doubtful = fits_more && (!counted || element.byte_offsets);
        // SAFETY: as just said.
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
unsafe fn first_of_member(clauses: &Clauses, raw: RawItem, parent: usize, element: usize) -> Option<HostAddr> {
    // SAFETY: every index is below the count.
    let all = (0..clauses.count).map(|index| unsafe { clauses.get(index) });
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
    use crate::layout::MapArrays;

    const BASE: usize = 0x10000;

    /// The runs of one strided item, as (offset, length).
    fn runs(size: i64, records: &[[u64; 3]]) -> Vec<(usize, usize)> {
        let (mut base, begin, flags) =
            (HostAddr(BASE), HostAddr::of(records.as_ptr()), MapType::TO | MapType::NON_CONTIG);
        let arrays = MapArrays::plain(&mut base, &begin, &size, &flags);
        let mut items = Items::default();
        // SAFETY: the arrays have one element, and an update reads no host data.
        unsafe { items.decode(&Clauses { count: 1, arrays }, Direction::Update, Location::default()) }.unwrap();
        items.strided(&items[0]).runs().map(|run| (run.begin.0 - BASE, run.len())).collect()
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
    fn newer_records_give_offsets_in_bytes() {
        assert_eq!(runs(3, &[[32, 2, 64], [4, 1, 4], [0, 4, 1]]), [(36, 4), (100, 4)]);
    }
}
