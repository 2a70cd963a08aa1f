//! Chooses each array's map type and updates, so that a region leaves every result as it is.
//!
//! | In the loop | The array gets |
//! |---|---|
//! | Its first copy is an upload, or a kernel changes it | `to`, or `from`, on the region |
//! | The host reads what a kernel has changed | `update from` before that statement |
//! | That has no place | `update from` after each kernel that changes it: the array is *mirrored* |
//! | The host changes it | `update to` before the directive that sent the change, and it is mirrored |
//! | It passes through a line that has an update for such an array | It is mirrored, which makes that update harmless |

use std::collections::HashMap;
use std::ops::RangeInclusive;

use ferry_core::ConstructKind;
use ferry_symbols::variables::Access;

use super::host_use::HostUse;
use super::mention::first_word;
use super::survey::{Frame, Survey};
use super::{Planner, Resident};
use crate::record::Tally;
use crate::record::history::Use;
use crate::report::region::{Exit, Position, Region, Update};
use crate::report::symbols::Place;
use crate::source::{Kind, Statement};

pub struct Plan<'a, 'r> {
    resident: &'r Resident<'a>,
    survey: Survey<'a>,
    /// The directives whose uploads must stay, and those whose downloads bring news.
    senders: Vec<&'a Use>,
    changers: Vec<&'a Use>,
    host_writes: bool,
    is_mirrored: bool,
    /// Whether its updates may stand beside a call, and not beside the directives that the call leads to.
    may_hoist: bool,
}

struct Placed<'a> {
    update: Update,
    frame: Frame<'a>,
    /// The directive or the call that it stands beside.
    beside: Option<RangeInclusive<u32>>,
    /// For one that stands beside the host's statement: whether it runs on every pass.
    is_certain: bool,
}

impl<'a> Resident<'a> {
    fn maps(&self) -> impl Iterator<Item = &'a Use> + Clone {
        self.uses.iter().map(|&(_, it)| it).filter(|it| it.kind != ConstructKind::Update)
    }

    fn changes_role(&self) -> bool {
        self.maps().any(|it| it.changes_role)
    }
}

fn place(file: &str, line: u32) -> Place {
    Place { file: Some(file.into()), line: Some(line), address: None }
}

impl<'a> Placed<'a> {
    fn new(frame: Frame<'a>, line: u32, position: Position, motion: &str, reason: &str) -> Self {
        let (place, item) = (place(frame.file, line), frame.holder.item.clone());
        let update = Update {
            place,
            position,
            motion: motion.into(),
            item,
            condition: None,
            labelled: false,
            reason: reason.into(),
        };
        Self { update, frame, beside: None, is_certain: false }
    }
}

impl<'a> Plan<'a, '_> {
    /// The updates that stand beside the host's statements.
    fn at_host_uses(&self) -> Vec<Placed<'a>> {
        let mut all = Vec::new();
        for (frame, found) in self.survey.frames.iter().filter(|_| !self.is_mirrored && !self.changers.is_empty()) {
            let placed = |at: &HostUse, position, motion, reason| {
                let mut placed = Placed::new(frame.clone(), at.line, position, motion, reason);
                placed.update.condition.clone_from(&at.condition);
                placed.update.labelled = at.is_labelled && position == Position::Before;
                Placed { is_certain: !at.is_in_branch && at.condition.is_none(), ..placed }
            };
            all.extend(found.reads.iter().map(|it| placed(it, Position::Before, "from", "the host reads it here")));
            all.extend(found.escapes.iter().map(|it| placed(it, Position::After, "to", "the host may change it here")));
        }
        all
    }
}

