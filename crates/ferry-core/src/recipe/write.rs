//! Notices that a directive repeats, and keeps what deciding it once more gives.

use ferry_abi::{MapType, Role};
use ferry_device::Op;

use super::{Literal, Made, Recipe, SLOTS, Slot, slot_of};
use crate::plan::{Plan, Stop, Touch};
use crate::table::Table;
use crate::{Construct, ConstructKind, Directive, Environment, Lane};

/// Writing a recipe costs about as much as a construct, so a directive must first show that it repeats.
const SIGHTINGS: u32 = 3;
/// The most device memory that one recipe, and that all of a lane's, keep for their mappings and private items.
const MAX_BYTES: usize = 64 << 10;
const MAX_TOTAL_BYTES: usize = 1 << 20;

impl Environment {
    /// Counts a construct that has just been decided in full, and writes its recipe once it has come often enough.
    ///
    /// # Safety
    /// The construct must have been decoded from the directive.
    #[inline]
    pub(crate) unsafe fn count_toward_recipe(
        &self,
        lane: &mut Lane,
        digest: Option<u64>,
        directive: &Directive,
        construct: &Construct<'_>,
    ) {
        let Some(digest) = digest else { return };
        if lane.recipes.slots.is_empty() {
            lane.recipes.slots.resize_with(SLOTS, Slot::default);
        }
        let (slot, seen) = (&mut lane.recipes.slots[slot_of(digest)], digest ^ lane.plan.version);
        // A recipe that is in use keeps its slot, or two directives would keep displacing each other.
        let in_use = std::mem::take(&mut slot.found)
            && slot.recipe.as_ref().is_some_and(|it| it.kind.is_some() && it.version == lane.plan.version);
        slot.sightings = if slot.seen == seen && !in_use { slot.sightings.saturating_add(1) } else { 1 };
        slot.seen = seen;
        if slot.sightings == SIGHTINGS {
            // SAFETY: the caller's promise.
            unsafe { self.write_recipe(lane, digest, directive, construct) };
        }
    }

    #[cold]
    unsafe fn write_recipe(&self, lane: &mut Lane, digest: u64, directive: &Directive, construct: &Construct<'_>) {
        let Lane { recipes, plan, .. } = lane;
        if recipes.bytes > MAX_TOTAL_BYTES - MAX_BYTES {
            recipes.release_memory(&mut self.pool.lock());
        }
        let recipe = recipes.slots[slot_of(digest)].recipe.get_or_insert_default();
        recipes.bytes -= recipe.bytes;
        recipe.discard(&mut self.pool.lock());
        let is_target = construct.kind == ConstructKind::Target;
        // SAFETY: the caller's promise.
        if !unsafe { recipe.signature.take(&directive.clauses, construct.items, is_target) } {
            return;
        }
        let mut table = self.table.write();
        // Under the lock, the version and the rules belong together.
        (recipe.version, plan.rules.unified) = (table.version(), self.shares_host_memory());
        let rehearsed = match is_target {
            true => self.rehearse_target(&mut table, plan, recipe, construct),
            false => self.rehearse_update(&table, plan, recipe, construct),
        };
        drop(table);
        if matches!(rehearsed, Ok(true)) && !plan.has_notes() {
            refill(&mut recipe.claims, plan.touches.iter().filter(|touch| !touch.new).map(Touch::claim));
            recipe.kind = Some(construct.kind);
            recipes.bytes += recipe.bytes;
        } else {
            recipe.discard(&mut self.pool.lock());
        }
        plan.reset();
    }

    fn rehearse_update(
        &self,
        table: &Table,
        plan: &mut Plan,
        recipe: &mut Recipe,
        construct: &Construct<'_>,
    ) -> Result<bool, Stop> {
        recipe.made.clear();
        plan.plan_update(table, construct)?;
        Ok(self.keep_copies(plan, &mut recipe.before))
    }

    /// Decides the construct from its entry to its exit, copies nothing, and leaves the table as it was. Says whether
    /// the result can serve as a recipe.
    fn rehearse_target(
        &self,
        table: &mut Table,
        plan: &mut Plan,
        recipe: &mut Recipe,
        construct: &Construct<'_>,
    ) -> Result<bool, Stop> {
        if !plan.separate.is_empty() {
            return Ok(false);
        }
        plan.place_sections(table, construct)?;
        plan.group_absent(construct)?;
        let (bytes, limits) = (plan.bytes_to_allocate(&self.info, construct), self.options.pool);
        if [Some(MAX_BYTES), limits.largest, limits.idle].into_iter().flatten().any(|limit| bytes > limit) {
            return Ok(false);
        }
        plan.allocate(&mut self.pool.lock(), &self.info, construct)?;
        let made = |touch: &Touch| Made {
            mapping: touch.new_mapping(construct),
            clause: construct.items[touch.item as usize].index,
        };
        refill(&mut recipe.made, plan.touches.created().iter().map(made));
        (recipe.bytes, recipe.private_block) = (bytes, plan.private_block.take());

        plan.insert_created(table, construct);
        let decided = plan.place_pointers(table, construct).map(|()| {
            // Attaching changes the table, so it is left to the usual path.
            !plan.attaches_pointers() && self.keep_decisions(table, plan, recipe, construct)
        });
        plan.remove_created(table);
        table.return_to(recipe.version);
        decided
    }

    fn keep_decisions(&self, table: &Table, plan: &mut Plan, recipe: &mut Recipe, construct: &Construct<'_>) -> bool {
        recipe.touches.copy_from(&plan.touches);
        recipe.places.clone_from(&plan.places);
        plan.collect_arguments(construct);
        recipe.arguments.clone_from(&plan.arguments);
        let passed = construct.items.iter().filter(|item| item.flags.contains(MapType::TARGET_PARAM)).zip(1..);
        let literals = passed.filter(|(item, _)| item.role == Role::Literal);
        refill(&mut recipe.literals, literals.map(|(item, argument)| Literal { argument, clause: item.index }));

        plan.plan_uploads(table, construct);
        plan.plan_private_uploads(construct);
        let cheap = self.keep_copies(plan, &mut recipe.before);
        plan.plan_downloads_ahead(table, construct, |_| true);
        self.keep_copies(plan, &mut recipe.after) && cheap
    }

    /// Moves the planned copies to `kept`, and says whether they may run under the table's lock.
    fn keep_copies(&self, plan: &mut Plan, kept: &mut Vec<Op>) -> bool {
        let cheap = self.copies_under_lock(plan);
        kept.clone_from(&plan.ops);
        plan.drop_copies();
        cheap
    }
}

fn refill<T>(list: &mut Vec<T>, values: impl Iterator<Item = T>) {
    list.clear();
    list.extend(values);
}
