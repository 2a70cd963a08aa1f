//! Turns what a device's checks have found into findings, and finds the pointer that a stray address came from.

use ferry_check_wire::{Kind, Launch, Lifetime, PAGE, Place, Pointer, Position, Ruling, Span};

use super::advice::{self, Subject};
use super::blocks::Stray;
use super::mappings::Mapping;
use super::state::{Host, Tools};
use super::wording::{self, Touch};
use crate::marks::{self, POISON};
use crate::platform::memory;
use crate::protocol::{Alarm, SHARED_SPACE, Trouble};
use crate::reporter::Identity;

/// How far an address may be from the pointer that it came from.
const REACH: usize = 1 << 30;
const NULL_REACH: usize = 4 << 20;
/// How much of each mapping is searched for a pointer.
const SEARCHED: usize = 16 << 20;
/// No table of virtual functions is longer, and no base lies deeper in its object.
const LARGEST_CLASS: usize = 1 << 16;

const NOT_INSTRUMENTED: &str = "a function of a kernel has code that the checker cannot read, and cannot run under it";

/// Where a kernel has got a host address from.
enum Source<'a> {
    Argument(&'a Pointer),
    /// With the pointer's own address on the host.
    Member(&'a Mapping, usize),
}

impl Host {
    pub(super) fn rule(&mut self, tools: &mut Tools, device: usize, alarm: Alarm) -> Ruling {
        let Alarm { process, stack, span, writes, trouble } = alarm;
        let (kernel, code) =
            (self.kernel_using(device, span.begin), stack.iter().fold(0, |all: usize, &it| all.rotate_left(7) ^ it));
        let place = Place::Code { process, stack, directive: kernel.clone() };
        let touch = Touch { actor: "the kernel", writes, span, place };
        let report = match trouble {
            Trouble::Undefined { byte, only_copied } => {
                return self.rule_on_read(tools, device, touch, (byte, only_copied), code);
            }
            Trouble::Stale(byte) => return self.rule_on_read(tools, device, touch, (byte, false), code),
            Trouble::Unchecked => {
                tools.reporter.unchecked(NOT_INSTRUMENTED);
                return Ruling::Stop;
            }
            Trouble::Call => wording::host_function(touch.place, &kernel),
            Trouble::StackOverflow { stack_len } => wording::stack_overflow(touch.place, stack_len, &kernel),
            Trouble::Stray(address) => {
                match self.device_of(address).or(SHARED_SPACE.holds(address).then_some(device)) {
                    Some(owner) if owner != device => wording::swapped(
                        touch.actor,
                        touch.place,
                        Some(device),
                        Some(owner),
                        self.object_near(owner, address),
                    ),
                    Some(_) => match self.memory(device, address).blocks.explain(address) {
                        Some(stray) => {
                            let (kind, subject) = match stray {
                                Stray::Beside(object) => (Kind::OutOfBounds, object.family()),
                                Stray::Ended(freed) => (Kind::UseAfterFree, freed.object.family()),
                            };
                            tools.reporter.access(Identity { kind, subject, code }, || wording::stray(touch, &stray));
                            return Ruling::Reported;
                        }
                        None => wording::not_allocated(touch),
                    },
                    // The pointer was undefined, and reading it has been reported.
                    None if is_from_poison(address) && tools.reporter.has_reported(Kind::UninitialisedRead) => {
                        return Ruling::Stop;
                    }
                    None => match self.source_of(device, address) {
                        Some((value, Source::Member(mapping, byte))) => {
                            let subject = Subject::new(mapping, byte, &touch.place);
                            advice::unmapped_member(touch, &subject, value < PAGE, is_virtual_table(value, address))
                        }
                        Some((value, Source::Argument(it))) => {
                            wording::unmapped_pointer(touch, value < PAGE, Some(it), &kernel)
                        }
                        None => wording::unmapped_pointer(touch, address < NULL_REACH, None, &kernel),
                    },
                }
            }
        };
        tools.reporter.action(report);
        Ruling::Stop
    }

    /// `only_copied` says that the undefined `byte` may be padding.
    fn rule_on_read(
        &mut self,
        tools: &mut Tools,
        device: usize,
        touch: Touch,
        (byte, only_copied): (usize, bool),
        code: usize,
    ) -> Ruling {
        let (blocks, arena) = (&self.memory(device, byte).blocks, self.arena());
        let Some((block, object)) = blocks.holding(byte).zip(blocks.object_near(byte).cloned()) else {
            return Ruling::Excused;
        };
        let stored = block.in_arena(Span::new(byte, 8).clipped(object.span));
        let is_unwritten = |word| arena.is_poison(Span::new(word, 4));
        if only_copied && marks::is_repeated_hole(block.in_arena(object.span), stored.begin, is_unwritten) {
            return Ruling::Excused;
        }
        let identity = |kind| Identity { kind, subject: object.family(), code };
        let Some(mapping) = self.mappings.at(device, byte).map(|mapping| &*mapping) else {
            tools.reporter.access(identity(Kind::UninitialisedRead), || wording::uninitialised(touch, &object));
            return Ruling::Reported;
        };
        let subject = |touch: &Touch| Subject::new(mapping, mapping.on_host(byte), &touch.place);
        let inherited = mapping.inheritance.as_ref().filter(|_| mapping.host_write.is_none());
        let kind = match inherited {
            _ if !marks::is_stale(arena.mark(stored.begin)) => Kind::UninitialisedRead,
            Some(_) => Kind::LostResult,
            None => Kind::StaleOnDevice,
        };
        tools.reporter.access(identity(kind), || {
            let subject = subject(&touch);
            match (kind, inherited) {
                (Kind::UninitialisedRead, _) => {
                    advice::uninitialised(touch, &subject, marks::any(arena.marks(stored), marks::host_has_written))
                }
                (_, Some(earlier)) => advice::lost_result(touch, &subject, earlier),
                (_, None) => advice::stale_on_device(touch, &subject),
            }
        });
        Ruling::Reported
    }

    /// Newest first.
    fn running(&self, device: usize) -> impl Iterator<Item = &Launch> {
        self.launches.iter().rev().filter(move |(owner, _)| *owner == device).map(|(_, launch)| launch)
    }

    /// Of the kernels that are running, the one that was given `address`, or else the newest.
    fn kernel_using(&self, device: usize, address: usize) -> Option<Position> {
        let object = self.object_near(device, address).map(|object| object.span.begin);
        let user = self.running(device).find(|launch| object.is_some_and(|object| launch.mappings.contains(&object)));
        user.or(self.running(device).next())?.at.clone()
    }

    /// The pointer, among those that running kernels were given, that is closest to `address`.
    fn source_of(&self, device: usize, address: usize) -> Option<(usize, Source<'_>)> {
        // An index is more often positive than not.
        let distance =
            |value: usize| address.checked_sub(value).unwrap_or_else(|| (value - address).saturating_mul(64));
        let is_null = address < NULL_REACH;
        let fits = |value: usize| if is_null { value == 0 } else { distance(value) < REACH };
        let arguments = self.running(device).flat_map(|launch| &launch.pointers);
        let mut found: Vec<_> =
            arguments.filter(|it| fits(it.value)).map(|it| (it.value, Source::Argument(it))).collect();
        // A kernel reaches `declare target` variables without a clause, and other mappings through attached pointers.
        // Only a lone pointer among those is blamed for a null.
        let is_given =
            |mapping: &Mapping| self.running(device).any(|launch| launch.mappings.contains(&mapping.address));
        let is_lone = |it: &Mapping| it.lifetime == Lifetime::Global && it.host.len() == size_of::<usize>();
        let mappings = self.mappings.overlapping(Span::EVERYTHING).filter(|it| it.device == device);
        let member = |mapping: &'_ Mapping| {
            let searched = mapping.host.clipped(Span::new(mapping.host.begin.next_multiple_of(8), SEARCHED));
            let words = self.arena().data(mapping.in_arena(searched)).as_chunks().0.iter();
            let pointers = words.map(|&word| usize::from_ne_bytes(word)).zip(searched.range().step_by(8));
            pointers.filter(|&(value, _)| fits(value)).min_by_key(|&(value, _)| distance(value))
        };
        let mut mappings: Vec<_> = mappings.filter(|it| !is_null || is_given(it) || is_lone(it)).collect();
        mappings.sort_by_key(|it| !is_given(it));
        let members =
            mappings.into_iter().filter_map(|it| member(it).map(|(value, byte)| (value, Source::Member(it, byte))));
        let members: Vec<_> = members.collect();
        // Zeroes are everywhere, so a null pointer is blamed on a mapping only if no other could hold it.
        if !is_null || members.len() == 1 {
            found.extend(members);
        }
        found.into_iter().min_by_key(|&(value, _)| distance(value))
    }
}

fn is_from_poison(address: usize) -> bool {
    address.abs_diff(u32::from_le_bytes(POISON) as usize * 0x1_0000_0001) >> 40 == 0
}

/// Whether `pointer` leads to a constant table, behind a base's offset and a type, and `address` is one of its entries.
fn is_virtual_table(pointer: usize, address: usize) -> bool {
    let header = pointer.wrapping_sub(2 * size_of::<usize>());
    let is_constant = |address| memory::is_readable(address) && !memory::is_writable(address);
    // SAFETY: the words are aligned and readable.
    let word = |address| unsafe { *memory::pointer::<usize>(address) };
    pointer.is_multiple_of(8)
        && address.wrapping_sub(pointer) < LARGEST_CLASS
        && [header, pointer].into_iter().all(is_constant)
        && word(header).wrapping_neg() < LARGEST_CLASS
        && memory::is_in_file(word(pointer), "")
}
