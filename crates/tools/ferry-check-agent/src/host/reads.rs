//! Judges the host's accesses: to guarded pages, and to the addresses of devices.

use ferry_check_wire::{Frame, Kind, Message, PAGE, Span};

use super::advice::{self, Subject};
use super::guards::{self, Guard};
use super::losses::{Cause, Lost};
use super::mappings::Mapping;
use super::state::{Host, Tools};
use super::wording::{self, Touch};
use crate::marks::{self, POISON, VECTOR};
use crate::platform::context::Context;
use crate::platform::thread::Thread;
use crate::platform::{memory, unwind};
use crate::reporter::{self, Identity, here};
use crate::x86::decode::{Access, Fault};
use crate::x86::usage::Usage;

/// How far a sweep through an array is run ahead of.
const AHEAD: usize = 64 * PAGE;
/// Parts of the names of libraries that may be given device addresses, since their GPU-aware builds take them.
const TRANSPORTS: [&str; 7] = ["/libmpi", "/libopen-pal", "/mca_", "/libucp", "/libuct", "/libfabric", "/libpsm"];

pub enum Verdict {
    /// The fault will not happen again.
    Retry,
    /// The instruction is to be let through the guard.
    Step(Fault),
    NotOurs,
}

/// Whether the byte was part of a local variable whose call has returned. That call is not known if another thread
/// has mapped the variable, as with `nowait`; but it cannot be one that is too small, or not the program's own.
fn is_dead(tools: &Tools, mapping: &Mapping, byte: usize) -> bool {
    let is_other =
        |frame: Frame| !frame.stack.covers(mapping.valid) || tools.runtime_code.iter().any(|it| it.holds(frame.code));
    mapping.activation.map_or_else(|| unwind::frame_holding(byte).is_some_and(is_other), |it| it.has_ended(byte))
}

fn is_in_transport() -> bool {
    unwind::call_stack().into_iter().any(|code| TRANSPORTS.iter().any(|name| memory::is_in_file(code, name)))
}

impl Host {
    pub fn fault(&mut self, tools: &mut Tools, context: &mut Context, address: usize) -> Verdict {
        if address == context.code() {
            return Verdict::NotOurs;
        }
        if tools.guards.guard_at(address) != Guard::Open {
            let fault = tools.disassembler.fault(context, address);
            let is_guarded = self.judge_instruction(tools, &fault, context);
            return if is_guarded { Verdict::Step(fault) } else { Verdict::Retry };
        }
        self.use_device_address(tools, address, "the host");
        // Another thread may have opened the page since the fault.
        if memory::is_writable(address) { Verdict::Retry } else { Verdict::NotOurs }
    }

    /// If `address` is a device's, lets the host use its block from now on. That is a defect, except in MPI and for
    /// the descriptor that Flang reads under `use_device_addr`.
    pub fn use_device_address(&mut self, tools: &mut Tools, address: usize, actor: &str) {
        let (Some(owner), arena) = (self.device_of(address), self.arena()) else { return };
        let block = self.memories[owner].show_on_host(arena, address);
        if block.is_some_and(|block| block.is_on_host) {
            return;
        }
        let is_descriptor = |it: &mut Mapping| it.site().fortran && arena.mark(it.offset) == marks::POINTER;
        let is_allowed = self.mappings.at(owner, address).is_some_and(is_descriptor) || is_in_transport();
        let stray = self.memories[owner].blocks.explain(address).filter(|_| block.is_none());
        match stray.filter(|_| is_allowed) {
            Some(stray) => {
                let touch = Touch { actor: "the transport", writes: false, span: Span::new(address, 1), place: here() };
                tools.reporter.action(wording::stray(touch, &stray));
            }
            None if is_allowed => {}
            None => tools.reporter.action(wording::swapped(
                actor,
                here(),
                None,
                Some(owner),
                self.object_near(owner, address),
            )),
        }
    }

