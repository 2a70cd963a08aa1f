//! One list item, and what its flags mean.

use crate::clauses::RawItem;
use crate::{HostAddr, HostRange, Location, MapType, Name};

/// What a list item asks of the runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Host bytes to map, unmap or update.
    Storage,
    /// A section of length zero: it finds a mapping and never makes one.
    Pointer,
    /// A variable that its mapper maps piece by piece. Only its device address is wanted.
    Mapped,
    /// A kernel argument that is passed by value, in `base`.
    Literal,
    /// Storage that lives for one kernel.
    Private,
    /// A private copy of the pointer or descriptor at `slot`, with its first word translated.
    PrivatePointer,
    /// Attach the pointer or descriptor at `slot` to the storage at `begin`.
    Attach,
    /// The word at `slot` in a lambda's closure refers to `begin`.
    Capture,
    /// A strided section; `len` is its index for [`Items::strided`].
    Strided,
    /// A section whose length, in `len`, is below zero.
    Negative,
    /// A strided section whose place the compiler did not send.
    Undecodable,
}

#[derive(Debug, Clone, Copy)]
pub struct Item {
    pub role: Role,
    /// Whether a mapper made this item.
    pub from_mapper: bool,
    /// The position in the compiler's arrays of this item, or of the one that it came from.
    pub index: u32,
    pub flags: MapType,
    /// The address that the program reaches the item through: a pointer's value, or the start of a struct.
    pub base: HostAddr,
    pub begin: HostAddr,
    pub len: usize,
    /// Where the pointer to this item is stored, if it is to be attached. Otherwise null.
    pub slot: HostAddr,
    pub name: Name,
}

impl Item {
    /// An item that maps `range`, or looks it up if it is empty.
    pub fn new(range: HostRange, flags: MapType) -> Self {
        Self {
            role: if range.is_empty() { Role::Pointer } else { Role::Storage },
            from_mapper: false,
            index: 0,
            flags,
            base: range.begin,
            begin: range.begin,
            len: range.len(),
            slot: HostAddr::NULL,
            name: Name::default(),
        }
    }

    #[inline]
    pub fn range(&self) -> HostRange {
        HostRange::new(self.begin, self.len)
    }

    /// Where the bytes of a private item come from.
    #[inline]
    pub fn private_source(&self) -> HostAddr {
        if self.role == Role::PrivatePointer { self.slot } else { self.begin }
    }

    /// Whether the item is a section of a null pointer.
    #[inline]
    pub fn is_null(&self) -> bool {
        !self.begin.is_readable() || (self.base.is_null() && !self.flags.contains(MapType::RETURN_PARAM))
    }

    /// Whether the item is part of a struct that another item of the construct spans.
    #[inline]
    pub fn is_member(&self) -> bool {
        self.flags.intersects(MapType::MEMBER_OF) && !self.flags.contains(MapType::PTR_AND_OBJ)
    }

    /// # Safety
    /// On entry, the base of an item that attaches a pointer must be readable.
    #[inline(always)]
    pub(crate) unsafe fn decode(raw: RawItem, direction: Direction, location: Location) -> Self {
        let RawItem { index, base, begin, size, flags, name } = raw;
        let (mut role, mut base, mut slot, mut len) =
            (if size == 0 { Role::Pointer } else { Role::Storage }, base, HostAddr::NULL, size as usize);
        if flags.contains(MapType::LITERAL) {
            role = Role::Literal;
            if flags.contains(MapType::PTR_AND_OBJ) {
                (role, slot, base) = (Role::Capture, base, begin);
            }
        } else if flags.intersects(MapType::PRIVATE | MapType::ATTACH | MapType::PTR_AND_OBJ) || size < 0 {
            match (flags.contains(MapType::PRIVATE), flags.contains(MapType::ATTACH)) {
                (true, true) => role = Role::PrivatePointer,
                (true, false) => role = Role::Private,
                (false, true) => role = Role::Attach,
                (false, false) => {}
            }
            if flags.intersects(MapType::ATTACH | MapType::PTR_AND_OBJ) {
                // The holder of a pointer may be freed by the time of its exit, and null is no holder at all.
                let readable = direction == Direction::Enter && base.is_readable();
                // SAFETY: the caller's promise.
                (slot, base) = (base, if readable { unsafe { base.read_pointer() } } else { begin });
            }
            if size < 0 {
                (role, len) = negative(role, len, name, location);
            }
        }
        Self { role, from_mapper: false, index, flags, base, begin, len, slot, name }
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

/// Which call the items came with. A `target` construct enters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Enter,
    Exit,
    Update,
}
