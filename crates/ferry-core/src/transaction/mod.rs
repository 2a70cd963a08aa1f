//! Applies one construct's [`Plan`]: takes the locks, changes the table, and hands copies and kernels to a queue.
//!
//! A `target` construct is a commit, a kernel and a release. A plan from the cache goes through the same three as a new
//! one, and only leaves out the deciding between their steps. Each keeps two promises:
//!
//! - Other threads see a mapping absent or complete. Cheap copies run under the table's lock; for others the mappings
//!   are marked, and the copies run with no lock held.
//! - A construct that fails leaves the table as it was.

mod apply;

use std::sync::atomic::Ordering::Relaxed;

use ferry_device::{Cause, DeviceError, Kernel, Launch, Queue};
use ferry_model::{Construct, ConstructKind, Convention, Geometry, MapFlags};

use crate::environment::Environment;
use crate::error::{Error, Fault, Result};
use crate::event::Event;
use crate::plan::{MappingUse, Mark, Note, Phase, Plan, Stop};
use crate::sync::{ReadGuard, Reader};
use crate::table::Table;

/// The kernel of a `target` construct, and how it is to be run.
#[derive(Clone, Copy)]
pub struct Region {
    pub kernel: Kernel,
    pub name: &'static std::ffi::CStr,
    pub geometry: Geometry,
    pub convention: Convention,
}

/// Where a transaction's plan comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// It is decided on the way.
    New,
    /// As `New`, and the program goes on during the entry's copies, so every mapping that is copied to stays busy.
    Split,
    /// It is complete, and its copies are cheap.
    Cache,
}

/// One construct under way. Its items come from a [`Directive`](ferry_model::Directive) whose call has not returned.
pub struct Transaction<'a> {
    pub environment: &'a Environment,
    pub queue: &'a mut dyn Queue,
    pub plan: &'a mut Plan,
    pub construct: Construct<'a>,
    pub source: Source,
}

/// The entry.
impl Transaction<'_> {
    /// Decides a new plan's entry, and commits it. Cheap copies are done; others are left, with their mappings marked.
    #[inline(always)]
    pub fn map(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        let (environment, mut needs_writer) = (self.environment, self.source == Source::Split);
        let copied = environment.retry(
            #[inline(always)]
            || {
                let mut table = environment.table.read(reader);
                self.plan.place_sections(&table, &self.construct)?;
                self.plan.repeatable = !needs_writer;
                if self.plan.creates_mappings() || needs_writer {
                    drop(table);
                    return self.map_as_writer();
                }
                self.plan.place_pointers(&table, &self.construct)?;
                needs_writer = !self.plan.attachments().is_empty();
                if needs_writer { Err(Stop::Again) } else { Ok(self.commit_shared(&mut table)) }
            },
        )?;
        if environment.info.watches_mappings {
            self.plan.uses.created().iter().for_each(|used| environment.device.mapped(used.host));
        }
        self.emit_notes();
        copied.inspect_err(|_| self.abandon(reader))
    }

    /// Memory is allocated before the write lock is taken. The inner result is that of the copies.
    #[inline(never)]
    fn map_as_writer(&mut self) -> Result<Result<()>, Stop> {
        let environment = self.environment;
        self.plan.group_absent(&self.construct)?;
        self.plan.allocate(&mut environment.pool.lock(), &environment.info, &self.construct)?;
        let mut table = environment.table.write();
        let committed = apply::check_places(self.plan, &table).and_then(|()| self.commit_exclusive(&mut table));
        drop(table);
        committed.inspect_err(|_| self.plan.deallocate(&mut environment.pool.lock()))
    }

    /// Commits an entry that changes only counts.
    #[inline(always)]
    pub fn commit_shared(&mut self, table: &mut ReadGuard<'_, Table>) -> Result<()> {
        apply::raise_counts_shared(self.plan, table, self.construct.kind);
        self.start_uploads(table)
    }

    /// Commits any entry. The inner result is that of the copies, which come after the table has changed.
    #[inline(always)]
    pub fn commit_exclusive(&mut self, table: &mut Table) -> Result<Result<()>, Stop> {
        apply::insert_created(self.plan, table, &self.construct);
        // Pointers are placed only now, so that they find the construct's own mappings.
        if self.source != Source::Cache {
            let placed = self.plan.place_pointers(table, &self.construct);
            if let Err(stop) = placed.and_then(|()| apply::check_holders(self.plan, table)) {
                apply::remove_created(self.plan, table);
                return Err(stop);
            }
        }
        apply::raise_counts(self.plan, table, self.construct.kind);
        Ok(self.attach_and_upload(table))
    }

    #[inline(always)]
    fn attach_and_upload(&mut self, table: &mut Table) -> Result<()> {
        apply::attach(self.plan, table);
        let copied = self.start_uploads(table);
        if copied.is_err() {
            // The failure is undone after this lock is released, and nobody may see the mappings until then.
            apply::mark(&mut self.plan.uses, table, |used| used.new || used.repointed);
        }
        apply::announce_busy(&self.plan.uses, table);
        copied
    }

    #[inline(always)]
    fn start_uploads(&mut self, table: &Table) -> Result<()> {
        if self.source != Source::Cache {
            if self.plan.rules.listening {
                self.plan.note_entry(table, &self.construct);
            }
            self.plan.plan_uploads(table, &self.construct);
            // A queued kernel needs its new mappings marked even with nothing to upload, to download them without a wait.
            let is_queued = self.construct.kind == ConstructKind::Target && !self.environment.info.synchronous;
            if !self.plan.copies_under_lock(Phase::Entry) || is_queued && self.plan.uses.creates_any() {
                let split = self.source == Source::Split;
                apply::mark(&mut self.plan.uses, table, |used| used.new || used.repointed || split && used.copied);
                return Ok(());
            }
        }
        self.submit(Phase::Entry, 0)
    }

    /// Runs the copies that [`map`](Self::map) has left, and lets other threads at the mappings.
    #[inline]
    pub fn finish_entry(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        self.plan.add_hints();
        let result = self.run_marked_copies(Phase::Entry);
        match result {
            Ok(()) => self.unmark(reader, |_| false),
            Err(_) => self.abandon(reader),
        }
        result
    }
}