    pub fn system_call(&mut self, tools: &mut Tools, access: Access, context: &Context) {
        self.judge(tools, access, None, context);
    }

    /// Judges a faulting instruction, and says whether it must be stepped over.
    fn judge_instruction(&mut self, tools: &mut Tools, fault: &Fault, context: &Context) -> bool {
        fault.accesses.iter().for_each(|access| self.judge(tools, *access, Some(fault), context));
        let mut is_guarded = false;
        for (page, _) in fault.pages() {
            let Some(touched) =
                self.touched.get_mut(&page.begin).filter(|_| tools.guards.guard_at(page.begin) != Guard::Open)
            else {
                continue;
            };
            let is_paid = match touched.stale.is_empty() {
                true => self.samples.spend(touched.account.family),
                false => self.steps.spend(touched.account),
            };
            touched.samples = touched.samples.saturating_sub(1);
            is_guarded |= is_paid;
            if !is_paid {
                self.stop_stepping(tools, page);
            }
        }
        is_guarded
    }

    /// Judges one access, of an instruction or else of a system call, and opens the pages that have no stale bytes.
    fn judge(&mut self, tools: &mut Tools, access: Access, fault: Option<&Fault>, context: &Context) {
        let (mut clean, code) = (Vec::new(), context.code());
        for page in tools.guards.guarded(access.span).into_iter().rev().flat_map(Span::pages) {
            let is_sweep = fault.is_some()
                && !self.touched.contains_key(&page.begin)
                && self.touched.contains_key(&page.begin.wrapping_sub(PAGE));
            let piece = access.span.clipped(page);
            if self.touch(tools, page).stale.has_any(piece) && access.reads {
                let usage = fault.map_or(Usage::Copied, |fault| tools.disassembler.usage(fault, context));
                self.judge_read(tools, access.span, piece, usage, code);
            }
            if access.writes {
                self.note_write(tools, piece, code);
            }
            let touched = self.touch(tools, page);
            if touched.stale.is_empty() && (touched.samples == 0 || is_sweep || fault.is_none()) {
                clean.push((page, Guard::Open));
                let ahead = tools.guards.guarded(Span::new(page.end, if is_sweep { AHEAD } else { 0 }));
                let ahead = ahead.into_iter().rev().flat_map(Span::pages).zip(Span::new(page.end, AHEAD).pages());
                let within = self.mappings.watched(piece).next().map_or(page, |(mapping, _)| mapping.valid);
                for (page, _) in ahead.take_while(|&(page, next)| page == next && within.covers(page)) {
                    if !self.touch(tools, page).stale.is_empty() {
                        break;
                    }
                    clean.push((page, Guard::Open));
                }
            }
        }
        tools.guards.set_each(clean);
    }

    fn note_write(&mut self, tools: &mut Tools, piece: Span, code: usize) {
        let is_in_library = tools.runtime_code.iter().any(|span| span.holds(code));
        let mut is_mapped = false;
        self.mappings.each_mut(piece, |mapping| {
            (is_mapped, mapping.upload) = (true, None);
            if mapping.host_write.as_ref().is_none_or(|(last, _)| *last != code) {
                mapping.host_write =
                    Some((code, if is_in_library { here() } else { reporter::in_program(vec![code]) }));
            }
        });
        let touched = self.touch(tools, Span::page_of(piece.begin));
        touched.written.set(piece, true);
        touched.stale.set(piece, false);
        if is_mapped {
            touched.samples = 0;
        }
        if guards::windows_leak() {
            self.stop_stepping_if_stale(tools, piece.begin);
        }
    }

