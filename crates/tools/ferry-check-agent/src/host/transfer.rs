//! Copies, and what they do to each side's knowledge.

use std::sync::Arc;

use ferry_check_wire::{Directive, End, Reply, Report, Site, Span, Step};

use super::bits::Bits;
use super::blocks::Shape;
use super::losses::Cause;
use super::mappings::{Inheritance, Mapping, Transfer};
use super::state::{Host, TaskCopy, Tools};
use super::watch::can_watch;
use super::wording::{self, Touch};
use crate::heap::Storage;
use crate::marks::{self, POINTER, SYNCED, UNDEFINED};
use crate::platform::memory;
use crate::platform::thread::Thread;
use crate::reporter::here;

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
    pub(super) fn transfer(
        &mut self,
        tools: &mut Tools,
        device: usize,
        steps: Vec<(Step, Option<Site>)>,
        storage: Storage,
    ) -> Reply {
        let mut foreign = Vec::new();
        for (index, (step, site)) in steps.iter().enumerate() {
            let (step, site) = (*step, site.as_ref());
            let storage = if index + 1 == steps.len() { storage } else { Storage::Other };
            match self.require_room(device, step, storage).and_then(|()| self.perform(tools, device, step, site)) {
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

    /// Where device memory is in the arena.
    fn locate(&self, device: usize, span: Span, writes: bool) -> Result<Span, Skip> {
        let (blocks, touch) =
            (&self.memory(device, span.begin).blocks, || Touch { actor: ACTOR, writes, span, place: here() });
        let swapped = |owner: Option<usize>| {
            let object = owner.and_then(|owner| self.object_near(owner, span.begin));
            wording::swapped(ACTOR, here(), Some(device), owner, object).into()
        };
        if let Some(block) = blocks.holding(span.begin) {
            return match blocks.object_near(span.begin).filter(|_| block.shape != Shape::Image) {
                Some(object) if !object.span.covers(span) => Err(wording::out_of_bounds(touch(), object).into()),
                _ if block.pages.covers(span) => Ok(block.in_arena(span)),
                _ => Err(Skip::Foreign),
            };
        }
        Err(match self.device_of(span.begin) {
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
        let Some(owner) = self.device_of(address) else { return Ok(()) };
        Err(wording::swapped(ACTOR, here(), None, Some(owner), self.object_near(owner, address)).into())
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

    fn perform(&mut self, tools: &mut Tools, device: usize, step: Step, site: Option<&Site>) -> Result<(), Skip> {
        let arena = self.arena();
        match step {
            Step::Copy { len: 0, .. } | Step::Fill { len: 0, .. } => {}
            Step::Copy { to: End::Device(to), from: End::Host(from), len } => {
                self.require_host(from)?;
                let stored = self.locate(device, Span::new(to, len), true)?;
                self.upload(tools, device, to, (Span::new(from, len), stored), site);
            }
            Step::Copy { to: End::Host(to), from: End::Device(from), len } => {
                self.require_host(to)?;
                let stored = self.locate(device, Span::new(from, len), false)?;
                self.download(tools, device, from, (Span::new(to, len), stored), site);
            }
            Step::Copy { to: End::Device(to), from: End::Device(from), len } => {
                let source = self.locate(device, Span::new(from, len), false)?;
                let target = self.locate(device, Span::new(to, len), true)?;
                self.prepare_write(tools, device, to, target, SYNCED);
                // SAFETY: both lie in the arena.
                unsafe { arena.data(target).as_mut_ptr().copy_from(arena.data(source).as_ptr(), len) };
            }
            Step::Copy { .. } => return Err(Skip::Foreign),
            Step::Store { to, word } => {
                let stored = self.locate(device, Span::new(to, size_of_val(&word)), true)?;
                self.prepare_write(tools, device, to, stored, POINTER);
                arena.data(stored).copy_from_slice(&word.to_ne_bytes());
            }
            Step::Fill { to, byte, len } => {
                let stored = self.locate(device, Span::new(to, len), true)?;
                self.prepare_write(tools, device, to, stored, SYNCED);
                arena.data(stored).fill(byte);
            }
        }
        Ok(())
    }

    /// Gives the device bytes at `address`, which are about to be written, their new mark.
    fn prepare_write(&mut self, tools: &mut Tools, device: usize, address: usize, stored: Span, new: u8) {
        if let Some(host) = self.mappings.at(device, address).map(|mapping| mapping.on_host(address)) {
            self.flush(tools, Span::new(host, stored.len()));
        }
        self.arena().update_marks(stored, |old| if old == POINTER { old } else { new });
    }

    /// The mapping of which `host` is the original of the device bytes at `address`.
    fn original(&mut self, device: usize, address: usize, host: Span) -> Option<&mut Mapping> {
        self.mappings.at(device, address).filter(|it| it.host.covers(host) && it.on_device(host).begin == address)
    }

    /// Leaves out of a copy what has been reported as not the program's, so that it can go on unharmed.
    fn valid_parts(&mut self, device: usize, address: usize, (host, stored): (Span, Span)) -> (Span, Span) {
        let part = self.original(device, address, host).map_or(host, |mapping| mapping.valid.clipped(host));
        if part.is_empty() {
            Default::default()
        } else {
            (part, Span::new(stored.begin + (part.begin - host.begin), part.len()))
        }
    }

    fn upload(
        &mut self,
        tools: &mut Tools,
        device: usize,
        to: usize,
        (host, stored): (Span, Span),
        site: Option<&Site>,
    ) {
        let ((source, target), arena) = (self.valid_parts(device, to, (host, stored)), self.arena());
        self.flush(tools, source);
        let has_changes = |it: &&mut Mapping| it.is_watched && marks::any(arena.marks(target), marks::is_written);
        if let Some(mapping) = site.and(self.original(device, to, host)).filter(has_changes).map(|it| it.clone()) {
            let changes = |piece| mapping.changed_by_kernels(arena, piece);
            self.record_loss(tools, (&mapping, source), (Cause::Overwritten, site), changes);
            self.overwritten.push(source);
        }
        self.prepare_write(tools, device, to, stored, SYNCED);
        // SAFETY: the program vouches for the host's bytes.
        tools.guards.through(source, || arena.data(target).copy_from_slice(unsafe { memory::bytes(source) }));
        if let Some(mapping) = self.original(device, to, host) {
            (mapping.upload, mapping.discarding) = (site.map(|site| Transfer { site: site.clone(), host }), None);
            self.pass_losses_on(device, to, source);
            self.note_task_copy(device, to, source, site, false);
        }
    }

    /// What the host must not read is no better on a device. A clause that repeats may mean to start afresh.
    fn pass_losses_on(&mut self, device: usize, address: usize, source: Span) {
        let (Some(mapping), arena) = (self.mappings.at(device, address), self.store.arena) else { return };
        for page in self.losses.pages(source) {
            for lost in self.losses.on(page) {
                let (earlier, piece) = (&lost.loss.mapping, page.clipped(source));
                let old = match lost.loss.cause {
                    Cause::Unwritten => UNDEFINED,
                    Cause::NotCopiedBack if earlier.family != mapping.family => SYNCED,
                    _ => continue,
                };
                // What was on the stack may be another variable by now.
                let is_same = earlier.activation.is_none() || earlier.host == mapping.host && !earlier.has_returned();
                if !is_same || !lost.bytes.has_any(piece) {
                    continue;
                }
                let (stored, flags) = (mapping.in_arena(piece), lost.bytes.flags());
                let bytes = arena.marks(stored).iter_mut().zip(&*arena.data(stored));
                for ((mark, &value), &flag) in bytes.zip(&flags[piece.offsets_from(page.begin)]) {
                    let new = if old == UNDEFINED { old } else { marks::outdated(old, value) };
                    *mark = if (flag != 0) & (*mark != POINTER) { new } else { *mark };
                }
                let (site, ending, writer) = (earlier.site().clone(), lost.loss.by.clone(), lost.writer.clone());
                mapping.inheritance.get_or_insert_with(|| Arc::new(Inheritance { site, ending, writer }));
            }
        }
    }

    fn download(
        &mut self,
        tools: &mut Tools,
        device: usize,
        from: usize,
        (host, stored): (Span, Span),
        site: Option<&Site>,
    ) {
        let ((target, source), arena) = (self.valid_parts(device, from, (host, stored)), self.arena());
        let is_own = self.original(device, from, host).is_some();
        self.flush(tools, target);
        tools.guards.through(target, || {
            // SAFETY: the program vouches for the host's bytes.
            unsafe { memory::bytes_mut(target) }.copy_from_slice(arena.data(source));
            for (mapping, part) in self.mappings.watched(target).filter(|(it, _)| !is_own || it.device != device) {
                part.pieces().for_each(|piece| mapping.outdate(arena, piece, Bits::all(piece)));
            }
        });
        if self.losses.pages(target).next().is_some() {
            self.losses.clear_all(target);
            self.update_guards(tools, target);
        }
        let Some(mapping) = self.original(device, from, host) else { return };
        let transfer = site.map(|site| Transfer { site: site.clone(), host: target });
        let has_invalid = marks::any(arena.marks(source), |mark| mark & marks::INVALID != 0);
        if has_invalid {
            arena.settle(source);
        }
        let is_update = site.is_some_and(|site| site.directive == Directive::Update) && mapping.is_watched;
        let discards = has_invalid && is_update && marks::any(arena.marks(source), marks::host_has_written);
        // The device's copy stays stale until the host shows that it has wanted the old values back.
        arena.update_marks(source, |old| match old {
            _ if (old == POINTER) | discards & marks::host_has_written(old) => old,
            _ if marks::is_undefined(old) => UNDEFINED,
            _ => SYNCED,
        });
        mapping.discarding = transfer.clone().filter(|_| discards).or(mapping.discarding.take());
        mapping.download = transfer;
        if has_invalid && can_watch(tools, target) {
            let mapping = mapping.clone();
            let unwritten =
                |piece| Bits::of(piece, arena.marks(mapping.in_arena(piece)).iter().map(|&it| marks::is_undefined(it)));
            self.record_loss(tools, (&mapping, target), (Cause::Unwritten, site), unwritten);
        }
        self.note_task_copy(device, from, target, site, true);
    }

    fn note_task_copy(&mut self, device: usize, address: usize, host: Span, site: Option<&Site>, is_download: bool) {
        let task = Thread::current().task.get();
        if let Some(mapping) = self.mappings.at(device, address).filter(|_| task != 0 && !host.is_empty()) {
            let site = site.unwrap_or(mapping.site()).clone();
            self.task_copies.entry(task).or_default().push(TaskCopy {
                mapping: mapping.clone(),
                host,
                site,
                is_download,
                local: None,
            });
        }
    }
}