/// The kernel.
impl Transaction<'_> {
    /// Runs the kernel of a construct that has been committed, and releases what that has mapped.
    ///
    /// # Safety
    /// The kernel must take the construct's arguments.
    #[inline(always)]
    pub unsafe fn run_region(&mut self, reader: &mut Reader<Table>, region: &Region) -> Result<()> {
        let launch = inlined(
            #[inline(always)]
            |this: &mut Self| {
                let Region { kernel, convention, ref geometry, .. } = *region;
                let (last, nowait) = (this.plan.arguments.len() - 1, this.construct.nowait);
                // Of `[spare, a, b, spare]`, the kernel gets the spare word that stands for its launch environment.
                let words = match convention {
                    Convention::Plain => 1..last,
                    Convention::EnvironmentFirst => 0..last,
                    Convention::EnvironmentLast | Convention::PointerArray => 1..last + 1,
                };
                let arguments = &mut this.plan.arguments[words];
                // SAFETY: these are the kernel's arguments, and the construct's counts keep what they point to alive.
                unsafe { this.queue.launch(Launch { kernel, arguments, convention, geometry, nowait }) }
            },
        );
        let ran = match self.source {
            Source::Cache => launch(self).map_err(|error| kernel_fault(region, error)),
            _ => self.prepare_and_launch(reader, region, launch),
        };
        let result = ran.and_then(|()| self.release(reader));
        if result.is_err() {
            self.abandon(reader);
        }
        result
    }

    /// Decides the arguments, uploads what the entry has left, runs the kernel and waits for it.
    #[inline(always)]
    fn prepare_and_launch(
        &mut self,
        reader: &mut Reader<Table>,
        region: &Region,
        launch: impl Fn(&mut Self) -> Result<(), DeviceError>,
    ) -> Result<()> {
        let (environment, plan) = (self.environment, &mut *self.plan);
        let done = if plan.uses.marked { 0 } else { plan.copies(Phase::Entry).ops.len() };
        if plan.has_privates() {
            // An entry that made no mapping has allocated nothing.
            if !plan.has_private_block() {
                plan.allocate(&mut environment.pool.lock(), &environment.info, &self.construct)?;
            }
            plan.plan_private_uploads(&self.construct);
        }
        plan.collect_arguments(&self.construct);
        plan.add_hints();
        self.submit::<Error>(Phase::Entry, done)?;
        if self.plan.rules.listening {
            self.emit_notes();
            self.emit(Event::Launch { kernel: &region.name.to_string_lossy(), geometry: &region.geometry });
        }
        let ran = if environment.info.synchronous {
            self.unmark(reader, |_| false);
            launch(self)
        } else {
            self.launch_queued(reader, launch)
        };
        ran.map_err(|error| kernel_fault(region, error))
    }

    /// An event tells when the uploads have landed, and other threads can be let at the new mappings. Where waits are
    /// dear, a lone thread keeps those to itself until the end. It then knows that it is their last user, so their
    /// downloads can be queued behind the kernel, and one wait serves the whole construct.
    #[inline(never)]
    fn launch_queued(
        &mut self,
        reader: &mut Reader<Table>,
        launch: impl Fn(&mut Self) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let shared = self.plan.uses.marked && (self.construct.nowait || self.environment.contended.load(Relaxed));
        let uploaded = shared.then(|| self.queue.record()).transpose()?;
        launch(self).or_else(|error| {
            if error.cause() != Cause::NoRoomToLaunch {
                return Err(error);
            }
            self.environment.trim();
            launch(self)
        })?;
        if let Some(uploaded) = uploaded {
            self.queue.wait(uploaded)?;
            self.unmark(reader, |_| false);
        } else if self.plan.uses.marked {
            self.plan.plan_downloads_ahead(&self.environment.table.read(reader), &self.construct);
            self.submit::<DeviceError>(Phase::Exit, 0)?;
        }
        if self.construct.nowait {
            self.queue.expect_idle_wait();
        }
        self.queue.finish()?;
        self.unmark(reader, |used| used.new);
        Ok(())
    }
}

