//! The agent in a device's process: it guards the pages on which a kernel could do wrong, and judges each fault.
//!
//! A page is closed while it has slack, or bytes that are undefined or stale. Every access to it is then judged and
//! stepped over, for as long as the budget lasts. After that the page *lapses*: it is open until the next kernel.

use std::collections::{BTreeMap, BTreeSet};

use ferry_check_wire::{Kind, Launch, PAGE, Place, Position, Span};

use crate::arena::{Arena, mark, poison};
use crate::blocks::{self, Block, Blocks, Object, Order, Owner, Shape, Stray};
use crate::budget::Budget;
use crate::decode::{Access, Fault};
use crate::engine::{Tools, Verdict};
use crate::platform::context::Context;
use crate::platform::{keys, memory};
use crate::reporter::{Identity, in_kernel};
use crate::shield::Guard;
use crate::usage::{Usage, VECTOR};
use crate::wording::{self, Source, Touch};

const STEPS: usize = 32 << 10;
/// In a block beyond this size, untouched pages lapse in runs, and one word that looks like poison is taken for chance.
const LARGE: usize = 4 << 20;
const RUN: usize = 16 * PAGE;
/// How many pages a kernel may stray into before the program is stopped.
const MOST_STRAY_PAGES: usize = 4096;
/// How far an address may be from the pointer that it came from, and from the stack that it has overflowed.
const REACH: usize = 1 << 30;
const STACK_REACH: usize = 1 << 20;
const NULL_REACH: usize = 4 << 20;
/// The largest struct whose unwritten parts are recognised.
const LARGEST_STRUCT: usize = 256;
/// How much of each mapping is searched for a pointer.
const SEARCHED: usize = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Concern {
    FirstPage,
    LastPage,
    Stale,
    Undefined,
}

/// A kernel, a family of objects and a concern.
type Account = (u64, u64, Concern);

pub struct Device {
    arena: Arena,
    number: usize,
    devices: usize,
    blocks: Blocks,
    launches: Vec<Launch>,
    budget: Budget<Account>,
    lapsed: BTreeSet<usize>,
    /// The lapsed pages that kernels may have written since their marks were last made true.
    unscanned: Vec<Span>,
    /// Pages that were mapped only so that a straying kernel can go on.
    stray_pages: Vec<Span>,
    /// By page: one write of the host, for the sake of reports.
    host_writes: BTreeMap<usize, (Span, Place)>,
}

impl Device {
    pub fn attach(arena: &str, number: usize, devices: usize) -> Self {
        Self {
            arena: Arena::open(arena).unwrap_or_else(|error| panic!("cannot open device memory at {arena}: {error}")),
            number,
            devices,
            blocks: Blocks::default(),
            launches: Vec::new(),
            budget: Budget::new(STEPS, 0),
            lapsed: BTreeSet::new(),
            unscanned: Vec::new(),
            stray_pages: Vec::new(),
            host_writes: BTreeMap::new(),
        }
    }

    pub fn obey(&mut self, tools: &mut Tools, order: Order) {
        match order {
            Order::Attach { .. } => {}
            Order::Map(block) => self.map(tools, block),
            Order::Unmap(address) => self.unmap(tools, address),
            Order::Bury(tomb) => self.blocks.bury(tomb),
            Order::Review(span) => self.review(tools, span.pages()),
            Order::Written(span, place) => _ = self.host_writes.insert(Span::page_of(span.begin).begin, (span, place)),
            Order::Start(launch) => {
                self.launches.push(launch);
                self.budget.next_round();
                tools.reporter.next_round();
                let lapsed = std::mem::take(&mut self.lapsed);
                self.review(tools, lapsed.into_iter().map(Span::page_of));
            }
            Order::Finish { ticket } => {
                self.launches.retain(|launch| launch.ticket != ticket);
                std::mem::take(&mut self.unscanned).into_iter().for_each(|page| self.rescan(page));
                if self.launches.is_empty() {
                    self.remove_stray_pages();
                }
            }
        }
    }

    fn remove_stray_pages(&mut self) {
        // SAFETY: only a faulty kernel uses them, and it would fault again.
        self.stray_pages.drain(..).for_each(|page| unsafe { memory::unmap(page) });
    }

