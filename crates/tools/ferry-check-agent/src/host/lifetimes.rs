//! The start and the end of mappings, of their storage, and of the target tasks that use them.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ferry_check_wire::{Frame, Lifetime, Message, Place, Position, Site, Span};

use super::bits::Bits;
use super::blocks::{Object, Owner, Shape};
use super::losses::Cause;
use super::mappings::Mapping;
use super::state::{Host, TaskCopy, Tools};
use super::watch::can_watch;
use super::{advice, wording};
use crate::heap::Storage;
use crate::marks;
use crate::platform::memory::is_mapped;
use crate::platform::thread::Thread;
use crate::platform::unwind::{self, Activation};
use crate::reporter::{self, here};

/// How many copies of tasks are remembered for a thread that does not wait.
const MOST_UNAWAITED: usize = 1024;

/// Flang names only the array, with or without a section.
fn is_section(site: &Site) -> bool {
    site.fortran || site.expression.as_ref().is_some_and(|expression| expression.contains(':'))
}

impl Host {
    pub(super) fn map(&mut self, tools: &mut Tools, mut mapping: Mapping, storage: Storage) {
        let (host, names, arena) = (mapping.host, Arc::clone(&mapping.names), self.arena());
        let object = Object { span: mapping.on_device(host), owner: Owner::Mapping(Arc::clone(&names)) };
        let Some(stored) = self.memories[mapping.device].label(arena, object) else { return };
        let wants_frame = storage == Storage::Other && (is_section(&names.site) || mapping.lifetime == Lifetime::Data);
        let frame = wants_frame.then(|| unwind::frame_holding(host.begin)).flatten();
        mapping.valid = self.check_section(tools, names.listed.clipped(host), &names.site, storage, frame);
        mapping.activation = frame.as_ref().map(Activation::of);
        mapping.offset = stored.begin;
        // The host has no business with the data of a region while that runs.
        mapping.is_watched = mapping.lifetime != Lifetime::Region && can_watch(tools, mapping.valid);
        self.insert(tools, mapping);
    }

    /// Returns the part of `host` that fits in its storage. `frame` is the call that it is local to.
    pub(super) fn check_section(
        &mut self,
        tools: &mut Tools,
        host: Span,
        site: &Site,
        storage: Storage,
        frame: Option<Frame>,
    ) -> Span {
        // A local of unknown length, such as a variable-length array, still ends where its function's frame does.
        let rest_of = |frame: Frame| Span { begin: host.begin, end: frame.stack.end };
        let storage = match storage {
            Storage::Heap(block) => Some(block),
            _ if !is_section(site) => None,
            Storage::Static => self.variables.static_at(host.begin),
            Storage::Other => frame.map(|frame| self.variables.local_at(frame, host.begin).unwrap_or(rest_of(frame))),
        };
        // `alloc` never touches the host's bytes, so programs may name addresses that are not in use at all.
        let fits = || is_mapped(host) || !is_mapped(Span::new(host.begin, 1));
        if storage.map_or_else(fits, |storage| storage.covers(host)) {
            return host;
        }
        let place = if site.at.is_some() { Place::Directive(site.at.clone()) } else { here() };
        tools.reporter.action(wording::section_too_long(place, site, host, storage));
        let mapped = || host.pages().take_while(|&page| is_mapped(page)).fold(Span::new(host.begin, 0), Span::hull);
        host.clipped(storage.unwrap_or_else(mapped))
    }

    pub(super) fn insert(&mut self, tools: &mut Tools, mapping: Mapping) {
        let watched = mapping.watched();
        self.flush(tools, watched);
        self.mappings.insert(mapping);
        self.update_guards(tools, watched);
    }

    pub(super) fn unmap(&mut self, tools: &mut Tools, device: usize, host: usize, ending: &Site) {
        let Some(mapping) = self.mappings.get_mut(device, host) else { return };
        let (watched, arena) = (mapping.watched(), self.store.arena);
        self.endings.insert(mapping.address, Place::Directive(ending.at.clone()));
        self.flush(tools, watched);
        let Some(mapping) = self.mappings.remove(device, host) else { return };
        let has_changes = || marks::any(arena.marks(mapping.in_arena(mapping.valid)), marks::is_written);
        if mapping.is_watched || !mapping.valid.is_empty() && has_changes() && can_watch(tools, mapping.valid) {
            let changes = |piece| mapping.changed_by_kernels(arena, piece);
            self.record_loss(tools, (&mapping, mapping.valid), (Cause::NotCopiedBack, Some(ending)), changes);
        }
        self.update_guards(tools, watched);
    }

