//! Hands out device memory, and remembers what each device has yet to be told about it.

use std::collections::{BTreeMap, BTreeSet};

use ferry_check_wire::{PAGE, Place, Span};

use crate::arena::{self, Arena};
use crate::blocks::{self, Block, Blocks, FreedObject, GAP, Object, Order, Owner, Shape};
use crate::platform::memory;

/// A fenced block takes up to three of the 65,530 memory areas that Linux grants a process.
pub const MOST_FENCED: usize = 12_000;
const SLAB: usize = 16 << 20;
const LARGEST_IN_SLAB: usize = 1 << 20;
/// How much freed memory is kept for use again.
const KEPT: usize = 64 << 20;

/// The arena, and which parts of it are free.
pub struct Store {
    pub arena: Arena,
    /// By a power of two: offsets, each with the bytes that still take memory there.
    free: BTreeMap<usize, Vec<(usize, usize)>>,
    end: usize,
    kept: usize,
    available: usize,
}

impl Store {
    pub fn new(arena: Arena) -> Self {
        Self { arena, free: BTreeMap::new(), end: 0, kept: 0, available: memory::physical_bytes() }
    }

    pub fn take(&mut self, len: usize) -> Option<usize> {
        let (left, class) = (self.available.checked_sub(len)?, len.next_power_of_two());
        let (offset, kept) = self.free.get_mut(&class).and_then(Vec::pop).or_else(|| {
            self.end = Some(self.end + class).filter(|&end| end <= arena::CAPACITY)?;
            Some((self.end - class, 0))
        })?;
        (self.kept, self.available) = (self.kept - kept, left);
        Some(offset)
    }

    fn give_back(&mut self, pages: Span) {
        let class = pages.len().next_power_of_two();
        let kept = if self.kept + class <= KEPT { class } else { 0 };
        if kept == 0 {
            self.arena.discard(Span::new(pages.begin, class));
        }
        (self.kept, self.available) = (self.kept + kept, self.available + pages.len());
        self.free.entry(class).or_default().push((pages.begin, kept));
    }
}

pub struct DeviceMemory {
    pub blocks: Blocks,
    address_range: Span,
    next: usize,
    /// The live allocations in each slab, and what is left of the newest.
    slab_counts: BTreeMap<usize, usize>,
    room: Span,
    /// The blocks that the device has, and those that it must be sent.
    sent: BTreeSet<usize>,
    unsent: BTreeSet<usize>,
    unsent_frees: usize,
    /// By block.
    reviews: BTreeMap<usize, Span>,
    writes: BTreeMap<usize, (Span, Place)>,
    orders: Vec<Order>,
}

impl DeviceMemory {
    pub fn new(arena: &Arena, device: usize, devices: usize) -> Self {
        let address_range = blocks::address_range(device, devices);
        Self {
            blocks: Blocks::default(),
            address_range,
            next: address_range.begin,
            slab_counts: BTreeMap::new(),
            room: Span::default(),
            sent: BTreeSet::new(),
            unsent: BTreeSet::new(),
            unsent_frees: 0,
            reviews: BTreeMap::new(),
            writes: BTreeMap::new(),
            orders: vec![Order::Attach { arena: arena.id, device, devices }],
        }
    }

    pub fn allocate(&mut self, store: &mut Store, len: usize, align: usize) -> Option<usize> {
        let len = len.max(1);
        if self.blocks.live.len() >= MOST_FENCED && len <= LARGEST_IN_SLAB {
            return self.allocate_in_slab(store, len, align);
        }
        let mut block = self.new_block(store, len.checked_next_multiple_of(PAGE)?, Shape::Fenced)?;
        let address = (block.pages.end - len) / align * align;
        block.objects.push(Object::new(Span::new(address, len), Owner::Private));
        self.insert(block);
        Some(address)
    }

    fn allocate_in_slab(&mut self, store: &mut Store, len: usize, align: usize) -> Option<usize> {
        if self.room.len() < len + align {
            let slab = self.new_block(store, SLAB, Shape::Slab)?;
            self.room = slab.pages;
            self.insert(slab);
        }
        let address = self.room.begin.next_multiple_of(align);
        self.room.begin = address + len;
        *self.slab_counts.entry(self.blocks.holding(address)?.pages.begin).or_default() += 1;
        Some(address)
    }

    fn new_block(&mut self, store: &mut Store, len: usize, shape: Shape) -> Option<Block> {
        let pages = self.find_addresses(len)?;
        let offset = store.take(len)?;
        store.arena.reset(Span::new(offset, len));
        Some(Block { pages, offset, shape, objects: Vec::new() })
    }

