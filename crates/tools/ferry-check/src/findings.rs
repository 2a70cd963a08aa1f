//! Reports with their places found, and folded so that one cause is one finding.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use ferry_check_wire::{Kind, Position};

/// Uses of two variables that lie within so many lines are served by one directive.
const NEAR: u32 = 8;

#[derive(Debug, Clone)]
pub struct Label {
    pub at: Option<Position>,
    pub text: String,
}

#[derive(Debug, Clone)]
pub struct Finding {
    pub kind: Kind,
    pub variable: Option<String>,
    pub summary: String,
    /// The fault first, and the origin of its data last.
    pub labels: Vec<Label>,
    pub callers: Vec<Position>,
    /// Those of the fault and of its callers, as the linker knows them.
    pub functions: Vec<String>,
    pub help: String,
    /// The other lines on which the same cause shows.
    pub repeats: Vec<Position>,
    /// What else has that cause.
    pub consequences: Vec<String>,
    /// The processes and rounds in which it was seen.
    pub occasions: HashSet<(u32, u64)>,
    pub is_suppressed: bool,
}

/// Columns are left out, since one statement can make several accesses.
fn line(label: Option<&Label>) -> Option<(String, u32)> {
    label?.at.as_ref().map(|at| (at.file.clone(), at.line))
}

impl Finding {
    pub fn new(kind: Kind, variable: Option<String>, summary: String, labels: Vec<Label>, help: String) -> Self {
        let (callers, functions, repeats, consequences, occasions) = Default::default();
        Self {
            kind,
            variable,
            summary,
            labels,
            callers,
            functions,
            help,
            repeats,
            consequences,
            occasions,
            is_suppressed: false,
        }
    }

    pub fn count(&self) -> usize {
        self.occasions.len()
    }

    pub fn reword_for_openacc(&mut self) {
        let extension = self.labels.iter().rev().find_map(|label| label.at.as_ref()?.file.rsplit('.').next());
        let is_fortran = extension.is_some_and(|it| it.starts_with(['f', 'F']));
        let labels = self.labels.iter_mut().map(|label| &mut label.text);
        for text in [&mut self.summary, &mut self.help].into_iter().chain(labels).chain(&mut self.consequences) {
            *text = ferry_symbols::openacc::reword(text, is_fortran);
        }
    }

    /// The advice to add a directive, around that directive's list.
    fn directive_to_add(&self) -> Option<[&str; 3]> {
        let directive = self.help.starts_with("add `target ").then(|| self.help.find(")`"))??;
        let open = self.help.find('(')?;
        let list = if self.help[..open].ends_with("map") { self.help.find(": ")? + 2 } else { open + 1 };
        Some([&self.help[..list], self.help.get(list..directive)?, &self.help[directive..]])
    }
}

#[derive(Default)]
pub struct Findings {
    /// In the order in which they happened.
    pub(crate) list: Vec<Finding>,
    /// Why parts of the run went unchecked, each with whether that is suppressed.
    pub(crate) gaps: Vec<(String, bool)>,
    /// The programs that have used a checked device.
    pub(crate) programs: Vec<PathBuf>,
}

impl Findings {
    pub fn has_errors(&self) -> bool {
        self.list.iter().any(|finding| finding.kind.is_error() && !finding.is_suppressed)
    }

    pub fn is_incomplete(&self) -> bool {
        self.gaps.iter().any(|(_, is_suppressed)| !is_suppressed)
    }
}

pub fn fold(sightings: Vec<Finding>) -> Vec<Finding> {
    join_variables(absorb_warnings(join_lines(sightings)))
}

/// What has the same data and the same remedy has the same cause, on whichever line it shows.
fn join_lines(sightings: Vec<Finding>) -> Vec<Finding> {
    let (mut list, mut places) = (Vec::<Finding>::new(), HashMap::new());
    for mut new in sightings {
        // A variable that races between teams does so between their threads too, and the help adds only a sentence.
        let remedy = new.help.split(". ").next().filter(|_| new.kind == Kind::DataRace).unwrap_or(&new.help).to_owned();
        let cause = (new.kind, new.variable.clone(), line(new.labels.last()), remedy, new.is_suppressed);
        let place = *places.entry(cause).or_insert(list.len());
        let Some(old) = list.get_mut(place) else {
            list.push(new);
            continue;
        };
        // An access that the optimiser has moved out of its loop has only the directive's line.
        let is_vague = |it: &Finding| it.labels.iter().take(2).any(|label| line(Some(label)) == line(it.labels.last()));
        if new.kind == Kind::DataRace && is_vague(old) && !is_vague(&new) {
            new.repeats = std::mem::take(&mut old.repeats);
            std::mem::swap(old, &mut new);
        }
        let at = new.labels.first().and_then(|label| label.at.clone());
        let mut known = old.labels.iter().filter_map(|label| label.at.as_ref()).chain(&old.repeats);
        let at = at.filter(|at| !known.any(|it| (&it.file, it.line) == (&at.file, at.line)));
        old.repeats.extend(at);
        old.occasions.extend(new.occasions);
    }
    list
}

