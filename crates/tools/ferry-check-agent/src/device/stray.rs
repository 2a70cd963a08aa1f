//! Judges a kernel's access to an address that is in no block, and finds the pointer that it came from.

use ferry_check_wire::{Kind, PAGE, Span};

use super::Device;
use crate::blocks::{self, Block, Object, Owner, Shape, Stray};
use crate::decode::Access;
use crate::engine::{Tools, Verdict};
use crate::platform::context::Context;
use crate::platform::memory;
use crate::reporter::{Identity, in_kernel};
use crate::wording::{self, Source, Touch};

/// How many pages a kernel may stray into before the program is stopped.
const MOST_STRAY_PAGES: usize = 4096;
/// How far an address may be from the pointer that it came from, and from the stack that it has overflowed.
const REACH: usize = 1 << 30;
const STACK_REACH: usize = 1 << 20;
const NULL_REACH: usize = 4 << 20;
/// How much of each mapping is searched for a pointer.
const SEARCHED: usize = 16 << 20;

impl Device {
    pub(super) fn judge_stray(
        &mut self,
        tools: &mut Tools,
        context: &Context,
        access: Access,
        address: usize,
    ) -> Verdict {
        let touch =
            || Touch { actor: "the kernel", writes: access.writes, span: access.span, place: in_kernel(self.kernel()) };
        let page = Span::page_of(address);
        let report = match blocks::device_of(address, self.devices) {
            Some(device) if device != self.number => {
                wording::swapped("the kernel", in_kernel(self.kernel()), Some(self.number), Some(device), None)
            }
            Some(_) => {
                let Some(stray) = self.blocks.explain(address) else {
                    tools.reporter.action(wording::not_allocated(touch()));
                    return Verdict::Stop;
                };
                let (kind, subject) = match stray {
                    Stray::Beside(object) => (Kind::OutOfBounds, object.family),
                    Stray::Ended(freed) => (Kind::UseAfterFree, freed.object.family),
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
