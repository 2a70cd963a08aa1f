//! Runs a construct from its recipe.
//!
//! # Safety
//! Each function takes a directive that a compiler passed. A recipe that matches holds its copies and its arguments.

use ferry_abi::{Direction, Items};
use ferry_device::{DeviceError, Op, Queue};

use super::{Literal, Made, Recipe};
use crate::plan::Plan;
use crate::sync::Reader;
use crate::table::{Finger, NewMapping, Origin, Table};
use crate::{Construct, ConstructKind, Directive, Environment, Error, Lane, Region, Result};

/// How far a recipe got.
enum Followed {
    /// The table has changed, and nothing was done.
    No,
    /// It has failed, and the table is as it was.
    Failed(Error),
    Wholly,
    /// The construct has its counts, and its end must be decided in full: another thread has used its mappings
    /// meanwhile, or it has failed.
    UpToExit(Result<()>),
}

impl Environment {
    /// `None` if there is no recipe to follow, and nothing was done.
    #[inline(always)]
    pub(crate) unsafe fn follow_update_recipe(
        &self,
        lane: &mut Lane,
        digest: u64,
        directive: &Directive,
    ) -> Option<Result<()>> {
        // SAFETY: the caller's promise; the lock keeps the device ranges alive.
        unsafe {
            let recipe = lane.recipes.find(digest, ConstructKind::Update, &directive.clauses)?;
            let table = self.table.read(&mut lane.reader);
            if table.version() != recipe.version {
                return None;
            }
            Some(lane.queue.transfer(&recipe.before).map_err(|error| self.fail(error).at(directive.location)))
        }
    }

    /// `None` if there is no recipe to follow, and nothing was done.
    #[inline(always)]
    pub(crate) unsafe fn follow_target_recipe(
        &self,
        lane: &mut Lane,
        items: &mut Items,
        digest: u64,
        directive: &Directive,
        region: &Region,
    ) -> Option<Result<()>> {
        let Lane { recipes, reader, queue, plan, .. } = lane;
        // SAFETY: the caller's promise.
        unsafe {
            let recipe = recipes.find(digest, ConstructKind::Target, &directive.clauses)?;
            for &Literal { argument, clause } in &recipe.literals {
                recipe.arguments[argument as usize] = directive.clauses.literal(clause as usize);
            }
            let followed = match recipe.made.is_empty() && recipe.after.is_empty() {
                true => self.follow_as_reader(reader, &mut **queue, recipe, directive, region),
                false => self.follow_as_writer(&mut **queue, recipe, directive, region),
            };
            let result = match followed {
                Followed::Wholly => return Some(Ok(())),
                Followed::No => return None,
                Followed::Failed(error) => Err(error),
                Followed::UpToExit(so_far) => {
                    recipe.become_plan(plan);
                    recipes.hand_over(digest);
                    self.finish_in_full(lane, items, directive, so_far)
                }
            };
            Some(result.map_err(|error| error.on(self.number).at(directive.location)))
        }
    }

    /// All the data is on the device and stays there. The counts are deferred, for a writer to apply if one comes.
    #[inline(always)]
    unsafe fn follow_as_reader(
        &self,
        reader: &mut Reader<Table>,
        queue: &mut dyn Queue,
        recipe: &mut Recipe,
        directive: &Directive,
        region: &Region,
    ) -> Followed {
        let mut table = self.table.read(reader);
        if table.version() != recipe.version {
            return Followed::No;
        }
        // SAFETY: the caller's promise; the lock keeps the device ranges alive.
        if let Err(error) = unsafe { copy(queue, &recipe.before) } {
            return Followed::Failed(error.into());
        }
        table.deferred().extend_from_slice(&recipe.claims);
        drop(table);
        // SAFETY: the caller's promise; the counts keep the device ranges alive.
        let result = unsafe { recipe.run_kernel(queue, directive, region) };
        let mut table = self.table.read(reader);
        if table.deferred().len() != recipe.claims.len() {
            return Followed::UpToExit(result);
        }
        table.deferred().clear();
        result.map_or_else(Followed::Failed, |()| Followed::Wholly)
    }

