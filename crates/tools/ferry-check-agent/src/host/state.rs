//! What the program's agent knows.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use ferry_check_wire::{Launch, Place, Position, Site, Span};

use super::bits::Bits;
use super::blocks;
use super::budget::Budget;
use super::guards::Guards;
use super::losses::Losses;
use super::mappings::{Mapping, Mappings};
use super::memory::{DeviceMemory, Store};
use super::variables::Variables;
use crate::arena::Arena;
use crate::protocol::{Order, SHARED_SPACE};
use crate::reporter::Reporter;
use crate::x86::decode::Disassembler;

const STEPS: usize = 16 << 10;
/// Enough to get from a construct to the statements behind it, on a guarded page of the stack.
const STEPS_EACH_ROUND: usize = 64;
/// The steps that may go to finding the line on which the host writes to the mappings of one clause.
const SAMPLES: usize = 256;

pub struct Tools {
    pub guards: Guards,
    pub reporter: Reporter,
    pub disassembler: Disassembler,
    pub runtime_code: Vec<Span>,
}

/// Who pays for the steps on a page. The ends of a mapping have accounts of their own.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub family: u64,
    is_first_page: bool,
    is_last_page: bool,
}

impl Account {
    pub fn of(mapping: &Mapping, page: Span) -> Self {
        let Span { begin, end } = mapping.valid;
        Self { family: mapping.family, is_first_page: page.holds(begin), is_last_page: page.end >= end }
    }
}

pub struct TouchedPage {
    pub snapshot: Box<[u8]>,
    /// Writes that were seen, since the snapshot cannot show those of an equal value.
    pub written: Bits,
    /// The bytes that must not be read.
    pub stale: Bits,
    pub account: Account,
    /// How many more steps may go to finding a write.
    pub samples: usize,
}

/// A copy that a target task has made.
pub struct TaskCopy {
    pub mapping: Mapping,
    pub host: Span,
    pub site: Site,
    pub is_download: bool,
    /// The local variable that holds it.
    pub local: Option<Span>,
}

pub struct Host {
    pub(super) store: Store,
    pub(super) memories: Vec<DeviceMemory>,
    /// Pinned and managed memory.
    pub(super) shared: DeviceMemory,
    pub(super) mappings: Mappings,
    /// By page.
    pub(super) touched: BTreeMap<usize, TouchedPage>,
    pub(super) losses: Losses,
    /// What uploads have overwritten since the last kernel.
    pub(super) overwritten: Vec<Span>,
    /// Pages that must never be guarded.
    pub(super) exempt_pages: BTreeSet<usize>,
    pub(super) diverts_system_calls: bool,
    pub(super) steps: Budget<Account>,
    pub(super) samples: Budget<u64>,
    pub(super) variables: Variables,
    /// Where the allocations that are about to be released have ended, by device address.
    pub(super) endings: BTreeMap<usize, Place>,
    /// The kernels that are running, each with its device.
    pub(super) launches: Vec<(usize, Launch)>,
    pub(super) last_kernel: Option<Position>,
    /// By the number of a task that is still running.
    pub(super) task_copies: BTreeMap<u64, Vec<TaskCopy>>,
    /// By the thread that has yet to wait for them.
    pub(super) unawaited: BTreeMap<usize, Vec<TaskCopy>>,
    /// By instruction: whether it waits for a value to change.
    pub(super) polls: BTreeMap<usize, bool>,
}

impl Host {
    pub fn new(devices: usize, exempt: &[Span], diverts_system_calls: bool) -> std::io::Result<Self> {
        let arena = Arena::create()?;
        let memory = |device| {
            let mut memory = DeviceMemory::new(blocks::address_range(device, devices));
            memory.orders.push(Order::Attach { arena: arena.id() });
            memory
        };
        Ok(Self {
            store: Store::new(arena),
            memories: (0..devices).map(memory).collect(),
            shared: DeviceMemory::new(SHARED_SPACE),
            mappings: Mappings::default(),
            touched: BTreeMap::new(),
            losses: Losses::default(),
            overwritten: Vec::new(),
            exempt_pages: exempt.iter().flat_map(|span| span.pages()).map(|page| page.begin).collect(),
            diverts_system_calls,
            steps: Budget::new(STEPS, STEPS_EACH_ROUND),
            samples: Budget::new(SAMPLES, 0),
            variables: Variables::default(),
            endings: BTreeMap::new(),
            launches: Vec::new(),
            last_kernel: None,
            task_copies: BTreeMap::new(),
            unawaited: BTreeMap::new(),
            polls: BTreeMap::new(),
        })
    }

    pub(super) fn arena(&self) -> Arena {
        self.store.arena
    }

    pub(super) fn device_of(&self, address: usize) -> Option<usize> {
        blocks::device_of(address, self.memories.len())
    }

    /// The memory in which `device` finds `address`.
    pub(super) fn memory(&self, device: usize, address: usize) -> &DeviceMemory {
        if SHARED_SPACE.holds(address) { &self.shared } else { &self.memories[device] }
    }

    pub(super) fn object_near(&self, device: usize, address: usize) -> Option<&blocks::Object> {
        self.memory(device, address).blocks.object_near(address)
    }
}
