//! Changes the table as a plan says. A step that returns a [`Stop`] leaves the table as it was.

use ferry_abi::MapType;

use super::{Extension, Mark, Note, Plan, Stop, Touch};
use crate::table::Table;
use crate::{Construct, ConstructKind, Counts};

/// Entry.
impl Plan {
    /// Counts a construct that changes nothing else, which the read lock suffices for.
    #[inline(always)]
    pub fn raise_counts_shared(&self, table: &Table) {
        self.touches.iter().for_each(|touch| table[touch.id].raise_shared(touch.change));
    }

    /// Puts the new mappings, the counts and the attachments into the table, which may have changed since placing.
    #[inline(always)]
    pub fn install(&mut self, table: &mut Table, construct: &Construct<'_>) -> Result<(), Stop> {
        let before = table.version();
        let is_stale = |touch: &Touch| match touch.new {
            true => table.overlapping(touch.host).next().is_some(),
            false => table[touch.id].serial != touch.serial,
        };
        if before != self.version && self.touches.iter().any(is_stale) {
            return Err(Stop::Again);
        }
        if self.touches.iter().any(|touch| !touch.new && table[touch.id].is_busy()) {
            return Err(Stop::Busy);
        }
        self.insert_created(table, construct);
        if let Err(stop) = self.place_pointers(table, construct).and_then(|()| self.check_holders(table)) {
            self.remove_created(table);
            return Err(stop);
        }
        self.touches.iter().for_each(|touch| table[touch.id].raise(touch.change));
        let mut only_added = true;
        for attachment in &self.attachments {
            let holder = &mut self.touches[attachment.holder];
            holder.repointed = true;
            only_added &= holder.new;
            if attachment.lasting {
                table.set_attached(holder.id, attachment.slot, Some(attachment.value));
            }
        }
        self.extension = only_added.then_some(Extension { before, after: table.version() });
        Ok(())
    }

    /// A copy that is under way has already chosen which bytes to spare, so no pointer may be attached beneath it.
    #[inline(always)]
    fn check_holders(&self, table: &Table) -> Result<(), Stop> {
        let copying = self.attachments.iter().any(|it| table[self.touches[it.holder].id].is_pinned());
        if copying { Err(Stop::Busy) } else { Ok(()) }
    }

    #[inline(always)]
    pub fn insert_created(&mut self, table: &mut Table, construct: &Construct<'_>) {
        for touch in self.touches.created_mut() {
            touch.id = table.insert(touch.new_mapping(construct), &mut self.item_finger);
            touch.serial = table[touch.id].serial;
        }
    }

    #[cold]
    pub fn remove_created(&mut self, table: &mut Table) {
        self.touches.created().iter().rev().for_each(|touch| table.remove(touch.id, &mut self.item_finger));
    }

    /// Takes back the attachments of a failed construct, where no other thread can have seen them.
    #[cold]
    pub fn undo_attachments(&self, table: &mut Table) {
        for attachment in self.attachments.iter().rev().filter(|attachment| attachment.lasting) {
            let holder = &self.touches[attachment.holder];
            if holder.mark == Mark::Busy {
                table.set_attached(holder.id, attachment.slot, attachment.before);
            }
        }
    }
}

/// Exit.
impl Plan {
    /// Whether the construct's end may be only a matter of counts, which the read lock suffices for.
    #[inline(always)]
    pub fn may_release_shared(&self, construct: &Construct<'_>) -> bool {
        let forced = |flags: MapType| flags.contains(MapType::ALWAYS | MapType::FROM);
        let copies = construct.items.any(MapType::ALWAYS) && construct.items.iter().any(|item| forced(item.flags));
        !self.touches.creates_any() && !copies && !self.rules.listening
    }

    /// Lowers the counts of the mappings that outlive the construct, and says whether all of them do.
    #[inline(always)]
    pub fn lower_counts_shared(&mut self, table: &Table, kind: ConstructKind) -> bool {
        // The copies of a mapping that ends may fail, and a failed exit must leave every count as it was.
        if kind == ConstructKind::Exit && self.touches.iter().any(|touch| table[touch.id].ends_after(touch.change)) {
            return false;
        }
        let mut all_released = true;
        for touch in self.touches.iter_mut() {
            let mapping = &table[touch.id];
            touch.released =
                touch.change == Counts::ZERO || mapping.serial != touch.serial || mapping.try_lower(touch.change);
            all_released &= touch.released;
        }
        all_released
    }

