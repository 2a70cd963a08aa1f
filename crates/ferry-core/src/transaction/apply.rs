//! The steps in which a plan changes the table. One that returns a [`Stop`] leaves the table as it was.

#![forbid(unsafe_code)]

use ferry_model::{Construct, ConstructKind};

use crate::plan::{MappingUse, Mark, Note, Plan, Stop, Uses};
use crate::sync::ReadGuard;
use crate::table::{Counts, Table};

/// Makes a change that belongs to the plan. If the plan was up to date with the table, it stays so.
#[inline(always)]
fn own_change(plan: &mut Plan, table: &mut Table, change: impl FnOnce(&mut Plan, &mut Table)) {
    let up_to_date = plan.stamp.version == table.version();
    change(plan, table);
    if up_to_date {
        plan.stamp.version = table.version();
    }
}

/// Counts an entry that changes nothing else, which the read lock suffices for.
#[inline(always)]
pub fn raise_counts_shared(plan: &Plan, table: &mut ReadGuard<'_, Table>, kind: ConstructKind) {
    if kind == ConstructKind::Target && !plan.rules.listening {
        // A region takes its counts back itself, so they matter only to a writer that comes before then.
        let deferred = table.deferred();
        for used in plan.uses.iter() {
            deferred.push(used.claim());
        }
    } else {
        plan.uses.iter().for_each(|used| table[used.id].raise_shared(used.change));
        note_entered(plan, table, kind);
    }
}

/// Fails if the table has changed under a plan that was placed before the write lock was taken.
#[inline(always)]
pub fn check_places(plan: &Plan, table: &Table) -> Result<(), Stop> {
    let is_stale = |used: &MappingUse| match used.new {
        true => table.overlapping(used.host).next().is_some(),
        false => table[used.id].serial != used.serial,
    };
    if plan.stamp.version != table.version() && plan.uses.iter().any(is_stale) {
        return Err(Stop::Again);
    }
    if plan.uses.iter().any(|used| !used.new && table[used.id].is_busy()) { Err(Stop::Busy) } else { Ok(()) }
}

/// A copy that is under way has already chosen which bytes to spare, so no pointer may change beneath it.
#[inline(always)]
pub fn check_holders(plan: &Plan, table: &Table) -> Result<(), Stop> {
    let copying = plan.attachments().iter().any(|it| table[plan.uses[it.holder].id].is_in_transfer());
    if copying { Err(Stop::Busy) } else { Ok(()) }
}

#[inline(always)]
pub fn insert_created(plan: &mut Plan, table: &mut Table, construct: &Construct<'_>) {
    own_change(
        plan,
        table,
        #[inline(always)]
        |plan, table| {
            for used in plan.uses.created_mut() {
                used.id = table.insert(used.new_mapping(construct), &mut plan.item_cursor);
                (used.serial, used.last) = (table[used.id].serial, false);
            }
        },
    );
}

#[cold]
pub fn remove_created(plan: &mut Plan, table: &mut Table) {
    plan.uses.created().iter().rev().for_each(|used| table.remove(used.id, &mut plan.item_cursor));
}

#[inline(always)]
pub fn raise_counts(plan: &Plan, table: &mut Table, kind: ConstructKind) {
    plan.uses.iter().for_each(|used| table[used.id].raise(used.change));
    note_entered(plan, table, kind);
}

#[inline(always)]
fn note_entered(plan: &Plan, table: &Table, kind: ConstructKind) {
    if kind == ConstructKind::Enter {
        let counted = plan.uses.iter().filter(|used| !used.new && used.change != Counts::ZERO);
        counted.for_each(|used| table[used.id].set_entered(true));
    }
}

#[inline(always)]
pub fn attach(plan: &mut Plan, table: &mut Table) {
    for number in 0..plan.attachments().len() {
        let attachment = plan.attachments()[number];
        let holder = &mut plan.uses[attachment.holder];
        (holder.repointed, plan.repeatable) = (true, false);
        if attachment.before != attachment.after {
            table.set_attached(holder.id, attachment.slot, attachment.after);
        }
    }
}

/// Takes back the attachments of a failed construct, where no other thread can have seen them.
#[cold]
pub fn undo_attachments(plan: &Plan, table: &mut Table) {
    for attachment in plan.attachments().iter().rev().filter(|it| it.before != it.after) {
        let holder = &plan.uses[attachment.holder];
        if holder.mark == Mark::Busy {
            table.set_attached(holder.id, attachment.slot, attachment.before);
        }
    }
}

