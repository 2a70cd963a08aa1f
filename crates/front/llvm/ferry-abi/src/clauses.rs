//! A construct as the core sees it: six parallel C arrays in, one list of items out.

use ferry_model::{
    ConstructKind, DecodeError, Directive, HostAddr, HostRange, Item, Items, Location, MapFlags, Role, Signature,
};

use crate::dialect::Dialects;
use crate::flags::MapType;
use crate::item::{RawItem, expand};
use crate::layout::MapArrays;
use crate::strided;

/// The most list items that a signature has.
const MAX_SIGNED: usize = 256;

/// The list items of one construct as the compiler passed them.
#[derive(Clone, Copy)]
pub struct Clauses {
    kind: ConstructKind,
    count: usize,
    arrays: MapArrays,
    location: Location,
    nowait: bool,
    dialects: &'static Dialects,
}

impl Clauses {
    /// # Safety
    /// The arrays must be what a compiler passed for a construct of this `kind`, and the result must not outlive
    /// that call.
    #[inline(always)]
    pub unsafe fn new(
        kind: ConstructKind,
        (count, arrays): (usize, MapArrays),
        location: Location,
        nowait: bool,
        dialects: &'static Dialects,
    ) -> Self {
        Self { kind, count, arrays, location, nowait, dialects }
    }

    /// Hands the program the address that `use_device_ptr` or `use_device_addr` asked for.
    pub fn answer(&self, index: u32, address: u64) {
        assert!((index as usize) < self.count);
        // SAFETY: the array has this position, and is a variable of the compiled code that waits for the answer.
        unsafe { *self.arrays.bases.add(index as usize) = HostAddr(address as usize) };
    }

    #[inline(always)]
    fn raw(&self) -> impl Iterator<Item = RawItem> + Clone {
        let arrays = self.arrays;
        // SAFETY: the arrays are a compiler's, and have `count` positions.
        (0..self.count).map(move |index| unsafe { RawItem::read(&arrays, index) })
    }

    #[inline(always)]
    fn item(&self, raw: RawItem) -> Item {
        // SAFETY: the item is one that the compiler passed for this kind of construct.
        unsafe { raw.decode(self.kind, self.location) }
    }

    /// Decodes a clause that may stand for several items.
    #[inline(never)]
    fn decode_compound(&self, raw: RawItem, items: &mut Items) -> Result<(), DecodeError> {
        let mappers = self.arrays.mappers;
        // SAFETY: an array of mappers is as long as the others.
        let mapper = if mappers.is_null() { None } else { unsafe { *mappers.add(raw.index as usize) } };
        if raw.flags.contains(MapType::NON_CONTIG) && self.kind == ConstructKind::Update {
            // The array of map types is a constant of the library that makes the call.
            let dialect = self.dialects.at(HostAddr::of(self.arrays.types));
            // SAFETY: this is a strided item of an update, with its own mapper and its own construct's items.
            return unsafe { strided::decode(items, raw, self.raw(), mapper, dialect, self.location) };
        }
        let mut item = self.item(raw);
        item.name = name_of_pointee(&item, items);
        if item.role == Role::Attach && is_of_copied_descriptor(&item, items) {
            item.flags |= MapFlags::ALWAYS;
        }
        if raw.flags & (MapType::PTR_AND_OBJ | MapType::MEMBER_OF) == MapType::PTR_AND_OBJ {
            items.extend(holder_of(&item).into_iter());
        }
        match mapper {
            Some(mapper) if item.role == Role::Storage && !item.is_null() => {
                items.push(Item { role: Role::Mapped, ..item });
                // SAFETY: the compiler passed this mapper with this item.
                unsafe { expand(items, mapper, raw, self.kind, self.location) };
            }
            _ => items.push(item),
        }
        Ok(())
    }

    /// The first row of a signature. Directives that differ only in their names must not share a plan's items.
    #[inline(always)]
    fn header(&self) -> [u64; 3] {
        [self.count as u64, self.arrays.names.addr() as u64, self.arrays.mappers.addr() as u64]
    }
}

// SAFETY: `new` has been given a compiler's arrays, whose items are valid during the call. A signature holds all that
// decoding reads: a header, a row for each position, and a row for each pointer that is read through.
unsafe impl Directive for Clauses {
    #[inline(always)]
    fn kind(&self) -> ConstructKind {
        self.kind
    }

    #[inline(always)]
    fn location(&self) -> Location {
        self.location
    }

    #[inline(always)]
    fn nowait(&self) -> bool {
        self.nowait
    }

