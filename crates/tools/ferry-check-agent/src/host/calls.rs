//! Answers the probe.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferry_check_wire::{
    Directive, HostCall, Launch, Lifetime, Message, Position, Reply, Report, Ruling, Span, decode, encode,
};

use super::blocks::{Object, Owner, Stray};
use super::losses::Cause;
use super::mappings::Mapping;
use super::state::{Host, Tools};
use super::wording;
use crate::heap::Storage;
use crate::platform::memory::is_mapped;
use crate::reporter::{self, here};

const STOPPED: &str = "a kernel could not go on, so its program was stopped";

impl Host {
    /// `storage` is that of the call's host bytes, if it names any.
    pub fn answer(&mut self, tools: &mut Tools, call: HostCall, storage: Storage) -> Reply {
        let arena = self.arena();
        match call {
            HostCall::Allocate { device, len, align } => {
                let address = match device {
                    Some(device) => self.memories[device].allocate(&mut self.store, len, align),
                    None => self.allocate_shared(len, align),
                };
                return address.map_or(Reply::OutOfMemory, Reply::Address);
            }
            HostCall::Release { device: Some(device), address } => self.release(tools, device, address),
            HostCall::Release { device: None, address } => {
                let block = self.shared.blocks.object_near(address).map_or_else(Span::default, |object| object.span);
                self.freeing(tools, block);
                self.shared.release(&mut self.store, address, Some(here()));
                self.share_orders();
            }
            HostCall::Transfer { device, steps } => return self.transfer(tools, device, steps, storage),
            HostCall::Launching { device, launch } => {
                self.launch(tools, device, launch);
                return self.orders(device);
            }
            HostCall::Finished { ticket } => {
                self.launches.retain(|(_, launch)| launch.ticket != ticket);
                self.flush(tools, Span::EVERYTHING);
                self.steps.next_round();
                self.samples.next_round();
                tools.reporter.next_round();
            }
            HostCall::Alarm { device, alarm } => {
                let ruling = self.rule(tools, device, decode(&alarm).expect("alarms come from the same build"));
                if ruling == Ruling::Stop {
                    tools.reporter.unchecked(STOPPED);
                }
                return Reply::Ruling(ruling);
            }
            HostCall::Declare { device, globals } => {
                self.declare(tools, device, globals);
                return self.orders(device);
            }
            HostCall::Declared { device, hosts } => self.compare_globals(tools, device, &hosts),
            HostCall::Undeclare { device, hosts } => {
                hosts.into_iter().for_each(|host| self.undeclare(tools, device, host));
                return self.orders(device);
            }
            HostCall::TargetAlloc { device, block } => {
                self.memories[device].label(arena, Object { span: block, owner: Owner::Routine(here()) });
            }
            HostCall::Freeing { device, address } => {
                if self.memories[device].blocks.holding(address).is_some() {
                    self.endings.insert(address, here());
                }
            }
            HostCall::BadFree { device, address } => {
                self.explain_bad_free(device, address).into_iter().for_each(|report| tools.reporter.action(report));
            }
            HostCall::Mapped { device, host, address, lifetime, names } => {
                self.map(tools, Mapping::new(device, host, address, lifetime, names), storage);
            }
            HostCall::Rejected { device, host, site } => self.rejected(tools, device, host, &site, storage),
            HostCall::Found { device, host, at } => self.found(tools, device, host, &at),
            HostCall::Unmapped { device, host, ending } => self.unmap(tools, device, host, &ending),
            HostCall::UpdateNotMapped { item, mapped } => {
                tools.reporter.action(wording::update_not_mapped(&item, mapped.as_ref()))
            }
            HostCall::Aliased { first, second } => tools.reporter.action(wording::aliased(&first, &second)),
            HostCall::Region(region) => reporter::tell(&Message::Region(region)),
            HostCall::Deferred(task) => self.defer(tools, task),
            HostCall::Waiting => self.wait(tools),
            HostCall::Abandoned(task) => _ = self.task_copies.remove(&task),
        }
        Reply::Done
    }

    fn launch(&mut self, tools: &mut Tools, device: usize, launch: Launch) {
        self.flush(tools, Span::EVERYTHING);
        for span in std::mem::take(&mut self.overwritten) {
            self.forget_losses(tools, span, |loss| matches!(loss.cause, Cause::Overwritten));
        }
        launch.mappings.iter().for_each(|&address| self.note_kernel(device, address, &launch.at));
        self.last_kernel.clone_from(&launch.at);
        self.launches.push((device, launch));
        self.arena().round().fetch_add(1, Relaxed);
    }

    /// Flang gives a `target` no position. Its kernel's name has one, and that comes after the mappings.
    fn note_kernel(&mut self, device: usize, address: usize, at: &Option<Position>) {
        let Some(mapping) = self.mappings.at(device, address) else { return };
        mapping.last_kernel.clone_from(at);
        mapping.download = None;
        let site = mapping.site();
        if mapping.lifetime != Lifetime::Global
            && site.directive == Directive::Target
            && site.at.is_none()
            && at.is_some()
        {
            Arc::make_mut(&mut mapping.names).site.at.clone_from(at);
            mapping.family = reporter::fingerprint(mapping.site());
            let objects = &mut self.memories[device].blocks.objects;
            if let Some((_, object)) = objects.range_mut(..=address).next_back() {
                object.owner = Owner::Mapping(Arc::clone(&mapping.names));
            }
        }
    }

    fn orders(&mut self, device: usize) -> Reply {
        let orders = self.memories[device].take_orders();
        Reply::Orders(if orders.is_empty() { Vec::new() } else { encode(&orders) })
    }

    fn allocate_shared(&mut self, len: usize, align: usize) -> Option<usize> {
        let address = self.shared.allocate(&mut self.store, len, align)?;
        self.shared.show_on_host(self.store.arena, address)?;
        self.shared.blocks.objects.get_mut(&address)?.owner = Owner::Routine(here());
        self.share_orders();
        Some(address)
    }

    fn share_orders(&mut self) {
        let orders = self.shared.take_orders();
        self.memories.iter_mut().for_each(|memory| memory.orders.extend(&orders));
    }

    fn explain_bad_free(&self, device: usize, address: usize) -> Option<Report> {
        let owner = self.device_of(address);
        let object = owner.and_then(|owner| self.object_near(owner, address));
        let swapped = |taken_for| Some(wording::swapped("omp_target_free", here(), taken_for, owner, object));
        if owner != Some(device) {
            return swapped(Some(device)).filter(|_| owner.is_some() || is_mapped(Span::new(address, 1)));
        }
        match self.memories[device].blocks.explain(address)? {
            Stray::Ended(freed) => Some(wording::double_free(here(), freed)),
            // The runtime knows the block, so it was not asked for this device's.
            Stray::Beside(Object { span, owner: Owner::Routine(_), .. }) if span.begin == address => swapped(None),
            Stray::Beside(_) => None,
        }
    }
}