    fn map(&mut self, tools: &mut Tools, block: Block) {
        if !self.blocks.live.contains_key(&block.pages.begin) {
            // SAFETY: an image's pages are replaced by their own contents, and any others are in this device's territory.
            let is_projected = unsafe {
                if block.shape == Shape::Image {
                    self.arena.data(block.in_arena(block.pages)).copy_from_slice(memory::bytes(block.pages));
                }
                self.arena.project(block.pages, block.offset, libc::MAP_FIXED)
            };
            assert!(is_projected, "cannot map device memory; raise vm.max_map_count");
            self.stray_pages.retain(|page| !block.pages.covers(*page));
        }
        let guard = |page| if is_suspect(&self.arena, &block, page) { Guard::Closed } else { Guard::Open };
        tools.shield.set_each(block.pages.pages().map(|page| (page, guard(page))));
        self.blocks.live.insert(block.pages.begin, block);
    }

    fn unmap(&mut self, tools: &mut Tools, address: usize) {
        let Some(block) = self.blocks.live.remove(&address) else { return };
        self.lapsed.extract_if(block.pages.range(), |_| true).for_each(drop);
        self.host_writes.extract_if(block.pages.range(), |_, _| true).for_each(drop);
        if block.shape == Shape::Image {
            return tools.shield.set(block.pages, Guard::Open);
        }
        tools.shield.forget(block.pages);
        // SAFETY: the program has given the block up.
        unsafe { memory::unmap(block.pages) };
    }

    /// Gives pages, in rising order, the guard that their marks call for.
    fn review(&mut self, tools: &mut Tools, pages: impl Iterator<Item = Span>) {
        let mut guards = Vec::new();
        for page in pages {
            if self.is_suspect(page) && tools.shield.guard_at(page.begin) != Guard::Closed {
                let mut accounts = self.accounts(page).into_iter();
                if !accounts.any(|account| account.2 == Concern::Stale || self.budget.can_spend(account)) {
                    self.lapsed.insert(page.begin);
                    continue;
                }
                self.rescan(page);
            }
            if self.blocks.holding(page.begin).is_some() {
                guards.push((page, if self.is_suspect(page) { Guard::Closed } else { Guard::Open }));
            }
        }
        tools.shield.set_each(guards);
    }

    fn is_suspect(&self, page: Span) -> bool {
        self.blocks.holding(page.begin).is_some_and(|block| is_suspect(&self.arena, block, page))
    }

    /// Those that may pay for a step on a suspect page. A block's ends have their own, since defects gather there.
    fn accounts(&self, page: Span) -> Vec<Account> {
        let Some(block) = self.blocks.holding(page.begin) else { return Vec::new() };
        let is_stale = self.arena.page_marks(block.in_arena(page).begin) & mark::STALE != 0;
        let first = match block.shape {
            Shape::Fenced if page.end == block.pages.end => Some(Concern::LastPage),
            Shape::Fenced if page.begin == block.pages.begin => Some(Concern::FirstPage),
            _ => (!is_stale).then_some(Concern::Undefined),
        };
        let kernel = self.launches.last().map_or(0, |launch| launch.kernel);
        let family = block.object_near(page.begin).map_or(0, |object| object.family);
        first.into_iter().chain(is_stale.then_some(Concern::Stale)).map(|concern| (kernel, family, concern)).collect()
    }

    /// Finds out from the poison that is left which bytes of a lapsed page are still undefined.
    fn rescan(&self, page: Span) {
        let Some(block) = self.blocks.holding(page.begin) else { return };
        let (page, trusts_one_word) = (block.in_arena(page), block.pages.len() <= LARGE || page.end == block.pages.end);
        if self.arena.page_marks(page.begin) & mark::UNDEFINED == 0 || self.arena.is_poison(page) {
            return;
        }
        let (words, word) = (self.arena.data(page).as_chunks::<4>().0, std::array::from_fn(poison));
        let is_poison = |index: usize| words.get(index) == Some(&word);
        let is_untouched = |index| is_poison(index) && (trusts_one_word || is_poison(index ^ 1));
        let written = |old| if old & mark::UNDEFINED == 0 { old } else { unsure_if_stale(old & !mark::UNDEFINED) };
        match words.contains(&word) {
            true => self
                .arena
                .remark_each(page, |at, old| if is_untouched((at - page.begin) / 4) { old } else { written(old) }),
            false => self.arena.remark(page, written),
        };
    }

