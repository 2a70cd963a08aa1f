//! A construct's list items: six parallel C arrays in, one list of typed values out.

use crate::{
    AbiError, Clauses, Direction, HostAddr, HostRange, Item, Location, MapType, Role, Strided, mapper, strided,
};

/// The decoded items of one construct. Reusing one value keeps decoding free of allocations.
#[derive(Default)]
pub struct Items {
    list: Vec<Item>,
    strided: Vec<Strided>,
    seen: MapType,
}

impl std::ops::Deref for Items {
    type Target = [Item];

    #[inline]
    fn deref(&self) -> &[Item] {
        &self.list
    }
}

impl Items {
    /// Whether any item has one of `flags`.
    #[inline]
    pub fn any(&self, flags: MapType) -> bool {
        self.seen.intersects(flags)
    }

    /// The shape of an item whose role is [`Role::Strided`].
    pub fn strided(&self, item: &Item) -> &Strided {
        &self.strided[item.len]
    }

    #[inline]
    fn clear(&mut self) {
        self.list.clear();
        self.strided.clear();
        self.seen = MapType::empty();
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, item: Item) {
        self.seen |= item.flags;
        self.list.push(item);
    }

    pub(crate) fn push_strided(&mut self, item: Item, shape: Strided) {
        self.push(Item { role: Role::Strided, begin: shape.first, len: self.strided.len(), ..item });
        self.strided.push(shape);
    }

    /// Replaces the list with `clauses`, running their mappers.
    ///
    /// # Safety
    /// `clauses` must be what a compiler passed to the entry point that `direction` stands for.
    #[inline]
    pub unsafe fn decode(&mut self, clauses: &Clauses, direction: Direction, at: Location) -> Result<(), AbiError> {
        self.clear();
        let clauses = *clauses;
        // SAFETY: the caller's promise covers the arrays, the pointers in them and the mappers.
        unsafe {
            self.seen = (0..clauses.count).fold(MapType::empty(), |seen, index| seen | clauses.get(index).flags);
            if clauses.arrays.mappers.is_null() && !self.any(MapType::NON_CONTIG | MapType::PTR_AND_OBJ) {
                self.list.extend((0..clauses.count).map(|index| Item::decode(clauses.get(index), direction, at)));
                return Ok(());
            }
            (0..clauses.count).try_for_each(|index| self.decode_compound(&clauses, index, direction, at))
        }
    }

    /// Decodes a clause that may stand for several items.
    #[inline(never)]
    unsafe fn decode_compound(
        &mut self,
        clauses: &Clauses,
        index: usize,
        direction: Direction,
        at: Location,
    ) -> Result<(), AbiError> {
        // SAFETY: the promise of `decode`'s caller.
        unsafe {
            let (raw, mappers) = (clauses.get(index), clauses.arrays.mappers);
            let mapper = if mappers.is_null() { None } else { *mappers.add(index) };
            if raw.flags.contains(MapType::NON_CONTIG) && direction == Direction::Update {
                return strided::decode(self, clauses, raw, mapper, at);
            }
            let mut item = Item::decode(raw, direction, at);
            item.name = crate::flang::name_of_pointee(&item, &self.list);
            if raw.flags & (MapType::PTR_AND_OBJ | MapType::MEMBER_OF) == MapType::PTR_AND_OBJ {
                self.push_holder(&item);
            }
            match mapper {
                Some(mapper) if item.role == Role::Storage && !item.is_null() => {
                    self.push(Item { role: Role::Mapped, ..item });
                    mapper::expand(self, mapper, raw, direction, at);
                }
                _ => self.push(item),
            }
        }
        Ok(())
    }

    /// Before version 22, clang folds `map(p, p[0:n])` into one item, so the pointer needs an item of its own.
    fn push_holder(&mut self, item: &Item) {
        if matches!(item.role, Role::Storage | Role::Pointer) && !item.flags.contains(MapType::RETURN_PARAM) {
            let flags = MapType::IMPLICIT | item.flags & MapType::OMPX_HOLD;
            let holder = Item::new(HostRange::new(item.slot, size_of::<HostAddr>()), flags);
            self.push(Item { index: item.index, name: item.name, ..holder });
        }
    }
}
