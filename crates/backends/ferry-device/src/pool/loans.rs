//! The blocks that the program holds by their addresses.

use std::num::NonZero;

use super::classes;
use super::slab::Block;
use crate::DeviceAddr;

const DIRECT_SLOTS: usize = 64;
/// The longest block that is kept as a spare. One of each class comes to 13 MiB.
pub const MAX_SPARE: usize = 2 << 20;
const SPARES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Loan {
    pub address: DeviceAddr,
    pub block: Block,
    /// Its size class counted from 1, or one past all if it may not become a spare.
    pub class: NonZero<usize>,
}

/// A loan goes into the slot that its address hashes to if that is free, which is far cheaper than the map.
/// Short loans mostly find it so.
pub struct Loans {
    direct: [Option<Loan>; DIRECT_SLOTS],
    others: foldhash::HashMap<DeviceAddr, Loan>,
    /// The block of each size class that came back last, and is lent next.
    spares: [Option<Loan>; SPARES],
}

impl Default for Loans {
    fn default() -> Self {
        Self { direct: [None; DIRECT_SLOTS], others: Default::default(), spares: [None; SPARES] }
    }
}

#[inline]
fn direct_slot(address: DeviceAddr) -> usize {
    (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - DIRECT_SLOTS.ilog2())) as usize
}

impl Loans {
    pub fn take_spares(&mut self) -> impl Iterator<Item = Loan> + use<> {
        std::mem::replace(&mut self.spares, [None; SPARES]).into_iter().flatten()
    }

    #[inline(always)]
    pub fn insert(&mut self, loan: Loan) {
        match &mut self.direct[direct_slot(loan.address)] {
            free @ None => *free = Some(loan),
            Some(_) => self.insert_other(loan),
        }
    }

    #[inline(never)]
    fn insert_other(&mut self, loan: Loan) {
        self.others.insert(loan.address, loan);
    }

    #[inline(always)]
    pub fn remove(&mut self, address: DeviceAddr) -> Option<Loan> {
        self.direct[direct_slot(address)].take_if(|loan| loan.address == address).or_else(|| self.remove_other(address))
    }

    #[inline(never)]
    fn remove_other(&mut self, address: DeviceAddr) -> Option<Loan> {
        self.others.remove(&address)
    }

    pub fn contains(&self, address: DeviceAddr) -> bool {
        self.direct[direct_slot(address)].is_some_and(|loan| loan.address == address)
            || self.others.contains_key(&address)
    }

    #[inline(always)]
    pub fn spare(&mut self, class: NonZero<usize>) -> Option<&mut Option<Loan>> {
        self.spares.get_mut(class.get() - 1)
    }
}

/// The class of the spare that can serve a request, if it is no longer than `longest`.
#[inline(always)]
pub fn spare_class(len: usize, align: usize, longest: usize) -> NonZero<usize> {
    let class = if (1..=longest).contains(&len) { classes::of((len + align - 1) & !(align - 1)) } else { SPARES };
    NonZero::<usize>::MIN.saturating_add(class)
}

#[test]
fn every_loan_is_returned_once() {
    assert_eq!(spare_class(MAX_SPARE, 64, MAX_SPARE).get(), SPARES);
    let loan = |slot| Loan {
        address: DeviceAddr(4096 + 64 * u64::from(slot)),
        block: Block { slab: 0, slot },
        class: NonZero::<usize>::MAX,
    };
    let mut loans = Loans::default();
    (0..500).map(loan).for_each(|loan| loans.insert(loan));
    for loan in (0..500).map(loan) {
        assert!(loans.contains(loan.address) && !loans.contains(loan.address + 1));
        assert_eq!([loans.remove(loan.address), loans.remove(loan.address)], [Some(loan), None]);
    }
}
