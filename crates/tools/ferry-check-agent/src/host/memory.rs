//! Hands out device memory, and remembers what each device has yet to be told about it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use ferry_check_wire::{PAGE, Place, Span};

use super::blocks::{Block, Blocks, FreedObject, GAP, Object, Owner, Shape};
use crate::arena::{self, Arena};
use crate::marks::{OUTSIDE, SYNCED, UNDEFINED};
use crate::platform::memory;
use crate::protocol::Order;

/// A fenced block takes three of the 65,530 memory areas that Linux grants a process.
const MOST_FENCED: usize = 12_000;
const SLAB: usize = 16 << 20;
const LARGEST_IN_SLAB: usize = 1 << 20;
/// The least slack between two objects of a slab.
const MARGIN: usize = 128;
/// Mapping a small block costs more than its kernels do. So this many stay on their device once they are freed, all
/// marked as outside, and the older half is handed out again.
const QUARANTINED: usize = 256;
const LARGEST_QUARANTINED: usize = 64 << 10;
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
        if kept == 0 {
            self.arena.populate(Span::new(offset, len));
        }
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
    /// What is left of the newest slab.
    room: Span,
    /// The blocks that the device has yet to be sent.
    unsent: BTreeSet<usize>,
    /// Oldest first.
    quarantine: VecDeque<Block>,
    pub orders: Vec<Order>,
}

impl DeviceMemory {
    pub fn new(address_range: Span) -> Self {
        let (blocks, room, unsent, quarantine, orders) = Default::default();
        Self { blocks, address_range, next: address_range.begin, room, unsent, quarantine, orders }
    }

    pub fn allocate(&mut self, store: &mut Store, len: usize, align: usize) -> Option<usize> {
        let len = len.max(1);
        let address = if self.blocks.live.len() >= MOST_FENCED && len <= LARGEST_IN_SLAB {
            if self.room.len() < len + align + 2 * MARGIN {
                self.room = self.new_block(store, SLAB, Shape::Slab)?.pages;
            }
            let address = (self.room.begin + MARGIN).next_multiple_of(align);
            self.room.begin = address + len;
            address
        } else {
            let block = self.new_block(store, len.checked_next_multiple_of(PAGE)?, Shape::Fenced)?;
            (block.pages.end - len) / align * align
        };
        let span = Span::new(address, len);
        store.arena.marks(self.blocks.holding(address)?.in_arena(span)).fill(SYNCED);
        self.blocks.objects.insert(address, Object { span, owner: Owner::Private });
        Some(address)
    }