    /// The construct makes mappings, or copies back.
    #[inline(never)]
    unsafe fn follow_as_writer(
        &self,
        queue: &mut dyn Queue,
        recipe: &mut Recipe,
        directive: &Directive,
        region: &Region,
    ) -> Followed {
        let (mut table, finger) = (self.table.write(), &mut Finger::default());
        if table.version() != recipe.version {
            return Followed::No;
        }
        // SAFETY: the caller's promise; the recipe owns the new device ranges, and the lock keeps the others alive.
        if let Err(error) = unsafe { copy(queue, &recipe.before) } {
            return Followed::Failed(error.into());
        }
        recipe.claims.iter().for_each(|claim| table[claim.id].raise(claim.counts));
        for (touch, &Made { mapping, clause }) in recipe.touches.created_mut().iter_mut().zip(&recipe.made) {
            // SAFETY: the clause is one of these.
            let name = unsafe { directive.clauses.name(clause as usize) };
            let origin = Origin { name, location: directive.location };
            touch.id = table.insert(NewMapping { origin, ..mapping }, finger);
            touch.serial = table[touch.id].serial;
            table[touch.id].raise(touch.change);
        }
        let version = table.version();
        drop(table);
        // SAFETY: the caller's promise; the counts keep the device ranges alive.
        if let failed @ Err(_) = unsafe { recipe.run_kernel(queue, directive, region) } {
            return Followed::UpToExit(failed);
        }

        let mut table = self.table.write();
        let as_planned = table.version() == version
            && recipe.touches.iter().all(|touch| {
                let ends = table[touch.id].ends_after(touch.change);
                ends == touch.new && !(ends && table[touch.id].is_pinned())
            });
        if !as_planned {
            return Followed::UpToExit(Ok(()));
        }
        // SAFETY: as for the uploads.
        if let Err(error) = unsafe { copy(queue, &recipe.after) } {
            return Followed::UpToExit(Err(error.into()));
        }
        recipe.claims.iter().for_each(|claim| _ = table[claim.id].lower(claim.counts));
        recipe.touches.created().iter().rev().for_each(|touch| table.remove(touch.id, finger));
        table.return_to(recipe.version);
        Followed::Wholly
    }

    /// Ends a construct whose recipe has become the lane's plan.
    #[cold]
    unsafe fn finish_in_full(
        &self,
        lane: &mut Lane,
        items: &mut Items,
        directive: &Directive,
        so_far: Result<()>,
    ) -> Result<()> {
        let Directive { ref clauses, location, nowait } = *directive;
        // SAFETY: the caller's promise. Decoding for an exit reads through no pointer, which may be gone by now.
        unsafe {
            let result = so_far.and(items.decode(clauses, Direction::Exit, location).map_err(Error::from));
            self.finish_target(lane, &Construct { kind: ConstructKind::Target, items, location, nowait }, result)
        }
    }
}

impl Recipe {
    #[inline(always)]
    unsafe fn run_kernel(&mut self, queue: &mut dyn Queue, directive: &Directive, region: &Region) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { region.launch(queue, &mut self.arguments, directive.nowait) }.map_err(|error| region.fault(error))
    }

    #[cold]
    fn become_plan(&self, plan: &mut Plan) {
        plan.reset();
        plan.rules.listening = false;
        plan.touches.copy_from(&self.touches);
        plan.places.clone_from(&self.places);
        plan.private_block = self.private_block;
    }
}

#[inline(always)]
unsafe fn copy(queue: &mut dyn Queue, steps: &[Op]) -> Result<(), DeviceError> {
    // SAFETY: the caller's promise; a device that has recipes is synchronous.
    if steps.is_empty() { Ok(()) } else { unsafe { queue.transfer(steps) } }
}