/// The exit, and updates.
impl Transaction<'_> {
    /// Decides and releases `target exit data`.
    #[inline(always)]
    pub fn unmap(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        if self.construct.items.any(MapFlags::COUNTED) {
            self.detach(reader)?;
        }
        let environment = self.environment;
        let released = environment.retry(|| {
            let mut table = environment.table.read(reader);
            self.plan.place_sections(&table, &self.construct)?;
            self.plan.place_pointers(&table, &self.construct)?;
            Ok(self.release_shared(&mut table))
        })?;
        if self.plan.rules.listening {
            self.plan.note_absent(&self.construct);
        }
        if released { Ok(()) } else { self.release_exclusive(true) }
    }

    #[cold]
    fn detach(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        let environment = self.environment;
        let copied = environment.retry(|| {
            let mut table = environment.table.write();
            self.plan.plan_detachments(&table, &self.construct)?;
            apply::check_holders(self.plan, &table)?;
            Ok(self.attach_and_upload(&mut table))
        })?;
        self.emit_notes();
        copied.inspect_err(|_| self.abandon(reader)).and_then(|()| self.finish_entry(reader))
    }

    /// Takes the construct's counts off its mappings, and copies back and removes those that end.
    #[inline(always)]
    fn release(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        if self.plan.uses.is_empty() {
            return Ok(());
        }
        let environment = self.environment;
        let released = self.plan.may_only_count() && self.release_shared(&mut environment.table.read(reader));
        if released { Ok(()) } else { self.release_exclusive(true) }
    }

    /// Says whether that was all.
    #[inline(always)]
    fn release_shared(&mut self, table: &mut ReadGuard<'_, Table>) -> bool {
        self.plan.may_only_count() && apply::lower_counts_shared(self.plan, table, self.construct.kind)
    }

    /// The only marks that the plan may still have are on its new mappings, which have been downloaded already.
    #[inline(never)]
    fn release_exclusive(&mut self, copies_back: bool) -> Result<()> {
        let (environment, had_marks) = (self.environment, std::mem::take(&mut self.plan.uses.marked));
        let mut result = environment.retry(
            #[inline(always)]
            || {
                let mut table = environment.table.write();
                apply::lower_counts(self.plan, &mut table)?;
                if self.source != Source::Cache || !self.plan.repeatable {
                    let wanted = |used: &MappingUse| copies_back && used.mark == Mark::None && !used.released;
                    self.plan.plan_downloads(&table, &self.construct, wanted);
                }
                if !self.plan.copies_under_lock(Phase::Exit) {
                    apply::mark(&mut self.plan.uses, &table, |used| used.last);
                    apply::announce_busy(&self.plan.uses, &mut table);
                    return Ok(Ok(()));
                }
                let copied = self.submit(Phase::Exit, 0);
                self.conclude(&mut table, &copied);
                Ok(copied)
            },
        )?;
        let deferred = self.plan.uses.marked;
        if deferred {
            result = self.run_marked_copies(Phase::Exit);
            if result.is_ok() && environment.info.watches_mappings {
                self.plan.uses.iter().filter(|used| used.last).for_each(|used| environment.device.unmapped(used.host));
            }
            self.conclude(&mut environment.table.write(), &result);
        }
        if deferred || had_marks {
            environment.gate.open();
        }
        result
    }

    #[inline(always)]
    fn conclude(&mut self, table: &mut Table, copied: &Result<()>) {
        if copied.is_ok() { apply::remove_ended(self.plan, table) } else { apply::restore_counts(self.plan, table) }
    }

    /// Undoes an entry whose construct has failed. Nothing is copied back.
    #[cold]
    pub fn abandon(&mut self, reader: &mut Reader<Table>) {
        // Whatever was queued must end before its memory is reused. Its outcome no longer matters.
        let _ = self.queue.finish();
        self.plan.repeatable = false;
        apply::undo_attachments(self.plan, &mut self.environment.table.write());
        self.unmark(reader, |used| used.new);
        let _nothing_to_fail = self.release_exclusive(false);
        self.free();
    }

    /// Gives back the storage that the construct is the last user of, unless the cache is to keep that with the plan.
    #[inline(always)]
    pub fn free(&mut self) {
        // Observers must hear that a block is gone before another thread can get it.
        self.emit_notes();
        self.plan.free(&self.environment.pool);
    }

    /// Decides and runs `target update`.
    #[inline(always)]
    pub fn update(&mut self, reader: &mut Reader<Table>) -> Result<()> {
        let environment = self.environment;
        environment.retry(
            #[inline(always)]
            || {
                let table = environment.table.read(reader);
                self.plan.plan_update(&table, &self.construct)?;
                if self.plan.copies_under_lock(Phase::Entry) {
                    return Ok(self.submit::<DeviceError>(Phase::Entry, 0)?);
                }
                apply::mark(&mut self.plan.uses, &table, |_| false);
                Ok(())
            },
        )?;
        let result = self.run_marked_copies(Phase::Entry);
        self.unmark(reader, |_| false);
        result
    }
}

