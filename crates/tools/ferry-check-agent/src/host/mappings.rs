//! The mappings of all devices, by host address, and what has last happened to each.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_check_wire::{Lifetime, Names, Place, Position, Site, Span};

use super::bits::Bits;
use crate::arena::Arena;
use crate::marks;
use crate::platform::memory;
use crate::platform::unwind::Activation;
use crate::protocol::DEVICE_SPACE;
use crate::reporter::fingerprint;

/// A `target update` or a `target exit data` that has copied some of a mapping.
#[derive(Clone)]
pub struct Transfer {
    pub site: Site,
    pub host: Span,
}

/// What a mapping was given from the host, although the host's copy was no good.
#[derive(Clone)]
pub struct Inheritance {
    /// The earlier mapping of the same bytes, and what has ended it or copied it back.
    pub site: Site,
    pub ending: Option<Site>,
    pub writer: Option<Place>,
}

#[derive(Clone)]
pub struct Mapping {
    pub device: usize,
    pub host: Span,
    /// The part of `host` that is the program's to copy: less than all only after an error was reported.
    pub valid: Span,
    /// Where `host` starts on the device, and in the arena.
    pub address: usize,
    pub offset: usize,
    /// Whether the host's accesses are followed. If so, `valid` is writable.
    pub is_watched: bool,
    pub lifetime: Lifetime,
    pub names: Arc<Names>,
    pub family: u64,
    /// The call that it is local to.
    pub activation: Option<Activation>,
    pub last_kernel: Option<Position>,
    /// Since the host's last write, and since the last kernel.
    pub upload: Option<Transfer>,
    pub download: Option<Transfer>,
    /// The host's latest write that was seen, by its instruction.
    pub host_write: Option<(usize, Place)>,
    pub inheritance: Option<Arc<Inheritance>>,
    /// A download that has overwritten the host's changes, and that the host has made no use of.
    pub discarding: Option<Transfer>,
}

impl Mapping {
    pub fn new(device: usize, host: Span, address: usize, lifetime: Lifetime, names: Names) -> Self {
        Self {
            device,
            host,
            valid: host,
            address,
            offset: 0,
            is_watched: false,
            lifetime,
            family: fingerprint(&names.site),
            names: Arc::new(names),
            activation: None,
            last_kernel: None,
            upload: None,
            download: None,
            host_write: None,
            inheritance: None,
            discarding: None,
        }
    }

    pub fn site(&self) -> &Site {
        &self.names.site
    }

    pub fn watched(&self) -> Span {
        if self.is_watched { self.valid } else { Span::default() }
    }

    pub fn on_device(&self, host: Span) -> Span {
        Span::new(host.begin - self.host.begin + self.address, host.len())
    }

    pub fn on_host(&self, address: usize) -> usize {
        address.wrapping_sub(self.address).wrapping_add(self.host.begin)
    }

    pub fn in_arena(&self, host: Span) -> Span {
        Span::new(host.begin - self.host.begin + self.offset, host.len())
    }

    pub fn has_returned(&self) -> bool {
        self.activation.is_some_and(Activation::has_returned)
    }

    /// The instruction that has last written the device's copy of a byte.
    pub fn writer(&self, arena: Arena, byte: usize) -> Option<Place> {
        let (process, code) = arena.writer(self.in_arena(Span::new(byte, 1)).begin)?;
        Some(Place::Code { process, stack: vec![code], directive: None })
    }

    /// The bytes of `piece`, a valid part of one page, that kernels have changed.
    pub fn changed_by_kernels(&self, arena: Arena, piece: Span) -> Bits {
        let stored = self.in_arena(piece);
        // SAFETY: valid bytes are mapped.
        let (host, device) = (unsafe { memory::bytes(piece) }, &*arena.data(stored));
        if host == device {
            return Bits::NONE;
        }
        arena.settle(stored);
        // A write that has left no mark is known to be the device's only if the host's are all seen.
        let unmarked = if self.is_watched { marks::SYNCED } else { marks::UNKNOWN_WRITER[0] };
        let bytes = host.iter().zip(device).zip(&*arena.marks(stored));
        let changed =
            bytes.map(|((host, device), &mark)| (host != device) & (marks::is_written(mark) | (mark == unmarked)));
        let mut changed = Bits::of(piece, changed);
        self.attached_by_hand(arena, piece).for_each(|word| changed.set(word, false));
        changed
    }

