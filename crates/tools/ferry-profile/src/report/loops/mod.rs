//! Finds the loops that map the same arrays again and again, and plans the data region for each.

mod effect;
mod host_use;
mod mention;
mod plan;
mod survey;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use effect::Procedures;
use ferry_core::ConstructKind;
use ferry_symbols::variables::Access;
use mention::{Names, first_word};

use super::region::Region;
use super::symbols::{Place, Symbols};
use crate::record::history::{Array, Use};
use crate::record::names::{SubjectId, Variable, without_section};
use crate::record::program::Holder;
use crate::record::{Recorder, Tally};
use crate::source::{Kind, Source, Sources, Statement, words};

type Call = Option<(String, u32)>;

/// One loop, reached by one chain of calls.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Loop<'a> {
    callers: &'a [Call],
    file: &'a str,
    lines: RangeInclusive<u32>,
}

impl Loop<'_> {
    fn statement<'s>(&self, source: &'s Source) -> Option<&'s Statement> {
        source.around(*self.lines.start()).find(|it| it.lines == self.lines && it.kind == Kind::Loop)
    }
}

/// One array in one loop.
struct Resident<'a> {
    around: Loop<'a>,
    holder: Holder,
    array: &'a Array,
    bytes: RangeInclusive<usize>,
    /// Those of the array's that lie in the loop, each with its index.
    uses: Vec<(usize, &'a Use)>,
    /// How often the host has changed it between two runs of the loop, if it is known not to do so within one.
    restarts: Option<u64>,
}

struct Planner<'a> {
    recorder: &'a Recorder,
    symbols: &'a Symbols,
    sources: &'a Sources,
    procedures: Procedures<'a>,
}

/// The regions by the time that each would save, and for each subject that one would mend, that one's place.
pub fn plan(recorder: &Recorder, symbols: &Symbols) -> (Vec<Region>, HashMap<SubjectId, Place>) {
    let ways =
        HashSet::<_>::from_iter(recorder.history.arrays.values().flat_map(|it| &it.uses).map(|it| (it.path, it.site)));
    let calls = ways.iter().flat_map(|&(path, site)| {
        // The call into the runtime may have the line of a later statement.
        let lines = [symbols.sites[site as usize].line].into_iter().chain(std::iter::repeat(None));
        let calls = recorder.history.paths[path as usize].iter().rev().zip(lines);
        calls.filter_map(|(call, line)| call.as_ref().map(|it| (&*it.0, line.unwrap_or(it.1))))
    });
    let mut sources = Sources::default();
    calls.clone().for_each(|(file, _)| sources.read(file));
    let planner = Planner { recorder, symbols, sources: &sources, procedures: Procedures::new(&sources, calls) };
    let arrays = recorder.history.arrays.iter().filter(|(_, array)| !array.is_partial);
    let residents = arrays.flat_map(|(&(_, begin, len), array)| planner.residents(array, begin.0..=begin.0 + len - 1));
    let residents = Vec::from_iter(residents);

    let mut by_loop = HashMap::<_, Vec<_>>::new();
    residents.iter().for_each(|resident| by_loop.entry(&resident.around).or_default().push(resident));
    let mut plans = Vec::new();
    for resident in &residents {
        // One item cannot stand for two arrays, and sections that overlap cannot both be mapped.
        let overlaps = |other: &Resident<'_>| {
            other.bytes.contains(resident.bytes.start()) || resident.bytes.contains(other.bytes.start())
        };
        let clashes = |other: &&&Resident<'_>| other.holder.item == resident.holder.item || overlaps(other);
        let all = &by_loop[&resident.around];
        if all.iter().filter(clashes).count() == 1 && !planner.is_read_as_another(resident, all) {
            let survey = planner.survey(resident, all);
            plans.extend((!survey.is_allocated()).then(|| planner.draft(resident, survey)));
        }
    }
    let (mut regions, mut mended) = (BTreeMap::<_, Region>::new(), HashMap::new());
    for (resident, region) in planner.regions(plans) {
        mended.extend(resident.uses.iter().filter_map(|(_, it)| Some((it.subject?, region.place.clone()))));
        let fresh = || Region { maps: BTreeMap::new(), saves: Tally::default(), ..region.clone() };
        regions.entry(region.place.clone()).or_insert_with(fresh).absorb(&region);
    }
    let mut regions = Vec::from_iter(regions.into_values());
    regions.retain(|region| region.saves.bytes != 0);
    mended.retain(|_, place| regions.iter().any(|region| region.place == *place));
    regions.sort_by_key(|region| Reverse(region.saves.nanos));
    (regions, mended)
}