/// Copies, marks and events.
impl Transaction<'_> {
    /// Hands a phase's copies to the queue, but for the first `done`. The table's lock is held, or the mappings are
    /// marked, or only private storage is written.
    #[inline(always)]
    pub fn submit<E: From<DeviceError>>(&mut self, phase: Phase, done: usize) -> Result<(), E> {
        let copies = self.plan.copies(phase);
        if copies.cost == 0 {
            return Ok(());
        }
        let ops = &copies.ops[done..];
        // SAFETY: a directive vouches for the host bytes of its items, and a plan copies no others. The lock, the marks
        // or the plan's own block keep the device ranges alive until the queue has finished.
        unsafe {
            if !ops.is_empty() {
                self.queue.transfer(ops)?;
            }
            copies.rects.iter().try_for_each(|rect| self.queue.copy_rect(rect))?;
        }
        Ok(())
    }

    /// Runs the copies that were left for after the lock, if there are any, and waits for them.
    #[inline(always)]
    fn run_marked_copies(&mut self, phase: Phase) -> Result<()> {
        if self.plan.uses.marked { Ok(self.submit(phase, 0).and(self.queue.finish())?) } else { Ok(()) }
    }

    /// Lets other threads at the marked mappings again, but for those that `keep` picks.
    #[inline(always)]
    fn unmark(&mut self, reader: &mut Reader<Table>, keep: impl Fn(&MappingUse) -> bool) {
        if self.plan.uses.marked {
            apply::unmark(&mut self.plan.uses, &self.environment.table.read(reader), keep);
            self.environment.gate.open();
        }
    }

    pub fn emit(&self, event: Event<'_>) {
        self.environment.observers.emit(self.environment.number, self.construct.location, event);
    }

    /// Passes the plan's notes on to the observers. No lock may be held.
    #[inline(always)]
    pub fn emit_notes(&mut self) {
        if !self.plan.notes.is_empty() {
            emit_each_note(self.environment, &self.construct, self.plan);
        }
    }
}

#[cold]
fn emit_each_note(environment: &Environment, construct: &Construct<'_>, plan: &mut Plan) {
    for note in plan.notes.drain(..) {
        let warning;
        let event = match note {
            Note::Created(view) => Event::Created(view),
            Note::Found(view) => Event::Found(view),
            Note::Removed(view) => Event::Removed(view),
            Note::Absent(item) => Event::Absent(&construct.items[item]),
            Note::Copy { motion, item, host, device, len } => {
                Event::Copy { motion, item: &construct.items[item], host, device, len }
            }
            Note::Attached { slot, value } => Event::Attached { slot, value },
            Note::Warning(error) => {
                warning = error.on(environment.number).at(construct.location);
                Event::Warning(&warning)
            }
        };
        environment.observers.emit(environment.number, construct.location, event);
    }
}

/// A closure can have an attribute only as an argument.
#[inline(always)]
fn inlined<F>(closure: F) -> F {
    closure
}

#[cold]
fn kernel_fault(region: &Region, error: DeviceError) -> Error {
    Fault::Kernel { name: region.name.to_string_lossy().into_owned(), error }.into()
}
