//! Decides a `target update`: each item copies whatever part of it is mapped, and no count changes.

use ferry_model::{Construct, HostRange, MapFlags, Role};

use super::place::refusal;
use super::rules::{Motion, Stop};
use super::{Note, Phase, Plan};
use crate::error::{Fault, Subject};
use crate::table::{MappingId, Table};

/// How much of an item is mapped.
#[derive(Default)]
struct Coverage {
    /// One of the mappings that it touches.
    mapping: Option<MappingId>,
    gaps: bool,
}

impl Plan {
    #[inline(always)]
    pub fn plan_update(&mut self, table: &Table, construct: &Construct<'_>) -> Result<(), Stop> {
        self.reset(table);
        for (index, item) in construct.items.iter().enumerate() {
            let motion = if item.flags.contains(MapFlags::TO) { Motion::ToDevice } else { Motion::FromDevice };
            let mut coverage = Coverage::default();
            match item.role {
                Role::Negative | Role::Undecodable => return Err(refusal(construct, item).into()),
                // The item that spans a struct's members moves nothing itself.
                _ if !motion.applies(item.flags, true) => continue,
                Role::Storage => self.update_range(table, item.range(), motion, index, &mut coverage)?,
                Role::Strided => self.update_strided(table, construct, motion, index, &mut coverage)?,
                Role::Pointer => coverage.gaps = table.pointee(item.begin, &mut self.item_cursor).is_none(),
                _ => continue,
            }
            if coverage.mapping.is_some() && item.is_null() {
                return Err(Fault::NullSection(Subject::in_construct(item, construct)).into());
            }
            if coverage.gaps && !self.rules.unified {
                self.report_gaps(table, construct, index, coverage.mapping)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn update_range(
        &mut self,
        table: &Table,
        range: HostRange,
        motion: Motion,
        item: usize,
        coverage: &mut Coverage,
    ) -> Result<(), Stop> {
        let mut rest = range;
        while let Some((mapped, id)) = table.first_overlapping(rest, &mut self.item_cursor) {
            let place = self.uses.find_or_add(table, id)?;
            self.copy(table, place, rest, (Phase::Entry, motion), item);
            coverage.mapping = Some(id);
            coverage.gaps |= rest.begin < mapped.begin;
            if mapped.end >= rest.end {
                return Ok(());
            }
            rest.begin = mapped.end;
        }
        coverage.gaps = true;
        Ok(())
    }

    #[inline(never)]
    fn update_strided(
        &mut self,
        table: &Table,
        construct: &Construct<'_>,
        motion: Motion,
        item: usize,
        coverage: &mut Coverage,
    ) -> Result<(), Stop> {
        let shape = construct.items.strided(&construct.items[item]);
        let extent = shape.extent();
        if extent.is_empty() {
            return Ok(());
        }
        match table.first_overlapping(extent, &mut self.item_cursor) {
            None => coverage.gaps = true,
            Some((mapped, id))
                if mapped.covers(extent) && table.first_pointer_in(extent, &mut self.pointer_cursor).is_none() =>
            {
                let place = self.uses.find_or_add(table, id)?;
                self.copy_strided(place, shape, motion, item);
                coverage.mapping = Some(id);
            }
            Some(_) => shape.runs().try_for_each(|run| self.update_range(table, run, motion, item, coverage))?,
        }
        Ok(())
    }

    #[cold]
    fn report_gaps(
        &mut self,
        table: &Table,
        construct: &Construct<'_>,
        index: usize,
        id: Option<MappingId>,
    ) -> Result<(), Stop> {
        let item = &construct.items[index];
        let wanted = || match item.role {
            Role::Strided => {
                Subject { range: construct.items.strided(item).extent(), ..Subject::in_construct(item, construct) }
            }
            _ => Subject::in_construct(item, construct),
        };
        match id {
            _ if item.flags.contains(MapFlags::PRESENT) => return Err(Fault::NotPresent(wanted()).into()),
            Some(id) => {
                let fault = Fault::UpdatePastMapping { wanted: wanted(), mapped: Subject::of_mapping(&table.view(id)) };
                self.warn(fault);
            }
            None if self.rules.listening && !item.flags.contains(MapFlags::OMITTED) => {
                self.notes.push(Note::Absent(index))
            }
            None => {}
        }
        Ok(())
    }
}
