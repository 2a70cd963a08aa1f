//! A construct as the core sees it: six parallel C arrays in, one list of items out.

use ferry_model::{
    ConstructKind, DecodeError, Directive, HostAddr, HostRange, Item, Items, Location, MapFlags, Role, Signature,
};

use crate::dialect::{Dialect, Dialects};
use crate::flags::MapType;
use crate::fortran::Group;
use crate::item::{RawItem, expand};
use crate::layout::{MapArrays, Mapper};
use crate::strided::{self, Context, SizeMeans};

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
        let index = index as usize;
        let is_ours = |group: &Group| group.wants_address() && group.last.index as usize == index;
        let group = [0, 2, 4].into_iter().find_map(|before| self.group(index.checked_sub(before)?).filter(is_ours));
        let (answered, address) = group.map_or((index..index + 1, HostAddr(address as usize)), |it| {
            (it.answered(), it.descriptor.stand_in(address))
        });
        // SAFETY: the array has these positions, and is a variable of the compiled code that waits for the answer.
        answered.for_each(|at| unsafe { *self.arrays.bases.add(at) = address });
    }

    /// At the end of `target data`: frees what [`answer`](Self::answer) has made. Flang passes the same arrays again.
    #[inline(always)]
    pub fn free_answers(&self) {
        if self.raw().any(|raw| raw.flags.contains(MapType::RETURN_PARAM)) {
            // SAFETY: the base was the descriptor's address until it was answered, and the construct has ended.
            self.groups()
                .filter(Group::wants_address)
                .for_each(|it| unsafe { it.descriptor.free_stand_in(*self.arrays.bases.add(it.first)) });
        }
    }

    #[inline(always)]
    fn raw_at(&self, index: usize) -> Option<RawItem> {
        // SAFETY: the arrays are a compiler's, and have `count` positions.
        (index < self.count).then(|| unsafe { RawItem::read(&self.arrays, index) })
    }

    #[inline(always)]
    fn mapper(&self, index: u32) -> Option<Mapper> {
        let mappers = self.arrays.mappers;
        // SAFETY: an array of mappers is as long as the others.
        if mappers.is_null() { None } else { unsafe { *mappers.add(index as usize) } }
    }

    /// The Fortran variable whose items start at `first`.
    #[inline]
    fn group(&self, first: usize) -> Option<Group> {
        // SAFETY: the items are a compiler's, during their call.
        unsafe { Group::at(first, |index| self.raw_at(index)) }
    }

    fn groups(&self) -> impl Iterator<Item = Group> {
        (0..self.count).filter_map(|first| self.group(first))
    }

    fn decode_group(&self, group: Group, items: &mut Items) -> Result<(), DecodeError> {
        let indices = group.first..group.last.index as usize;
        let has_mapper = (indices.start..=indices.end).any(|index| self.mapper(index as u32).is_some());
        // A descriptor on the stack would stay mapped after its procedure has returned. Each region maps it anyway.
        let is_data_directive = matches!(self.kind, ConstructKind::Enter | ConstructKind::Exit);
        let is_fleeting =
            || group.is_whole && is_data_directive && !has_mapper && !self.dialects.holds(group.address());
        if group.wants_address() || is_fleeting() {
            items.extend(group.without_descriptor(self.kind)?);
            return Ok(());
        }
        // `present` is about the data. A dummy argument's descriptor is new in each call.
        for raw in indices.filter_map(|index| self.raw_at(index)) {
            self.decode_compound(RawItem { flags: raw.flags - MapType::PRESENT, ..raw }, items)?;
        }
        let (sent, data) = (group.last, group.data()?);
        let Some(mapper) = self.mapper(data.index).filter(|_| data.size != sent.size) else {
            return self.decode_compound(data, items);
        };
        // The mapper is the declared type's, and knows only the start of each element.
        items.push(self.item(data));
        let (_, element) = group.descriptor.element_word();
        let count = data.size as usize / element;
        for begin in (0..count).map(|index| data.begin + index * element) {
            let (size, flags) = (sent.size / count as i64, data.flags - MapType::PTR_AND_OBJ);
            // SAFETY: each element starts with an object of the mapper's type.
            unsafe {
                expand(items, mapper, RawItem { base: begin, begin, size, flags, ..data }, self.kind, self.location)
            };
        }
        Ok(())
    }

    /// Whether the text of an update's item may have a step that its map type does not own up to.
    #[inline(always)]
    fn may_hide_a_step(&self, raw: RawItem) -> bool {
        let has_two_colons = |text: &[u8]| text.iter().filter(|&&byte| byte == b':').nth(1).is_some();
        self.kind == ConstructKind::Update
            && !raw.flags.contains(MapType::NON_CONTIG)
            && has_two_colons(raw.name.bytes())
    }

    fn strided_context(&self) -> Context {
        // The array of map types is a constant of the library that makes the call. So is that of sizes, unless one of
        // them is a variable.
        let dialect = self.dialects.at(HostAddr::of(self.arrays.types));
        let size = match self.dialects.holds(HostAddr::of(self.arrays.sizes)) {
            true => SizeMeans::Records,
            false if self.count == 1 && dialect == Dialect::UpTo22 => SizeMeans::InnermostBytes,
            false => SizeMeans::Either,
        };
        Context { dialect, size, location: self.location }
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
        let mapper = self.mapper(raw.index);
        if raw.flags.contains(MapType::NON_CONTIG) && self.kind == ConstructKind::Update {
            // SAFETY: this is a strided item of an update, with its own mapper and its own construct's items.
            return unsafe { strided::decode(items, raw, self.raw(), mapper, self.strided_context()) };
        }
        // SAFETY: this is an item of an update, with its own mapper.
        if self.may_hide_a_step(raw) && unsafe { strided::decode_unmarked(items, raw, mapper, self.location) }? {
            return Ok(());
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
// decoding reads: a header, a row for each position, and a row for each word that is read through a pointer.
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
        let is_compound = seen.intersects(MapType::NON_CONTIG | MapType::PTR_AND_OBJ | MapType::RETURN_PARAM)
            || seen.contains(MapType::ATTACH) && seen.intersects(MapType::MEMBER_OF);
        if self.arrays.mappers.is_null() && !is_compound && !self.raw().any(|raw| self.may_hide_a_step(raw)) {
            items.extend(self.raw().map(|raw| self.item(raw)));
            return Ok(());
        }
        let mut next = 0;
        while let Some(raw) = self.raw_at(next) {
            let group = self.group(next);
            next = group.map_or(raw.index, |group| group.last.index) as usize + 1;
            match group {
                Some(group) => self.decode_group(group, items)?,
                None => self.decode_compound(raw, items)?,
            }
        }
        Ok(())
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
        if items.iter().any(|item| item.role == Role::Strided) {
            return false;
        }
        let [count, names, mappers] = self.header();
        signature.push([count, names, mappers, 0]);
        signature.extend(self.raw().map(|it| [it.flags.bits(), it.size as u64, it.base.0 as u64, it.begin.0 as u64]));
        let enters = matches!(self.kind, ConstructKind::Target | ConstructKind::Enter);
        let read = items.iter().filter(|item| enters && item.role != Role::Capture && item.slot.is_readable());
        signature.extend(read.map(|item| [item.slot.0 as u64, item.base.0 as u64, 0, 0]));
        let lengths = self.groups().map(|group| group.descriptor.element_word());
        signature.extend(lengths.map(|(slot, len)| [slot.0 as u64, len as u64, 0, 0]));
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