    /// The pointers that the program has attached itself: they lead to device memory in the device's copy, and not in
    /// the host's. The two are meant to differ.
    fn attached_by_hand(&self, arena: Arena, piece: Span) -> impl Iterator<Item = Span> {
        let begin = piece.begin.next_multiple_of(8).min(piece.end);
        let words = Span { begin, ..piece };
        // SAFETY: valid bytes are mapped.
        let (host, device) = (unsafe { memory::bytes(words) }, &*arena.data(self.in_arena(words)));
        let leads_to_device =
            |word: &[u8; 8]| (DEVICE_SPACE.begin..DEVICE_SPACE.end).contains(&usize::from_ne_bytes(*word));
        let words = device.as_chunks().0.iter().zip(host.as_chunks().0).enumerate();
        let attached = words.filter(move |(_, (device, host))| leads_to_device(device) && !leads_to_device(host));
        attached.map(move |(index, _)| Span::new(begin + 8 * index, 8))
    }

    /// Marks the device's copy of the bytes that the host has `written` in `piece`, a valid part of one page.
    pub fn outdate(&self, arena: Arena, piece: Span, mut written: Bits) {
        self.attached_by_hand(arena, piece).for_each(|word| written.set(word, false));
        let (stored, flags) = (self.in_arena(piece), written.flags());
        let flags = &flags[piece.offsets_from(Span::page_of(piece.begin).begin)];
        // SAFETY: valid bytes are mapped.
        let values = unsafe { memory::bytes(piece) }.iter().zip(&*arena.data(stored));
        for ((mark, &flag), (&host, &device)) in arena.marks(stored).iter_mut().zip(flags).zip(values) {
            let is_same = (host == device) & !marks::is_undefined(*mark);
            let new = if is_same { marks::SYNCED } else { marks::outdated(*mark, device) };
            *mark = if (flag == 0) | (*mark == marks::POINTER) { *mark } else { new };
        }
    }
}

/// By device and host address. The mappings of one device do not overlap.
#[derive(Default)]
pub struct Mappings {
    table: BTreeMap<(usize, usize), Mapping>,
    /// Host addresses, by device and device address.
    hosts: BTreeMap<(usize, usize), usize>,
    devices: usize,
}

impl Mappings {
    pub fn insert(&mut self, mapping: Mapping) {
        self.devices = self.devices.max(mapping.device + 1);
        self.hosts.insert((mapping.device, mapping.address), mapping.host.begin);
        self.table.insert((mapping.device, mapping.host.begin), mapping);
    }

    pub fn remove(&mut self, device: usize, host: usize) -> Option<Mapping> {
        self.table.remove(&(device, host)).inspect(|mapping| _ = self.hosts.remove(&(device, mapping.address)))
    }

    pub fn get_mut(&mut self, device: usize, host: usize) -> Option<&mut Mapping> {
        self.table.get_mut(&(device, host))
    }

    /// The mapping that holds a device address.
    pub fn at(&mut self, device: usize, address: usize) -> Option<&mut Mapping> {
        let (_, &host) = self.hosts.range((device, 0)..=(device, address)).next_back()?;
        self.get_mut(device, host).filter(|mapping| mapping.on_device(mapping.host).holds(address))
    }

    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Mapping> {
        let on = move |device| self.table.range((device, 0)..(device, span.end)).rev().map(|(_, mapping)| mapping);
        (0..self.devices).flat_map(move |device| on(device).take_while(move |mapping| mapping.host.end > span.begin))
    }

    pub fn each_mut(&mut self, span: Span, mut visit: impl FnMut(&mut Mapping)) {
        for device in 0..self.devices {
            let below = self.table.range_mut((device, 0)..(device, span.end)).rev().map(|(_, mapping)| mapping);
            below.take_while(|mapping| mapping.host.end > span.begin).for_each(&mut visit);
        }
    }

    /// Each with its part of `span`.
    pub fn watched(&self, span: Span) -> impl Iterator<Item = (&Mapping, Span)> {
        let parts = self.overlapping(span).map(move |mapping| (mapping, mapping.valid.clipped(span)));
        parts.filter(|(mapping, part)| mapping.is_watched && !part.is_empty())
    }
}
