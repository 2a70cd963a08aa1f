//! Lists the pointers whose device values must change.
//!
//! For `map(s, s.p[2:4])`, the *slot* is the address of `s.p`, and its *holder* is the mapping of `s`. The device's
//! `s.p` is set to lie two elements below the device's `s.p[2]`. A pointer that no mapping holds is left alone.

use ferry_model::{Construct, HostRange, Item, MapFlags, Role};

use super::rules::Stop;
use super::uses::UseId;
use super::{Attachment, Descriptor, Plan};
use crate::error::{Fault, Subject};
use crate::table::{Attached, POINTER_LEN, Table};

impl Plan {
    #[inline(never)]
    pub(super) fn plan_attachments(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        let (mut holder, mut needs_copies) = (UseId::NONE, false);
        for (index, item) in construct.items.iter().enumerate() {
            let attaches = match item.role {
                Role::Storage | Role::Pointer | Role::Attach => !item.slot.is_null(),
                Role::Capture => self.use_of(index).is_some() && self.private_holding(construct, item.slot).is_none(),
                _ => false,
            };
            if !attaches {
                continue;
            }
            // The pointers of an array of structs come one after another, in one holder.
            let slot = HostRange::new(item.slot, POINTER_LEN);
            if !self.uses.get(holder).is_some_and(|used| used.host.covers(slot)) {
                match table.first_overlapping(slot, &mut self.holder_cursor) {
                    Some((mapped, id)) if mapped.covers(slot) => holder = self.uses.find_or_add(table, id)?,
                    _ => continue,
                }
            }
            let holder_is_new = self.uses[holder].new;
            if item.role == Role::Attach {
                match table.pointee(item.begin, &mut self.item_cursor) {
                    Some(id) => {
                        let place = self.uses.find_or_add(table, id)?;
                        if !(holder_is_new || self.uses[place].new || self.is_forced(item)) {
                            continue;
                        }
                        self.places[index] = place;
                        if item.len > POINTER_LEN {
                            self.descriptors.push(Descriptor { item: index as u32, holder });
                        }
                    }
                    // A pointer that has been nullified must not keep its old target on the device.
                    None if item.base.is_null() && self.is_forced(item) => {}
                    None => continue,
                }
            }
            let before = table.attached(self.uses[holder].id, item.slot);
            let pointee = self.use_of(index);
            // A pointer to nothing mapped keeps its host value, unless the device has set it for itself.
            let value = pointee.map_or(item.base.0 as u64, |pointee| pointee.translate(item.base).0);
            let unchanged = before.filter(|before| before.value == value);
            let count =
                unchanged.map_or(0, |it| it.count).saturating_add(item.flags.contains(MapFlags::COUNTED).into());
            let after = pointee.map(|it| it.id).or(before.map(|it| it.pointee)).map(|pointee| Attached {
                value,
                pointee,
                count,
            });
            if value != item.base.0 as u64 && self.uses[holder].is_in_place() {
                if !holder_is_new {
                    return Err(
                        Fault::AttachInPlace { item: Subject::in_construct(item, construct), slot: item.slot }.into()
                    );
                }
                needs_copies = true;
            }
            if before != after || after.is_none() && holder_is_new {
                self.attachments.push(Attachment { holder, slot: item.slot, value, before, after });
            }
        }
        if needs_copies {
            // The host's pointer must keep its value. So its holder needs a copy, and so may whatever points there.
            let holders = self.attachments.iter().map(|it| &self.uses[it.holder]).filter(|holder| holder.new);
            self.separate.extend(holders.map(|holder| holder.item));
            self.separate.sort_unstable();
            return Err(Stop::Again);
        }
        Ok(())
    }

    /// Starts a plan that undoes one counted attachment of each pointer that an exit names. After the last one, the
    /// device's pointer has the host's value again.
    #[cold]
    pub fn plan_detachments(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        self.reset(table);
        self.places.resize(construct.items.len(), UseId::NONE);
        for item in construct.items.iter().filter(|it| it.role == Role::Attach && it.flags.contains(MapFlags::COUNTED))
        {
            let Some(id) = table.holding(item.slot, &mut self.holder_cursor) else { continue };
            let Some(before) = table.attached(id, item.slot) else { continue };
            let lasts = before.count > 1 && !item.flags.contains(MapFlags::DELETE);
            let after = lasts.then(|| Attached { count: before.count - 1, ..before });
            let (holder, value) = (self.uses.find_or_add(table, id)?, after.map_or(item.base.0 as u64, |it| it.value));
            self.attachments.push(Attachment { holder, slot: item.slot, value, before: Some(before), after });
        }
        Ok(())
    }

    /// Whether a [`Role::Attach`] item acts even when neither its holder nor its target is new.
    #[inline]
    pub(super) fn is_forced(&self, attach: &Item) -> bool {
        attach.flags.intersects(MapFlags::ALWAYS | MapFlags::COUNTED) || self.rules.always_attach
    }
}