/// Lowers the counts of the mappings that outlive the construct, and says whether all of them do.
#[inline(always)]
pub fn lower_counts_shared(plan: &mut Plan, table: &mut ReadGuard<'_, Table>, kind: ConstructKind) -> bool {
    if !table.deferred().is_empty() {
        table.deferred().clear();
        return true;
    }
    // The copies of a mapping that ends may fail, and a failed exit must leave every count as it was.
    if kind == ConstructKind::Exit && plan.uses.iter().any(|used| table[used.id].ends_after(used.change)) {
        return false;
    }
    let mut all_released = true;
    for used in plan.uses.iter_mut() {
        let mapping = &table[used.id];
        used.released = used.change == Counts::ZERO || mapping.serial != used.serial || mapping.try_lower(used.change);
        all_released &= used.released;
    }
    if all_released {
        plan.uses.iter_mut().for_each(|used| used.released = false);
    }
    all_released
}

/// Afterwards each use's `change` is what was really taken, so that a failure can put it back. The plan stays
/// repeatable only if the construct ends exactly the mappings that it made, and finds the pointers that it left.
#[inline(always)]
pub fn lower_counts(plan: &mut Plan, table: &mut Table) -> Result<(), Stop> {
    for used in plan.uses.iter_mut().filter(|used| !used.released) {
        let mapping = &table[used.id];
        // Another thread's `delete` may have ended the mapping.
        used.released = mapping.serial != used.serial;
        let in_use = mapping.is_busy() || mapping.is_in_transfer() && mapping.ends_after(used.change);
        if in_use && !used.released && used.mark == Mark::None {
            return Err(Stop::Busy);
        }
    }
    let (undisturbed, mut as_planned) = (plan.stamp.version == table.version(), true);
    for used in plan.uses.iter_mut() {
        if used.released {
            (as_planned, used.last) = (false, false);
            continue;
        }
        let mapping = &mut table[used.id];
        let planned = used.change;
        used.change = mapping.lower(planned);
        (used.last, used.copied) = (mapping.ends_after(Counts::ZERO), false);
        let same_pointers = undisturbed || mapping.attached == 0 && !used.has_pointers;
        as_planned &= used.last == used.new && used.change == planned && same_pointers;
    }
    plan.repeatable &= as_planned;
    Ok(())
}

/// Removes the mappings that have ended, once their copies are done. Their blocks stay with the plan.
#[inline(always)]
pub fn remove_ended(plan: &mut Plan, table: &mut Table) {
    plan.uses.marked = false;
    own_change(
        plan,
        table,
        #[inline(always)]
        |plan, table| {
            // Falling addresses, because the tree removes its highest entries most cheaply.
            for used in plan.uses.iter_mut().rev().filter(|used| !used.released) {
                unmark_one(used, table);
                if plan.rules.listening {
                    plan.notes.push(if used.last { Note::Removed } else { Note::Found }(table.view(used.id)));
                }
                if used.last {
                    table.remove(used.id, &mut plan.item_cursor);
                }
            }
        },
    );
}

/// Undoes [`lower_counts`], after the copies back have failed.
#[cold]
pub fn restore_counts(plan: &mut Plan, table: &mut Table) {
    plan.uses.marked = false;
    for used in plan.uses.iter_mut().filter(|used| !used.released) {
        unmark_one(used, table);
        table[used.id].raise(used.change);
        used.last = false;
    }
}

/// Guards mappings while their copies run with no lock held. Those that `busy` picks become busy, which needs the
/// write lock and then [`announce_busy`].
pub fn mark(uses: &mut Uses, table: &Table, busy: impl Fn(&MappingUse) -> bool) {
    for used in uses.iter_mut().filter(|used| !used.released) {
        if busy(used) {
            table[used.id].set_busy(true);
            used.mark = Mark::Busy;
        } else if used.copied {
            table[used.id].begin_transfer();
            used.mark = Mark::InTransfer;
        }
    }
    uses.marked = true;
}

/// Keeps every cached plan from being run into a busy mapping.
#[inline]
pub fn announce_busy(uses: &Uses, table: &mut Table) {
    if uses.marked && uses.iter().any(|used| used.mark == Mark::Busy) {
        table.change_version();
    }
}

/// Takes the marks off all mappings but those that `keep` picks.
#[inline]
pub fn unmark(uses: &mut Uses, table: &Table, keep: impl Fn(&MappingUse) -> bool) {
    let mut marked = false;
    for used in uses.iter_mut() {
        if keep(used) {
            marked |= used.mark != Mark::None;
        } else {
            unmark_one(used, table);
        }
    }
    uses.marked = marked;
}

#[inline]
fn unmark_one(used: &mut MappingUse, table: &Table) {
    match std::mem::take(&mut used.mark) {
        Mark::None => {}
        Mark::InTransfer => table[used.id].end_transfer(),
        Mark::Busy => table[used.id].set_busy(false),
    }
}
