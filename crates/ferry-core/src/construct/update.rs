//! `target update`.

use ferry_abi::Items;

use crate::{ConstructKind, Directive, Environment, Lane, Result};

impl Environment {
    /// Runs a construct by its [recipe](crate::recipe) if it has one, and otherwise in full.
    ///
    /// # Safety
    /// The directive must be what a compiler passed for an update.
    #[inline(always)]
    pub unsafe fn update(&self, lane: &mut Lane, items: &mut Items, directive: Directive) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let digest = self.recipe_digest(lane, &directive);
            if let Some(digest) = digest
                && let Some(result) = self.follow_update_recipe(lane, digest, &directive)
            {
                return result;
            }
            // Only this copy needs an address, so a recipe is followed with the directive in registers.
            self.update_in_full(lane, items, digest, &{ directive })
        }
    }

    #[inline(never)]
    unsafe fn update_in_full(
        &self,
        lane: &mut Lane,
        items: &mut Items,
        digest: Option<u64>,
        directive: &Directive,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let construct = &unsafe { directive.decode(ConstructKind::Update, items) }?;
        self.observed(lane, construct, |lane| {
            self.retry(
                #[inline(always)]
                || {
                    let Lane { reader, plan, queue, .. } = &mut *lane;
                    let table = self.table.read(reader);
                    plan.plan_update(&table, construct)?;
                    if self.copies_under_lock(plan) {
                        // SAFETY: the caller's promise; the lock keeps the device ranges alive, and the queue is
                        // synchronous.
                        unsafe { plan.submit(&mut **queue) }?;
                    } else {
                        plan.mark(&table, |_| false);
                    }
                    Ok(())
                },
            )?;
            // SAFETY: the caller's promise.
            let result = unsafe { lane.run_marked_copies() };
            self.unmark(lane);
            lane.plan.tell_notes(self, construct);
            result
        })?;
        // SAFETY: the construct was decoded from the directive.
        unsafe { self.count_toward_recipe(lane, digest, directive, construct) };
        Ok(())
    }
}
