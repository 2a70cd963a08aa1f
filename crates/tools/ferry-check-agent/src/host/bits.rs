//! Sets of bytes within one page.

#![forbid(unsafe_code)]

use ferry_check_wire::{PAGE, Span};

/// One bit for each byte of a page. Addresses and spans must lie in that page.
#[derive(Clone, Copy)]
pub struct Bits([u64; PAGE / 64]);

impl Bits {
    pub const NONE: Self = Self([0; _]);

    pub fn has(&self, address: usize) -> bool {
        self.0[address % PAGE / 64] >> (address % 64) & 1 != 0
    }

    pub fn has_any(&self, span: Span) -> bool {
        !self.is_empty() && span.range().any(|address| self.has(address))
    }

    pub fn is_empty(&self) -> bool {
        self.0 == Self::NONE.0
    }

    pub fn set(&mut self, addresses: impl Iterator<Item = usize>) {
        addresses.for_each(|address| self.0[address % PAGE / 64] |= 1 << (address % 64));
    }

    pub fn clear(&mut self, addresses: impl Iterator<Item = usize>) {
        addresses.for_each(|address| self.0[address % PAGE / 64] &= !(1 << (address % 64)));
    }
}
