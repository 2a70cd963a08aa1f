//! Follows what the host does with data that is mapped, or that has lost a kernel's changes.
//!
//! A watched page starts closed, and is known not to have changed. The first access makes it a *touched* page: it gets
//! a snapshot, and its *stale* bytes are found by comparing it with the devices' copies. A page without any is then
//! opened; on one with some, each access is judged and stepped over while the budget lasts. Around each kernel and
//! copy, touched pages are *flushed*: what differs from the snapshot is marked as stale on the devices, and they close.
//!
//! So the work for a kernel is in proportion to the pages that the host has touched, not to what is mapped.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_check_wire::{Frame, Kind, PAGE, Place, Position, Span};

use super::Host;
use super::bits::Bits;
use super::mappings::Mapping;
use super::variables::Variables;
use crate::arena::mark;
use crate::decode::{Access, Fault};
use crate::engine::Tools;
use crate::guards::{self, Guard};
use crate::platform::context::Context;
use crate::platform::memory;
use crate::platform::unwind::{self, Activation};
use crate::reporter::{Identity, here};
use crate::usage::Usage;
use crate::wording::{self, Touch};

/// How far a sweep through an array is run ahead of.
const AHEAD: usize = 16 * PAGE;

/// Who pays for the steps on a page. The ends of a mapping have accounts of their own.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    family: u64,
    is_first_page: bool,
    is_last_page: bool,
}

fn account(mapping: &Mapping, page: Span) -> Account {
    let Span { begin, end } = mapping.valid;
    Account { family: mapping.family, is_first_page: page.holds(begin), is_last_page: page.end >= end }
}

pub struct TouchedPage {
    snapshot: Box<[u8]>,
    /// Writes that were seen, since the snapshot cannot show those of an equal value.
    written: Bits,
    /// The first of those, and its instruction.
    first_write: Option<(Span, usize)>,
    stale: Bits,
    account: Account,
}

/// A mapping that has ended without copying all changes back.
struct Loss {
    mapping: Mapping,
    ended: Option<Position>,
}

pub struct Lost {
    bytes: Bits,
    /// Oldest first.
    losses: Vec<Arc<Loss>>,
}

fn has_returned(mapping: &Mapping) -> bool {
    mapping.activation.is_some_and(Activation::has_returned)
}

/// Whether the byte was part of a local variable whose call has returned. That call is not known if another thread
/// has mapped the variable, as with `nowait`; but it cannot be one that is too small, or not the program's own.
fn is_dead(tools: &Tools, mapping: &Mapping, byte: usize) -> bool {
    let is_other =
        |frame: Frame| !frame.stack.covers(mapping.valid) || tools.runtime_code.iter().any(|it| it.holds(frame.code));
    mapping.activation.map_or_else(|| unwind::frame_holding(byte).is_some_and(is_other), |it| it.has_ended(byte))
}

/// Whether the byte's place on the stack has gone to another variable, as it does when a block ends.
fn has_left_scope(tools: &Tools, variables: &mut Variables, mapping: &Mapping, byte: usize) -> bool {
    let frame = mapping.activation.and_then(|_| unwind::frame_holding(byte));
    frame.and_then(|frame| variables.local_at(&tools.reporter, frame, byte)).is_some_and(|it| !it.covers(mapping.valid))
}

fn clear_lost(lost: &mut BTreeMap<usize, Lost>, piece: Span, is_written: impl Fn(usize) -> bool) {
    let page = Span::page_of(piece.begin).begin;
    if let Some(entry) = lost.get_mut(&page) {
        entry.bytes.clear(piece.range().filter(|&byte| is_written(byte)));
        if entry.bytes.is_empty() {
            lost.remove(&page);
        }
    }
}

impl Host {
    fn can_guard(&self, page: Span) -> bool {
        self.diverts_system_calls && !self.exempt_pages.contains(&page.begin)
    }

    /// Whether `byte` is part of a pointer that the program has attached itself: one that leads to device memory in the
    /// device's copy, and not in the host's. The two are meant to differ.
    fn is_attached_by_hand(&self, mapping: &Mapping, byte: usize) -> bool {
        let word = Span::new(byte & !7, 8).clipped(mapping.valid);
        let leads_to_device = |bytes: &[u8]| {
            bytes.try_into().is_ok_and(|it| self.memories[mapping.device].has_handed_out(usize::from_ne_bytes(it)))
        };
        // SAFETY: watched bytes are mapped.
        leads_to_device(self.store.arena.data(mapping.in_arena(word)))
            && !leads_to_device(unsafe { memory::bytes(word) })
    }

