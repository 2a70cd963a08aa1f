//! A construct's list items.

use bitflags::bitflags;

use crate::{HostAddr, HostRange, Name, Strided};

bitflags! {
    /// An item's map type and modifiers, and its part in its construct.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub struct MapFlags: u16 {
        const TO = 1 << 0;
        const FROM = 1 << 1;
        const ALWAYS = 1 << 2;
        const DELETE = 1 << 3;
        /// Another item of the construct spans this one, or the pointer to it.
        const MEMBER = 1 << 4;
        /// The item is the kernel's next argument.
        const ARGUMENT = 1 << 5;
        /// `use_device_ptr` or `use_device_addr`: the program wants the item's device address.
        const USE_DEVICE = 1 << 6;
        const PRIVATE = 1 << 7;
        /// The item stands for an optional argument that is absent, so its null address is no mistake.
        const OMITTED = 1 << 8;
        const IMPLICIT = 1 << 9;
        const CLOSE = 1 << 10;
        /// OpenACC's kind of [`Role::Attach`]: each entry counts, and the exit that ends the count detaches.
        const COUNTED = 1 << 11;
        const PRESENT = 1 << 12;
        /// The item changes the count that `delete` leaves alone: `ompx_hold`, and OpenACC's structured count.
        const HOLD = 1 << 13;
        /// The item sets a pointer, and does not map what that points to.
        const ATTACH = 1 << 14;
        /// With `USE_DEVICE`: what is not mapped yields null, and not its host address.
        const OR_NULL = 1 << 15;
    }
}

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
    /// By this the front end knows the item, or the one that it came from.
    pub index: u32,
    pub flags: MapFlags,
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
    pub fn new(range: HostRange, flags: MapFlags) -> Self {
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
        !self.begin.is_readable() || (self.base.is_null() && !self.flags.contains(MapFlags::USE_DEVICE))
    }

    /// Whether the item is part of a struct that another item of the construct spans.
    #[inline]
    pub fn is_member(&self) -> bool {
        self.flags.contains(MapFlags::MEMBER) && self.slot.is_null()
    }
}

/// The items of one construct. Reusing one value keeps decoding free of allocations.
#[derive(Default)]
pub struct Items {
    list: Vec<Item>,
    strided: Vec<Strided>,
    seen: MapFlags,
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
    pub fn any(&self, flags: MapFlags) -> bool {
        self.seen.intersects(flags)
    }

    /// The shape of an item whose role is [`Role::Strided`].
    pub fn strided(&self, item: &Item) -> &Strided {
        &self.strided[item.len]
    }

    #[inline]
    pub fn clear(&mut self) {
        self.list.clear();
        self.strided.clear();
        self.seen = MapFlags::empty();
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.list.clone_from(&other.list);
        self.strided.clone_from(&other.strided);
        self.seen = other.seen;
    }

    #[inline(always)]
    pub fn push(&mut self, item: Item) {
        self.seen |= item.flags;
        self.list.push(item);
    }

    #[inline(always)]
    pub fn extend(&mut self, items: impl Iterator<Item = Item>) {
        let mut seen = self.seen;
        self.list.extend(items.inspect(|item| seen |= item.flags));
        self.seen = seen;
    }

    pub fn push_strided(&mut self, item: Item, shape: Strided) {
        self.push(Item { role: Role::Strided, begin: shape.first, len: self.strided.len(), ..item });
        self.strided.push(shape);
    }
}