impl<'a> Planner<'a> {
    /// As if the array were alone.
    pub(super) fn draft<'r>(&self, resident: &'r Resident<'a>, survey: Survey<'a>) -> Plan<'a, 'r> {
        let Resident { array, uses, restarts, .. } = resident;
        let accounts = &self.recorder.waste.accounts;
        let overwrites = |it: &Use| {
            it.downloads.count == 0
                && it.subject.and_then(|id| accounts.get(id as usize)).is_some_and(|it| it.overwritten)
        };
        let is_in_loop = |index: usize| uses.iter().any(|&(other, _)| other == index);
        let refreshes = |it: &&Use| {
            let needs = |(&before, &changes): (&usize, &u64)| {
                is_in_loop(before) && (changes != 0 && restarts.is_none() || overwrites(&array.uses[before]))
            };
            it.follows.iter().any(needs)
        };
        let [is_announced, is_fetched] = [0, 1].map(|motion| uses.iter().any(|(_, it)| it.idle[motion].count != 0));
        let mut senders = Vec::from_iter(resident.maps().filter(refreshes));
        // The host may have written the same values on every pass, and a kernel with `alloc` may have written anything.
        let is_scratch = |it: &Use| it.kind == ConstructKind::Target && it.uploads.count + it.downloads.count == 0;
        if senders.is_empty() && survey.any(|it| it.effect.writes) && !is_announced || resident.maps().any(is_scratch) {
            senders = Vec::from_iter(resident.maps().filter(|it| it.uploads.count != 0));
        }
        let changers = Vec::from_iter(resident.maps().filter(|it| it.fetches_changes));
        let host_writes =
            !senders.is_empty() || is_announced && !is_fetched || !is_announced && survey.any(|it| it.effect.writes);
        // Where the program keeps the array present, an unknown call may launch kernels, which an update would undo.
        let is_kept = resident.maps().any(|it| it.kind != ConstructKind::Target);
        let is_unplaced = survey.any(|it| it.is_unplaced || is_kept && !it.escapes.is_empty());
        let may_hoist =
            !is_unplaced && !resident.changes_role() && !resident.maps().any(|it| is_scratch(it) || overwrites(it));
        Plan { resident, survey, senders, changers, host_writes, is_mirrored: host_writes || is_unplaced, may_hoist }
    }

    /// The region for each array alone. There is none if it would add copies, or an update has no place.
    pub(super) fn regions<'r>(&self, mut plans: Vec<Plan<'a, 'r>>) -> Vec<(&'r Resident<'a>, Region)> {
        // Beside the directive an update also sends what the search has missed, so it moves only to spare other arrays.
        let mut users = HashMap::<_, Vec<_>>::new();
        for (index, plan) in plans.iter().enumerate() {
            plan.resident.maps().for_each(|it| users.entry(it.subject).or_default().push(index));
        }
        for (index, plan) in plans.iter_mut().enumerate() {
            plan.may_hoist &= plan.resident.maps().any(|it| users[&it.subject].iter().any(|&other| other != index));
        }
        while self.reconcile(&mut plans) {}

        let placed = plans.iter().filter_map(|plan| Some((plan, self.updates(plan)?)));
        let mut placed = Vec::from_iter(placed);
        placed.retain(|(plan, own)| self.saving(plan, own, &Vec::from_iter(own)).is_some());
        let mut all = Vec::<&Placed<'a>>::new();
        for one in placed.iter().flat_map(|(_, own)| own).filter(|it| it.beside.is_some()) {
            if all.iter().all(|other| other.update != one.update) {
                all.push(one);
            }
        }
        let region = |(plan, own): &(&Plan<'a, 'r>, Vec<Placed<'a>>)| {
            Some((
                plan.resident,
                Region { saves: self.saving(plan, own, &all).unwrap_or_default(), ..self.region(plan, own)? },
            ))
        };
        placed.iter().filter_map(region).collect()
    }

    /// Mirrors the arrays that share a line with one that the host writes. Returns whether anything has changed.
    fn reconcile(&self, plans: &mut [Plan<'a, '_>]) -> bool {
        let mut has_changed = false;
        for writer in 0..plans.len() {
            if !plans[writer].host_writes {
                continue;
            }
            let resident = plans[writer].resident;
            let mut sends = self.updates(&plans[writer]).unwrap_or_default();
            sends.retain(|it| it.update.motion == "to");
            for (_, other) in
                plans.iter_mut().enumerate().filter(|(index, it)| *index != writer && (it.may_hoist || !it.is_mirrored))
            {
                let meets =
                    |placed: &Placed<'a>, resident| self.passes(resident, placed, &placed.frame.scope.lines) != 0;
                if sends.iter().any(|it| meets(it, other.resident))
                    || other.at_host_uses().iter().any(|it| meets(it, resident))
                {
                    (other.is_mirrored, other.may_hoist, has_changed) = (true, false, true);
                }
            }
        }
        has_changed
    }

    /// How often an array comes through `lines` under the name that an update lists.
    fn passes(&self, resident: &Resident<'a>, placed: &Placed<'a>, lines: &RangeInclusive<u32>) -> u64 {
        let (mut by_callers, changes_role) = (HashMap::new(), resident.changes_role());
        for (of, mappings) in self.mappings(resident.maps()) {
            let calls = self.calls(of);
            for (depth, call) in calls.iter().enumerate().skip(resident.around.callers.len()) {
                let is_here =
                    call.as_ref().is_some_and(|(file, line)| file == placed.frame.file && lines.contains(line));
                let has_name = |names: &[String]| names.contains(&placed.frame.holder.names[0]);
                let is_any = of.changes_role || changes_role && depth + 1 != calls.len();
                if is_here && mappings != 0 && (is_any || self.holder(of, depth).is_none_or(|it| has_name(&it.names))) {
                    // Arrays that take turns have each name for their share of the passes.
                    let count = if of.changes_role { mappings.div_ceil(2) } else { mappings };
                    let least = by_callers.entry(&calls[..depth]).or_insert(count);
                    *least = count.min(*least);
                }
            }
        }
        by_callers.values().sum()
    }

    /// `None` if one has no place.
    fn updates(&self, plan: &Plan<'a, '_>) -> Option<Vec<Placed<'a>>> {
        let mut all = plan.at_host_uses();
        let sends =
            plan.senders.iter().map(|of| (of, Position::Before, "to", "the device needs the host's values again"));
        let fetches =
            plan.changers.iter().map(|of| (of, Position::After, "from", "the host goes on with these results"));
        for (of, position, motion, reason) in sends.chain(fetches).filter(|_| plan.is_mirrored) {
            let (frame, statement) = self.call_of(plan, of).or_else(|| self.directive(plan.resident, of))?;
            let line = match position {
                Position::After => statement.layout.has_room_after().then_some(statement.last())?,
                _ => statement.layout.has_room_before().then_some(statement.first())?,
            };
            let mut placed =
                Placed { beside: Some(statement.lines.clone()), ..Placed::new(frame, line, position, motion, reason) };
            placed.update.labelled = statement.layout.is_labelled && position == Position::Before;
            if all.iter().all(|other| other.update != placed.update) {
                all.push(placed);
            }
        }
        Some(all)
    }

    /// The line of its call into the runtime may be one of its clauses or statements.
    fn directive(&self, resident: &Resident<'a>, of: &Use) -> Option<(Frame<'a>, &'a Statement)> {
        let depth = self.calls(of).len().checked_sub(1)?;
        let mut frame = self.frame(resident, of, depth)?;
        // After a swap the loop's name for the array is another's.
        if let Some(holder) = self.holder(of, depth).filter(|it| it.names[0] != frame.holder.names[0]) {
            frame.holder = holder;
        }
        let line = self.symbols.sites[of.site as usize].line.unwrap_or(self.calls(of)[depth].as_ref()?.1);
        let statement = frame.source.around(line).filter(|it| it.is_target()).last()?;
        Some((frame, statement))
    }

    /// The outermost call on the way to a directive in which the host is certain to leave the array alone.
    fn call_of(&self, plan: &Plan<'a, '_>, of: &Use) -> Option<(Frame<'a>, &'a Statement)> {
        let (resident, calls) = (plan.resident, self.calls(of));
        let found = |of: &Use, depth| plan.survey.found(&self.frame(resident, of, depth)?);
        (resident.around.callers.len()..calls.len().checked_sub(1)?).filter(|_| plan.may_hoist).find_map(|depth| {
            let is_quiet = |other: &Use| {
                let is_quiet = |inner| {
                    found(other, inner).is_some_and(|it| !(it.effect.reads || it.effect.writes || it.effect.is_opaque))
                };
                other.kind == ConstructKind::Target && (depth + 1..self.calls(other).len()).all(is_quiet)
            };
            let mut uses = resident.uses.iter().map(|&(_, it)| it);
            let is_safe = uses.all(|it| {
                let calls_here = self.calls(it).starts_with(&calls[..=depth]);
                self.calls(it).get(depth).is_none_or(Option::is_some) && (!calls_here || is_quiet(it))
            });
            let frame = self.frame(resident, of, depth)?;
            let statement = frame.source.around(calls[depth].as_ref()?.1).last().filter(|it| it.kind == Kind::Plain)?;
            let has_room = statement.layout.has_room_before() && statement.layout.has_room_after();
            let is_named = frame.scope.has_word(first_word(&frame.holder.names[0]));
            (is_safe && has_room && is_named && !found(of, depth)?.has_other_calls).then_some((frame, statement))
        })
    }

    /// Whether the region copies the array to the device, and from it.
    fn motions(plan: &Plan<'a, '_>) -> (bool, bool) {
        let first_copy = plan.resident.maps().find(|it| it.uploads.count + it.downloads.count != 0);
        (first_copy.is_some_and(|it| it.uploads.count != 0), !plan.is_mirrored && !plan.changers.is_empty())
    }

    /// With the array's `own` updates at the host's statements, and those of `all` that stand beside its directives.
    fn saving(&self, plan: &Plan<'a, '_>, own: &[Placed<'a>], all: &[&Placed<'a>]) -> Option<Tally> {
        let resident = plan.resident;
        let passes = self.mappings(resident.maps()).map(|(_, count)| count).filter(|&count| count != 0).min()?;
        let mut copies = passes * own.iter().filter(|it| it.is_certain).count() as u64;
        copies += all.iter().filter_map(|it| Some(self.passes(resident, it, it.beside.as_ref()?))).sum::<u64>();
        let [mut spent, mut idle] = [Tally::default(); 2];
        resident.maps().flat_map(|it| [it.uploads, it.downloads]).for_each(|tally| spent += tally);
        resident.uses.iter().flat_map(|(_, it)| it.idle).for_each(|tally| idle += tally);
        let ((to, from), len) = (Self::motions(plan), resident.bytes.clone().count() as u64);
        let at_ends = (u64::from(to) + u64::from(from)) * (1 + resident.restarts.unwrap_or(0));
        let bytes = spent.bytes.checked_sub(copies * len)?.saturating_sub(at_ends * len + idle.bytes);
        let nanos = (spent.nanos as f64 * bytes as f64 / spent.bytes.max(1) as f64) as u64;
        Some(Tally { count: spent.count.saturating_sub(copies + at_ends + idle.count), bytes, nanos })
    }

    fn region(&self, plan: &Plan<'a, '_>, updates: &[Placed<'a>]) -> Option<Region> {
        let Resident { around, holder, uses, .. } = plan.resident;
        let outermost = self.frame(plan.resident, uses.first()?.1, around.callers.len())?;
        let exits = outermost.scope.exits(outermost.source.is_fortran)?;
        let exit =
            |it: &Statement| Exit { line: it.first(), condition: it.pure_condition(), labelled: it.layout.is_labelled };
        let mut region = Region {
            place: place(around.file, *around.lines.start()),
            last_line: *around.lines.end(),
            fortran: outermost.source.is_fortran,
            private: holder.access == Access::Private,
            nowait: uses.iter().any(|(_, it)| it.nowait),
            exits: exits.iter().map(|it| exit(it)).collect(),
            labelled: outermost.scope.layout.is_labelled,
            ..Region::default()
        };
        let (to, from) = Self::motions(plan);
        region.map(&holder.item, to, from);
        updates.iter().for_each(|it| region.update(it.update.clone()));
        for Frame { file, source, scope, holder } in updates.iter().map(|it| &it.frame).chain([&outermost]) {
            let name = first_word(&holder.names[0]);
            if let (Some(module), Some(procedure)) = (&holder.module, source.procedure_around(scope.first()))
                && !source.sees(procedure, module, name)
            {
                region.import(place(file, procedure.layout.heading_ends), module, name);
            }
        }
        for (_, of) in uses {
            for (_, motion) in of.idle.iter().zip(["to", "from"]).filter(|(tally, _)| tally.count != 0) {
                let Some((frame, statement)) = self.directive(plan.resident, of) else { continue };
                let reason = format!("this update {motion} the device then takes effect");
                region.update(Placed::new(frame, statement.first(), Position::Keep, motion, &reason).update);
            }
        }
        Some(region)
    }
}