    /// The stale bytes of a watched part of one page.
    fn stale_bytes(&self, mapping: &Mapping, piece: Span) -> impl Iterator<Item = usize> {
        mapping.changed_by_kernels(&self.store.arena, piece).filter(|&byte| !self.is_attached_by_hand(mapping, byte))
    }

    /// Guards the pages of `span` that need it, and opens the others. Touched ones must have been flushed.
    pub(super) fn update_guards(&mut self, tools: &mut Tools, span: Span) {
        let pages = span.whole_pages();
        let mapped = self.mappings.watched(pages).map(|(_, part)| part.whole_pages());
        let mut needed: Vec<_> =
            mapped.chain(self.lost.range(pages.range()).map(|(&page, _)| Span::page_of(page))).collect();
        needed.sort_unstable();
        self.touched.extract_if(pages.range(), |_, _| true).for_each(drop);
        let (mut guards, mut next) = (Vec::new(), pages.begin);
        for run in needed {
            guards.push((Span { begin: next, end: run.begin.max(next) }, Guard::Open));
            let run = run.clipped(Span { begin: next, ..pages });
            next = run.end;
            if self.diverts_system_calls && self.exempt_pages.range(run.range()).next().is_none() {
                guards.push((run, Guard::Closed));
                continue;
            }
            for page in run.pages() {
                guards.push((page, if self.can_guard(page) { Guard::Closed } else { Guard::Open }));
                if !self.can_guard(page) {
                    self.touch(tools, page);
                }
            }
        }
        guards.push((Span { begin: next, ..pages }, Guard::Open));
        tools.guards.set_each(guards.into_iter().filter(|(run, _)| !run.is_empty()));
    }

    /// Notes what the host has changed on the pages of `span`. A page that cannot be guarded stays touched.
    pub(super) fn flush(&mut self, tools: &mut Tools, span: Span) {
        let pages: Vec<_> =
            self.touched.range(span.whole_pages().range()).map(|(&page, _)| Span::page_of(page)).collect();
        let is_needed =
            |&page: &Span| self.lost.contains_key(&page.begin) || self.mappings.watched(page).next().is_some();
        // Closing comes first, so that no other thread's write falls between the comparison and the guard.
        let closing = pages.iter().copied().filter(|&page| self.can_guard(page)).filter(is_needed);
        tools.guards.set_each(closing.map(|page| (page, Guard::Closed)));
        for page in pages {
            let Some(touched) = self.touched.remove(&page.begin) else { continue };
            tools.guards.through(page, || self.record_changes(page, &touched));
            if !self.can_guard(page) && self.mappings.watched(page).next().is_some() {
                self.touch(tools, page);
            }
        }
    }

    fn record_changes(&mut self, page: Span, touched: &TouchedPage) {
        // SAFETY: a page is forgotten before it is unmapped.
        let (now, before) = (unsafe { memory::bytes(page) }, &touched.snapshot);
        let has_written =
            |byte: usize| now[byte - page.begin] != before[byte - page.begin] || touched.written.has(byte);
        for (mapping, part) in self.mappings.watched(page) {
            if now[part.offsets_from(page.begin)] == before[part.offsets_from(page.begin)]
                && !touched.written.has_any(part)
            {
                continue;
            }
            let has_pointers = part.range().step_by(8).any(|byte| self.is_attached_by_hand(mapping, byte));
            let outdates = |byte| has_written(byte) && !(has_pointers && self.is_attached_by_hand(mapping, byte));
            if mapping.outdate(&self.store.arena, part, outdates) {
                self.memories[mapping.device].review(mapping.on_device(part));
                if let Some((span, code)) = touched.first_write.filter(|(span, _)| span.overlaps(part)) {
                    let place = Place::Code { process: std::process::id(), stack: vec![code], directive: None };
                    self.memories[mapping.device].note_write(mapping.on_device(span.clipped(part)), place);
                }
            }
        }
        clear_lost(&mut self.lost, page, has_written);
    }