    /// `piece` is the part of `span` that lies on a page with stale bytes.
    fn judge_read(&mut self, tools: &mut Tools, span: Span, piece: Span, usage: Usage, code: usize) {
        let (page, arena) = (Span::page_of(piece.begin), self.arena());
        let touched = &self.touched[&page.begin];
        // SAFETY: the page is watched, and so mapped.
        let now = unsafe { memory::bytes(page) };
        let is_unchanged = |byte: usize| now[byte - page.begin] == touched.snapshot[byte - page.begin];
        // An unseen write, such as that of a system call, has also covered the bytes of equal value around it.
        let is_intact =
            |byte: usize| Span::new(byte & !7, 8).range().all(|it| touched.written.has(it) || is_unchanged(it));
        let is_stale = |byte| piece.holds(byte) && touched.stale.has(byte) && is_intact(byte);
        let lost_at = |byte| self.losses.on(page).iter().find(|lost| lost.bytes.has(byte));
        let is_unwritten = |byte| lost_at(byte).is_some_and(|lost| matches!(lost.loss.cause, Cause::Unwritten));
        let is_padding = |&byte: &usize| {
            // SAFETY: the word is part of the mapping's bytes, which the program has not freed.
            let is_poison = |word| unsafe { memory::bytes(Span::new(word, 4)) } == POISON;
            let is_hole = |lost: &Lost| marks::is_repeated_hole(lost.loss.mapping.valid, byte, is_poison);
            usage == Usage::Copied && span.len() >= VECTOR && lost_at(byte).is_some_and(is_hole)
        };
        let undefined = || {
            let near = span.clipped(Span::new(page.begin.saturating_sub(PAGE), 3 * PAGE));
            usage.undefined_value(near, |byte| is_stale(byte) && is_unwritten(byte)).filter(|byte| !is_padding(byte))
        };
        let near = if span.len() > PAGE { piece } else { span };
        let Some(byte) = usage.stale_byte(near, |byte| is_stale(byte) && !is_unwritten(byte)).or_else(undefined) else {
            return;
        };
        let mapped = self
            .mappings
            .watched(Span::new(byte, 1))
            .find(|(mapping, part)| !mapping.changed_by_kernels(arena, *part).is_empty());
        let lost = lost_at(byte).filter(|_| mapped.is_none());
        let Some(mapping) = mapped.map(|(mapping, _)| mapping).or(lost.map(|lost| &lost.loss.mapping)) else { return };

        // Its place on the stack goes to another variable when a block ends.
        let frame = mapping.activation.filter(|_| lost.is_some()).and_then(|_| unwind::frame_holding(byte));
        let local = frame.and_then(|frame| self.variables.local_at(frame, byte));
        let mut is_over = is_dead(tools, mapping, byte) || local.is_some_and(|local| !local.covers(mapping.valid));
        let kind = match lost.map(|lost| &lost.loss.cause) {
            Some(Cause::Unwritten) => {
                // A message is often longer than what was packed into it.
                is_over |= is_in_transport();
                Kind::UninitialisedRead
            }
            Some(&Cause::Pending { thread }) => {
                let polls = || reporter::ask(&Message::IsPolling(here())).unwrap_or(false);
                // Another thread may have waited in a way of its own.
                is_over |= thread != Thread::current().id() || *self.polls.entry(code).or_insert_with(polls);
                if is_over {
                    self.unawaited.remove(&thread);
                }
                Kind::MissingWait
            }
            _ => Kind::StaleOnHost,
        };
        if is_over {
            let over = mapping.valid.clipped(page);
            self.losses.clear_all(over);
            return self.touch(tools, page).stale.set(over, false);
        }
        // One instruction may read the same data for two reasons, and each has its own remedy.
        let cause = lost.map_or(mapping.download.as_ref().map(|it| &it.site), |lost| lost.loss.by.as_ref());
        let subject = reporter::fingerprint(&(mapping.family, lost.is_some(), cause));
        tools.reporter.access(Identity { kind, subject, code }, || {
            let touch = Touch { actor: "the host", writes: false, span, place: here() };
            let subject = Subject::new(mapping, byte, &touch.place);
            match lost {
                Some(lost) => advice::lost_on_host(touch, &subject, lost),
                None => advice::stale_on_host(touch, &subject, mapping.writer(arena, byte)),
            }
        });
    }
}
