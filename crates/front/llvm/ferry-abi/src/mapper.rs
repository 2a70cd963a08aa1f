//! Runs `declare mapper` functions and collects what they push.

use std::ffi::{c_char, c_void};

use crate::clauses::RawItem;
use crate::layout::Mapper;
use crate::{Direction, HostAddr, Item, Items, Location, MapType, Name, Role};

/// The handle that a running mapper passes to `__tgt_push_mapper_component`.
pub struct Expansion<'a> {
    items: &'a mut Items,
    parent: RawItem,
    direction: Direction,
    location: Location,
}

/// # Safety
/// `mapper` must be the mapper that the compiler passed with `parent`.
#[inline(never)]
pub(crate) unsafe fn expand(items: &mut Items, mapper: Mapper, parent: RawItem, direction: Direction, at: Location) {
    let mut expansion = Expansion { items, parent, direction, location: at };
    let handle = (&raw mut expansion).cast::<c_void>();
    // SAFETY: the caller's promise. Pushes without a name take the parent's, so the mapper needs none.
    unsafe { mapper(handle, parent.base, parent.begin, parent.size, parent.flags, std::ptr::null()) };
}

impl Expansion<'_> {
    /// The variable whose mapper is running, and its directive.
    pub fn subject(&self) -> (Name, Location) {
        (self.parent.name, self.location)
    }

    /// # Safety
    /// The arguments must be those of a call from the running mapper.
    #[inline]
    pub unsafe fn push(&mut self, base: HostAddr, begin: HostAddr, size: i64, flags: MapType, name: *const c_char) {
        let parent = &self.parent;
        // Compilers drop the clause's modifiers from what its mapper pushes.
        let modifiers = MapType::ALWAYS | MapType::DELETE | MapType::PRESENT | MapType::OMPX_HOLD | MapType::CLOSE;
        let mut flags = (flags | parent.flags & modifiers) - (MapType::TARGET_PARAM | MapType::RETURN_PARAM);
        if (begin, size) == (parent.begin, parent.size) {
            // The item for a whole array is marked implicit even when the clause was written out.
            flags.set(MapType::IMPLICIT, parent.flags.contains(MapType::IMPLICIT));
        }
        // SAFETY: a mapper passes its static name or null, and pointers that it has just read through.
        let mut item = unsafe {
            let raw = RawItem { index: parent.index, base, begin, size, flags, name: Name::new(name).or(parent.name) };
            Item::decode(raw, self.direction, self.location)
        };
        if item.role == Role::Pointer {
            // An empty member has nothing that could be present.
            item.flags -= MapType::PRESENT;
        }
        self.items.push(Item { from_mapper: true, ..item });
    }
}