    fn touch(&mut self, tools: &mut Tools, page: Span) {
        if self.touched.contains_key(&page.begin) {
            return;
        }
        let losses = self.lost.get(&page.begin).map(|lost| lost.losses.clone()).unwrap_or_default();
        for loss in losses.iter().filter(|loss| has_returned(&loss.mapping)) {
            let is_last =
                |byte| losses.iter().rfind(|it| it.mapping.valid.holds(byte)).is_some_and(|it| Arc::ptr_eq(it, loss));
            clear_lost(&mut self.lost, loss.mapping.valid.clipped(page), is_last);
        }
        let lost = self.lost.get(&page.begin);
        let payer =
            lost.and_then(|lost| lost.losses.last()).map_or(Account::default(), |loss| account(&loss.mapping, page));
        let touched = tools.guards.through(page, || {
            // SAFETY: the page is watched, and so mapped.
            let snapshot = unsafe { memory::bytes(page) }.into();
            let mut touched = TouchedPage {
                snapshot,
                written: Bits::NONE,
                first_write: None,
                stale: lost.map_or(Bits::NONE, |it| it.bytes),
                account: payer,
            };
            for (mapping, part) in self.mappings.watched(page) {
                touched
                    .stale
                    .set(self.stale_bytes(mapping, part).inspect(|_| touched.account = account(mapping, page)));
            }
            touched
        });
        self.touched.insert(page.begin, touched);
    }

    /// Remembers what a mapping, which has been flushed and has just ended, did not copy back.
    pub(super) fn record_loss(&mut self, tools: &mut Tools, mut mapping: Mapping, ended: Option<Position>) {
        let changes = |piece: Span| {
            let mut bytes = Bits::NONE;
            bytes.set(self.stale_bytes(&mapping, piece));
            (!bytes.is_empty()).then_some((piece, bytes))
        };
        let pieces: Vec<_> =
            tools.guards.through(mapping.valid, || mapping.valid.pieces().filter_map(changes).collect());
        if pieces.is_empty() || has_returned(&mapping) {
            return;
        }
        let own_frame = || unwind::frame_holding(mapping.valid.begin).as_ref().map(Activation::of);
        mapping.activation = mapping.activation.or_else(own_frame);
        let loss = Arc::new(Loss { mapping, ended });
        for (piece, bytes) in pieces {
            let page = Span::page_of(piece.begin);
            let lost = self.lost.entry(page.begin).or_insert(Lost { bytes: Bits::NONE, losses: Vec::new() });
            // What an older loss has left here is replaced.
            lost.bytes.clear(piece.range());
            lost.losses.retain(|old| lost.bytes.has_any(old.mapping.valid.clipped(page)));
            lost.bytes.set(piece.range().filter(|&byte| bytes.has(byte)));
            lost.losses.push(Arc::clone(&loss));
        }
    }

    /// The bytes have new values, or are no longer the program's.
    pub(super) fn forget_losses(&mut self, span: Span) {
        self.lost.extract_if(span.whole_pages().range(), |&page, _| span.covers(Span::page_of(page))).for_each(drop);
        let ends: Vec<_> = self.lost.range(span.whole_pages().range()).map(|(&page, _)| Span::page_of(page)).collect();
        ends.into_iter().for_each(|page| clear_lost(&mut self.lost, page.clipped(span), |_| true));
    }

    /// Judges a faulting instruction, and says whether it must be stepped over.
    pub(super) fn judge_instruction(&mut self, tools: &mut Tools, fault: &Fault, context: &Context) -> bool {
        fault.accesses.iter().for_each(|access| self.judge(tools, *access, Some(fault), context));
        let mut is_guarded = false;
        for (page, _) in fault.pages() {
            let Some(touched) =
                self.touched.get(&page.begin).filter(|_| tools.guards.guard_at(page.begin) != Guard::Open)
            else {
                continue;
            };
            if self.budget.spend(touched.account) {
                is_guarded = true;
            } else {
                self.stop_stepping(tools, page);
            }
        }
        is_guarded
    }

