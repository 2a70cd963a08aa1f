//! Runs a plan's copies: under the table's lock if they are cheap, and otherwise with their mappings marked.

use ferry_device::Queue;

use crate::plan::{Plan, Touch};
use crate::{Environment, Lane, Result};

impl Environment {
    /// Whether the planned copies are so cheap that marking their mappings would cost more than running them.
    #[inline]
    pub(crate) fn copies_under_lock(&self, plan: &Plan) -> bool {
        !self.info.watches_mappings && plan.cost <= plan.rules.max_locked_cost
    }

    /// Lets other threads at the marked mappings again.
    #[inline]
    pub(super) fn unmark(&self, lane: &mut Lane) {
        self.unmark_all_but(lane, |_| false);
    }

    /// As [`unmark`](Self::unmark), for a construct that is about to remove the mappings that it made.
    pub(super) fn unmark_all_but_new(&self, lane: &mut Lane) {
        self.unmark_all_but(lane, |touch| touch.new);
    }

    #[inline(always)]
    fn unmark_all_but(&self, lane: &mut Lane, keep: impl Fn(&Touch) -> bool) {
        if lane.plan.marked {
            lane.plan.unmark(&self.table.read(&mut lane.reader), keep);
            self.gate.open();
        }
    }
}

impl Lane {
    /// Runs the copies that were left for after the lock, if there are any, and waits for them.
    ///
    /// # Safety
    /// The host ranges of the planned copies must be valid.
    #[inline(always)]
    pub(super) unsafe fn run_marked_copies(&mut self) -> Result<()> {
        if !self.plan.marked {
            return Ok(());
        }
        // SAFETY: the caller's promise; the marks keep the device ranges alive.
        let submitted = unsafe { self.plan.submit(&mut *self.queue) };
        Ok(submitted.and(self.queue.finish())?)
    }
}

impl Plan {
    /// Hands the planned copies to `queue`.
    ///
    /// # Safety
    /// Their ranges must stay valid until the queue has finished.
    #[inline]
    pub(super) unsafe fn submit(&mut self, queue: &mut dyn Queue) -> ferry_device::Result<()> {
        if self.cost == 0 {
            return Ok(());
        }
        if !self.undefined.is_empty() {
            self.ops.append(&mut self.undefined);
        }
        // SAFETY: the caller's promise.
        let result = unsafe {
            let batch = if self.ops.is_empty() { Ok(()) } else { queue.transfer(&self.ops) };
            batch.and_then(|()| self.rects.iter().try_for_each(|rect| queue.copy_rect(rect)))
        };
        self.drop_copies();
        result
    }
}
