//! Finds the mapping of each item.
//!
//! Sections come first, and those that are absent become new mappings. Pointers and empty sections are looked up once
//! these are in the table, so they find a mapping of the same construct in any order of clauses.

use std::cmp::Reverse;

use ferry_device::DeviceAddr;
use ferry_model::{Construct, ConstructKind, Item, MapFlags, Role};

use super::rules::{Motion, Stop};
use super::uses::UseId;
use super::{Absent, Plan, Private};
use crate::error::{Error, Fault, Subject};
use crate::table::{MappingId, Table};

impl Plan {
    /// Starts the plan, and places the items that have bytes. On entry, those without a mapping are left in `absent`.
    #[inline(always)]
    pub fn place_sections(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        self.reset(table);
        if construct.items.len() > self.places.capacity() {
            self.make_room(construct.items.len());
        }
        for (index, item) in construct.items.iter().enumerate() {
            let place = match item.role {
                Role::Storage => self.place_section(table, construct, index)?,
                Role::Private | Role::PrivatePointer if construct.kind == ConstructKind::Target => {
                    self.privates.push(Private { item: index as u32, copy: DeviceAddr::NULL });
                    UseId::NONE
                }
                Role::Negative | Role::Undecodable => return Err(refusal(construct, item).into()),
                _ => UseId::NONE,
            };
            self.places.push(place);
        }
        Ok(())
    }

    #[inline(always)]
    fn place_section(&mut self, table: &Table, construct: &Construct<'_>, index: usize) -> Result<UseId, Stop> {
        let (item, unified) = (&construct.items[index], self.rules.unified);
        let range = item.range();
        range.begin.prefetch();
        self.always_copies_back |= Motion::FromDevice.applies(item.flags, false);
        let found = table.first_overlapping(range, &mut self.item_cursor);
        if item.is_null() && !unified {
            if item.flags.contains(MapFlags::OMITTED) {
                return Ok(UseId::NONE);
            }
            if would_copy(item, construct.kind, found.is_some()) {
                return Err(Fault::NullSection(Subject::in_construct(item, construct)).into());
            }
        }
        match found {
            Some((mapped, id)) => {
                if !mapped.covers(range) && !self.accepts_part(table, construct, index, id)? {
                    return Ok(UseId::NONE);
                }
                let place = self.uses.find_or_add(table, id)?;
                let used = &mut self.uses[place];
                used.tally(item, self.rules.refcount);
                if construct.kind == ConstructKind::Exit {
                    used.device.prefetch();
                }
                return Ok(place);
            }
            None if unified && !wants_own_copy(item, construct) => {}
            None if item.flags.contains(MapFlags::PRESENT) && !unified => {
                return Err(Fault::NotPresent(Subject::in_construct(item, construct)).into());
            }
            None if construct.kind == ConstructKind::Exit => {}
            None => self.absent.push(Absent { range, item: index as u32 }),
        }
        Ok(UseId::NONE)
    }

    /// Decides about an item that sticks out of the mapping `id`. An implicit one makes do with the mapped part.
    #[cold]
    fn accepts_part(
        &mut self,
        table: &Table,
        construct: &Construct<'_>,
        index: usize,
        id: MappingId,
    ) -> Result<bool, Stop> {
        let item = &construct.items[index];
        if item.flags.contains(MapFlags::IMPLICIT) {
            return Ok(true);
        }
        if table[id].is_busy() {
            return Err(Stop::Busy);
        }
        let (wanted, mapped) = (Subject::in_construct(item, construct), Subject::of_mapping(&table.view(id)));
        if construct.kind != ConstructKind::Exit || item.flags.contains(MapFlags::PRESENT) {
            return Err(Fault::Overlap { wanted, mapped }.into());
        }
        // Members that were mapped one by one may leave together; each of them finds its own mapping.
        let spans_members = construct.items.get(index + 1).is_some_and(|next| next.flags.contains(MapFlags::MEMBER));
        if !spans_members || item.flags.contains(MapFlags::FROM) {
            self.warn(Fault::ExitPastMapping { wanted, mapped });
        }
        // A pointer member leaves with its section.
        for member in construct.members(item).filter(|member| spans_members && !member.slot.is_null()) {
            if let Some(holder) = table.holding(member.slot, &mut self.holder_cursor) {
                let place = self.uses.find_or_add(table, holder)?;
                self.uses[place].tally(item, self.rules.refcount);
            }
        }
        Ok(false)
    }