    /// Judges one access, of an instruction or else of a system call, and opens the pages that have no stale bytes.
    pub(super) fn judge(&mut self, tools: &mut Tools, access: Access, fault: Option<&Fault>, context: &Context) {
        let (mut clean, code) = (Vec::new(), context.code());
        for page in tools.guards.guarded(access.span).into_iter().rev().flat_map(Span::pages) {
            let is_sweep =
                !self.touched.contains_key(&page.begin) && self.touched.contains_key(&page.begin.wrapping_sub(PAGE));
            self.touch(tools, page);
            let piece = access.span.clipped(page);
            if access.reads && self.touched[&page.begin].stale.has_any(piece) {
                let usage = fault.map_or(Usage::Computed, |fault| tools.disassembler.usage(fault, context));
                self.report_stale_read(tools, access, piece, usage, code);
            }
            let touched = self.touched.get_mut(&page.begin).expect("the page has been touched");
            if access.writes {
                touched.written.set(piece.range());
                touched.first_write.get_or_insert((piece, code));
                touched.stale.clear(piece.range());
                if guards::windows_leak() && !touched.stale.is_empty() {
                    self.stop_stepping(tools, page);
                }
            }
            let ahead = Span::new(page.end, if is_sweep && fault.is_some() { AHEAD } else { 0 });
            for page in [page].into_iter().chain(tools.guards.guarded(ahead).into_iter().rev().flat_map(Span::pages)) {
                self.touch(tools, page);
                if !self.touched[&page.begin].stale.is_empty() {
                    break;
                }
                clean.push((page, Guard::Open));
            }
        }
        tools.guards.set_each(clean);
    }

    fn report_stale_read(&mut self, tools: &mut Tools, access: Access, piece: Span, usage: Usage, code: usize) {
        let page = Span::page_of(piece.begin);
        let touched = &self.touched[&page.begin];
        // SAFETY: the page is watched, and so mapped.
        let is_unchanged = |byte: usize| unsafe { *memory::pointer::<u8>(byte) } == touched.snapshot[byte - page.begin];
        // An unseen write, such as that of a system call, has also covered the bytes of equal value around it.
        let is_intact =
            |byte: usize| Span::new(byte & !7, 8).range().all(|it| touched.written.has(it) || is_unchanged(it));
        let is_stale = |byte| piece.holds(byte) && touched.stale.has(byte) && is_intact(byte);
        let Some(byte) = usage.stale_byte(access.span, is_stale) else { return };
        let mut mapped = self.mappings.watched(Span::new(byte, 1));
        let mapped = mapped.find(|(mapping, part)| self.stale_bytes(mapping, *part).next().is_some());
        let loss =
            self.lost.get(&page.begin).and_then(|lost| lost.losses.iter().rfind(|it| it.mapping.valid.holds(byte)));
        let culprit =
            mapped.map(|(mapping, _)| (mapping, None)).or(loss.map(|loss| (&loss.mapping, Some(&loss.ended))));
        let Some((mapping, ended)) = culprit else { return };
        if is_dead(tools, mapping, byte) || ended.is_some() && has_left_scope(tools, &mut self.variables, mapping, byte)
        {
            let dead = mapping.valid.clipped(page);
            return self.touched.get_mut(&page.begin).expect("the page has been touched").stale.clear(dead.range());
        }
        tools.reporter.access(Identity { kind: Kind::StaleOnHost, subject: mapping.family, code }, || {
            let touch = Touch { actor: "the host", writes: false, span: access.span, place: here() };
            let offset = access.span.begin.saturating_sub(mapping.host.begin);
            wording::stale_on_host(touch, offset, &mapping.site, &mapping.last_kernel, ended)
        });
    }

    /// Opens a page for all its stale bytes. The host may now overwrite them unseen, so no read of them is reported.
    pub(super) fn stop_stepping(&mut self, tools: &mut Tools, page: Span) {
        self.touch(tools, page);
        let stale = std::mem::replace(
            &mut self.touched.get_mut(&page.begin).expect("the page has been touched").stale,
            Bits::NONE,
        );
        for (mapping, part) in self.mappings.watched(page).filter(|(_, part)| stale.has_any(*part)) {
            let stored = mapping.in_arena(part);
            let is_stale = |offset| stale.has(offset - stored.begin + part.begin);
            self.store
                .arena
                .update_each_mark(stored, |offset, old| if old == 0 && is_stale(offset) { mark::UNSURE } else { old });
        }
        self.lost.remove(&page.begin);
        tools.guards.set(page, Guard::Open);
    }
}
