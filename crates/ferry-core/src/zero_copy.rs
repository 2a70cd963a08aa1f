//! Moves mappings out of the host's storage, when a pointer in one must differ from the host's.
//!
//! Say that `s` is mapped in place, and a later construct attaches `s.p` to a `declare target` array. The host's `s.p`
//! must keep its value, so `s` gets storage of its own after all, and so does whatever points to `s` from host storage.
//! No construct runs on the device meanwhile.

use std::sync::RwLockReadGuard;

use ferry_device::pool::MAX_ALIGN;
use ferry_device::{DeviceAddr, Op};
use ferry_sys::unpoisoned;
use foldhash::HashMap;

use crate::environment::Environment;
use crate::error::{Error, Fault, Result};
use crate::table::{Attached, Cursor, MappingId, Storage, Table};

/// No mapping moves while this is held.
pub fn keep_in_place(environment: &Environment) -> RwLockReadGuard<'_, ()> {
    unpoisoned(environment.in_place.read())
}

/// Says whether the construct that has failed with `error` can now be run again.
#[cold]
pub fn remedy(environment: &Environment, error: &Error) -> Result<bool> {
    let Fault::AttachInPlace { slot, .. } = *error.fault() else { return Ok(false) };
    let _alone = unpoisoned(environment.in_place.write());
    let (mut table, cursor) = (environment.table.write(), &mut Cursor::default());
    // Another thread may have been first.
    let Some(first) = table.holding(slot, cursor).filter(|&id| table[id].storage() == Storage::Host) else {
        return Ok(true);
    };
    let mut incoming = HashMap::<MappingId, Vec<_>>::default();
    for (slot, attached) in table.attached_pointers() {
        incoming
            .entry(attached.pointee)
            .or_default()
            .extend(table.holding(slot, cursor).map(|it| (it, slot, attached)));
    }
    let (mut moving, mut seen, mut next) = (vec![first], foldhash::HashSet::from_iter([first]), 0);
    while let Some(id) = moving.get(next) {
        let holders = incoming.get(id).into_iter().flatten().map(|&(holder, ..)| holder);
        moving.extend(holders.filter(|&holder| table[holder].storage() == Storage::Host && seen.insert(holder)));
        next += 1;
    }
    if moving.iter().any(|&id| table[id].is_revealed()) {
        return Ok(false);
    }

    table.change_epoch();
    let mut steps = Vec::new();
    for &id in &moving {
        steps.push(give_storage(environment, &mut table, id)?);
    }
    for &id in &moving {
        let shift = table[id].device.since(DeviceAddr::from_host(table[id].host.begin)) as u64;
        for &(holder, slot, attached) in incoming.get(&id).into_iter().flatten() {
            let (value, mapping) = (attached.value.wrapping_add(shift), &table[holder]);
            steps.push(Op::Store { to: mapping.device + slot.since(mapping.host.begin), word: value });
            table.set_attached(holder, slot, Some(Attached { value, ..attached }));
        }
    }
    // SAFETY: the host bytes are the storage of live mappings, and the table's lock keeps the device ranges alive. A
    // device with zero copy is synchronous.
    let copied = environment.device.queue().and_then(|mut queue| unsafe { queue.transfer(&steps) });
    copied.map(|()| true).map_err(|error| environment.fail(error))
}

/// Returns the copy that fills it.
fn give_storage(environment: &Environment, table: &mut Table, id: MappingId) -> Result<Op> {
    let (mapping, mut pool) = (&mut table[id], environment.pool.lock());
    let (from, len) = (mapping.host.begin, mapping.host.len());
    // Whatever alignment the object needs, its host address has.
    let align = len.min(MAX_ALIGN).next_power_of_two().max(environment.info.alignment).max(64);
    let padding = from.0 % align;
    let allocation = pool.allocate(padding + len, align, 1).map_err(|error| environment.fail(error))?;
    (mapping.device, mapping.block) = (allocation.address + padding, allocation.block);
    Ok(Op::Upload { to: mapping.device, from, len })
}