    fn new_block(&mut self, store: &mut Store, len: usize, shape: Shape) -> Option<Block> {
        let ripe = self.quarantine.len().saturating_sub(QUARANTINED / 2);
        let block = match self.quarantine.iter().take(ripe).position(|block| block.pages.len() == len) {
            Some(index) => self.quarantine.remove(index)?,
            None => {
                let pages = self.find_addresses(len)?;
                // Addresses come round again in the end.
                while let Some(index) = self.quarantine.iter().position(|it| pages.distance(it.pages.begin) < GAP) {
                    let old = self.quarantine.remove(index)?;
                    self.unmap(store, old);
                }
                let block = Block { pages, offset: store.take(len)?, shape, is_on_host: false };
                self.unsent.insert(pages.begin);
                block
            }
        };
        let stored = block.in_arena(block.pages);
        store.arena.poison(stored);
        // The object of a fenced block covers all but parts of its first and last page.
        let ends = [Span::page_of(stored.begin), Span::page_of(stored.end - 1)];
        let outside = if shape == Shape::Fenced { &ends[..] } else { &[stored] };
        outside.iter().for_each(|&pages| store.arena.marks(pages).fill(OUTSIDE));
        self.blocks.live.insert(block.pages.begin, block);
        Some(block)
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

    pub fn insert(&mut self, block: Block) {
        self.unsent.insert(block.pages.begin);
        self.blocks.live.insert(block.pages.begin, block);
    }

    /// Says what an allocation is for, and makes it undefined. Returns where the object is in the arena.
    pub fn label(&mut self, arena: Arena, object: Object) -> Option<Span> {
        let block = self.blocks.holding(object.span.begin)?;
        let (_, entry) = self.blocks.objects.range_mut(block.pages.begin..=object.span.begin).next_back()?;
        let (allocation, span) = (entry.span, object.span.clipped(entry.span));
        for slack in [Span { end: span.begin, ..allocation }, Span { begin: span.end, ..allocation }] {
            arena.marks(block.in_arena(slack)).fill(OUTSIDE);
        }
        arena.marks(block.in_arena(span)).fill(UNDEFINED);
        *entry = object;
        Some(block.in_arena(span))
    }

    /// Lets the host use the block that holds `address`, at the device's addresses.
    pub fn show_on_host(&mut self, arena: Arena, address: usize) -> Option<Block> {
        let block = self.blocks.holding(address).filter(|block| block.shape != Shape::Image)?;
        // SAFETY: the host has nothing else among the addresses of devices.
        let is_on_host = block.is_on_host || unsafe { arena.show_data(block.pages, block.offset) };
        self.blocks.live.insert(block.pages.begin, Block { is_on_host, ..block });
        is_on_host.then_some(block)
    }

    /// `ended` says where, for an object that is worth remembering.
    pub fn release(&mut self, store: &mut Store, address: usize, ended: Option<Place>) {
        let (Some(block), Some(object)) = (self.blocks.holding(address), self.blocks.objects.remove(&address)) else {
            return;
        };
        if block.shape == Shape::Slab {
            store.arena.marks(block.in_arena(object.span)).fill(OUTSIDE);
        }
        if let Some(ended) = ended {
            self.blocks.remember_freed(FreedObject { object, ended });
        }
        if self.blocks.objects.range(block.pages.range()).next().is_some() || block.pages.holds(self.room.begin) {
            return;
        }
        self.blocks.live.remove(&block.pages.begin);
        let is_small = block.shape == Shape::Fenced && block.pages.len() <= LARGEST_QUARANTINED;
        if !is_small || block.is_on_host || self.unsent.contains(&block.pages.begin) {
            return self.unmap(store, block);
        }
        store.arena.marks(block.in_arena(block.pages)).fill(OUTSIDE);
        self.quarantine.push_back(block);
        if let Some(oldest) = (self.quarantine.len() > QUARANTINED).then(|| self.quarantine.pop_front()).flatten() {
            self.unmap(store, oldest);
        }
    }

    fn unmap(&mut self, store: &mut Store, block: Block) {
        let is_image = block.shape == Shape::Image;
        if !self.unsent.remove(&block.pages.begin) {
            self.orders.push(Order::Unmap { pages: block.pages, is_image });
        }
        if block.is_on_host {
            // SAFETY: the program has given the block up.
            unsafe { memory::unmap(block.pages) };
        }
        // An image goes on using its pages until it is unloaded.
        if !is_image {
            store.give_back(block.in_arena(block.pages));
        }
    }

    /// Everything that the device has yet to be told.
    pub fn take_orders(&mut self) -> Vec<Order> {
        let blocks = std::mem::take(&mut self.unsent).into_iter().map(|start| self.blocks.live[&start]);
        let maps =
            blocks.map(|it| Order::Map { pages: it.pages, offset: it.offset, is_image: it.shape == Shape::Image });
        std::mem::take(&mut self.orders).into_iter().chain(maps).collect()
    }
}

#[test]
fn live_blocks_stay_apart_when_addresses_wrap() {
    let mut store = Store::new(Arena::create().unwrap());
    let mut memory = DeviceMemory::new(super::blocks::address_range(3, 256));
    let lasting = memory.allocate(&mut store, 24, 8).unwrap();
    assert_eq!((lasting + 24) % PAGE, 0);
    for _ in 0..3000 {
        let address = memory.allocate(&mut store, 100, 64).unwrap();
        assert!(
            address.abs_diff(lasting) > GAP
                && address.is_multiple_of(64)
                && super::blocks::device_of(address, 256) == Some(3)
        );
        memory.release(&mut store, address, None);
    }
    assert_eq!((store.end, memory.allocate(&mut store, usize::MAX - 7, 8)), (2 * PAGE, None));
}

#[test]
fn a_small_block_is_forbidden_for_a_while_and_then_costs_no_order() {
    let mut store = Store::new(Arena::create().unwrap());
    let mut memory = DeviceMemory::new(super::blocks::address_range(0, 4));
    let mut cycle = || {
        let address = memory.allocate(&mut store, 100, 4).unwrap();
        let (stored, orders) =
            (memory.blocks.holding(address).unwrap().in_arena(Span::new(address, 1)), memory.take_orders());
        assert_eq!(store.arena.mark(stored.begin), SYNCED);
        memory.release(&mut store, address, None);
        assert_eq!(store.arena.mark(stored.begin), OUTSIDE);
        (address, orders.len())
    };
    let early = BTreeSet::from_iter((0..=QUARANTINED / 2).map(|_| cycle()));
    assert_eq!((early.len(), cycle()), (QUARANTINED / 2 + 1, (early.first().unwrap().0, 0)));
}
