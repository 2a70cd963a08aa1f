//! Device memory as both agents know it: what lies where, and what has lain there.
//!
//! Each allocation gets pages of its own, far from all others, and ends as close to the last page's end as its
//! alignment allows. The rest of those pages is *slack*. Addresses are not used again until terabytes have gone by.
//!
//! ```text
//! ... nothing | slack  object ......... | ................ object  slack | nothing ...
//! ```

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use ferry_check_wire::{Launch, Place, Site, Span};
use serde::{Deserialize, Serialize};

/// Above the mappings of a device's process and of a program with an unlimited stack, and below any executable.
const DEVICE_SPACE: Span = Span { begin: 0x4100_0000_0000, end: 0x5100_0000_0000 };
const REMEMBERED_FREES: usize = 1024;

/// The addresses that one of so many devices hands out.
pub fn address_range(device: usize, devices: usize) -> Span {
    let len = DEVICE_SPACE.len() / devices.next_power_of_two();
    Span::new(DEVICE_SPACE.begin + device * len, len)
}

pub fn device_of(address: usize, devices: usize) -> Option<usize> {
    (0..devices).find(|&device| address_range(device, devices).holds(address))
}

pub fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, Clone, Hash, Serialize, Deserialize)]
pub enum Owner {
    Mapping(Site),
    /// `omp_target_alloc`, and where it was called.
    Routine(Place),
    /// The private items of a construct, side by side.
    Private,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Object {
    pub span: Span,
    pub owner: Owner,
    /// The same for all objects from one place in the program.
    pub family: u64,
}

impl Object {
    pub fn new(span: Span, owner: Owner) -> Self {
        Self { span, family: fingerprint(&owner), owner }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    /// One object, with nothing around it.
    Fenced,
    /// Many allocations that are not checked.
    Slab,
    /// Pages of a loaded image, which hold `declare target` variables.
    Image,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Block {
    pub pages: Span,
    /// Where the pages are in the arena.
    pub offset: usize,
    pub shape: Shape,
    /// By address.
    pub objects: Vec<Object>,
}

impl Block {
    /// Where device addresses of this block are in the arena.
    pub fn in_arena(&self, span: Span) -> Span {
        Span::new(span.begin - self.pages.begin + self.offset, span.len())
    }

    pub fn fenced(&self) -> Option<&Object> {
        self.objects.first().filter(|_| self.shape == Shape::Fenced)
    }

    /// The object that holds `address`, or else the one before it.
    pub fn object_near(&self, address: usize) -> Option<&Object> {
        self.objects.get(self.objects.partition_point(|object| object.span.begin <= address).saturating_sub(1))
    }

    pub fn slack(&self) -> impl Iterator<Item = Span> {
        let object = self.fenced().filter(|object| !matches!(object.owner, Owner::Private));
        let around =
            |it: &Object| [Span { end: it.span.begin, ..self.pages }, Span { begin: it.span.end, ..self.pages }];
        object.map(around).into_iter().flatten().filter(|slack| !slack.is_empty())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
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
    pub freed_objects: VecDeque<FreedObject>,
}

impl Blocks {
    pub fn holding(&self, address: usize) -> Option<&Block> {
        self.live.range(..=address).next_back().map(|(_, block)| block).filter(|block| block.pages.holds(address))
    }

    pub fn remember_freed(&mut self, freed: FreedObject) {
        if self.freed_objects.len() == REMEMBERED_FREES {
            self.freed_objects.pop_front();
        }
        self.freed_objects.push_back(freed);
    }

    /// `None` if nothing is near: an object has at least its own length, and [`GAP`], to itself on either side.
    pub fn explain(&self, address: usize) -> Option<Stray<'_>> {
        let neighbours = [self.live.range(..=address).next_back(), self.live.range(address..).next()];
        let live = neighbours.into_iter().filter_map(|it| it?.1.fenced()).map(|it| (it.span, Stray::Beside(it)));
        let ended = self.freed_objects.iter().rev().map(|freed| (freed.object.span, Stray::Ended(freed)));
        let near = live.chain(ended).filter(|(span, _)| span.distance(address) < span.len() + GAP);
        near.min_by_key(|(span, _)| span.distance(address)).map(|(_, stray)| stray)
    }
}

/// The least room that an object has to itself on either side.
pub const GAP: usize = 64 << 20;

/// From the program's agent to a device's.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Attach {
        arena: i32,
        device: usize,
        devices: usize,
    },
    /// The block is new, or has a new object.
    Map(Block),
    Unmap(usize),
    Freed(FreedObject),
    /// The marks of these addresses, all in one block, have changed.
    Review(Span),
    /// This is where the host has first written to one of the pages that it has changed.
    Written(Span, Place),
    Start(Launch),
    Finish {
        ticket: u64,
    },
}
