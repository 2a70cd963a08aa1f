//! Judges a kernel's access to a guarded page, and lets it through.

use ferry_check_wire::{Kind, Place, Span};

use super::Device;
use crate::arena::{Arena, mark};
use crate::blocks::Object;
use crate::decode::{Access, Fault};
use crate::engine::{Tools, Verdict};
use crate::guards::Guard;
use crate::platform::context::Context;
use crate::platform::{keys, memory};
use crate::reporter::{Identity, in_kernel};
use crate::usage::{Usage, VECTOR};
use crate::wording::{self, Touch};

/// The largest struct whose unwritten parts are recognised.
const LARGEST_STRUCT: usize = 256;

impl Device {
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
            return self.judge_stray(tools, context, *decoded.unwrap_or(&unknown), address);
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
                arena.update_marks(block.in_arena(slack), |_| mark::OVERRUN);
            }
        }
        if arena.page_marks(stored.begin) & !mark::POINTER == 0 || tools.guards.guard_at(piece.begin) == Guard::Open {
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
            arena.update_marks(stored, |old| old & (mark::POINTER | mark::OVERRUN));
        }
    }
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