    /// Makes one new use for each group of absent items that share bytes, named after the widest.
    #[inline]
    pub fn group_absent(&mut self, construct: &Construct<'_>) -> Result<(), Error> {
        // One word compares without branches, and few items begin together.
        self.absent.sort_unstable_by_key(|absent| absent.range.begin);
        for tied in self.absent.chunk_by_mut(|a, b| a.range.begin == b.range.begin) {
            tied.sort_unstable_by_key(|absent| (Reverse(absent.range.end), absent.item));
        }
        let mut place = UseId::NONE;
        for &Absent { range, item: index } in &self.absent {
            let item = &construct.items[index as usize];
            match self.uses.get(place).filter(|group| range.begin < group.host.end) {
                None => place = self.uses.create(range, index),
                Some(group) if range.end <= group.host.end => {}
                Some(group) => {
                    let other = &construct.items[group.item as usize];
                    if !may_cross(item) && !may_cross(other) {
                        let (first, second) =
                            (Subject::in_construct(other, construct), Subject::in_construct(item, construct));
                        return Err(Fault::Aliased { first, second }.into());
                    }
                    self.uses[place].host.end = range.end;
                }
            }
            self.uses[place].tally(item, self.rules.refcount);
            self.places[index as usize] = place;
        }
        Ok(())
    }

    /// Places the items that only look a mapping up, and lists the attachments. The new mappings are in the table.
    #[inline(always)]
    pub fn place_pointers(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        let (entering, unified) = (construct.kind != ConstructKind::Exit, self.rules.unified);
        let mut may_attach = false;
        for (index, item) in construct.items.iter().enumerate() {
            if item.role == Role::Attach {
                may_attach |= self.uses.creates_any() || self.is_forced(item);
                continue;
            }
            may_attach |= !item.slot.is_null();
            let cursor = &mut self.item_cursor;
            let found = match item.role {
                Role::Pointer => table.pointee(item.begin, cursor),
                Role::Mapped if entering => match table.first_overlapping(item.range(), cursor) {
                    Some((_, id)) => Some(id),
                    None => table.pointee(item.begin, cursor),
                },
                Role::Capture | Role::PrivatePointer if entering => table.pointee(item.begin, cursor),
                // Under unified memory, a member follows a parent that got a copy of its own.
                Role::Storage if unified && self.places[index] == UseId::NONE => table.holding(item.begin, cursor),
                _ => continue,
            };
            match found {
                Some(id) => {
                    let place = self.uses.find_or_add(table, id)?;
                    self.places[index] = place;
                    if item.role == Role::Pointer && !is_bare_lookup(item) {
                        self.uses[place].tally(item, self.rules.refcount);
                    }
                }
                None if item.role == Role::Pointer && item.flags.contains(MapFlags::PRESENT) && !unified => {
                    return Err(Fault::NotPresent(Subject::in_construct(item, construct)).into());
                }
                None => {}
            }
        }
        if may_attach && entering { self.plan_attachments(table, construct) } else { Ok(()) }
    }
}

/// The fault of an item whose role is [`Role::Negative`] or [`Role::Undecodable`].
#[cold]
pub(super) fn refusal(construct: &Construct<'_>, item: &Item) -> Fault {
    match item.role {
        Role::Negative => {
            Fault::NegativeLength { item: Subject::in_construct(item, construct), bytes: item.len as isize }
        }
        _ => Fault::Undecodable(Subject::in_construct(item, construct)),
    }
}

fn would_copy(item: &Item, kind: ConstructKind, present: bool) -> bool {
    let moves = |motion: Motion, at_edge| motion.applies(item.flags, at_edge);
    match kind {
        ConstructKind::Target => moves(Motion::ToDevice, !present) || moves(Motion::FromDevice, !present),
        ConstructKind::Enter => moves(Motion::ToDevice, !present),
        ConstructKind::Exit | ConstructKind::Update => present && moves(Motion::FromDevice, true),
    }
}

/// Whether an item may overlap another of its construct in part. A member may, because the item that spans it
/// need only reach its first byte.
fn may_cross(item: &Item) -> bool {
    item.flags.contains(MapFlags::IMPLICIT) || item.is_member()
}

/// `use_device_ptr` or `use_device_addr` with no map clause of its own.
#[inline]
fn is_bare_lookup(item: &Item) -> bool {
    item.flags & (MapFlags::USE_DEVICE | MapFlags::TO | MapFlags::FROM) == MapFlags::USE_DEVICE
}

/// `close` is a hint. It is followed only where kernels cannot reach the host's bytes through an unmapped pointer or
/// struct instead, since the copy back would then undo their work.
fn wants_own_copy(item: &Item, construct: &Construct<'_>) -> bool {
    let indirect = item.is_member() || !item.slot.is_null() || construct.items.any(MapFlags::ATTACH);
    item.flags.contains(MapFlags::CLOSE) && (item.flags.contains(MapFlags::ARGUMENT) || !indirect)
}