    pub(super) fn release(&mut self, tools: &mut Tools, device: usize, address: usize) {
        let object = self.object_near(device, address).map_or(address, |object| object.span.begin);
        // The mappings of a library that is unloaded, and of a construct that has failed, end without notice.
        if let Some(host) = self.mappings.at(device, object).map(|mapping| mapping.host) {
            self.drop_mapping(tools, device, host.begin);
        }
        self.check_slack(tools, device, address);
        let ended = self.endings.remove(&object);
        self.memories[device].release(&mut self.store, address, ended);
    }

    pub(super) fn drop_mapping(&mut self, tools: &mut Tools, device: usize, host: usize) -> Option<Mapping> {
        let watched = self.mappings.get_mut(device, host)?.watched();
        self.flush(tools, watched);
        let mapping = self.mappings.remove(device, host);
        self.update_guards(tools, watched);
        mapping
    }

    /// Finds the writes beside an object that unchecked code has made, such as a library's.
    fn check_slack(&self, tools: &mut Tools, device: usize, address: usize) {
        let (blocks, arena) = (&self.memories[device].blocks, self.arena());
        let block = blocks.holding(address).filter(|block| block.shape == Shape::Fenced);
        let Some((block, object)) = block.zip(blocks.object_near(address)) else { return };
        for slack in [Span { end: object.span.begin, ..block.pages }, Span { begin: object.span.end, ..block.pages }] {
            let stored = block.in_arena(slack);
            let is_overrun = |offset| arena.mark(offset) == marks::OUTSIDE && !arena.is_poison(Span::new(offset, 1));
            if let Some(first) = (!arena.is_poison(stored)).then(|| stored.range().position(is_overrun)).flatten() {
                tools.reporter.action(wording::found_overrun(slack.begin + first, object, &self.last_kernel));
            }
        }
    }

    pub(super) fn found(&mut self, tools: &mut Tools, device: usize, host: usize, at: &Option<Position>) {
        let Some(mapping) = self.mappings.get_mut(device, host).filter(|it| !it.valid.is_empty()) else { return };
        if mapping.lifetime == Lifetime::Region {
            // Another construct has a share in it, so it may outlive its region.
            mapping.lifetime = Lifetime::Data;
            mapping.is_watched = can_watch(tools, mapping.valid);
            let watched = mapping.watched();
            self.flush(tools, watched);
            self.update_guards(tools, watched);
        // Flang leaves the mappings of its own temporaries behind, so only C and C++ are held to this.
        } else if !mapping.site().fortran && mapping.activation.is_some_and(|it| it.has_ended(mapping.host.begin)) {
            tools.reporter.action(wording::outlived_its_function(at, mapping.site()));
            let whole = mapping.host;
            self.unwatch(tools, whole, |_, _| {});
        }
    }

    /// An item of a construct that the runtime has refused.
    pub(super) fn rejected(&mut self, tools: &mut Tools, device: usize, host: Span, site: &Site, storage: Storage) {
        if self.check_section(tools, host, site, storage, unwind::frame_holding(host.begin)) == host {
            let is_conflict = |it: &&Mapping| it.device == device && !it.host.covers(host);
            if let Some(mapping) = self.mappings.overlapping(host).find(is_conflict) {
                tools.reporter.action(advice::partly_mapped(site, host, mapping));
            }
        }
    }

    /// Stops following `span`, and all of each mapping that has bytes in it.
    pub fn unwatch(&mut self, tools: &mut Tools, span: Span, mut each: impl FnMut(&mut Tools, &mut Mapping)) {
        let overlapping = self.mappings.overlapping(span).filter(|mapping| mapping.valid.overlaps(span));
        for (device, host) in overlapping.map(|mapping| (mapping.device, mapping.host.begin)).collect::<Vec<_>>() {
            let Some(mut mapping) = self.drop_mapping(tools, device, host) else { continue };
            if std::mem::take(&mut mapping.is_watched) {
                let unsure = |old| if marks::is_stale(old) { marks::UNSURE } else { old };
                self.arena().update_marks(mapping.in_arena(mapping.host), unsure);
            }
            each(tools, &mut mapping);
            self.mappings.insert(mapping);
        }
        self.flush(tools, span);
        self.losses.clear_all(span);
        self.update_guards(tools, span);
    }

