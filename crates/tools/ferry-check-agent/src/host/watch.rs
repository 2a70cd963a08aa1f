//! Keeps the host's pages guarded while they hold mapped or lost bytes, and finds what the host has changed.
//!
//! A watched page starts closed, and is known not to have changed. The first access makes it a *touched* page: it gets
//! a snapshot, and its *stale* bytes are found by comparing it with the devices' copies. A page without any is then
//! opened; on one with some, each access is judged and stepped over while the budget lasts. Around each kernel and
//! copy, touched pages are *flushed*: what differs from the snapshot is marked as stale on the devices, and they close.
//!
//! So the work for a kernel is in proportion to the pages that the host has touched, not to what is mapped.

use std::sync::Arc;

use ferry_check_wire::{Site, Span};

use super::bits::Bits;
use super::guards::Guard;
use super::losses::{Cause, Loss, Lost};
use super::mappings::Mapping;
use super::state::{Account, Host, Tools, TouchedPage};
use crate::marks;
use crate::platform::memory;
use crate::platform::unwind::{self, Activation};

/// How many accesses to a page are looked at for one that writes.
const SAMPLES: usize = 12;

/// Data that cannot be written cannot become stale.
pub fn can_watch(tools: &Tools, span: Span) -> bool {
    let is_ours = |address| tools.guards.guard_at(address) != Guard::Open || memory::is_writable(address);
    !span.is_empty() && is_ours(span.begin) && is_ours(span.end - 1)
}

impl Host {
    fn can_guard(&self, page: Span) -> bool {
        self.diverts_system_calls && !self.exempt_pages.contains(&page.begin)
    }

    pub fn exempt_from_guards(&mut self, tools: &mut Tools, exempt: Span) {
        self.flush(tools, exempt);
        self.exempt_pages.extend(exempt.pages().map(|page| page.begin));
        self.update_guards(tools, exempt);
    }

    /// Guards the pages of `span` that need it, and opens the others. Touched ones must have been flushed.
    pub(super) fn update_guards(&mut self, tools: &mut Tools, span: Span) {
        let pages = span.whole_pages();
        let mapped = self.mappings.watched(pages).map(|(_, part)| part.whole_pages());
        let mut needed: Vec<_> = mapped.chain(self.losses.pages(pages)).collect();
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
        let is_needed = |&page: &Span| !self.losses.on(page).is_empty() || self.mappings.watched(page).next().is_some();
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
        let (now, mut written) = (unsafe { memory::bytes(page) }, touched.written);
        if *now != *touched.snapshot {
            written.add(&Bits::of(page, now.iter().zip(&touched.snapshot).map(|(now, before)| now != before)));
        } else if written.is_empty() {
            return;
        }
        for (mapping, part) in self.mappings.watched(page).filter(|(_, part)| written.has_any(*part)) {
            mapping.outdate(self.arena(), part, written);
        }
        // A write that was not seen has also covered the bytes of equal value around it.
        let flags = written.flags();
        let unseen = |word: Span| flags[word.offsets_from(page.begin)] != [0; 8] && !touched.written.has_any(word);
        for word in page.range().step_by(8).take_while(|_| !self.losses.on(page).is_empty()).map(|at| Span::new(at, 8))
        {
            if unseen(word) {
                written.set(word, true);
            }
        }
        self.losses.clear(page, &written);
    }

    pub(super) fn touch(&mut self, tools: &mut Tools, page: Span) -> &mut TouchedPage {
        if !self.touched.contains_key(&page.begin) {
            self.losses.retain(page, |lost| !lost.loss.mapping.has_returned());
            self.accept_downloads(page);
            let touched = tools.guards.through(page, || self.snapshot(page));
            self.touched.insert(page.begin, touched);
        }
        self.touched.get_mut(&page.begin).expect("the page has been touched")
    }

    fn snapshot(&self, page: Span) -> TouchedPage {
        // SAFETY: the page is watched, and so mapped.
        let snapshot = unsafe { memory::bytes(page) }.into();
        let (mut stale, mut account, mut samples) = (Bits::NONE, Account::default(), 0);
        for lost in self.losses.on(page) {
            stale.add(&lost.bytes);
            account = Account::of(&lost.loss.mapping, page);
        }
        for (mapping, part) in self.mappings.watched(page) {
            let changed = mapping.changed_by_kernels(self.arena(), part);
            if stale.is_empty() || !changed.is_empty() {
                account = Account::of(mapping, page);
            }
            stale.add(&changed);
            samples = SAMPLES;
        }
        TouchedPage { snapshot, written: Bits::NONE, stale, account, samples }
    }

