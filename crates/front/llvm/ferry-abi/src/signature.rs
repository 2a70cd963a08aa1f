//! Recognises a directive that comes again with the same list items, without decoding them.

use crate::{Clauses, HostAddr, Items, MapType, Role};

/// The most list items that a signature has.
const MAX_ITEMS: usize = 256;

#[derive(Clone, Copy)]
struct Entry {
    /// Whether `base` and `begin` hold a value that is passed as it is.
    is_value: bool,
    base: HostAddr,
    begin: HostAddr,
    size: i64,
    flags: MapType,
}

/// Everything that decoding has read, but for names and for the values of literals.
#[derive(Default)]
pub struct Signature {
    entries: Vec<Entry>,
    /// The pointers that are to be attached, with the values that they had.
    pointers: Vec<(HostAddr, HostAddr)>,
}

impl Signature {
    /// Takes the signature of `clauses`, unless their meaning depends on more than it can hold.
    ///
    /// # Safety
    /// `items` must have been decoded from `clauses`, whose arrays must still be valid.
    pub unsafe fn take(&mut self, clauses: &Clauses, items: &Items, entering: bool) -> bool {
        if clauses.count > MAX_ITEMS || !clauses.arrays.mappers.is_null() || items.any(MapType::NON_CONTIG) {
            return false;
        }
        self.entries.clear();
        self.entries.extend((0..clauses.count).map(|index| {
            // SAFETY: the caller's promise.
            let raw = unsafe { clauses.get(index) };
            let is_value = raw.flags & (MapType::LITERAL | MapType::PTR_AND_OBJ) == MapType::LITERAL;
            Entry { is_value, base: raw.base, begin: raw.begin, size: raw.size, flags: raw.flags }
        }));
        self.pointers.clear();
        let read = items.iter().filter(|item| entering && item.role != Role::Capture && item.slot.is_readable());
        self.pointers.extend(read.map(|item| (item.slot, item.base)));
        self.entries.iter().all(|entry| entry.size >= 0)
    }

    /// Whether `clauses` would decode to the same items.
    ///
    /// # Safety
    /// As for [`Items::decode`], in the direction that the signature was taken in.
    #[inline(always)]
    pub unsafe fn matches(&self, clauses: &Clauses) -> bool {
        let arrays = &clauses.arrays;
        if self.entries.len() != clauses.count || !arrays.mappers.is_null() {
            return false;
        }
        for (index, entry) in self.entries.iter().enumerate() {
            // SAFETY: the caller's promise.
            let differs = unsafe {
                *arrays.types.add(index) != entry.flags
                    || *arrays.sizes.add(index) != entry.size
                    || !entry.is_value
                        && (*arrays.bases.add(index) != entry.base || *arrays.begins.add(index) != entry.begin)
            };
            if differs {
                return false;
            }
        }
        // SAFETY: the items are the same, so decoding would read these pointers too.
        self.pointers.is_empty() || self.pointers.iter().all(|&(slot, value)| unsafe { slot.read_pointer() } == value)
    }
}

impl Clauses {
    /// A number that is the same whenever one directive comes with the same signature, and is best in its high bits.
    ///
    /// # Safety
    /// The arrays must be valid.
    #[inline(always)]
    pub unsafe fn digest(&self) -> u64 {
        let mut sum = HostAddr::of(self.arrays.types).0 as u64;
        for index in 0..self.count {
            // SAFETY: the caller's promise.
            let (flags, begin) = unsafe { (*self.arrays.types.add(index), *self.arrays.begins.add(index)) };
            if !flags.contains(MapType::LITERAL) {
                sum = sum.rotate_left(11) ^ begin.0 as u64;
            }
        }
        sum.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}
