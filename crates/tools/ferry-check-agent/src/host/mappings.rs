//! The mappings of all devices, by host address.

use std::collections::BTreeMap;

use ferry_check_wire::{Lifetime, Position, Site, Span};

use crate::arena::{Arena, mark};
use crate::platform::memory;
use crate::platform::unwind::Activation;

pub struct Mapping {
    pub device: usize,
    pub host: Span,
    /// The part of `host` that is the program's to copy: less than all only after an error was reported.
    pub valid: Span,
    /// Where `host` starts on the device, and in the arena.
    pub address: usize,
    pub offset: usize,
    /// Whether its two copies are compared. If so, `valid` is writable.
    pub is_watched: bool,
    pub lifetime: Lifetime,
    pub site: Site,
    pub family: u64,
    /// The call that it is local to.
    pub activation: Option<Activation>,
    pub last_kernel: Option<Position>,
}

impl Mapping {
    pub fn new(device: usize, host: Span, address: usize, lifetime: Lifetime, site: Site) -> Self {
        Self {
            device,
            host,
            valid: host,
            address,
            offset: 0,
            is_watched: false,
            lifetime,
            family: crate::blocks::fingerprint(&site),
            site,
            activation: None,
            last_kernel: None,
        }
    }

    pub fn watched(&self) -> Span {
        if self.is_watched { self.valid } else { Span::default() }
    }

    pub fn on_device(&self, host: Span) -> Span {
        Span::new(host.begin - self.host.begin + self.address, host.len())
    }

    pub fn in_arena(&self, host: Span) -> Span {
        Span::new(host.begin - self.host.begin + self.offset, host.len())
    }

    /// The bytes of `piece`, a watched part of one page, that kernels have changed.
    pub fn changed_by_kernels<'a>(&self, arena: &'a Arena, piece: Span) -> impl Iterator<Item = usize> + use<'a> {
        let stored = self.in_arena(piece);
        // SAFETY: watched bytes are mapped.
        let (host, device) = (unsafe { memory::bytes(piece) }, &*arena.data(stored));
        let is_excused = stored.pieces().all(|part| arena.uniform_mark(part.begin).is_some_and(|mark| mark != 0));
        let len = if is_excused || host == device { 0 } else { piece.len() };
        let is_unmarked = stored.pieces().all(|part| arena.page_marks(part.begin) == 0);
        let differing = (0..len).filter(move |&index| host[index] != device[index]);
        differing
            .filter(move |index| is_unmarked || arena.mark(stored.begin + index) == 0)
            .map(move |index| piece.begin + index)
    }

    /// Marks the device's copy of the bytes of a watched `span` that the host `has_written`. Says whether any changed.
    pub fn outdate(&self, arena: &Arena, span: Span, has_written: impl Fn(usize) -> bool) -> bool {
        let stored = self.in_arena(span);
        // SAFETY: watched bytes are mapped.
        let (host, device) = (unsafe { memory::bytes(span) }, arena.data(stored));
        arena.update_each_mark(stored, |offset, old| match offset - stored.begin {
            index if old & mark::POINTER != 0 || !has_written(span.begin + index) => old,
            index if host[index] == device[index] => old & mark::UNDEFINED,
            _ => old & mark::UNDEFINED | mark::STALE,
        })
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

    /// Each with its part of `span`.
    pub fn watched(&self, span: Span) -> impl Iterator<Item = (&Mapping, Span)> {
        let parts = self.overlapping(span).map(move |mapping| (mapping, mapping.valid.clipped(span)));
        parts.filter(|(mapping, part)| mapping.is_watched && !part.is_empty())
    }
}
