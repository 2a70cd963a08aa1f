//! Copies, and what they do to each side's knowledge.

use ferry_check_wire::{End, Reply, Report, Span, Step};

use super::Host;
use crate::arena::mark;
use crate::blocks::{self, Object};
use crate::engine::Tools;
use crate::heap::Storage;
use crate::platform::memory;
use crate::reporter::here;
use crate::wording::{self, Touch};

const ACTOR: &str = "the routine";

/// Why a step is not done here.
enum Skip {
    /// The device's own process must do it.
    Foreign,
    Defect(Box<Report>),
}

impl From<Report> for Skip {
    fn from(report: Report) -> Self {
        Self::Defect(Box::new(report))
    }
}

impl Host {
    /// `storage` is that of the last step's host bytes.
    pub(super) fn transfer(&mut self, tools: &mut Tools, device: usize, steps: Vec<Step>, storage: Storage) -> Reply {
        let mut foreign = Vec::new();
        for (index, &step) in steps.iter().enumerate() {
            let storage = if index + 1 == steps.len() { storage } else { Storage::Other };
            match self.require_room(device, step, storage).and_then(|()| self.perform(tools, device, step)) {
                Ok(()) => {}
                Err(Skip::Foreign) => foreign.push(step),
                Err(Skip::Defect(report)) => {
                    tools.reporter.action(*report);
                    return Reply::Refused("the checker has refused the operation".into());
                }
            }
        }
        Reply::Foreign(foreign)
    }

    pub(super) fn object_at(&self, device: usize, address: usize) -> Option<&Object> {
        self.memories.get(device)?.blocks.holding(address)?.fenced()
    }

    /// Where device memory is in the arena.
    fn locate(&self, device: usize, span: Span, writes: bool) -> Result<Span, Skip> {
        let (blocks, touch) = (&self.memories[device].blocks, || Touch { actor: ACTOR, writes, span, place: here() });
        let swapped = |owner: Option<usize>| {
            let object = owner.and_then(|owner| self.object_at(owner, span.begin));
            wording::swapped(ACTOR, here(), Some(device), owner, object).into()
        };
        if let Some(block) = blocks.holding(span.begin) {
            return match block.fenced() {
                Some(object) if !object.span.covers(span) => Err(wording::out_of_bounds(touch(), object).into()),
                _ if block.pages.covers(span) => Ok(block.in_arena(span)),
                _ => Err(Skip::Foreign),
            };
        }
        Err(match blocks::device_of(span.begin, self.memories.len()) {
            Some(owner) if owner != device => swapped(Some(owner)),
            Some(_) => blocks
                .explain(span.begin)
                .map_or_else(|| wording::not_allocated(touch()), |it| wording::stray(touch(), &it))
                .into(),
            None if memory::is_mapped(Span::new(span.begin, 1)) => swapped(None),
            None => Skip::Foreign,
        })
    }

    fn require_host(&self, address: usize) -> Result<(), Skip> {
        let Some(owner) = blocks::device_of(address, self.memories.len()) else { return Ok(()) };
        Err(wording::swapped(ACTOR, here(), None, Some(owner), self.object_at(owner, address)).into())
    }

    /// Holds a copy routine to its heap block on the host. A mapping's section has been checked already.
    fn require_room(&mut self, device: usize, step: Step, storage: Storage) -> Result<(), Skip> {
        let (Some(host), Storage::Heap(block)) = (step.host_bytes(), storage) else { return Ok(()) };
        let (address, writes) = match step {
            Step::Copy { to: End::Device(to), .. } => (to, false),
            Step::Copy { from: End::Device(from), .. } => (from, true),
            _ => return Ok(()),
        };
        if block.covers(host) || self.original(device, address, host).is_some() {
            return Ok(());
        }
        // What is wrong on the device says more: the two addresses may have been swapped.
        self.locate(device, Span::new(address, host.len()), !writes)?;
        Err(wording::outside_host_block(Touch { actor: ACTOR, writes, span: host, place: here() }, block).into())
    }