impl<'a> Planner<'a> {
    fn calls(&self, of: &Use) -> &'a [Call] {
        &self.recorder.history.paths[of.path as usize]
    }

    /// What the function of the call at `depth` calls the array.
    fn holder(&self, of: &Use, depth: usize) -> Option<Holder> {
        let listed = || {
            let subject = self.recorder.names.subjects[of.subject.filter(|_| depth + 1 == of.holders.len())?];
            let item = self.recorder.names.expressions[subject.expression?].clone();
            let Variable::Named { declared, .. } = &self.recorder.names.variables[subject.variable] else {
                return None;
            };
            // The name may be a caller's, if this function's own has been optimised away.
            let (file, line) = self.calls(of).last()?.as_ref()?;
            let procedure = self.sources.get(file)?.procedure_around(*line)?;
            words(&item).next().filter(|root| procedure.has_word(root))?;
            let line = declared.as_ref().map(|it| it.line);
            let names = vec![without_section(&item).into()];
            Some(Holder { names, item, count: None, line, module: None, access: Access::Plain, has_container: false })
        };
        of.holders.get(depth)?.clone().or_else(listed)
    }

    /// For each directive and chain of calls. The optimiser makes several uses of one when it unrolls a loop.
    fn mappings(&self, uses: impl Iterator<Item = &'a Use>) -> impl Iterator<Item = (&'a Use, u64)> {
        let mut counts = BTreeMap::new();
        for it in uses {
            // The end of a data region maps nothing.
            let count =
                if it.mappings == 0 && it.kind != ConstructKind::Update { it.downloads.count } else { it.mappings };
            counts.entry((self.calls(it), it.site)).or_insert((it, 0)).1 += count;
        }
        counts.into_values()
    }

    fn residents(&self, array: &'a Array, bytes: RangeInclusive<usize>) -> Vec<Resident<'a>> {
        let (mut found, mut left) = (Vec::new(), Vec::from_iter(self.mappings(array.uses.iter())));
        left.sort_by_key(|&(_, mappings)| mappings);
        while let Some((busiest, mappings)) = left.pop().filter(|&(_, mappings)| mappings >= 2) {
            let mut candidates = self.loops_around(array, busiest).map(|(around, holder)| {
                let uses = array.uses.iter().enumerate().filter(|(_, it)| self.lies_in(it, &around)).collect();
                Resident { around, holder, array, bytes: bytes.clone(), uses, restarts: None }
            });
            let Some(outermost) = candidates.next() else { continue };
            left.retain(|(it, _)| !self.lies_in(it, &outermost.around));
            // A loop over cases sets the array anew for each, and would need updates in every step.
            let changes: u64 = outermost.uses.iter().flat_map(|(_, it)| it.follows.values()).sum();
            let is_better = |inner: &Resident<'a>| {
                inner.uses.len() == outermost.uses.len() && self.survey(inner, &[]).cannot_write()
            };
            let inner = (1..=mappings / 4).contains(&changes).then(|| candidates.find(is_better)).flatten();
            found.push(inner.map_or(outermost, |inner| Resident { restarts: Some(changes), ..inner }));
        }
        found
    }

    fn lies_in(&self, of: &Use, around: &Loop<'_>) -> bool {
        // A call that has lost its line may lie in it, so its changes must not be overlooked.
        let call = self.calls(of).strip_prefix(around.callers).and_then(<[_]>::first);
        call.is_some_and(|call| {
            call.as_ref().is_none_or(|(file, line)| file == around.file && around.lines.contains(line))
        })
    }

    /// The loops around a use that can have a region and before which the array exists and has a name, outermost first.
    fn loops_around(&self, array: &'a Array, of: &Use) -> impl Iterator<Item = (Loop<'a>, Holder)> {
        let calls = self.calls(of);
        let known = calls.iter().enumerate().filter_map(|(depth, call)| {
            let (file, line) = call.as_ref()?;
            Some((depth, file, *line, self.sources.get(file)?))
        });
        known.flat_map(move |(depth, file, line, source)| {
            // A loop that a directive applies to can have nothing before it, and a region's own loops are the kernel's.
            let hosts = Vec::from_iter(source.around(line).take_while(|it| !it.is_kernel()));
            let loops = hosts.windows(2).filter(|pair| pair[1].kind == Kind::Loop && !applies_to_loop(pair[0]));
            Vec::from_iter(loops.map(|pair| pair[1])).into_iter().filter_map(move |statement| {
                let around = Loop { callers: &calls[..depth], file, lines: statement.lines.clone() };
                let has_line = |it: &&Use| self.calls(it).get(depth).is_some_and(Option::is_some);
                let mut uses = array.uses.iter().filter(has_line).filter(|it| self.lies_in(it, &around));
                let holder = with_steady_length(uses.find_map(|it| self.holder(it, depth))?, statement);
                let root = words(&holder.names[0]).next()?;
                let is_visible = match (holder.line, &holder.module) {
                    (Some(line), _) => !around.lines.contains(&line),
                    (None, Some(module)) => {
                        source.sees(source.procedure_around(line)?, module, root)
                            || !self.sources.all().any(|(_, it)| it.hides(module, root))
                    }
                    (None, None) => source.has_word(root),
                };
                let names = names_of(&holder, source);
                (is_visible && !names.is_allocated(statement) && has_room(statement, &names))
                    .then_some((around, holder))
            })
        })
    }
}

