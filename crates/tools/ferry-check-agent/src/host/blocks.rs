//! What lies where in one device's memory, and what has lain there.
//!
//! Each allocation gets pages of its own, far from all others, and ends as close to the last page's end as its
//! alignment allows. The rest of those pages is *slack*. The addresses of a large block are not used again until
//! terabytes have gone by.
//!
//! ```text
//! ... nothing | slack  object ......... | ................ object  slack | nothing ...
//! ```

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferry_check_wire::{Names, Place, Span};

use crate::protocol::DEVICE_SPACE;
use crate::reporter::fingerprint;

const REMEMBERED_FREES: usize = 1024;
/// The least room that a block has to itself on either side.
pub const GAP: usize = 64 << 20;

/// The addresses that one of so many devices hands out.
pub fn address_range(device: usize, devices: usize) -> Span {
    let len = DEVICE_SPACE.len() / devices.next_power_of_two();
    Span::new(DEVICE_SPACE.begin + device * len, len)
}

pub fn device_of(address: usize, devices: usize) -> Option<usize> {
    let device = address.checked_sub(DEVICE_SPACE.begin)? / address_range(0, devices).len();
    (device < devices).then_some(device)
}

#[derive(Debug, Clone)]
pub enum Owner {
    Mapping(Arc<Names>),
    /// An allocation routine, and where it was called.
    Routine(Place),
    /// The private items of a construct, side by side.
    Private,
}

#[derive(Debug, Clone)]
pub struct Object {
    pub span: Span,
    pub owner: Owner,
}

impl Object {
    /// The same for all objects from one place in the program.
    pub fn family(&self) -> u64 {
        match &self.owner {
            Owner::Mapping(names) => fingerprint(&names.site),
            Owner::Routine(place) => fingerprint(place),
            Owner::Private => 0,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// One object, with nothing around it.
    Fenced,
    /// Many objects, with a little slack between them.
    Slab,
    /// Pages of a loaded image, which hold `declare target` variables.
    Image,
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub pages: Span,
    /// Where the pages are in the arena.
    pub offset: usize,
    pub shape: Shape,
    /// Whether the host has the pages too, at the same addresses.
    pub is_on_host: bool,
}

impl Block {
    /// Where device addresses of this block are in the arena.
    pub fn in_arena(&self, span: Span) -> Span {
        Span::new(span.begin - self.pages.begin + self.offset, span.len())
    }
}

#[derive(Debug, Clone)]
pub struct FreedObject {
    pub object: Object,
    pub ended: Place,
}

/// What a stray address was most likely meant for.
pub enum Stray<'a> {
    Beside(&'a Object),
    Ended(&'a FreedObject),
}

#[derive(Default)]
pub struct Blocks {
    pub live: BTreeMap<usize, Block>,
    /// By the start of their allocations, which may come a little before their own.
    pub objects: BTreeMap<usize, Object>,
    pub freed_objects: VecDeque<FreedObject>,
}

impl Blocks {
    pub fn holding(&self, address: usize) -> Option<Block> {
        self.live.range(..=address).next_back().map(|(_, block)| *block).filter(|block| block.pages.holds(address))
    }

    /// The object that holds `address`, or else the one before it in the same block.
    pub fn object_near(&self, address: usize) -> Option<&Object> {
        let block = self.holding(address)?;
        let before = self.objects.range(block.pages.begin..=address).next_back();
        before.or(self.objects.range(block.pages.range()).next()).map(|(_, object)| object)
    }

    pub fn remember_freed(&mut self, freed: FreedObject) {
        if self.freed_objects.len() == REMEMBERED_FREES {
            self.freed_objects.pop_front();
        }
        self.freed_objects.push_back(freed);
    }

    /// `None` if nothing is near: a block has at least its own length, and [`GAP`], to itself on either side.
    pub fn explain(&self, address: usize) -> Option<Stray<'_>> {
        let neighbours = [self.objects.range(..=address).next_back(), self.objects.range(address..).next()];
        let live = neighbours.into_iter().flatten().map(|(_, it)| (it.span, Stray::Beside(it)));
        let ended = self.freed_objects.iter().rev().map(|freed| (freed.object.span, Stray::Ended(freed)));
        let near = live.chain(ended).filter(|(span, _)| span.distance(address) < span.len() + GAP);
        near.min_by_key(|(span, _)| span.distance(address)).map(|(_, stray)| stray)
    }
}