    /// The host uses what a download has brought, so it has meant to lose its own changes.
    fn accept_downloads(&mut self, page: Span) {
        let arena = self.arena();
        self.mappings.each_mut(page, |mapping| {
            if let Some(download) = mapping.discarding.take() {
                let synced = |old| match old {
                    _ if marks::is_stale(old) => marks::SYNCED,
                    _ if marks::is_undefined(old) => marks::UNDEFINED,
                    _ => old,
                };
                arena.update_marks(mapping.in_arena(download.host), synced);
            }
        });
    }

    /// Guards the bytes that `lost_in` finds in each piece of `span`, which is a part of `mapping`.
    pub(super) fn record_loss(
        &mut self,
        tools: &mut Tools,
        (mapping, span): (&Mapping, Span),
        (cause, by): (Cause, Option<&Site>),
        lost_in: impl Fn(Span) -> Bits,
    ) {
        let pieces =
            || span.pieces().map(|piece| (piece, lost_in(piece))).filter(|(_, bytes)| !bytes.is_empty()).collect();
        let pieces: Vec<_> = tools.guards.through(span, pieces);
        if pieces.is_empty() || mapping.has_returned() {
            return;
        }
        let own_frame = || unwind::frame_holding(span.begin).as_ref().map(Activation::of);
        let mapping = Mapping { activation: mapping.activation.or_else(own_frame), ..mapping.clone() };
        let has_writer = matches!(cause, Cause::NotCopiedBack | Cause::Overwritten);
        let loss = Arc::new(Loss { cause, mapping, by: by.cloned() });
        self.flush(tools, span);
        for (piece, bytes) in pieces {
            let page = Span::page_of(piece.begin);
            let first = bytes.first().filter(|_| has_writer);
            let writer = first.and_then(|first| loss.mapping.writer(self.arena(), page.begin + first));
            self.losses.add(page, Lost { bytes, loss: Arc::clone(&loss), writer });
        }
        self.update_guards(tools, span);
    }

    /// Ends the losses in `span` that are over.
    pub(super) fn forget_losses(&mut self, tools: &mut Tools, span: Span, is_over: impl Fn(&Loss) -> bool) {
        if self.losses.pages(span).next().is_some() {
            self.flush(tools, span);
            self.losses.forget(span, is_over);
            self.update_guards(tools, span);
        }
    }

    /// Opens a page for all its stale bytes. The host may now overwrite them unseen, so no read of them is reported.
    pub(super) fn stop_stepping(&mut self, tools: &mut Tools, page: Span) {
        let flags = std::mem::replace(&mut self.touch(tools, page).stale, Bits::NONE).flags();
        for (mapping, part) in self.mappings.watched(page) {
            let marks = self.arena().marks(mapping.in_arena(part)).iter_mut();
            for (mark, &flag) in marks.zip(&flags[part.offsets_from(page.begin)]) {
                *mark = if (flag != 0) & (*mark & marks::INVALID == 0) { marks::UNSURE } else { *mark };
            }
        }
        self.losses.retain(page, |_| false);
        tools.guards.set(page, Guard::Open);
    }

    /// For a word that the kernel waits on.
    pub fn stop_stepping_at(&mut self, tools: &mut Tools, address: usize) {
        if tools.guards.guard_at(address) != Guard::Open {
            self.stop_stepping(tools, Span::page_of(address));
        }
    }

    /// For when a window could hide other threads' writes. They matter only if stale data is being written at all.
    pub fn stop_stepping_if_stale(&mut self, tools: &mut Tools, address: usize) {
        let (page, byte) = (Span::page_of(address), Span::new(address, 1));
        if tools.guards.guard_at(address) == Guard::Open {
            return;
        }
        let stale = self.touch(tools, page).stale;
        let lost = self.losses.on(page).iter().map(|lost| &lost.loss.mapping);
        let mut mappings = self.mappings.watched(byte).map(|(mapping, _)| mapping).chain(lost);
        let is_stale = mappings.any(|it| it.valid.holds(address) && stale.has_any(it.valid.clipped(page)));
        drop(mappings);
        if is_stale {
            self.stop_stepping(tools, page);
        }
    }
}
