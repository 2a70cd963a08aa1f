//! The flag words of list items and offload entries.

use bitflags::bitflags;
use ferry_model::MapFlags;

bitflags! {
    /// The map type word of one list item.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
    #[repr(transparent)]
    pub struct MapType: u64 {
        const TO = 0x1;
        const FROM = 0x2;
        const ALWAYS = 0x4;
        const DELETE = 0x8;
        /// The base is the address of a pointer, which is attached to the item.
        const PTR_AND_OBJ = 0x10;
        /// The item is an argument of the kernel.
        const TARGET_PARAM = 0x20;
        /// `use_device_ptr` or `use_device_addr`: the device address is written over the base.
        const RETURN_PARAM = 0x40;
        const PRIVATE = 0x80;
        /// The base is a value, passed as it is.
        const LITERAL = 0x100;
        const IMPLICIT = 0x200;
        const CLOSE = 0x400;
        const PRESENT = 0x1000;
        const OMPX_HOLD = 0x2000;
        /// Since clang 22: the item only attaches the pointer at its base.
        const ATTACH = 0x4000;
        /// A failed `RETURN_PARAM` lookup yields null.
        const FB_NULLIFY = 0x8000;
        const NON_CONTIG = 1 << 44;
        /// A field, not a flag: the parent's index plus one. It wraps in large mappers.
        const MEMBER_OF = 0xffff << 48;
    }
}

impl MapType {
    const MEMBER_SHIFT: u32 = 48;

    pub const fn member_of(parent: u16) -> Self {
        Self::from_bits_retain((parent as u64 + 1) << Self::MEMBER_SHIFT)
    }

    pub fn parent(self) -> Option<usize> {
        ((self.bits() >> Self::MEMBER_SHIFT) as usize).checked_sub(1)
    }

    /// The flags that mean the same to the core. They have the same bits there, so this is one mask.
    #[inline(always)]
    pub(crate) fn decode(self) -> MapFlags {
        const SHARED: u64 = {
            let pairs = [
                (MapType::TO, MapFlags::TO),
                (MapType::FROM, MapFlags::FROM),
                (MapType::ALWAYS, MapFlags::ALWAYS),
                (MapType::DELETE, MapFlags::DELETE),
                (MapType::TARGET_PARAM, MapFlags::ARGUMENT),
                (MapType::RETURN_PARAM, MapFlags::USE_DEVICE),
                (MapType::PRIVATE, MapFlags::PRIVATE),
                (MapType::IMPLICIT, MapFlags::IMPLICIT),
                (MapType::CLOSE, MapFlags::CLOSE),
                (MapType::PRESENT, MapFlags::PRESENT),
                (MapType::OMPX_HOLD, MapFlags::HOLD),
                (MapType::ATTACH, MapFlags::ATTACH),
                (MapType::FB_NULLIFY, MapFlags::OR_NULL),
            ];
            let (mut mask, mut index) = (0, 0);
            while index < pairs.len() {
                assert!(pairs[index].0.bits() == pairs[index].1.bits() as u64);
                (mask, index) = (mask | pairs[index].0.bits(), index + 1);
            }
            mask
        };
        let member = if self.intersects(Self::MEMBER_OF) { MapFlags::MEMBER } else { MapFlags::empty() };
        MapFlags::from_bits_retain((self.bits() & SHARED) as u16) | member
    }
}

bitflags! {
    /// The flags of an offload entry.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct EntryFlags: u32 {
        const LINK = 0x1;
        const CONSTRUCTOR = 0x2;
        const DESTRUCTOR = 0x4;
        const INDIRECT = 0x8;
        const REQUIRES = 0x10;
        const INDIRECT_VTABLE = 0x20;
    }
}