/// A warning about the variable of an error tells the same story, and so may a later error.
fn absorb_warnings(mut list: Vec<Finding>) -> Vec<Finding> {
    let mut index = 0;
    while let Some(warning) = list.get(index).cloned() {
        let explains = |error: &Finding| {
            let is_same = error.variable == warning.variable && error.variable.is_some();
            let has_same_origin = line(error.labels.last()) == line(warning.labels.last());
            error.kind.is_error()
                && (is_same && error.is_suppressed == warning.is_suppressed)
                && match warning.kind {
                    Kind::NeverReleased => {
                        has_same_origin && matches!(error.kind, Kind::FreedWhileMapped | Kind::StaleOnHost)
                    }
                    Kind::UpdateNotMapped => has_same_origin || error.kind == Kind::UnmappedPointer,
                    Kind::LostResult => has_same_origin,
                    // An `exit data` that is longer than the mapping does not end it.
                    Kind::FreedWhileMapped => has_same_origin && error.kind == Kind::OutOfBounds,
                    _ => false,
                }
        };
        let Some(error) = list.iter_mut().find(|error| explains(error)) else {
            index += 1;
            continue;
        };
        if error.kind != Kind::FreedWhileMapped {
            let at = line(warning.labels.first()).filter(|_| warning.kind != Kind::NeverReleased);
            let at = at.map_or_else(String::new, |(file, line)| format!("{file}:{line}: "));
            error.consequences.push(at + &warning.summary);
        }
        list.remove(index);
    }
    list
}

/// One forgotten directive is one finding, however many variables it would name.
fn join_variables(findings: Vec<Finding>) -> Vec<Finding> {
    let (mut list, mut places) = (Vec::<(Finding, Vec<String>)>::new(), HashMap::<_, Vec<usize>>::new());
    for new in findings {
        let advice = new.directive_to_add().map(|[before, _, after]| [before, after].concat());
        let alike = advice
            .map(|advice| places.entry((new.kind, line(new.labels.last()), advice, new.is_suppressed)).or_default());
        let is_near = |&place: &usize| {
            let lines = line(list[place].0.labels.first()).zip(line(new.labels.first()));
            let reach = if new.kind == Kind::FreedWhileMapped { u32::MAX } else { NEAR };
            lines.is_none_or(|(old, new)| old.0 == new.0 && old.1.abs_diff(new.1) <= reach)
        };
        let place = alike.map_or(list.len(), |alike| {
            alike.iter().copied().find(is_near).unwrap_or_else(|| {
                alike.push(list.len());
                list.len()
            })
        });
        let Some((old, others)) = list.get_mut(place) else {
            list.push((new, Vec::new()));
            continue;
        };
        if let Some(([before, items, after], [_, item, _])) = old.directive_to_add().zip(new.directive_to_add()) {
            old.help = format!("{before}{items}, {item}{after}");
        }
        others.extend(new.variable.filter(|it| Some(it) != old.variable.as_ref()).map(|it| format!("`{it}`")));
        old.consequences.extend(new.consequences);
    }
    let name_others = |(mut finding, others): (Finding, Vec<String>)| {
        if !others.is_empty() {
            finding.summary += &format!("; likewise {}", others.join(", "));
        }
        finding
    };
    list.into_iter().map(name_others).collect()
}

#[test]
fn one_forgotten_update_is_one_finding() {
    let read = |variable: &str, line| {
        let labels = [line, 3]
            .map(|line| Label { at: Some(Position { file: "a.c".into(), line, column: 1 }), text: String::new() });
        let help = format!("add `target update from({variable}[0:n])` before the read");
        Finding::new(Kind::StaleOnHost, Some(variable.into()), format!("`{variable}` is old"), labels.into(), help)
    };
    let [finding] = &fold(vec![read("u", 9), read("v", 9), read("u", 12), read("u", 9)])[..] else { panic!("not one") };
    assert_eq!(finding.help, "add `target update from(u[0:n], v[0:n])` before the read");
    assert_eq!((&*finding.summary, finding.repeats.len()), ("`u` is old; likewise `v`", 1));
}
