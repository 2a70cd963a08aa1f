//! Finds the mapping of each item, and the pointers that must be attached.

#![forbid(unsafe_code)]

use std::cmp::Reverse;

use ferry_abi::{HostAddr, HostRange, Item, MapType, Role};

use super::plan::{Attachment, Note, Plan, Touch};
use super::{Request, Stop};
use crate::table::{MappingId, POINTER_LEN, Table};
use crate::{ConstructKind, Error, Fault, Options, Subject};

/// The settings that placing depends on.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub options: &'a Options,
    /// Unified shared memory: an item without a mapping uses its host address.
    pub unified: bool,
}

impl Plan {
    /// Places the items that have bytes. On entry, those without a mapping are left in `absent`.
    #[inline(always)]
    pub(super) fn place_storage(&mut self, table: &Table, request: &Request<'_>, rules: Rules<'_>) -> Result<(), Stop> {
        self.reset();
        self.version = table.version();
        for (index, item) in request.items.iter().enumerate() {
            let place = match item.role {
                Role::Storage => self.place_section(table, request, index, rules)?,
                Role::Private | Role::PrivatePointer if request.kind == ConstructKind::Target => {
                    self.privates.push((index as u32, Default::default()));
                    Self::NOWHERE
                }
                Role::Negative | Role::Undecodable => return Err(refusal(request, item).into()),
                _ => Self::NOWHERE,
            };
            self.places.push(place);
        }
        Ok(())
    }

    #[inline(always)]
    fn place_section(
        &mut self,
        table: &Table,
        request: &Request<'_>,
        index: usize,
        rules: Rules<'_>,
    ) -> Result<u32, Stop> {
        let item = &request.items[index];
        let range = item.range();
        range.begin.prefetch();
        let found = table.overlapping(range).next();
        if item.is_null() && !rules.unified {
            if item.is_absent_argument() {
                return Ok(Self::NOWHERE);
            }
            if would_copy(item, request.kind, found.is_some()) {
                return Err(Fault::NullSection(request.subject(item)).into());
            }
        }
        match found {
            Some((mapped, id)) => {
                if !mapped.covers(range) && !self.accepts_part(table, request, index, id)? {
                    return Ok(Self::NOWHERE);
                }
                let place = self.touch(table, id)?;
                self.touches[place as usize].tally(item, rules.options.refcount);
                if request.kind == ConstructKind::Exit {
                    self.touches[place as usize].device.prefetch();
                }
                return Ok(place);
            }
            None if rules.unified && !wants_own_copy(item, request) => {}
            None if item.flags.contains(MapType::PRESENT) && !rules.unified => {
                return Err(Fault::NotPresent(request.subject(item)).into());
            }
            None if request.kind == ConstructKind::Exit => {}
            None => self.absent.push((range, index as u32)),
        }
        Ok(Self::NOWHERE)
    }

    /// Decides about an item that sticks out of the mapping `id`. An implicit one makes do with the mapped part.
    #[cold]
    fn accepts_part(
        &mut self,
        table: &Table,
        request: &Request<'_>,
        index: usize,
        id: MappingId,
    ) -> Result<bool, Stop> {
        let item = &request.items[index];
        if item.flags.contains(MapType::IMPLICIT) {
            return Ok(true);
        }
        if table[id].is_busy() {
            return Err(Stop::Busy);
        }
        let (wanted, mapped) = (request.subject(item), Subject::of_mapping(&table.view(id)));
        if request.kind != ConstructKind::Exit || item.flags.contains(MapType::PRESENT) {
            return Err(Fault::Overlap { wanted, mapped }.into());
        }
        // Members that were mapped one by one may leave together; each of them finds its own mapping.
        let spans_members = request.items.get(index + 1).is_some_and(|next| next.flags.intersects(MapType::MEMBER_OF));
        if !spans_members || item.flags.contains(MapType::FROM) {
            self.notes.push(Note::Warning(Fault::ExitPastMapping { wanted, mapped }.into()));
        }
        Ok(false)
    }

    /// Makes one new touch for each group of absent items that share bytes, named after the widest.
    #[inline]
    pub(super) fn merge_absent(&mut self, request: &Request<'_>, rules: Rules<'_>) -> Result<(), Error> {
        let first = self.touches.len();
        self.absent.sort_unstable_by_key(|&(range, item)| (range.begin, Reverse(range.end), item));
        for &(range, index) in &self.absent {
            let item = &request.items[index as usize];
            match self.touches[first..].last_mut().filter(|group| range.begin < group.host.end) {
                Some(group) if range.end <= group.host.end => {}
                Some(group) => {
                    let other = &request.items[group.item as usize];
                    // Older compilers end the item that spans a struct at the first element of its last section.
                    if !(item.flags | other.flags).contains(MapType::IMPLICIT)
                        && !item.is_member()
                        && !other.is_member()
                    {
                        return Err(
                            Fault::Aliased { first: request.subject(other), second: request.subject(item) }.into()
                        );
                    }
                    group.host.end = range.end;
                }
                None => {
                    self.touches.push(Touch { host: range, item: index, counted: true, new: true, ..Touch::default() })
                }
            }
            let place = self.touches.len() - 1;
            self.touches[place].tally(item, rules.options.refcount);
            self.places[index as usize] = place as u32;
        }
        self.fresh = first..self.touches.len();
        Ok(())
    }