    /// Afterwards each touch's `change` is what was really taken, so that a failure can put it back.
    #[inline(always)]
    pub fn lower_counts(&mut self, table: &mut Table) -> Result<(), Stop> {
        for touch in self.touches.iter_mut().filter(|touch| !touch.released) {
            let mapping = &table[touch.id];
            // Another thread's `delete` may have ended the mapping.
            touch.released = mapping.serial != touch.serial;
            let in_use = mapping.is_busy() || mapping.is_pinned() && mapping.ends_after(touch.change);
            if in_use && !touch.released && touch.mark == Mark::None {
                return Err(Stop::Busy);
            }
        }
        for touch in self.touches.iter_mut().filter(|touch| !touch.released) {
            let mapping = &mut table[touch.id];
            touch.change = mapping.lower(touch.change);
            (touch.last, touch.copied) = (mapping.ends_after(Counts::ZERO), false);
        }
        Ok(())
    }

    /// Removes the mappings that have ended, once their copies are done.
    #[inline(always)]
    pub fn remove_ended(&mut self, table: &mut Table) {
        self.marked = false;
        let mut restores = self.extension.filter(|extension| extension.after == table.version());
        // Falling addresses, because the tree removes its highest entries most cheaply.
        for touch in self.touches.iter_mut().rev() {
            restores = restores.filter(|_| touch.last == touch.new);
            if touch.released {
                continue;
            }
            touch.unmark(table);
            if self.rules.listening {
                self.notes.push(if touch.last { Note::Removed } else { Note::Found }(table.view(touch.id)));
            }
            if touch.last {
                table.remove(touch.id, &mut self.item_finger);
            }
        }
        if let Some(extension) = restores {
            table.return_to(extension.before);
        }
    }

    /// Undoes [`lower_counts`](Self::lower_counts), after the copies back have failed.
    #[cold]
    pub fn restore_counts(&mut self, table: &mut Table) {
        self.marked = false;
        for touch in self.touches.iter_mut().filter(|touch| !touch.released) {
            touch.unmark(table);
            table[touch.id].raise(touch.change);
            touch.last = false;
        }
    }
}

/// Marks, which guard mappings while their copies run with no lock held.
impl Plan {
    /// Makes the mappings that `busy` picks busy, which needs the write lock, and pins the others that are copied.
    pub fn mark(&mut self, table: &Table, busy: impl Fn(&Touch) -> bool) {
        for touch in self.touches.iter_mut().filter(|touch| !touch.released) {
            if busy(touch) {
                table[touch.id].set_busy(true);
                touch.mark = Mark::Busy;
            } else if touch.copied {
                table[touch.id].pin();
                touch.mark = Mark::Pinned;
            }
        }
        self.marked = true;
    }

    /// Follows [`mark`](Self::mark) under the write lock, so that no recipe is followed into a busy mapping. The
    /// construct's own mappings count too: others may have written recipes for them while its kernel ran.
    #[inline]
    pub fn outdate_recipes_if_busy(&mut self, table: &mut Table) {
        if self.marked && self.touches.iter().any(|touch| touch.mark == Mark::Busy) {
            let undisturbed = self.extension.filter(|extension| extension.after == table.version());
            table.change_version();
            self.extension = undisturbed.map(|extension| Extension { after: table.version(), ..extension });
        }
    }

    /// Takes the marks off all mappings but those that `keep` picks.
    #[inline]
    pub fn unmark(&mut self, table: &Table, keep: impl Fn(&Touch) -> bool) {
        self.marked = false;
        for touch in self.touches.iter_mut() {
            if keep(touch) {
                self.marked |= touch.mark != Mark::None;
            } else {
                touch.unmark(table);
            }
        }
    }
}

impl Touch {
    #[inline]
    fn unmark(&mut self, table: &Table) {
        match std::mem::take(&mut self.mark) {
            Mark::None => {}
            Mark::Pinned => table[self.id].unpin(),
            Mark::Busy => table[self.id].set_busy(false),
        }
    }
}
