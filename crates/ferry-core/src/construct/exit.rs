//! `target exit data`, and the end of `target data` and `target`.

use ferry_abi::Items;

use crate::plan::{Mark, Plan};
use crate::table::Table;
use crate::{Construct, ConstructKind, Directive, Environment, Lane, Result};

impl Environment {
    /// # Safety
    /// The directive must be what a compiler passed for an exit.
    #[inline]
    pub unsafe fn exit(&self, lane: &mut Lane, items: &mut Items, directive: &Directive) -> Result<()> {
        // SAFETY: the caller's promise.
        let construct = &unsafe { directive.decode(ConstructKind::Exit, items) }?;
        self.observed(lane, construct, |lane| {
            let released = self.retry(|| {
                let (table, plan) = (self.table.read(&mut lane.reader), &mut lane.plan);
                plan.place_sections(&table, construct)?;
                plan.place_pointers(&table, construct)?;
                Ok(plan.may_release_shared(construct) && plan.lower_counts_shared(&table, construct.kind))
            })?;
            if lane.plan.rules.listening {
                lane.plan.note_absent(construct);
            }
            // SAFETY: the caller's promise.
            let result = if released { Ok(()) } else { unsafe { self.unmap_as_writer(lane, Some(construct)) } };
            lane.plan.tell_notes(self, construct);
            result
        })
    }

    /// Takes a `target` construct's counts off its mappings, and copies back and frees those that end.
    #[inline(always)]
    pub(super) unsafe fn unmap_items(&self, lane: &mut Lane, construct: &Construct<'_>) -> Result<()> {
        let Lane { reader, plan, .. } = lane;
        if plan.may_release_shared(construct) {
            let mut table = self.table.read(reader);
            let only_deferred = !table.deferred().is_empty();
            table.deferred().clear();
            if only_deferred || plan.lower_counts_shared(&table, construct.kind) {
                return Ok(());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.unmap_as_writer(lane, Some(construct)) }
    }

    /// Without a `construct`, nothing is copied back. The only marks that the plan may still have are on its new
    /// mappings, which have been downloaded already.
    #[inline(never)]
    unsafe fn unmap_as_writer(&self, lane: &mut Lane, construct: Option<&Construct<'_>>) -> Result<()> {
        let had_marks = std::mem::take(&mut lane.plan.marked);
        let mut result = self.retry(|| {
            let Lane { plan, queue, .. } = &mut *lane;
            let mut table = self.table.write();
            plan.lower_counts(&mut table)?;
            if let Some(construct) = construct {
                plan.plan_downloads(&table, construct, |touch| touch.mark == Mark::None && !touch.released);
            }
            if !self.copies_under_lock(plan) {
                plan.mark(&table, |touch| touch.last);
                plan.outdate_recipes_if_busy(&mut table);
                return Ok(Ok(()));
            }
            // SAFETY: the caller's promise; the lock keeps the device ranges alive, and the queue is synchronous.
            let copied = unsafe { plan.submit(&mut **queue) }.map_err(Into::into);
            conclude(plan, &mut table, &copied);
            Ok(copied)
        })?;
        let deferred = lane.plan.marked;
        if deferred {
            // SAFETY: the caller's promise.
            result = unsafe { lane.run_marked_copies() };
            if result.is_ok() && self.info.watches_mappings {
                lane.plan.touches.iter().filter(|touch| touch.last).for_each(|touch| self.device.unmapped(touch.host));
            }
            conclude(&mut lane.plan, &mut self.table.write(), &result);
        }
        if deferred || had_marks {
            self.gate.open();
        }
        let plan = &mut lane.plan;
        if plan.touches.iter().any(|touch| touch.last) {
            // Observers must hear that a block is gone before another thread can get it.
            construct.inspect(|construct| plan.tell_notes(self, construct));
            let mut pool = self.pool.lock();
            plan.touches.iter().filter(|touch| touch.last).for_each(|touch| pool.release(touch.block));
            plan.private_block.take().inspect(|&block| pool.release(block));
        }
        result
    }

    /// Undoes an entry whose construct has failed. Nothing is copied back.
    #[cold]
    pub(super) fn abandon(&self, lane: &mut Lane) {
        // Whatever was queued must end before its memory is reused. Its outcome no longer matters.
        let _ = lane.queue.finish();
        lane.plan.drop_copies();
        lane.plan.undo_attachments(&mut self.table.write());
        self.unmark_all_but_new(lane);
        // SAFETY: without a construct nothing is copied, so nothing can fail either.
        let _ = unsafe { self.unmap_as_writer(lane, None) };
        self.free_privates(lane);
    }

    #[inline]
    pub(super) fn free_privates(&self, lane: &mut Lane) {
        if let Some(block) = lane.plan.private_block.take() {
            self.pool.lock().release(block);
        }
    }
}

#[inline(always)]
fn conclude(plan: &mut Plan, table: &mut Table, copied: &Result<()>) {
    if copied.is_ok() { plan.remove_ended(table) } else { plan.restore_counts(table) }
}
