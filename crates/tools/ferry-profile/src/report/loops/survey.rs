//! Searches a loop, and the procedures that lead from it to an array's directives, for the host's uses of that array.

use std::collections::HashMap;

use ferry_symbols::variables::Access;

use super::host_use::{Found, Search};
use super::mention::Names;
use super::{Planner, Resident, names_of, with_steady_length};
use crate::record::history::Use;
use crate::record::program::Holder;
use crate::source::{Source, Statement};

/// The loop or a procedure, and what it calls the array.
#[derive(Clone)]
pub struct Frame<'a> {
    pub file: &'a str,
    pub source: &'a Source,
    pub scope: &'a Statement,
    pub holder: Holder,
}

impl Frame<'_> {
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self.scope, other.scope) && self.holder.item == other.holder.item
    }
}

#[derive(Default)]
pub struct Survey<'a> {
    pub frames: Vec<(Frame<'a>, Found)>,
    /// Whether a procedure on the way could not be searched.
    is_partial: bool,
}

impl<'a> Survey<'a> {
    pub fn any(&self, test: impl Fn(&Found) -> bool) -> bool {
        self.frames.iter().any(|(_, found)| test(found))
    }

    pub fn found(&self, frame: &Frame<'a>) -> Option<&Found> {
        self.frames.iter().find(|(other, _)| other.is_same(frame)).map(|(_, found)| found)
    }

    /// Whether the array gets new storage on the way to a directive.
    pub fn is_allocated(&self) -> bool {
        self.frames.iter().any(|(it, _)| names_of(&it.holder, it.source).is_allocated(it.scope))
    }

    /// Whether all that the host does in the loop is understood, and changes nothing.
    pub fn cannot_write(&self) -> bool {
        !self.is_partial && !self.any(|it| it.effect.writes || it.effect.escapes || it.effect.is_opaque)
    }
}

impl<'a> Planner<'a> {
    /// That of the call at `depth`.
    pub(super) fn frame(&self, resident: &Resident<'a>, of: &Use, depth: usize) -> Option<Frame<'a>> {
        let around = &resident.around;
        if depth == around.callers.len() {
            let source = self.sources.get(around.file)?;
            return Some(Frame {
                file: around.file,
                source,
                scope: around.statement(source)?,
                holder: resident.holder.clone(),
            });
        }
        let (file, line) = self.calls(of).get(depth)?.as_ref()?;
        let source = self.sources.get(file)?;
        let scope = source.procedure_around(*line)?;
        Some(Frame { file, source, scope, holder: with_steady_length(self.holder(of, depth)?, scope) })
    }

    fn search<'s>(&'s self, frame: &Frame<'s>, names: Names) -> Search<'s> {
        // The variables of Fortran's main program are its procedures' too.
        let is_global = frame.holder.line.is_none() || frame.source.is_fortran || frame.holder.access == Access::Own;
        Search::new(&self.procedures, frame.file, names, is_global)
    }

    /// `all` are the arrays of the same loop.
    pub(super) fn survey(&self, resident: &Resident<'a>, all: &[&Resident<'a>]) -> Survey<'a> {
        let (mut survey, mut frames) = (Survey::default(), Vec::<(Frame<'a>, HashMap<u32, bool>)>::new());
        for (_, of) in &resident.uses {
            let mut is_followed = true;
            for (depth, call) in self.calls(of).iter().enumerate().skip(resident.around.callers.len()).rev() {
                let frame = self.frame(resident, of, depth);
                let was_followed = std::mem::replace(&mut is_followed, frame.is_some());
                survey.is_partial |= frame.is_none();
                let Some(frame) = frame else { continue };
                let index = frames.iter().position(|(other, _)| other.is_same(&frame)).unwrap_or_else(|| {
                    frames.push((frame, HashMap::new()));
                    frames.len() - 1
                });
                let leading = call.iter().filter(|_| depth + 1 != self.calls(of).len());
                leading.for_each(|(_, line)| *frames[index].1.entry(*line).or_insert(true) &= was_followed);
            }
        }
        // A name that the array takes in a swap gets its updates from the array that has it at first.
        let is_taken = |name: &str| all.iter().any(|other| other.holder.names[0] == name);
        for (frame, own_lines) in frames {
            let mut search = self.search(&frame, names_of(&frame.holder, frame.source));
            let procedure = frame.source.procedure_around(frame.scope.first()).unwrap_or(frame.scope);
            search.add_aliases(procedure, &|name| !std::ptr::eq(procedure, frame.scope) && is_taken(name));
            search.own_lines = own_lines;
            let found = search.run(frame.scope);
            survey.frames.push((frame, found));
        }
        survey
    }

    /// Whether the host reads the array after a swap, by a name for which none of the loop's arrays gets an update.
    pub(super) fn is_read_as_another(&self, resident: &Resident<'a>, all: &[&Resident<'a>]) -> bool {
        let frame = resident.uses.first().and_then(|(_, of)| self.frame(resident, of, resident.around.callers.len()));
        frame.is_some_and(|frame| {
            let mut names = names_of(&frame.holder, frame.source);
            names.all = names.partners(frame.scope);
            names.all.retain(|name| all.iter().all(|other| !other.holder.names.contains(name)));
            !names.all.is_empty() && self.search(&frame, names).run(frame.scope).effect.reads
        })
    }
}