    pub fn fault(&mut self, tools: &mut Tools, context: &mut Context, address: Option<usize>) -> Verdict {
        if address == Some(context.code()) {
            // SAFETY: a call has just pushed its return address.
            let caller = unsafe { *memory::pointer::<usize>(context.get(libc::REG_RSP)) };
            let place = Place::Code {
                process: std::process::id(),
                stack: vec![caller.wrapping_sub(1)],
                directive: self.kernel(),
            };
            tools.reporter.action(wording::host_function(place, &self.kernel()));
            return Verdict::Stop;
        }
        let fault = tools.disassembler.fault(context, address.unwrap_or(0));
        // An address that is not even canonical is not passed to a handler.
        let wild = || fault.accesses.iter().map(|access| access.span.begin).find(|&begin| begin >> 47 != 0);
        let Some(address) = address.or_else(wild) else { return Verdict::NotOurs };
        if self.blocks.holding(address).is_none() {
            let unknown = Access { span: Span::new(address, 1), reads: true, writes: context.faulted_on_write() };
            let decoded = fault.accesses.iter().find(|it| it.span.holds(address) && (it.reads || it.writes));
            return self.miss(tools, context, *decoded.unwrap_or(&unknown), address);
        }
        for access in &fault.accesses {
            access.span.pieces().for_each(|piece| self.judge(tools, context, &fault, *access, piece));
        }
        let redirection = keys::key().is_none().then(|| self.redirection(tools, &fault, address)).flatten();
        let opens_window = keys::key().is_none() && redirection.is_none();
        let mut is_guarded = false;
        for (page, writes) in fault.pages() {
            is_guarded |= self.keeps_guard(tools, page, writes, opens_window);
        }
        if is_guarded { redirection.unwrap_or(Verdict::Step(fault)) } else { Verdict::Retry }
    }

    /// Sends an access to the arena's own view of the block, so that the page stays closed for other threads.
    fn redirection(&self, tools: &mut Tools, fault: &Fault, address: usize) -> Option<Verdict> {
        let block = self.blocks.holding(address)?;
        let base = tools.disassembler.base(fault)?;
        let alias = memory::address_of(self.arena.data(block.in_arena(block.pages)).as_ptr());
        let is_inside = fault.accesses.iter().all(|access| block.pages.covers(access.span));
        is_inside.then_some(Verdict::Redirect(base, alias.wrapping_sub(block.pages.begin)))
    }

    /// Judges the part of an access that lies on one page.
    fn judge(&self, tools: &mut Tools, context: &Context, fault: &Fault, access: Access, piece: Span) {
        let Some(block) = self.blocks.holding(piece.begin).filter(|_| access.reads || access.writes) else { return };
        let (stored, arena) = (block.in_arena(piece), &self.arena);
        let offset = |byte: usize| byte - piece.begin + stored.begin;
        let marks = |byte| if piece.holds(byte) { arena.mark(offset(byte)) } else { 0 };
        let touch = |writes| Touch { actor: "the kernel", writes, span: access.span, place: in_kernel(self.kernel()) };
        let identity = |kind, subject| Identity { kind, subject, code: context.code() };

        if let Some(object) = block.fenced().filter(|_| block.slack().any(|slack| slack.overlaps(piece))) {
            let report = || wording::out_of_bounds(touch(access.writes), object);
            tools.reporter.access(identity(Kind::OutOfBounds, object.family), report);
            for slack in block.slack().filter(|slack| access.writes && slack.overlaps(piece)) {
                arena.remark(block.in_arena(slack), |_| mark::TRAMPLED);
            }
        }
        if arena.page_marks(stored.begin) & !mark::POINTER == 0 || tools.shield.guard_at(piece.begin) == Guard::Open {
            return;
        }
        if access.reads && piece.range().any(|byte| marks(byte) & (mark::UNDEFINED | mark::STALE) != 0) {
            // Without a key, writes slip by unseen, and one byte of them may happen to look like poison.
            let unit = |byte| if keys::key().is_some() { Span::new(byte, 1) } else { Span::new(byte & !3, 4) };
            let is_undefined = |byte| marks(byte) & mark::UNDEFINED != 0 && arena.is_poison(unit(offset(byte)));
            let is_stale = |byte| marks(byte) & (mark::UNDEFINED | mark::STALE) == mark::STALE;
            let usage = tools.disassembler.usage(fault, context);
            let with_object = |byte| Some((byte, block.object_near(byte)?));
            let copies_structs = usage == Usage::Copied && access.span.len() >= VECTOR;
            let undefined = usage.undefined_value(access.span, is_undefined).and_then(with_object);
            let is_hole =
                |&(byte, object): &(usize, &Object)| is_repeated_hole(arena, block.in_arena(object.span), offset(byte));
            if let Some((byte, object)) = undefined.filter(|it| !(copies_structs && is_hole(it))) {
                let host_has_written = (byte..byte + 8).any(|byte| marks(byte) & mark::STALE != 0);
                let report = || wording::uninitialised(touch(false), object, host_has_written);
                tools.reporter.access(identity(Kind::UninitialisedRead, object.family), report);
            } else if let Some((byte, object)) = usage.stale_byte(access.span, is_stale).and_then(with_object) {
                let write = self.host_writes.get(&Span::page_of(byte).begin).filter(|(span, _)| span.holds(byte));
                let report = || wording::stale_on_device(touch(false), object, write.map(|(_, place)| place.clone()));
                tools.reporter.access(identity(Kind::StaleOnDevice, object.family), report);
            }
        }
        if access.writes {
            arena.remark(stored, |old| old & (mark::POINTER | mark::TRAMPLED));
        }
    }

