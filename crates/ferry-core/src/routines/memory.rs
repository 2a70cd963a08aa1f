//! `omp_target_alloc`, `omp_target_free`, and choosing the device copy of host data by hand.

#![forbid(unsafe_code)]

use ferry_device::{DeviceAddr, DeviceError};
use ferry_model::{HostAddr, HostRange, Name};

use crate::environment::Environment;
use crate::error::{Fault, Result, Subject};
use crate::event::{Event, Outcome, Routine};
use crate::table::{Counts, Cursor, Lifetime, NewMapping};

/// The alignment of explicit allocations, unless the device asks for more: a cache line.
const ALIGNMENT: usize = 64;

impl Environment {
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<DeviceAddr> {
        self.routine(
            Routine::Allocate { len },
            #[inline(always)]
            move || {
                let align = if len < ALIGNMENT { len.next_power_of_two() } else { ALIGNMENT }.max(self.info.alignment);
                self.pool.lock().lend(len, align).map_err(|error| match error {
                    DeviceError::OutOfMemory => self.fail(Fault::NoMemory { item: None, bytes: len }),
                    error => self.fail(error),
                })
            },
        )
    }

    #[inline]
    pub fn free(&self, address: DeviceAddr) -> Result<()> {
        self.await_splits();
        self.routine(
            Routine::Free(address),
            #[inline(always)]
            move || match self.pool.lock().take_back(address) {
                true => Ok(()),
                false => Err(self.fail(Fault::BadFree { address, owner: None })),
            },
        )
    }

    pub fn has_allocated(&self, address: DeviceAddr) -> bool {
        self.pool.lock().has_lent(address)
    }

    /// Makes `device` the copy of `host` until it is disassociated. Repeating an association has no effect.
    pub fn associate(&self, host: HostRange, device: DeviceAddr) -> Result<()> {
        self.routine(Routine::Associate { host, device }, || self.add_association(host, device))
    }

    fn add_association(&self, host: HostRange, device: DeviceAddr) -> Result<()> {
        // An empty association still translates its pointer.
        let host = HostRange::new(host.begin, host.len().max(1));
        let (mut table, cursor) = (self.lock_when_quiet(host), &mut Cursor::default());
        let Some((mapped, id)) = table.first_overlapping(host, cursor) else {
            table.insert(NewMapping::uncounted(host, device, Lifetime::Associated, Name::default()), cursor);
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
        let (mut table, cursor) = (self.lock_when_quiet(HostRange::new(address, 1)), &mut Cursor::default());
        let Some(id) = table.holding(address, cursor) else {
            return Err(self.fail(Fault::NotAssociated { address, mapped: None }));
        };
        let mapping = table.view(id);
        if mapping.lifetime != Lifetime::Associated || mapping.host.begin != address {
            return Err(self.fail(Fault::NotAssociated { address, mapped: Some(Subject::of_mapping(&mapping)) }));
        }
        if mapping.counts != Counts::ZERO {
            return Err(self.fail(Fault::Held(Subject::of_mapping(&mapping))));
        }
        table.remove(id, cursor);
        Ok(())
    }

    /// Runs `body` between the events of a routine.
    #[inline(always)]
    pub(crate) fn routine<T: Copy + Into<Outcome>>(
        &self,
        routine: Routine,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.observers.is_listening() { self.observed_routine(routine, body) } else { body() }
    }

    #[cold]
    #[inline(never)]
    fn observed_routine<T: Copy + Into<Outcome>>(
        &self,
        routine: Routine,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.emit(Event::Call(routine));
        let result = body();
        self.emit(Event::Return(routine, result.as_ref().map_or(Outcome::Failed, |&value| value.into())));
        result
    }
}
