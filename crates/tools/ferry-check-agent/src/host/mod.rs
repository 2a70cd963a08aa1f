//! The agent in the program's process: it owns device memory, makes the copies, and watches the host's data.

mod bits;
mod globals;
mod mappings;
mod memory;
mod transfer;
mod variables;
mod watch;

use std::collections::{BTreeMap, BTreeSet};

use ferry_check_wire::{Call, Frame, Lifetime, Place, Position, Reply, Report, Site, Span, encode};
use mappings::{Mapping, Mappings};
use memory::{DeviceMemory, Store};
use variables::Variables;

use crate::arena::{Arena, mark};
use crate::blocks::{self, Object, Order, Owner, Stray};
use crate::budget::Budget;
use crate::decode::Access;
use crate::engine::{Tools, Verdict};
use crate::guards::Guard;
use crate::heap::Storage;
use crate::platform::context::Context;
use crate::platform::memory::{is_mapped, is_writable};
use crate::platform::unwind::{self, Activation};
use crate::reporter::here;
use crate::wording;

const STEPS: usize = 128 << 10;
/// Enough to get from a construct to the statements behind it, on a guarded page of the stack.
const STEPS_EACH_ROUND: usize = 64;

const TOO_MANY: &str =
    "a device has held more than 12,000 allocations at once; small ones beyond that were not checked";

pub struct Host {
    store: Store,
    memories: Vec<DeviceMemory>,
    mappings: Mappings,
    /// By page.
    touched: BTreeMap<usize, watch::TouchedPage>,
    lost: BTreeMap<usize, watch::Lost>,
    /// Pages that must never be guarded.
    exempt_pages: BTreeSet<usize>,
    diverts_system_calls: bool,
    budget: Budget<watch::Account>,
    variables: Variables,
    /// Where the allocations that are about to be released have ended, by device address.
    endings: BTreeMap<usize, Place>,
    last_kernel: Option<Position>,
}

impl Host {
    pub fn new(devices: usize, exempt: &[Span], diverts_system_calls: bool) -> std::io::Result<Self> {
        let store = Store::new(Arena::create()?);
        Ok(Self {
            memories: (0..devices).map(|device| DeviceMemory::new(&store.arena, device, devices)).collect(),
            store,
            mappings: Mappings::default(),
            touched: BTreeMap::new(),
            lost: BTreeMap::new(),
            exempt_pages: exempt.iter().flat_map(|span| span.pages()).map(|page| page.begin).collect(),
            diverts_system_calls,
            budget: Budget::new(STEPS, STEPS_EACH_ROUND),
            variables: Variables::default(),
            endings: BTreeMap::new(),
            last_kernel: None,
        })
    }