    /// Pays for a step on the page, or else opens it.
    fn keeps_guard(&mut self, tools: &mut Tools, page: Span, writes: bool, opens_window: bool) -> bool {
        let guard = tools.shield.guard_at(page.begin);
        if guard == Guard::Open || guard == Guard::ReadOnly && !writes {
            return false;
        }
        let is_paid = guard == Guard::Closed
            && self.is_suspect(page)
            && self.accounts(page).into_iter().any(|account| self.budget.spend(account));
        let Some(block) = self.blocks.holding(page.begin) else { return false };
        let stored = block.in_arena(page);
        let is_stale = self.arena.page_marks(stored.begin) & mark::STALE != 0;
        if is_stale && writes && (opens_window || !is_paid) {
            self.arena.remark(stored, unsure_if_stale);
        }
        if is_paid {
            return true;
        }
        let is_untouched = |page: &Span| self.arena.uniform_mark(block.in_arena(*page).begin) == Some(mark::UNDEFINED);
        let ahead = Span::new(page.end, if block.pages.len() > LARGE && is_untouched(&page) { RUN } else { 0 });
        let ahead = ahead.clipped(Span { end: block.pages.end - PAGE, ..block.pages }).pages().take_while(is_untouched);
        let run = ahead.fold(page, Span::hull);
        tools.shield.set(run, if is_stale && !writes { Guard::ReadOnly } else { Guard::Open });
        self.lapsed.extend(run.pages().map(|page| page.begin));
        self.unscanned.extend(run.pages());
        false
    }

    fn kernel(&self) -> Option<Position> {
        self.launches.last()?.at.clone()
    }

    /// Judges an access to an address that is in no block.
    fn miss(&mut self, tools: &mut Tools, context: &Context, access: Access, address: usize) -> Verdict {
        let touch =
            || Touch { actor: "the kernel", writes: access.writes, span: access.span, place: in_kernel(self.kernel()) };
        let page = Span::page_of(address);
        let report = match blocks::device_of(address, self.devices) {
            Some(device) if device != self.number => {
                wording::swapped("the kernel", in_kernel(self.kernel()), Some(self.number), Some(device), None)
            }
            Some(_) => {
                let Some(stray) = self.blocks.explain(address) else {
                    tools.reporter.action(wording::long_gone(touch()));
                    return Verdict::Stop;
                };
                let (kind, subject) = match stray {
                    Stray::Beside(object) => (Kind::OutOfBounds, object.family),
                    Stray::Ended(tomb) => (Kind::UseAfterFree, tomb.object.family),
                };
                tools
                    .reporter
                    .access(Identity { kind, subject, code: context.code() }, || wording::stray(touch(), &stray));
                let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
                // SAFETY: the page replaces nothing.
                self.stray_pages.extend(unsafe { memory::map(page, kind, -1, 0) }.map(|_| page));
                let can_go_on = self.stray_pages.len() <= MOST_STRAY_PAGES && memory::is_mapped(page);
                return if can_go_on { Verdict::Retry } else { Verdict::Stop };
            }
            None if address.abs_diff(context.get(libc::REG_RSP)) < STACK_REACH => return Verdict::NotOurs,
            None if memory::is_readable(address) => return Verdict::NotOurs,
            None => {
                let (value, source) = self.source_of(address);
                wording::unmapped_pointer(touch(), value < PAGE, source, &self.kernel())
            }
        };
        tools.reporter.action(report);
        Verdict::Stop
    }