    #[inline]
    fn decode(&self, items: &mut Items) -> Result<(), DecodeError> {
        let seen = self.raw().fold(MapType::empty(), |seen, raw| seen | raw.flags);
        let is_compound = seen.intersects(MapType::NON_CONTIG | MapType::PTR_AND_OBJ)
            || seen.contains(MapType::ATTACH | MapType::ALWAYS);
        if self.arrays.mappers.is_null() && !is_compound {
            items.extend(self.raw().map(|raw| self.item(raw)));
            return Ok(());
        }
        self.raw().try_for_each(|raw| self.decode_compound(raw, items))
    }

    #[inline(always)]
    fn key(&self) -> u64 {
        let mut sum = (self.arrays.types.addr() ^ self.arrays.names.addr().rotate_left(24)) as u64;
        for raw in self.raw() {
            if !raw.flags.contains(MapType::LITERAL) {
                sum = sum.rotate_left(11) ^ raw.begin.0 as u64;
            }
        }
        sum.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn sign(&self, items: &Items, signature: &mut Signature) -> bool {
        let depends_on_more = |raw: RawItem| raw.flags.contains(MapType::NON_CONTIG) || raw.size < 0;
        if self.count > MAX_SIGNED || !self.arrays.mappers.is_null() || self.raw().any(depends_on_more) {
            return false;
        }
        let [count, names, mappers] = self.header();
        signature.push([count, names, mappers, 0]);
        signature.extend(self.raw().map(|it| [it.flags.bits(), it.size as u64, it.base.0 as u64, it.begin.0 as u64]));
        let enters = matches!(self.kind, ConstructKind::Target | ConstructKind::Enter);
        let read = items.iter().filter(|item| enters && item.role != Role::Capture && item.slot.is_readable());
        signature.extend(read.map(|item| [item.slot.0 as u64, item.base.0 as u64, 0, 0]));
        true
    }

    #[inline(always)]
    fn matches(&self, signature: &Signature) -> bool {
        let Some(([count, names, mappers, _], rows)) = signature.split_first() else { return false };
        let Some((rows, pointers)) = rows.split_at_checked(self.count) else { return false };
        let [own_count, own_names, own_mappers] = self.header();
        if *count != own_count || *names != own_names || *mappers != own_mappers {
            return false;
        }
        for (raw, &[flags, size, base, begin]) in self.raw().zip(rows) {
            let is_value = raw.flags & (MapType::LITERAL | MapType::PTR_AND_OBJ) == MapType::LITERAL;
            if raw.flags.bits() != flags
                || raw.size as u64 != size
                || !is_value && (raw.base.0 as u64 != base || raw.begin.0 as u64 != begin)
            {
                return false;
            }
        }
        // SAFETY: the items are the same, so decoding would read these pointers too.
        pointers.iter().all(|&[slot, value, ..]| unsafe { HostAddr(slot as usize).read_pointer() }.0 as u64 == value)
    }

    #[inline(always)]
    fn literal(&self, index: u32) -> u64 {
        assert!((index as usize) < self.count);
        // SAFETY: the array has this position.
        unsafe { (*self.arrays.bases.add(index as usize)).0 as u64 }
    }
}

/// Before version 22, clang folds `map(p, p[0:n])` into one item, so the pointer needs an item of its own.
fn holder_of(item: &Item) -> Option<Item> {
    let flags = MapFlags::IMPLICIT | item.flags & MapFlags::HOLD;
    let holder = Item::new(HostRange::new(item.slot, size_of::<HostAddr>()), flags);
    (matches!(item.role, Role::Storage | Role::Pointer) && !item.flags.contains(MapFlags::USE_DEVICE)).then_some(Item {
        index: item.index,
        name: item.name,
        ..holder
    })
}

/// For an allocatable or a pointer, Flang 23 sends the descriptor, which is always copied, then the data, and then an item
/// that attaches. The descriptor's address must change with its bounds, as it does under Flang 22.
fn is_of_copied_descriptor(attach: &Item, earlier: &[Item]) -> bool {
    earlier.iter().any(|it| {
        let is_copied = it.flags.contains(MapFlags::MEMBER | MapFlags::ALWAYS | MapFlags::TO);
        is_copied && it.begin == attach.slot && it.len > size_of::<HostAddr>()
    })
}

/// The name to show for `data`. For an allocatable or a pointer in a clause, Flang sends three items
/// in a row and names only the first: the descriptor, its first word, and the data.
#[inline]
fn name_of_pointee(data: &Item, earlier: &[Item]) -> ferry_model::Name {
    match earlier {
        [.., descriptor, word]
            if word.name == data.name && word.begin == data.slot && !data.flags.contains(MapFlags::IMPLICIT) =>
        {
            let holds_the_rest = descriptor.range().holds(data.slot + word.len) && descriptor.is_member();
            if holds_the_rest { descriptor.name } else { data.name }
        }
        _ => data.name,
    }
}