    /// The program is about to give host memory up.
    pub fn freeing(&mut self, tools: &mut Tools, span: Span) {
        self.variables.forget(span);
        self.task_copies.values_mut().for_each(|copies| copies.retain(|copy| !copy.host.overlaps(span)));
        let mut has_reported = false;
        self.unwatch(tools, span, |tools, mapping| {
            match mapping.lifetime {
                Lifetime::Global => {}
                // Destructors and libomp free what the program has simply kept to its end.
                _ if unwind::is_exiting() => tools.reporter.action(wording::never_released(mapping.site())),
                _ => tools.reporter.action(wording::freed_while_mapped(here(), mapping.site())),
            }
            (mapping.valid, has_reported) = (Span::new(mapping.host.begin, 0), true);
        });
        let Some(copies) = self.unawaited.get_mut(&Thread::current().id()) else { return };
        let freed: Vec<_> = copies.extract_if(.., |copy| copy.host.overlaps(span)).collect();
        if let Some(copy) = freed.last().filter(|_| !has_reported && !unwind::is_exiting()) {
            tools.reporter.action(wording::freed_before_wait(here(), &copy.site));
        }
    }

    /// Whatever the task has done, on a GPU it could be doing until its thread waits.
    pub(super) fn defer(&mut self, tools: &mut Tools, task: u64) {
        let thread = Thread::current().id();
        for mut copy in self.task_copies.remove(&task).unwrap_or_default() {
            let frame = unwind::frame_holding(copy.host.begin);
            copy.mapping.activation = frame.as_ref().map(Activation::of);
            if let Some((local, name)) = frame.and_then(|frame| self.variables.named_local_at(frame, copy.host.begin)) {
                copy.local = Some(local);
                // Flang names few of the variables that it maps by itself.
                if copy.site.expression.is_none() {
                    copy.site.clause = copy.site.clause.replace("...", name);
                    copy.site.expression = Some(name.into());
                }
            }
            copy.site.at = copy.site.at.or_else(|| self.last_kernel.clone());
            if copy.is_download && can_watch(tools, copy.host) {
                let cause = (Cause::Pending { thread }, Some(&copy.site));
                // What was never written stays so after the wait.
                let unwritten: Vec<_> =
                    self.losses.pages(copy.host).map(|page| (page, self.losses.on(page).to_vec())).collect();
                self.record_loss(tools, (&copy.mapping, copy.host), cause, Bits::all);
                for (page, losses) in unwritten {
                    losses.into_iter().for_each(|lost| self.losses.add(page, lost));
                }
            }
            let copies = self.unawaited.entry(thread).or_default();
            if !copies.iter().any(|it| (it.host, it.is_download, &it.site) == (copy.host, copy.is_download, &copy.site))
            {
                copies.push(copy);
            }
            if copies.len() > MOST_UNAWAITED {
                self.wait(tools);
            }
        }
    }

    /// The calling thread waits for its tasks.
    pub(super) fn wait(&mut self, tools: &mut Tools) {
        let me = Thread::current().id();
        for TaskCopy { mapping, host, site, is_download, local } in self.unawaited.remove(&me).unwrap_or_default() {
            // The end of a block, or of a call that was inlined, shows only in the debug information.
            let frame = local.and_then(|_| unwind::frame_holding(host.begin));
            let has_ended = mapping.activation.is_some_and(|it| it.has_ended(host.begin))
                || frame.is_some_and(|frame| self.variables.local_at(frame, host.begin) != local);
            // Flang's temporaries, such as descriptors, are only uploaded.
            if has_ended && (is_download || site.copies_from || !site.fortran) {
                tools.reporter.action(wording::returned_before_wait(here(), &site));
            }
            self.forget_losses(tools, host, |loss| matches!(loss.cause, Cause::Pending { thread } if thread == me));
        }
    }

    /// The program has ended.
    pub fn finish(&mut self, tools: &mut Tools) {
        for (device, memory) in self.memories.iter().enumerate() {
            memory.blocks.live.keys().for_each(|&address| self.check_slack(tools, device, address));
        }
        // A Fortran array's descriptor is copied `always`. Its data speaks for it, and it may be a temporary.
        let is_descriptor = |site: &Site| site.fortran && site.clause.contains("always");
        let mut left: Vec<_> =
            self.mappings.overlapping(Span::EVERYTHING).filter(|it| !is_descriptor(it.site())).collect();
        left.sort_by_key(|mapping| &mapping.site().expression);
        for mapping in left.into_iter().filter(|it| it.lifetime == Lifetime::Data && !it.valid.is_empty()) {
            tools.reporter.action(wording::never_released(mapping.site()));
        }
        reporter::tell(&Message::Ended);
    }
}