    /// The pointer, among those that running kernels were given, that is closest to `address`.
    fn source_of<'a>(&'a self, address: usize) -> (usize, Source<'a>) {
        // An index is more often positive than not.
        let distance =
            |value: usize| address.checked_sub(value).unwrap_or_else(|| (value - address).saturating_mul(64));
        let is_null = address < NULL_REACH;
        let fits = |value: usize| if is_null { value == 0 } else { distance(value) < REACH };
        let arguments = self.launches.iter().rev().flat_map(|launch| &launch.pointers);
        let mut found: Vec<_> =
            arguments.filter(|it| fits(it.value)).map(|it| (it.value, Source::Argument(it))).collect();
        let mapped = self.launches.iter().flat_map(|launch| &launch.mappings).filter_map(|&mapping| {
            let block = self.blocks.holding(mapping)?;
            Some((block, block.object_near(mapping).filter(|it| matches!(it.owner, Owner::Mapping(_)))?))
        });
        // A kernel reaches `declare target` variables without a clause. Only a lone pointer is blamed for a null.
        let images = self.blocks.live.values().filter(|block| block.shape == Shape::Image);
        let globals = images.flat_map(|block| block.objects.iter().map(move |object| (block, object)));
        let globals = globals.filter(|(_, object)| !is_null || object.span.len() == size_of::<usize>());
        let member = |(block, holder): (&Block, &'a Object)| {
            let searched = holder.span.clipped(Span::new(holder.span.begin.next_multiple_of(8), SEARCHED));
            let words =
                self.arena.data(block.in_arena(searched)).as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
            let pointers = words.zip(searched.range().step_by(8)).filter(|&(value, _)| fits(value));
            let (value, address) = pointers.min_by_key(|&(value, _)| distance(value))?;
            Some((value, Source::Member { holder, address }))
        };
        let members: Vec<_> = mapped.chain(globals).filter_map(member).collect();
        // Zeroes are everywhere, so a null pointer is blamed on a mapping only if no other could hold it.
        if !is_null || members.len() == 1 {
            found.extend(members);
        }
        let unknown = (if is_null { 0 } else { address }, Source::Unknown);
        found.into_iter().min_by_key(|&(value, _)| distance(value)).unwrap_or(unknown)
    }
}

fn is_suspect(arena: &Arena, block: &Block, page: Span) -> bool {
    arena.page_marks(block.in_arena(page).begin) & (mark::UNDEFINED | mark::STALE) != 0
        || block.slack().any(|slack| slack.overlaps(page))
}

/// Whether `object` looks like an array of structs, each of which has an unwritten part where `offset` lies: padding,
/// or the rest of a union. That is so if the next element or the one before has the same words unwritten.
fn is_repeated_hole(arena: &Arena, object: Span, offset: usize) -> bool {
    let holes = |element: Span| element.range().step_by(4).map(|word| arena.is_poison(Span::new(word, 4)));
    let repeats = |len: usize| {
        let begin = offset - (offset - object.begin) % len;
        let element = Span::new(begin, len);
        let mut neighbours = [begin.wrapping_sub(len), begin + len].into_iter().map(|begin| Span::new(begin, len));
        holes(element).any(|is_hole| !is_hole)
            && neighbours.any(|other| other.len() == len && object.covers(other) && holes(other).eq(holes(element)))
    };
    let sizes = (VECTOR..=LARGEST_STRUCT).step_by(4).filter(|&len| object.len().is_multiple_of(len));
    object.holds(offset) && object.begin.is_multiple_of(4) && sizes.into_iter().any(repeats)
}

/// For bytes that kernels may write unseen.
fn unsure_if_stale(old: u8) -> u8 {
    if old & mark::STALE == 0 { old } else { old & !mark::STALE | mark::UNSURE }
}
