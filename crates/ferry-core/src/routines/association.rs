//! Asking for the device copy of host data, and choosing it by hand.

#![forbid(unsafe_code)]

use ferry_abi::{HostAddr, HostRange, Name};
use ferry_device::DeviceAddr;

use crate::table::{Finger, NewMapping};
use crate::{Counts, Environment, Fault, Lane, Lifetime, Result, Routine, Subject};

impl Environment {
    /// The device address of a host byte, if that byte itself is mapped.
    pub fn mapped_address(&self, lane: &mut Lane, host: HostAddr) -> Option<DeviceAddr> {
        loop {
            let epoch = self.gate.epoch();
            let table = self.table.read(&mut lane.reader);
            let mapping = &table[table.holding(host, &mut lane.finger)?];
            if !mapping.is_busy() {
                return Some(mapping.device + host.since(mapping.host.begin));
            }
            drop(table);
            self.wait_for_others(epoch);
        }
    }

    /// Makes `device` the copy of `host` until it is disassociated. Repeating an association has no effect.
    pub fn associate(&self, host: HostRange, device: DeviceAddr) -> Result<()> {
        self.routine(Routine::Associate { host, device }, || self.add_association(host, device))
    }

    fn add_association(&self, host: HostRange, device: DeviceAddr) -> Result<()> {
        // An empty association still translates its pointer.
        let host = HostRange::new(host.begin, host.len().max(1));
        let (mut table, finger) = (self.lock_when_quiet(host), &mut Finger::default());
        let Some((mapped, id)) = table.first_overlapping(host, finger) else {
            table.insert(NewMapping::uncounted(host, device, Lifetime::Associated, Name::default()), finger);
            return Ok(());
        };
        if table[id].lifetime == Lifetime::Associated && (mapped, table[id].device) == (host, device) {
            return Ok(());
        }
        let mapped = Subject::of_mapping(&table.view(id));
        let position = mapped.position.as_ref().map_or_else(String::new, |position| format!(" at {position}"));
        let what = format!("{host} overlap {}, already mapped by {mapped}{position}", mapped.range);
        Err(self.fail(Fault::Argument { what, help: "host storage can have one device copy; remove the other first" }))
    }

    pub fn disassociate(&self, address: HostAddr) -> Result<()> {
        self.routine(Routine::Disassociate(address), || self.remove_association(address))
    }

    fn remove_association(&self, address: HostAddr) -> Result<()> {
        let (mut table, finger) = (self.lock_when_quiet(HostRange::new(address, 1)), &mut Finger::default());
        let Some(id) = table.holding(address, finger) else {
            return Err(self.fail(Fault::NotAssociated { address, mapped: None }));
        };
        let mapping = table.view(id);
        if mapping.lifetime != Lifetime::Associated || mapping.host.begin != address {
            return Err(self.fail(Fault::NotAssociated { address, mapped: Some(Subject::of_mapping(&mapping)) }));
        }
        if mapping.counts != Counts::ZERO {
            return Err(self.fail(Fault::Held(Subject::of_mapping(&mapping))));
        }
        table.remove(id, finger);
        Ok(())
    }
}