    fn perform(&mut self, tools: &mut Tools, device: usize, step: Step) -> Result<(), Skip> {
        match step {
            Step::Copy { len: 0, .. } | Step::Fill { len: 0, .. } => {}
            Step::Copy { to: End::Device(to), from: End::Host(from), len } => {
                self.require_host(from)?;
                let stored = self.prepare_write(tools, device, Span::new(to, len), 0)?;
                let (source, target) = self.valid_parts(device, to, Span::new(from, len), stored);
                // SAFETY: the program vouches for the host's bytes.
                let bytes = unsafe { memory::bytes(source) };
                tools.guards.through(source, || self.store.arena.data(target).copy_from_slice(bytes));
            }
            Step::Copy { to: End::Host(to), from: End::Device(from), len } => {
                self.require_host(to)?;
                let stored = self.locate(device, Span::new(from, len), false)?;
                self.download(tools, device, from, Span::new(to, len), stored);
            }
            Step::Copy { to: End::Device(to), from: End::Device(from), len } => {
                let source = self.locate(device, Span::new(from, len), false)?;
                let target = self.prepare_write(tools, device, Span::new(to, len), 0)?;
                let (source, target) =
                    (self.store.arena.data(source).as_ptr(), self.store.arena.data(target).as_mut_ptr());
                // SAFETY: both lie in the arena.
                unsafe { target.copy_from(source, len) };
            }
            Step::Copy { .. } => return Err(Skip::Foreign),
            Step::Store { to, word } => {
                let stored = self.prepare_write(tools, device, Span::new(to, size_of_val(&word)), mark::POINTER)?;
                self.store.arena.data(stored).copy_from_slice(&word.to_ne_bytes());
            }
            Step::Fill { to, byte, len } => {
                let stored = self.prepare_write(tools, device, Span::new(to, len), 0)?;
                self.store.arena.data(stored).fill(byte);
            }
        }
        Ok(())
    }

    /// Gives device bytes that are about to be written their new mark, and returns where they are in the arena.
    fn prepare_write(&mut self, tools: &mut Tools, device: usize, span: Span, new: u8) -> Result<Span, Skip> {
        let stored = self.locate(device, span, true)?;
        if let Some(mapping) = self.mappings.at(device, span.begin) {
            let host = Span::new(span.begin - mapping.address + mapping.host.begin, span.len());
            self.flush(tools, host);
        }
        if self.store.arena.update_marks(stored, |old| old & mark::POINTER | new) {
            self.memories[device].review(span);
        }
        Ok(stored)
    }

    /// Whether `host` is the original of the device bytes at `address`, and if so what is valid of its mapping.
    fn original(&mut self, device: usize, address: usize, host: Span) -> Option<Span> {
        let mapping = self.mappings.at(device, address)?;
        (mapping.host.covers(host) && mapping.on_device(host).begin == address).then_some(mapping.valid)
    }

    /// Leaves out of a copy what has been reported as not the program's, so that it can go on unharmed.
    fn valid_parts(&mut self, device: usize, address: usize, host: Span, stored: Span) -> (Span, Span) {
        let part = self.original(device, address, host).map_or(host, |valid| valid.clipped(host));
        if part.is_empty() {
            Default::default()
        } else {
            (part, Span::new(stored.begin + (part.begin - host.begin), part.len()))
        }
    }

    fn download(&mut self, tools: &mut Tools, device: usize, from: usize, host: Span, stored: Span) {
        let is_own = self.original(device, from, host).is_some();
        let (target, source) = self.valid_parts(device, from, host, stored);
        self.flush(tools, target);
        tools.guards.through(target, || {
            let arena = &self.store.arena;
            // SAFETY: the program vouches for the host's bytes.
            unsafe { memory::bytes_mut(target) }.copy_from_slice(arena.data(source));
            for (mapping, part) in self.mappings.watched(target) {
                let has_changed = match is_own && mapping.device == device {
                    true => arena.update_marks(mapping.in_arena(part), |old| old & (mark::UNDEFINED | mark::POINTER)),
                    false => mapping.outdate(arena, part, |_| true),
                };
                if has_changed {
                    self.memories[mapping.device].review(mapping.on_device(part));
                }
            }
        });
        self.forget_losses(target);
    }
}
