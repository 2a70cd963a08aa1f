//! One device allocation, cut into equal slots. The bookkeeping is on the host, which cannot touch GPU memory.

use crate::DeviceAddr;

const NONE: u32 = u32::MAX;

#[derive(Default)]
pub struct Slab {
    pub base: DeviceAddr,
    pub len: usize,
    pub align: usize,
    pub slot_len: usize,
    /// The size class that draws on this slab; `None` if it is a single block.
    pub class: Option<u8>,
    /// The slab's place in its class's list of slabs with room.
    pub listed_at: u32,
    pub used: u32,
    capacity: u32,
    first_free: u32,
    /// For a slot in use, its number of owners. For a free one, the next free slot.
    slots: Vec<u32>,
}

impl Slab {
    pub fn cut(&mut self, slot_len: usize, class: Option<u8>) {
        self.capacity = if class.is_some() { (self.len / slot_len) as u32 } else { 1 };
        (self.slot_len, self.class, self.used, self.first_free) = (slot_len, class, 0, NONE);
        self.slots.clear();
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.used == self.capacity
    }

    #[inline]
    pub fn take(&mut self, owners: u32) -> u32 {
        self.used += 1;
        if self.first_free == NONE {
            self.slots.push(owners);
            return self.slots.len() as u32 - 1;
        }
        let slot = self.first_free;
        self.first_free = std::mem::replace(&mut self.slots[slot as usize], owners);
        slot
    }

    /// Drops one owner, and says whether the slot is free now.
    #[inline]
    pub fn give(&mut self, slot: u32) -> bool {
        let state = &mut self.slots[slot as usize];
        *state -= 1;
        if *state != 0 {
            return false;
        }
        *state = std::mem::replace(&mut self.first_free, slot);
        self.used -= 1;
        true
    }
}

/// The handle by which a block is given back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Block {
    pub(super) slab: u32,
    pub(super) slot: u32,
}

impl Block {
    /// Stands for storage that is not the pool's. Releasing it does nothing.
    pub const NONE: Self = Self { slab: u32::MAX, slot: 0 };
}