    /// `storage` is that of the call's host bytes, if it names any.
    pub fn answer(&mut self, tools: &mut Tools, call: Call, storage: Storage) -> Reply {
        match call {
            Call::Allocate { device, len, align } => {
                return self.memories[device]
                    .allocate(&mut self.store, len, align)
                    .map_or(Reply::OutOfMemory, Reply::Address);
            }
            Call::Transfer { device, steps } => return self.transfer(tools, device, steps, storage),
            Call::Launching { device, launch } => {
                self.flush(tools, Span::EVERYTHING);
                for &address in &launch.mappings {
                    self.note_kernel(device, address, &launch.at);
                }
                self.last_kernel.clone_from(&launch.at);
                return self.orders(device, Some(Order::Start(launch)));
            }
            Call::Finishing { device, ticket } => return self.orders(device, Some(Order::Finish { ticket })),
            Call::Finished => {
                self.flush(tools, Span::EVERYTHING);
                self.budget.next_round();
                tools.reporter.next_round();
            }
            Call::Declare { device, globals } => {
                self.declare(tools, device, globals);
                return self.orders(device, None);
            }
            Call::Declared { device, hosts } => self.compare_globals(tools, device, &hosts),
            Call::Undeclare { device, hosts } => {
                hosts.into_iter().for_each(|host| self.undeclare(tools, device, host));
                return self.orders(device, None);
            }
            Call::Release { device, address } => self.release(tools, device, address),
            Call::TargetAlloc { device, block } => {
                self.label_undefined(tools, device, Object::new(block, Owner::Routine(here())));
            }
            Call::Freeing { device, address } => {
                if self.memories[device].blocks.holding(address).is_some() {
                    self.endings.insert(address, here());
                }
            }
            Call::BadFree { device, address } => {
                self.explain_bad_free(device, address).into_iter().for_each(|report| tools.reporter.action(report));
            }
            Call::Mapped { device, host, address, lifetime, site } => {
                let mapping = Mapping::new(device, host, address, lifetime, site);
                self.map(tools, mapping, storage);
            }
            Call::Rejected { host, site } => {
                self.check_section(tools, host, &site, storage, unwind::frame_holding(host.begin));
            }
            Call::Found { device, host, at } => self.check_found(tools, device, host, &at),
            Call::Unmapped { device, host, at } => self.unmap(tools, device, host, at),
            Call::UpdateNotMapped { item, mapped } => {
                tools.reporter.action(wording::update_not_mapped(&item, mapped.as_ref()))
            }
            Call::Aliased { first, second } => tools.reporter.action(wording::aliased(&first, &second)),
            Call::Start { .. } | Call::Serve { .. } | Call::Apply(_) | Call::Enter | Call::Leave => {}
        }
        Reply::Done
    }

    /// Flang gives a `target` no position. Its kernel's name has one, and that comes after the mappings.
    fn note_kernel(&mut self, device: usize, address: usize, at: &Option<Position>) {
        let Some(mapping) = self.mappings.at(device, address) else { return };
        mapping.last_kernel.clone_from(at);
        if mapping.lifetime == Lifetime::Region && mapping.site.at.is_none() && at.is_some() {
            mapping.site.at.clone_from(at);
            self.memories[device]
                .label(Object::new(mapping.on_device(mapping.host), Owner::Mapping(mapping.site.clone())));
        }
    }

    fn orders(&mut self, device: usize, launch: Option<Order>) -> Reply {
        Reply::Orders(encode(&self.memories[device].take_orders(launch)))
    }

    fn label_undefined(&mut self, tools: &mut Tools, device: usize, object: Object) -> Option<Span> {
        let stored = self.memories[device].label(object);
        match stored {
            Some(stored) => _ = self.store.arena.update_marks(stored, |_| mark::UNDEFINED),
            None => tools.reporter.limit(TOO_MANY),
        }
        stored
    }

    fn map(&mut self, tools: &mut Tools, mut mapping: Mapping, storage: Storage) {
        let (host, site) = (mapping.host, &mapping.site);
        let stored = self.label_undefined(
            tools,
            mapping.device,
            Object::new(mapping.on_device(host), Owner::Mapping(site.clone())),
        );
        let wants_frame = storage == Storage::Other && (is_section(site) || mapping.lifetime == Lifetime::Data);
        let frame = wants_frame.then(|| unwind::frame_holding(host.begin)).flatten();
        mapping.valid = self.check_section(tools, host, site, storage, frame);
        mapping.activation = frame.as_ref().map(Activation::of);
        mapping.offset = stored.map_or(0, |stored| stored.begin);
        mapping.is_watched = stored.is_some() && can_watch(tools, mapping.valid);
        self.insert(tools, mapping);
    }

