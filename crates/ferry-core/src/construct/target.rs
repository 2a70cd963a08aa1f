//! `target`, from its directive to its kernel and back. The functions stand in the order in which they are called.

use std::sync::atomic::Ordering::Relaxed;

use ferry_abi::{Convention, Geometry, Items, Position};
use ferry_device::{DeviceError, Launch, Queue};

use super::enter::Uploads;
use crate::{Construct, ConstructKind, Directive, Environment, Error, Event, Fault, KernelEntry, Lane, Result};

/// The kernel of a `target` construct, and how it is to be run.
#[derive(Clone, Copy)]
pub struct Region {
    pub kernel: KernelEntry,
    pub geometry: Geometry,
    pub convention: Convention,
}

impl Environment {
    /// Runs a construct by its [recipe](crate::recipe) if it has one, and otherwise in full.
    ///
    /// # Safety
    /// The directive must be what a compiler passed for the region's kernel.
    #[inline(never)]
    pub unsafe fn target(
        &self,
        lane: &mut Lane,
        items: &mut Items,
        directive: &Directive,
        region: &Region,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let digest = self.recipe_digest(lane, directive);
            if let Some(digest) = digest
                && let Some(result) = self.follow_target_recipe(lane, items, digest, directive, region)
            {
                return result;
            }
            self.target_in_full(lane, items, digest, directive, region)
        }
    }

    #[inline(never)]
    unsafe fn target_in_full(
        &self,
        lane: &mut Lane,
        items: &mut Items,
        digest: Option<u64>,
        directive: &Directive,
        region: &Region,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let construct = &directive.decode(ConstructKind::Target, items)?;
            let result = self.observed(
                lane,
                construct,
                #[inline(always)]
                |lane| {
                    self.map_items(lane, construct, Uploads::Awaited)?;
                    let executed = self.execute(lane, construct, region);
                    self.finish_target(lane, construct, executed)
                },
            );
            // Flang gives a `target` construct no position, but its kernel's name has one.
            let names = construct.items.iter().map(|item| item.name);
            result.map_err(|error| error.at_position(Position::of_flang_kernel(region.kernel.name, names)))?;
            self.count_toward_recipe(lane, digest, directive, construct);
        }
        Ok(())
    }

    /// Uploads what the entry has left, runs the kernel and waits for it.
    #[inline(always)]
    unsafe fn execute(&self, lane: &mut Lane, construct: &Construct<'_>, region: &Region) -> Result<()> {
        let plan = &mut lane.plan;
        if plan.has_privates() {
            // An entry that made no mapping has allocated nothing.
            if plan.private_block.is_none() {
                plan.allocate(&mut self.pool.lock(), &self.info, construct)?;
            }
            plan.plan_private_uploads(construct);
        }
        plan.collect_arguments(construct);
        // SAFETY: the caller's promise. Marks, counts and the private block keep the device ranges alive.
        unsafe { plan.submit(&mut *lane.queue) }?;
        // The kernel may write any byte of the new blocks.
        plan.undefined.clear();
        if plan.rules.listening {
            plan.tell_notes(self, construct);
            self.tell_launch(construct, region);
        }
        // SAFETY: the caller's promise.
        let ran = unsafe {
            if self.info.synchronous {
                self.unmark(lane);
                region.launch(&mut *lane.queue, &mut lane.plan.arguments, construct.nowait)
            } else {
                self.execute_queued(lane, construct, region)
            }
        };
        ran.map_err(|error| region.fault(error))
    }

    /// A lone thread keeps its new mappings to itself until the end. It then knows that it is their last user, so
    /// their downloads can be queued behind the kernel, and one wait serves the whole construct. When regions may run
    /// side by side, an event tells when the uploads have landed and others can be let in.
    #[inline(never)]
    unsafe fn execute_queued(
        &self,
        lane: &mut Lane,
        construct: &Construct<'_>,
        region: &Region,
    ) -> Result<(), DeviceError> {
        let shared = lane.plan.marked && (construct.nowait || self.contended.load(Relaxed));
        let uploaded = shared.then(|| lane.queue.record()).transpose()?;
        // SAFETY: the caller's promise.
        unsafe { region.launch(&mut *lane.queue, &mut lane.plan.arguments, construct.nowait) }?;
        if let Some(uploaded) = uploaded {
            lane.queue.wait(uploaded)?;
            self.unmark(lane);
        } else if lane.plan.marked {
            lane.plan.plan_downloads_ahead(&self.table.read(&mut lane.reader), construct, |touch| touch.new);
            // SAFETY: the caller's promise; the marks keep the device ranges alive.
            unsafe { lane.plan.submit(&mut *lane.queue) }?;
        }
        if construct.nowait {
            lane.queue.expect_idle_wait();
        }
        lane.queue.finish()?;
        self.unmark_all_but_new(lane);
        Ok(())
    }

    /// Releases what the construct has mapped, with the copies back if it has been `executed`.
    #[inline(always)]
    pub(crate) unsafe fn finish_target(
        &self,
        lane: &mut Lane,
        construct: &Construct<'_>,
        executed: Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = executed.and_then(|()| unsafe { self.unmap_items(lane, construct) });
        match result {
            Ok(()) => self.free_privates(lane),
            Err(_) => self.abandon(lane),
        }
        lane.plan.tell_notes(self, construct);
        result
    }

    #[cold]
    fn tell_launch(&self, construct: &Construct<'_>, region: &Region) {
        let event = Event::Launch { kernel: &region.kernel.name.to_string_lossy(), geometry: &region.geometry };
        self.audience.tell(self.number, construct.location, event);
    }
}

impl Region {
    /// Hands the kernel to the back end.
    ///
    /// # Safety
    /// `arguments` must be the kernel's, after one word of room for a launch environment.
    #[inline(always)]
    pub(crate) unsafe fn launch(
        &self,
        queue: &mut dyn Queue,
        arguments: &mut [u64],
        nowait: bool,
    ) -> Result<(), DeviceError> {
        let Self { kernel, convention, ref geometry } = *self;
        // Of `[spare, a, b]`, a kernel gets all three if its launch environment comes first, and otherwise `[a, b]`.
        let (arguments, environment) = match convention {
            Convention::EnvironmentFirst => (arguments, Some(0)),
            Convention::ByLibrary if kernel.environment_first => (arguments, Some(0)),
            Convention::ByLibrary | Convention::NoEnvironment => (&mut arguments[1..], None),
            Convention::EnvironmentLast => {
                let last = arguments.len().checked_sub(2);
                (&mut arguments[1..], last)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(Launch { kernel: kernel.handle, arguments, environment, geometry, nowait }) }
    }

    #[cold]
    pub(crate) fn fault(&self, error: DeviceError) -> Error {
        Fault::Kernel { name: self.kernel.name.to_string_lossy().into_owned(), error }.into()
    }
}