/// Whether a loop can be put into a region, or between `enter data` and `exit data` if jumps leave it.
fn has_room(statement: &Statement, names: &Names) -> bool {
    let layout = &statement.layout;
    match statement.exits(names.is_fortran).as_deref() {
        None => false,
        Some([]) => layout.opens_line && (layout.closes_line || !names.is_fortran),
        // After a swap, `exit data` would name another array.
        Some(_) => layout.has_room_before() && layout.has_room_after() && names.partners(statement).is_empty(),
    }
}

fn names_of(holder: &Holder, source: &Source) -> Names {
    Names { all: holder.names.clone(), is_fortran: source.is_fortran, is_container: holder.has_container }
}

/// Puts the number in place of a length that `scope` changes, or that a loop declares.
fn with_steady_length(mut holder: Holder, scope: &Statement) -> Holder {
    let base = without_section(&holder.item).len();
    let base = ["[0:", "[:"].iter().filter_map(|start| holder.item.find(start)).min().unwrap_or(base);
    let parts = holder.item[base..].split(|it: char| !crate::source::is_in_word(it) && !".->".contains(it));
    let parts = parts.flat_map(|it| if it.contains("->") { vec![it] } else { it.split('-').collect() });
    let is_name = |it: &&str| !first_word(it).is_empty() && !it.starts_with(|it: char| it.is_ascii_digit());
    let names = Names { all: parts.filter(is_name).map(String::from).collect(), ..Names::default() };
    if let Some(count) = holder.count
        && (names.is_changed(scope) || scope.kind == Kind::Loop && names.is_declared(scope))
    {
        holder.item = format!("{}[0:{count}]", &holder.item[..base]);
    }
    holder
}

fn applies_to_loop(statement: &Statement) -> bool {
    let loops = ["for", "do", "simd", "distribute", "loop", "taskloop"];
    statement.kind == Kind::Directive && words(&statement.text).any(|word| loops.contains(&word))
}