    fn find_addresses(&mut self, len: usize) -> Option<Span> {
        let margin = len.checked_add(GAP).filter(|&margin| margin < self.address_range.len() / 3)?;
        for _ in 0..2 * (self.blocks.live.len() + 2) {
            let lot = Span::new(self.next, len + 2 * margin);
            let last = self.blocks.live.range(..lot.end).next_back().map(|(_, block)| block.pages);
            self.next = match last.filter(|pages| pages.overlaps(lot)) {
                _ if lot.end > self.address_range.end => self.address_range.begin,
                Some(taken) => taken.end + taken.len() + GAP,
                None => {
                    self.next = lot.end;
                    return Some(Span::new(lot.begin + margin, len));
                }
            };
        }
        None
    }

    /// Whether the address is in a block of this device, or was until lately.
    pub fn has_handed_out(&self, address: usize) -> bool {
        self.address_range.holds(address)
            && (self.blocks.holding(address).is_some()
                || self.blocks.freed_objects.iter().any(|freed| freed.object.span.holds(address)))
    }

    pub fn insert(&mut self, block: Block) {
        self.unsent.insert(block.pages.begin);
        self.blocks.live.insert(block.pages.begin, block);
    }

    /// Says what an allocation is for. Returns where the object is in the arena, unless it goes unchecked.
    pub fn label(&mut self, object: Object) -> Option<Span> {
        let start = self.blocks.holding(object.span.begin).filter(|block| block.shape == Shape::Fenced)?.pages.begin;
        let mut block = self.blocks.live.remove(&start)?;
        let stored = block.in_arena(object.span);

        block.objects = vec![object];
        self.insert(block);
        Some(stored)
    }

    /// `ended` says where, for an object that is worth remembering.
    pub fn release(&mut self, store: &mut Store, address: usize, ended: Option<Place>) {
        let Some(start) = self.blocks.holding(address).map(|block| block.pages.begin) else { return };
        if let Some(slab_counts) = self.slab_counts.get_mut(&start).filter(|slab_counts| **slab_counts > 1) {
            *slab_counts -= 1;
            return;
        }
        let Some(mut block) = self.blocks.live.remove(&start) else { return };
        if block.pages.covers(self.room) {
            self.room = Span::default();
        }
        self.slab_counts.remove(&start);
        self.unsent.remove(&start);
        self.reviews.remove(&start);
        self.writes.extract_if(block.pages.range(), |_, _| true).for_each(drop);
        if self.sent.remove(&start) {
            self.orders.push(Order::Unmap(start));
        }
        // An image goes on using its pages until it is unloaded.
        if block.shape != Shape::Image {
            store.give_back(block.in_arena(block.pages));
        }
        if let Some((object, ended)) = block.objects.pop().zip(ended) {
            self.blocks.remember_freed(FreedObject { object, ended });
            self.unsent_frees += 1;
        }
    }

    /// The marks of these device addresses have changed.
    pub fn review(&mut self, span: Span) {
        if let Some(block) = self.blocks.holding(span.begin).filter(|block| !self.unsent.contains(&block.pages.begin)) {
            self.reviews.entry(block.pages.begin).and_modify(|hull| *hull = hull.hull(span)).or_insert(span);
        }
    }

    /// The host has written the originals of these device addresses at `place`.
    pub fn note_write(&mut self, span: Span, place: Place) {
        self.writes.insert(span.begin, (span, place));
    }

    /// Everything that the device has yet to be told, with `launch`, which starts or finishes a kernel.
    pub fn take_orders(&mut self, launch: Option<Order>) -> Vec<Order> {
        let mut orders = std::mem::take(&mut self.orders);
        let freed_objects = self.blocks.freed_objects.iter().rev().take(std::mem::take(&mut self.unsent_frees));
        orders.extend(freed_objects.rev().cloned().map(Order::Freed));
        orders.extend(launch);
        self.sent.extend(&self.unsent);
        orders.extend(std::mem::take(&mut self.unsent).iter().map(|start| Order::Map(self.blocks.live[start].clone())));
        orders.extend(std::mem::take(&mut self.reviews).into_values().map(Order::Review));
        orders.extend(std::mem::take(&mut self.writes).into_values().map(|(span, place)| Order::Written(span, place)));
        orders
    }
}

#[test]
fn live_blocks_stay_apart_when_addresses_wrap() {
    let mut store = Store::new(Arena::create().unwrap());
    let mut memory = DeviceMemory::new(&store.arena, 3, 256);
    let lasting = memory.allocate(&mut store, 24, 8).unwrap();
    assert_eq!((lasting + 24) % PAGE, 0);
    for _ in 0..3000 {
        let address = memory.allocate(&mut store, 100, 64).unwrap();
        assert!(
            address.abs_diff(lasting) > GAP && address.is_multiple_of(64) && blocks::device_of(address, 256) == Some(3)
        );
        memory.release(&mut store, address, None);
    }
    assert_eq!((store.end, memory.allocate(&mut store, usize::MAX - 7, 8)), (2 * PAGE, None));
}