    /// Returns the part of `host` that fits in its storage. `frame` is the call that it is local to.
    fn check_section(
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
            Storage::Static => self.variables.static_at(&tools.reporter, host.begin),
            Storage::Other => {
                frame.map(|frame| self.variables.local_at(&tools.reporter, frame, host.begin).unwrap_or(rest_of(frame)))
            }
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

    fn insert(&mut self, tools: &mut Tools, mapping: Mapping) {
        let watched = mapping.watched();
        self.flush(tools, watched);
        self.mappings.insert(mapping);
        self.update_guards(tools, watched);
    }

    fn unmap(&mut self, tools: &mut Tools, device: usize, host: usize, at: Option<Position>) {
        let Some(mapping) = self.mappings.get_mut(device, host) else { return };
        let watched = mapping.watched();
        self.endings.insert(mapping.address, Place::Directive(at.clone()));
        self.flush(tools, watched);
        if let Some(mapping) = self.mappings.remove(device, host).filter(|mapping| mapping.is_watched) {
            self.record_loss(tools, mapping, at);
            self.update_guards(tools, watched);
        }
    }

    fn release(&mut self, tools: &mut Tools, device: usize, address: usize) {
        let object = self.object_at(device, address).map_or(address, |object| object.span.begin);
        // The mappings of a library that is unloaded, and of a construct that has failed, end without notice.
        if let Some(host) = self.mappings.at(device, object).map(|mapping| mapping.host) {
            self.drop_mapping(tools, device, host.begin);
        }
        self.check_slack(tools, device, address);
        let ended = self.endings.remove(&object);
        self.memories[device].release(&mut self.store, address, ended);
    }

    fn drop_mapping(&mut self, tools: &mut Tools, device: usize, host: usize) -> Option<Mapping> {
        let mapping = self.mappings.get_mut(device, host)?;
        let watched = mapping.watched();
        self.flush(tools, watched);
        let mapping = self.mappings.remove(device, host);
        self.update_guards(tools, watched);
        mapping
    }

    /// Finds the writes beside an object that happened while its page was unguarded.
    fn check_slack(&self, tools: &mut Tools, device: usize, address: usize) {
        let (Some(block), arena) = (self.memories[device].blocks.holding(address), &self.store.arena) else { return };
        for slack in block.slack() {
            let stored = block.in_arena(slack);
            if arena.mark(stored.begin) != mark::OVERRUN && !stored.pieces().all(|piece| arena.is_poison(piece)) {
                let first = stored.range().position(|offset| !arena.is_poison(Span::new(offset, 1))).unwrap_or(0);
                tools.reporter.action(wording::found_overrun(
                    slack.begin + first,
                    &block.objects[0],
                    &self.last_kernel,
                ));
            }
        }
    }

    fn explain_bad_free(&self, device: usize, address: usize) -> Option<Report> {
        let owner = blocks::device_of(address, self.memories.len());
        let object = owner.and_then(|owner| self.object_at(owner, address));
        let swapped = |taken_for| Some(wording::swapped("omp_target_free", here(), taken_for, owner, object));
        if owner != Some(device) {
            return swapped(Some(device)).filter(|_| owner.is_some() || is_mapped(Span::new(address, 1)));
        }
        match self.memories[device].blocks.explain(address)? {
            Stray::Ended(freed) => Some(wording::double_free(here(), freed)),
            // The runtime knows the block, so it was not asked for this device's.
            Stray::Beside(Object { span, owner: Owner::Routine(_), .. }) if span.begin == address => swapped(None),
            Stray::Beside(_) => None,
        }
    }

    /// Flang leaves the mappings of its own temporaries behind, so only C and C++ are held to this.
    fn check_found(&mut self, tools: &mut Tools, device: usize, host: usize, at: &Option<Position>) {
        if let Some(mapping) = self.mappings.get_mut(device, host).filter(|it| !it.site.fortran && !it.valid.is_empty())
            && mapping.activation.is_some_and(|it| it.has_ended(mapping.host.begin))
        {
            tools.reporter.action(wording::outlived_its_function(at, &mapping.site));
            let whole = mapping.host;
            self.unwatch(tools, whole, |_, _| {});
        }
    }

    /// Stops following `span`, and all of each mapping that has bytes in it.
    pub fn unwatch(&mut self, tools: &mut Tools, span: Span, mut each: impl FnMut(&mut Tools, &mut Mapping)) {
        let overlapping = self.mappings.overlapping(span).filter(|mapping| mapping.valid.overlaps(span));
        for (device, host) in overlapping.map(|mapping| (mapping.device, mapping.host.begin)).collect::<Vec<_>>() {
            let Some(mut mapping) = self.drop_mapping(tools, device, host) else { continue };
            if std::mem::take(&mut mapping.is_watched) {
                self.store.arena.update_marks(mapping.in_arena(mapping.host), |old| old & !mark::STALE);
            }
            each(tools, &mut mapping);
            self.mappings.insert(mapping);
        }
        self.flush(tools, span);
        self.forget_losses(span);
        self.update_guards(tools, span);
    }

    /// The program is about to give host memory up.
    pub fn freeing(&mut self, tools: &mut Tools, span: Span) {
        self.variables.forget(span);
        self.unwatch(tools, span, |tools, mapping| {
            match mapping.lifetime {
                Lifetime::Global => {}
                // Destructors and libomp free what the program has simply kept to its end.
                _ if unwind::is_exiting() => tools.reporter.action(wording::never_released(&mapping.site)),
                _ => tools.reporter.action(wording::freed_while_mapped(here(), &mapping.site)),
            }
            mapping.valid = Span::new(mapping.host.begin, 0);
        });
    }

    /// The program has ended.
    pub fn finish(&mut self, tools: &mut Tools) {
        for (device, memory) in self.memories.iter().enumerate() {
            memory.blocks.live.keys().for_each(|&address| self.check_slack(tools, device, address));
        }
        // A Fortran array's descriptor is copied `always`. Its data speaks for it, and it may be a temporary.
        let is_descriptor = |site: &Site| site.fortran && site.clause.contains("always");
        let left = self.mappings.overlapping(Span::EVERYTHING).filter(|mapping| !is_descriptor(&mapping.site));
        for mapping in left.filter(|mapping| mapping.lifetime == Lifetime::Data && !mapping.valid.is_empty()) {
            tools.reporter.action(wording::never_released(&mapping.site));
        }
    }

    pub fn exempt_from_guards(&mut self, tools: &mut Tools, exempt: Span) {
        self.flush(tools, exempt);
        self.exempt_pages.extend(exempt.pages().map(|page| page.begin));
        self.update_guards(tools, exempt);
    }

    pub fn fault(&mut self, tools: &mut Tools, context: &mut Context, address: Option<usize>) -> Verdict {
        let Some(address) = address.filter(|&address| address != context.code()) else { return Verdict::NotOurs };
        if tools.guards.guard_at(address) != Guard::Open {
            let fault = tools.disassembler.fault(context, address);
            let is_guarded = self.judge_instruction(tools, &fault, context);
            return if is_guarded { Verdict::Step(fault) } else { Verdict::Retry };
        }
        if let Some(owner) = blocks::device_of(address, self.memories.len()) {
            tools.reporter.action(wording::swapped(
                "the host",
                here(),
                None,
                Some(owner),
                self.object_at(owner, address),
            ));
        }
        // Another thread may have opened the page since the fault.
        if is_writable(address) { Verdict::Retry } else { Verdict::NotOurs }
    }

    pub fn system_call(&mut self, tools: &mut Tools, access: Access, context: &Context) {
        self.judge(tools, access, None, context);
    }

    /// For a system call whose window could hide writes.
    pub fn stop_stepping_at(&mut self, tools: &mut Tools, address: usize) {
        if tools.guards.guard_at(address) != Guard::Open {
            self.stop_stepping(tools, Span::page_of(address));
        }
    }
}

/// Data that cannot be written cannot become stale.
fn can_watch(tools: &Tools, span: Span) -> bool {
    let is_ours = |address| tools.guards.guard_at(address) != Guard::Open || is_writable(address);
    !span.is_empty() && is_ours(span.begin) && is_ours(span.end - 1)
}

/// Flang names only the array, with or without a section.
fn is_section(site: &Site) -> bool {
    site.fortran || site.expression.as_ref().is_some_and(|expression| expression.contains(':'))
}
