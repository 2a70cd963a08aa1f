//! Decodes one position of a construct's arrays, or what a `declare mapper` function pushes in its place.

use std::ffi::{c_char, c_void};

use ferry_model::{ConstructKind, HostAddr, Item, Items, Location, MapFlags, Name, Role};

use crate::flags::MapType;
use crate::layout::{MapArrays, Mapper};
use crate::notation::NOTATION;

/// One position of the arrays.
#[derive(Clone, Copy)]
pub struct RawItem {
    pub index: u32,
    pub base: HostAddr,
    pub begin: HostAddr,
    pub size: i64,
    pub flags: MapType,
    pub name: Name,
}

impl RawItem {
    /// # Safety
    /// The arrays must be a compiler's, and have this position.
    #[inline(always)]
    pub unsafe fn read(arrays: &MapArrays, index: usize) -> Self {
        // SAFETY: each array that is not null has the position, and a name is a constant of its library.
        unsafe {
            let name = if arrays.names.is_null() { std::ptr::null() } else { *arrays.names.add(index) };
            Self {
                index: index as u32,
                base: *arrays.bases.add(index),
                begin: *arrays.begins.add(index),
                size: *arrays.sizes.add(index),
                flags: *arrays.types.add(index),
                name: Name::new(name, &NOTATION),
            }
        }
    }

    /// # Safety
    /// On entry, the base of an item that attaches a pointer must be readable.
    #[inline(always)]
    pub unsafe fn decode(self, kind: ConstructKind, location: Location) -> Item {
        let Self { index, base, begin, size, flags, name } = self;
        let mut item = Item {
            role: if size == 0 { Role::Pointer } else { Role::Storage },
            from_mapper: false,
            index,
            flags: flags.decode(),
            base,
            begin,
            len: size as usize,
            slot: HostAddr::NULL,
            name,
        };
        if flags.contains(MapType::LITERAL) {
            item.role = Role::Literal;
            if flags.contains(MapType::PTR_AND_OBJ) {
                (item.role, item.slot, item.base) = (Role::Capture, base, begin);
            }
        } else if flags.intersects(MapType::PRIVATE | MapType::ATTACH | MapType::PTR_AND_OBJ)
            || size < 0
            || base.is_null()
        {
            match (flags.contains(MapType::PRIVATE), flags.contains(MapType::ATTACH)) {
                (true, true) => item.role = Role::PrivatePointer,
                (true, false) => item.role = Role::Private,
                (false, true) => item.role = Role::Attach,
                (false, false) => {}
            }
            if flags.intersects(MapType::ATTACH | MapType::PTR_AND_OBJ) {
                // The holder of a pointer may be freed by the time of its exit, and null is no holder at all.
                let readable = matches!(kind, ConstructKind::Target | ConstructKind::Enter) && base.is_readable();
                // SAFETY: on entry, the program has just read this pointer itself.
                (item.slot, item.base) = (base, if readable { unsafe { base.read_pointer() } } else { begin });
            }
            if size < 0 {
                (item.role, item.len) = negative(item.role, item.len, name, location);
            }
            // Flang maps an optional argument that is absent with its full size, at address zero. The data of an
            // allocatable or a pointer is told apart by its descriptor.
            if base.is_null() && item.base.is_null() && size != 0 && name.is_fortran() {
                item.flags |= MapFlags::OMITTED;
            }
        }
        item
    }
}

/// Fortran's `a(5:3)` is legal and empty, and Flang sends its length as it comes out.
#[cold]
fn negative(role: Role, len: usize, name: Name, location: Location) -> (Role, usize) {
    match role {
        _ if !location.is_fortran() && !name.is_fortran() => (Role::Negative, len),
        Role::Storage => (Role::Pointer, 0),
        _ => (role, 0),
    }
}

/// The handle that a running mapper passes to `__tgt_push_mapper_component`.
pub struct Expansion<'a> {
    items: &'a mut Items,
    parent: RawItem,
    kind: ConstructKind,
    location: Location,
}

/// # Safety
/// `mapper` must be the mapper that the compiler passed with `parent`.
#[inline(never)]
pub unsafe fn expand(items: &mut Items, mapper: Mapper, parent: RawItem, kind: ConstructKind, location: Location) {
    let mut expansion = Expansion { items, parent, kind, location };
    let handle = (&raw mut expansion).cast::<c_void>();
    // SAFETY: the item has the mapper's type. Pushes without a name take the parent's, so the mapper needs none.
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
            let name = Name::new(name, &NOTATION).or(parent.name);
            RawItem { index: parent.index, base, begin, size, flags, name }.decode(self.kind, self.location)
        };
        if item.role == Role::Pointer {
            // An empty member has nothing that could be present.
            item.flags -= MapFlags::PRESENT;
        }
        self.items.push(Item { from_mapper: true, ..item });
    }
}
