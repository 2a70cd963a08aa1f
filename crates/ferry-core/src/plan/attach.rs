//! Lists the pointers whose device values must change.
//!
//! For `map(s, s.p[2:4])`, the *slot* is the address of `s.p`, and its *holder* is the mapping of `s`. The device's
//! `s.p` is set to lie two elements below the device's `s.p[2]`. A pointer that no mapping holds is left alone.

use ferry_abi::{HostAddr, HostRange, Item, MapType, Role};

use super::{Plan, Stop, TouchId};
use crate::table::{POINTER_LEN, Table};
use crate::{Construct, Fault};

#[derive(Clone, Copy)]
pub struct Attachment {
    pub holder: TouchId,
    pub slot: HostAddr,
    pub value: u64,
    /// Whether copies must spare the pointer from now on.
    pub lasting: bool,
    /// The value that it was attached with so far, for undoing a construct that fails.
    pub before: Option<u64>,
}

/// A Fortran descriptor whose first word is attached. Its other fields are copied.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub item: u32,
    pub holder: TouchId,
}

impl Plan {
    #[inline(never)]
    pub(super) fn plan_attachments(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        let (mut holder, mut needs_copies) = (TouchId::NONE, false);
        for (index, item) in construct.items.iter().enumerate() {
            let attaches = match item.role {
                Role::Storage | Role::Pointer | Role::Attach => !item.slot.is_null(),
                Role::Capture => self.touch_of(index).is_some() && self.private_holding(construct, item.slot).is_none(),
                _ => false,
            };
            if !attaches {
                continue;
            }
            // The pointers of an array of structs come one after another, in one holder.
            let slot = HostRange::new(item.slot, POINTER_LEN);
            if !self.touches.get(holder).is_some_and(|touch| touch.host.covers(slot)) {
                match table.first_overlapping(slot, &mut self.holder_finger) {
                    Some((mapped, id)) if mapped.covers(slot) => holder = self.touches.find_or_add(table, id)?,
                    _ => continue,
                }
            }
            let holder_is_new = self.touches[holder].new;
            if item.role == Role::Attach {
                let Some(id) = table.pointee(item.begin, &mut self.item_finger) else { continue };
                let place = self.touches.find_or_add(table, id)?;
                if !(holder_is_new || self.touches[place].new || self.is_forced(item)) {
                    continue;
                }
                self.places[index] = place;
                if item.len > POINTER_LEN {
                    self.descriptors.push(Descriptor { item: index as u32, holder });
                }
            }
            let before = table.attached(self.touches[holder].id, item.slot);
            let pointee = self.touch_of(index).map(|touch| touch.translate(item.base).0);
            // A pointer to nothing mapped keeps its host value, unless the device has set it for itself.
            let value = pointee.unwrap_or(item.base.0 as u64);
            let lasting = pointee.is_some() || before.is_some();
            if value != item.base.0 as u64 && self.touches[holder].is_in_place() {
                if !holder_is_new {
                    return Err(Fault::AttachInPlace(construct.subject(item)).into());
                }
                needs_copies = true;
            }
            if before != Some(value) && (lasting || holder_is_new) {
                self.attachments.push(Attachment { holder, slot: item.slot, value, lasting, before });
            }
        }
        if needs_copies {
            // The host's pointer must keep its value. So its holder needs a copy, and so may whatever points there.
            let holders = self.attachments.iter().map(|it| &self.touches[it.holder]).filter(|holder| holder.new);
            self.separate.extend(holders.map(|holder| holder.item));
            self.separate.sort_unstable();
            return Err(Stop::Again);
        }
        Ok(())
    }

    /// Whether a [`Role::Attach`] item acts even when neither its holder nor its target is new.
    #[inline]
    pub(super) fn is_forced(&self, attach: &Item) -> bool {
        attach.flags.contains(MapType::ALWAYS) || self.rules.always_attach
    }
}
