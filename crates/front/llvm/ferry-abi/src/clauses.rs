//! Reads the parallel arrays in which a compiler passes a construct's list items.

use crate::layout::MapArrays;
use crate::{HostAddr, Item, MapType, Name};

/// One position of the arrays.
#[derive(Clone, Copy)]
pub(crate) struct RawItem {
    pub index: u32,
    pub base: HostAddr,
    pub begin: HostAddr,
    pub size: i64,
    pub flags: MapType,
    pub name: Name,
}

/// The list items of one construct as the compiler passed them.
#[derive(Clone, Copy)]
pub struct Clauses {
    pub count: usize,
    pub arrays: MapArrays,
}

impl Clauses {
    /// A negative `count` means none.
    #[inline(always)]
    pub fn new(count: i32, arrays: MapArrays) -> Self {
        Self { count: count.max(0) as usize, arrays }
    }

    /// # Safety
    /// `index` must be below `count`, and the arrays valid.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, index: usize) -> RawItem {
        let arrays = &self.arrays;
        // SAFETY: the caller's promise.
        unsafe {
            RawItem {
                index: index as u32,
                base: *arrays.bases.add(index),
                begin: *arrays.begins.add(index),
                size: *arrays.sizes.add(index),
                flags: *arrays.types.add(index),
                name: self.name(index),
            }
        }
    }

    /// # Safety
    /// `index` must be below `count`, and the arrays valid.
    #[inline(always)]
    pub unsafe fn name(&self, index: usize) -> Name {
        let names = self.arrays.names;
        // SAFETY: the caller's promise.
        if names.is_null() { Name::default() } else { unsafe { Name::new(*names.add(index)) } }
    }

    /// The value of an item whose role is [`Role::Literal`].
    ///
    /// # Safety
    /// `index` must be below `count`, and the arrays valid.
    #[inline(always)]
    pub unsafe fn literal(&self, index: usize) -> u64 {
        // SAFETY: the caller's promise.
        unsafe { (*self.arrays.bases.add(index)).0 as u64 }
    }

    /// Hands the program the address that `use_device_ptr` or `use_device_addr` asked for.
    ///
    /// # Safety
    /// `item` must have been decoded from these clauses, whose arrays must still be valid.
    pub unsafe fn answer(&self, item: &Item, address: u64) {
        // SAFETY: the caller's promise.
        unsafe { *self.arrays.bases.add(item.index as usize) = HostAddr(address as usize) };
    }
}