    /// Places the items that only look a mapping up. The construct's new mappings are in the table by now.
    #[inline(always)]
    pub(super) fn place_pointers(
        &mut self,
        table: &Table,
        request: &Request<'_>,
        rules: Rules<'_>,
    ) -> Result<(), Stop> {
        let entering = request.kind != ConstructKind::Exit;
        let mut attaches = false;
        for (index, item) in request.items.iter().enumerate() {
            let found = match item.role {
                Role::Pointer => table.pointee(item.begin),
                Role::Mapped if entering => {
                    table.overlapping(item.range()).next().map(|(_, id)| id).or_else(|| table.pointee(item.begin))
                }
                Role::Capture | Role::PrivatePointer if entering => table.pointee(item.begin),
                // Under unified memory, a member follows a parent that got a copy of its own.
                Role::Storage if rules.unified && self.places[index] == Self::NOWHERE => table.holding(item.begin),
                Role::Attach => {
                    attaches |= !self.fresh.is_empty() || is_forced(item, rules);
                    continue;
                }
                _ => {
                    attaches |= !item.slot.is_null();
                    continue;
                }
            };
            attaches |= !item.slot.is_null();
            match found {
                Some(id) => {
                    let place = self.touch(table, id)?;
                    self.places[index] = place;
                    if item.role == Role::Pointer && !is_bare_lookup(item) {
                        self.touches[place as usize].tally(item, rules.options.refcount);
                    }
                }
                None if item.role == Role::Pointer && item.flags.contains(MapType::PRESENT) && !rules.unified => {
                    return Err(Fault::NotPresent(request.subject(item)).into());
                }
                None => {}
            }
        }
        if attaches && entering { self.plan_attachments(table, request, rules) } else { Ok(()) }
    }

    #[inline(never)]
    fn plan_attachments(&mut self, table: &Table, request: &Request<'_>, rules: Rules<'_>) -> Result<(), Stop> {
        let mut holder = Self::NOWHERE;
        for (index, item) in request.items.iter().enumerate() {
            let attaches = match item.role {
                Role::Storage | Role::Pointer | Role::Attach => !item.slot.is_null(),
                Role::Capture => self.places[index] != Self::NOWHERE && self.private_at(request, item.slot).is_none(),
                _ => false,
            };
            if !attaches {
                continue;
            }
            // The pointers of an array of structs come one after another, in one holder.
            let slot = HostRange::new(item.slot, POINTER_LEN);
            if !self.touches.get(holder as usize).is_some_and(|touch| touch.host.covers(slot)) {
                let Some(id) = table.holding(item.slot).filter(|&id| table[id].host.covers(slot)) else { continue };
                holder = self.touch(table, id)?;
            }
            let holder_is_new = self.touches[holder as usize].new;
            if item.role == Role::Attach {
                let Some(id) = table.pointee(item.begin) else { continue };
                let place = self.touch(table, id)?;
                if !(holder_is_new || self.touches[place as usize].new || is_forced(item, rules)) {
                    continue;
                }
                self.places[index] = place;
                if item.len > POINTER_LEN {
                    self.descriptors.push((index as u32, holder));
                }
            }
            let before = table.attached(self.touches[holder as usize].id, item.slot);
            let pointee = self.place(index).map(|touch| touch.translate(item.base).0);
            // A pointer to nothing mapped keeps its host value, unless the device has set it for itself.
            let value = pointee.unwrap_or(item.base.0 as u64);
            let lasting = pointee.is_some() || before.is_some();
            if before != Some(value) && (lasting || holder_is_new) {
                self.attachments.push(Attachment { holder, slot: item.slot, value, lasting, before });
            }
        }
        Ok(())
    }

    /// The index in `privates` of the item that holds `address`.
    pub(super) fn private_at(&self, request: &Request<'_>, address: HostAddr) -> Option<usize> {
        self.privates.iter().position(|&(item, _)| request.items[item as usize].range().holds(address))
    }
}

#[cold]
pub(super) fn refusal(request: &Request<'_>, item: &Item) -> Fault {
    match item.role {
        Role::Negative => Fault::NegativeLength { item: request.subject(item), bytes: item.len as isize },
        _ => Fault::Undecodable(request.subject(item)),
    }
}

fn would_copy(item: &Item, kind: ConstructKind, present: bool) -> bool {
    let (to, from) = (item.flags.contains(MapType::TO), item.flags.contains(MapType::FROM));
    let moves = !present || item.flags.contains(MapType::ALWAYS);
    match kind {
        ConstructKind::Target => moves && (to || from),
        ConstructKind::Enter => moves && to,
        ConstructKind::Exit | ConstructKind::Update => present && from,
    }
}

#[inline]
fn is_forced(attach: &Item, rules: Rules<'_>) -> bool {
    attach.flags.contains(MapType::ALWAYS) || rules.options.always_attach
}

/// `use_device_ptr` or `use_device_addr` with no map clause of its own.
#[inline]
fn is_bare_lookup(item: &Item) -> bool {
    item.flags & (MapType::RETURN_PARAM | MapType::TO | MapType::FROM) == MapType::RETURN_PARAM
}

/// `close` is a hint. It is followed only where kernels cannot reach the host's bytes through an unmapped pointer or
/// struct instead, since the copy back would then undo their work.
fn wants_own_copy(item: &Item, request: &Request<'_>) -> bool {
    let indirect = item.is_member() || !item.slot.is_null() || request.items.any(MapType::ATTACH);
    item.flags.contains(MapType::CLOSE) && (item.flags.contains(MapType::TARGET_PARAM) || !indirect)
}
