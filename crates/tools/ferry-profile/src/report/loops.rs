//! Finds the loops that map the same arrays again and again, and plans the data region for each.
//!
//! The region must leave every result as it is:
//!
//! | In the loop | The array gets |
//! |---|---|
//! | Its first copy is an upload, or a kernel changes it | `to`, or `from`, on the region |
//! | The host reads what a kernel has changed | `update from` before that statement |
//! | The host changes it | `update to` before the directive that sent the change, and `update from` after each kernel that changes it |

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use ferry_core::ConstructKind;
use ferry_symbols::variables::Access;

use super::host_use::Search;
use super::region::{Position, Region, Update};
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
}

struct Planner<'a> {
    recorder: &'a Recorder,
    symbols: &'a Symbols,
    sources: Sources,
    /// By file: the lines that hold a directive, or a call that leads to one.
    offloading: HashMap<&'a str, HashSet<u32>>,
    /// The names of the procedures that hold those.
    offloaders: HashSet<String>,
}

/// The regions by the time that each would save, and for each subject that one would mend, that one's place.
pub fn plan(recorder: &Recorder, symbols: &Symbols) -> (Vec<Region>, HashMap<SubjectId, Place>) {
    let (mut offloading, mut offloaders) = (HashMap::<_, HashSet<_>>::new(), HashSet::new());
    let mut sources = Sources::default();
    for (file, line) in recorder.history.paths.iter().flatten().flatten() {
        if offloading.entry(&**file).or_default().insert(*line) {
            sources.read(file);
            offloaders.extend(sources.get(file).and_then(|it| it.procedure_around(*line)?.name()).map(String::from));
        }
    }
    let planner = Planner { recorder, symbols, sources, offloading, offloaders };
    let arrays = recorder.history.arrays.iter().filter(|(_, array)| !array.is_partial);
    let residents = arrays.flat_map(|(&(_, begin, len), array)| planner.residents(array, begin.0..=begin.0 + len - 1));
    let residents = Vec::from_iter(residents);

    let mut by_loop = HashMap::<_, Vec<_>>::new();
    residents.iter().for_each(|resident| by_loop.entry(&resident.around).or_default().push(resident));
    let (mut regions, mut mended) = (BTreeMap::<_, Region>::new(), HashMap::new());
    for resident in &residents {
        // One item cannot stand for two arrays, and sections that overlap cannot both be mapped.
        let overlaps = |other: &Resident<'_>| {
            other.bytes.contains(resident.bytes.start()) || resident.bytes.contains(other.bytes.start())
        };
        let clashes = |other: &&&Resident<'_>| other.holder.item == resident.holder.item || overlaps(other);
        if by_loop[&resident.around].iter().filter(clashes).count() == 1
            && !planner.is_read_as_another(resident, &by_loop[&resident.around])
            && let Some(region) = planner.region(resident)
        {
            mended.extend(resident.uses.iter().filter_map(|(_, it)| Some((it.subject?, region.place.clone()))));
            let fresh = || Region { maps: BTreeMap::new(), saves: Tally::default(), ..region.clone() };
            regions.entry(region.place.clone()).or_insert_with(fresh).absorb(&region);
        }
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

    /// The place of a directive. The line of its call into the runtime may be one of its clauses or statements.
    fn directive(&self, of: &Use) -> Option<(&'a str, RangeInclusive<u32>)> {
        let (file, line) = self.calls(of).last()?.as_ref()?;
        let (source, line) = (self.sources.get(file)?, self.symbols.sites[of.site as usize].line.unwrap_or(*line));
        Some((file, source.around(line).filter(|it| it.is_target()).last()?.lines.clone()))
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
            Some(Holder { names, item, line, module: None, access: Access::Plain, has_container: false })
        };
        of.holders.get(depth)?.clone().or_else(listed)
    }

    fn residents(&self, array: &'a Array, bytes: RangeInclusive<usize>) -> Vec<Resident<'a>> {
        let (mut found, mut left) = (Vec::new(), Vec::from_iter(array.uses.iter().enumerate()));
        left.sort_by_key(|(_, it)| it.mappings);
        while let Some(&(_, busiest)) = left.last().filter(|(_, it)| it.mappings >= 2) {
            let Some((around, holder)) = self.outermost_loop(array, busiest) else {
                left.pop();
                continue;
            };
            let mut uses = Vec::from_iter(array.uses.iter().enumerate().filter(|(_, it)| self.lies_in(it, &around)));
            uses.sort_by_key(|&(index, _)| index);
            left.retain(|(_, it)| !self.lies_in(it, &around));
            found.push(Resident { around, holder, array, bytes: bytes.clone(), uses });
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

    /// The outermost loop around a use before which the array exists and has a name.
    fn outermost_loop(&self, array: &Array, of: &Use) -> Option<(Loop<'a>, Holder)> {
        let calls = self.calls(of);
        (0..calls.len()).find_map(|depth| {
            let (file, line) = calls[depth].as_ref()?;
            let source = self.sources.get(file)?;
            // A loop that a directive applies to can have nothing before it, and a region's own loops are the kernel's.
            let hosts =
                Vec::from_iter(source.around(*line).take_while(|it| !it.is_target() || it.text.contains("data")));
            let loops = hosts.windows(2).filter(|pair| pair[1].kind == Kind::Loop && !applies_to_loop(pair[0]));
            loops.map(|pair| pair[1]).find_map(|statement| {
                let around = Loop { callers: &calls[..depth], file, lines: statement.lines.clone() };
                let has_line = |it: &&Use| self.calls(it).get(depth).is_some_and(Option::is_some);
                let mut uses = array.uses.iter().filter(has_line).filter(|it| self.lies_in(it, &around));
                let holder = uses.find_map(|it| self.holder(it, depth))?;
                let root = words(&holder.names[0]).next()?;
                let is_visible = match holder.line {
                    Some(line) => !around.lines.contains(&line),
                    None => source.has_word(root) || holder.module.as_ref().is_some_and(|it| source.has_word(it)),
                };
                let is_allocated = self.search(&holder, source, &HashSet::new()).is_allocated(statement);
                (is_visible && !is_allocated).then_some((around, holder))
            })
        })
    }

    fn search<'s>(&'s self, holder: &'s Holder, source: &Source, offloading: &'s HashSet<u32>) -> Search<'s> {
        // The variables of Fortran's main program are its procedures' too.
        let is_global = holder.line.is_none() || source.is_fortran || holder.access == Access::Own;
        let (names, sources) = (&*holder.names, &self.sources);
        let (is_fortran, reads) = (source.is_fortran, Vec::new());
        Search {
            names,
            is_fortran,
            is_global,
            is_container: holder.has_container,
            sources,
            offloading,
            offloaders: &self.offloaders,
            reads,
            assigns: false,
            is_fresh: false,
        }
    }

    /// Whether the host reads the array after a swap, by a name for which none of the loop's arrays gets an update.
    fn is_read_as_another(&self, resident: &Resident<'a>, all: &[&Resident<'a>]) -> bool {
        let Resident { around, holder, .. } = resident;
        let Some((source, statement)) = self.sources.get(around.file).and_then(|it| Some((it, around.statement(it)?)))
        else {
            return false;
        };
        let offloading = &self.offloading[around.file];
        let mut names = self.search(holder, source, offloading).partners(statement);
        names.retain(|name| all.iter().all(|other| !other.holder.names.contains(name)));
        let partners = Holder { names, ..holder.clone() };
        let mut search = self.search(&partners, source, offloading);
        search.list(&statement.children, false);
        !search.reads.is_empty()
    }

    /// The host's reads in the loop and in the functions that lead from it to directives, and whether it assigns too.
    fn host_uses(&self, resident: &Resident<'a>) -> (Vec<(Update, bool)>, bool) {
        let (mut reads, mut assigns, mut seen) = (Vec::new(), false, HashSet::new());
        let outermost = resident.around.callers.len();
        for (_, of) in &resident.uses {
            for (depth, call) in self.calls(of).iter().enumerate().skip(outermost) {
                let Some(((file, line), source)) = call.as_ref().and_then(|it| Some((it, self.sources.get(&it.0)?)))
                else {
                    continue;
                };
                let (scope, holder) = match depth == outermost {
                    true => (resident.around.statement(source), Some(resident.holder.clone())),
                    false => (source.procedure_around(*line), self.holder(of, depth)),
                };
                let (Some(scope), Some(holder)) = (scope, holder) else { continue };
                if !seen.insert((file, scope.first(), holder.item.clone())) {
                    continue;
                }
                let mut search = self.search(&holder, source, &self.offloading[&**file]);
                search.list(&scope.children, false);
                assigns |= search.assigns;
                reads.extend(search.reads.into_iter().map(|read| {
                    let update = update(file, read.line, Position::Before, "from", &holder, "the host reads it here");
                    let is_certain = !read.is_in_branch && read.condition.is_none();
                    (Update { condition: read.condition, ..update }, is_certain)
                }));
            }
        }
        (reads, assigns)
    }

    /// An update beside a directive.
    fn beside(&self, of: &Use, position: Position, motion: &str, reason: &str) -> Option<Update> {
        let (file, lines) = self.directive(of)?;
        let line = if position == Position::After { *lines.end() } else { *lines.start() };
        Some(update(file, line, position, motion, &self.holder(of, of.holders.len().checked_sub(1)?)?, reason))
    }

    /// The region for this array alone. `None` if it would add copies, or an update has no place.
    fn region(&self, resident: &Resident<'a>) -> Option<Region> {
        let Resident { around, holder, array, uses, .. } = resident;
        let mut region = Region {
            place: Place { file: Some(around.file.into()), line: Some(*around.lines.start()), address: None },
            last_line: *around.lines.end(),
            fortran: self.sources.get(around.file)?.is_fortran,
            private: holder.access == Access::Private,
            nowait: uses.iter().any(|(_, it)| it.nowait),
            ..Region::default()
        };
        let maps = || uses.iter().map(|&(_, it)| it).filter(|it| it.kind != ConstructKind::Update);
        let accounts = &self.recorder.waste.accounts;
        let overwrites =
            |it: &Use| it.subject.and_then(|id| accounts.get(id as usize)).is_some_and(|it| it.overwritten);
        let is_in_loop = |index: usize| uses.iter().any(|&(other, _)| other == index);
        let refreshes = |it: &Use| {
            let needs = |(&before, &changes): (&usize, &u64)| {
                let earlier = &array.uses[before];
                is_in_loop(before) && (changes != 0 || overwrites(earlier) && earlier.downloads.count == 0)
            };
            it.follows.iter().any(needs)
        };
        let (reads, assigns) = self.host_uses(resident);
        let is_announced = uses.iter().any(|(_, it)| it.idle[0].count != 0);
        let is_fetched = uses.iter().any(|(_, it)| it.idle[1].count != 0);
        let mut senders = Vec::from_iter(maps().filter(|it| refreshes(it)));
        // The host may have written the same values on every pass, and a kernel with `alloc` may have written anything.
        let is_scratch = |it: &Use| it.kind == ConstructKind::Target && it.uploads.count + it.downloads.count == 0;
        if senders.is_empty() && assigns && !is_announced || maps().any(is_scratch) {
            senders = Vec::from_iter(maps().filter(|it| it.uploads.count != 0));
        }
        let changers = Vec::from_iter(maps().filter(|it| it.fetches_changes));
        let host_writes = !senders.is_empty() || is_announced && !is_fetched;

        let mut copies = 0;
        for sender in &senders {
            let reason = "the device needs the host's values again";
            region.update(self.beside(sender, Position::Before, "to", reason)?);
            copies += sender.uploads.count;
        }
        for changer in changers.iter().filter(|_| host_writes) {
            region.update(self.beside(changer, Position::After, "from", "the host goes on with these results")?);
            copies += changer.downloads.count;
        }
        let passes = maps().map(|it| it.mappings).filter(|&count| count != 0).min()?;
        for (read, is_certain) in reads.into_iter().filter(|_| !host_writes && !changers.is_empty()) {
            region.update(read);
            copies += if is_certain { passes } else { 0 };
        }
        let len = resident.bytes.clone().count() as u64;
        let mut idle = Tally::default();
        for (_, of) in uses {
            for (tally, motion) in of.idle.iter().zip(["to", "from"]).filter(|(tally, _)| tally.count != 0) {
                idle += *tally;
                let reason = format!("this update {motion} the device then takes effect");
                self.beside(of, Position::Keep, motion, &reason).into_iter().for_each(|it| region.update(it));
            }
        }
        let first_copy = maps().find(|it| it.uploads.count + it.downloads.count != 0);
        let (to, from) = (first_copy.is_some_and(|it| it.uploads.count != 0), !host_writes && !changers.is_empty());
        region.map(&holder.item, to, from);

        let mut spent = Tally::default();
        maps().flat_map(|it| [it.uploads, it.downloads]).for_each(|tally| spent += tally);
        let at_ends = u64::from(to) + u64::from(from);
        let bytes = spent.bytes.checked_sub(copies * len)?.saturating_sub(at_ends * len + idle.bytes);
        let nanos = (spent.nanos as f64 * bytes as f64 / spent.bytes.max(1) as f64) as u64;
        region.saves = Tally { count: spent.count.saturating_sub(copies + at_ends + idle.count), bytes, nanos };
        Some(region)
    }
}

fn applies_to_loop(statement: &Statement) -> bool {
    let loops = ["for", "do", "simd", "distribute", "loop", "taskloop"];
    statement.kind == Kind::Directive && words(&statement.text).any(|word| loops.contains(&word))
}

fn update(file: &str, line: u32, position: Position, motion: &str, holder: &Holder, reason: &str) -> Update {
    let place = Place { file: Some(file.into()), line: Some(line), address: None };
    Update { place, position, motion: motion.into(), item: holder.item.clone(), condition: None, reason: reason.into() }
}
