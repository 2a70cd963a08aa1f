//! `target enter data`, and the start of `target data` and `target`.

use ferry_abi::{Items, MapType};
use ferry_device::Queue;

use crate::plan::{Plan, Stop, Touch};
use crate::table::Table;
use crate::{Construct, ConstructKind, Directive, Environment, Lane, Result};

/// Whether an entry's caller waits for its copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Uploads {
    Awaited,
    /// The program goes on meanwhile, so every mapping that is copied to stays busy.
    Split,
}

impl Environment {
    /// Also writes the answers to `use_device_ptr` and `use_device_addr` into the directive's arrays.
    ///
    /// # Safety
    /// The directive must be what a compiler passed for an entry.
    #[inline]
    pub unsafe fn enter(&self, lane: &mut Lane, items: &mut Items, directive: &Directive) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enter_decoded(lane, &directive.decode(ConstructKind::Enter, items)?, directive) }
    }

    #[inline]
    pub(super) unsafe fn enter_decoded(
        &self,
        lane: &mut Lane,
        construct: &Construct<'_>,
        directive: &Directive,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.observed(lane, construct, |lane| {
                self.map_items(lane, construct, Uploads::Awaited)?;
                self.finish_entry(lane)
            })?;
            if construct.items.any(MapType::RETURN_PARAM) {
                answer(&lane.plan, construct, directive);
            }
        }
        Ok(())
    }

    /// Maps and counts the items. Cheap copies are done; others are left in the plan, with their mappings marked.
    #[inline(always)]
    pub(super) unsafe fn map_items(&self, lane: &mut Lane, construct: &Construct<'_>, uploads: Uploads) -> Result<()> {
        let mut needs_writer = uploads == Uploads::Split;
        lane.plan.separate.clear();
        let copied = self.retry(
            #[inline(always)]
            || {
                let Lane { reader, plan, queue, .. } = &mut *lane;
                let mut table = self.table.read(reader);
                plan.place_sections(&table, construct)?;
                if plan.creates_mappings() || needs_writer {
                    drop(table);
                    // SAFETY: the caller's promise.
                    return unsafe { self.extend_table(plan, &mut **queue, construct, uploads) };
                }
                plan.place_pointers(&table, construct)?;
                needs_writer = plan.attaches_pointers();
                if needs_writer {
                    return Err(Stop::Again);
                }
                if construct.kind == ConstructKind::Target && !plan.rules.listening {
                    // A region takes its counts back itself, so they matter only to a writer that comes before then.
                    table.deferred().extend(plan.touches.iter().map(Touch::claim));
                } else {
                    plan.raise_counts_shared(&table);
                }
                // SAFETY: the caller's promise.
                Ok(unsafe { self.upload_or_mark(&table, plan, &mut **queue, construct, uploads) })
            },
        )?;
        if self.info.watches_mappings {
            lane.plan.touches.created().iter().for_each(|touch| self.device.mapped(touch.host));
        }
        lane.plan.tell_notes(self, construct);
        copied.inspect_err(|_| self.abandon(lane))
    }

    /// The rest of an attempt that changes more than counts. Memory is allocated before the write lock is taken.
    /// The inner result is that of the copies, which come after the table has changed.
    #[inline(never)]
    unsafe fn extend_table(
        &self,
        plan: &mut Plan,
        queue: &mut dyn Queue,
        construct: &Construct<'_>,
        uploads: Uploads,
    ) -> Result<Result<()>, Stop> {
        plan.group_absent(construct)?;
        plan.allocate(&mut self.pool.lock(), &self.info, construct)?;
        let mut table = self.table.write();
        if let Err(stop) = plan.install(&mut table, construct) {
            drop(table);
            plan.deallocate(&mut self.pool.lock());
            return Err(stop);
        }
        // SAFETY: the caller's promise.
        let copied = unsafe { self.upload_or_mark(&table, plan, queue, construct, uploads) };
        if copied.is_err() {
            // The failure is undone after this lock is released, and nobody may see the mappings until then.
            plan.mark(&table, |touch| touch.new || touch.repointed);
        }
        plan.outdate_recipes_if_busy(&mut table);
        Ok(copied)
    }

    #[inline(always)]
    unsafe fn upload_or_mark(
        &self,
        table: &Table,
        plan: &mut Plan,
        queue: &mut dyn Queue,
        construct: &Construct<'_>,
        uploads: Uploads,
    ) -> Result<()> {
        if plan.rules.listening {
            plan.note_entry(table, construct);
        }
        plan.plan_uploads(table, construct);
        // A queued kernel needs its new mappings marked even with nothing to upload, to download them without a wait.
        let queued = !self.info.synchronous && construct.kind == ConstructKind::Target && plan.touches.creates_any();
        if self.copies_under_lock(plan) && !queued {
            // SAFETY: the caller's promise; the lock keeps the device ranges alive, and the queue is synchronous.
            return Ok(unsafe { plan.submit(queue) }?);
        }
        plan.mark(table, |touch| touch.new || touch.repointed || uploads == Uploads::Split && touch.copied);
        Ok(())
    }

    /// Runs the copies that [`map_items`](Self::map_items) has left, and lets other threads at the mappings.
    #[inline]
    pub(super) unsafe fn finish_entry(&self, lane: &mut Lane) -> Result<()> {
        // SAFETY: the caller's promise.
        let result = unsafe { lane.run_marked_copies() };
        match result {
            Ok(()) => self.unmark(lane),
            Err(_) => self.abandon(lane),
        }
        result
    }
}

/// Hands back the addresses of `use_device_ptr` and `use_device_addr`. What is not mapped keeps its host address.
#[inline(never)]
unsafe fn answer(plan: &Plan, construct: &Construct<'_>, directive: &Directive) {
    for (index, item) in construct.items.iter().enumerate().filter(|(_, it)| it.flags.contains(MapType::RETURN_PARAM)) {
        let unmapped = if item.flags.contains(MapType::FB_NULLIFY) { 0 } else { item.base.0 as u64 };
        let address = plan.touch_of(index).map_or(unmapped, |touch| touch.translate(item.base).0);
        // SAFETY: the items were decoded from these clauses.
        unsafe { directive.clauses.answer(item, address) };
    }
}
