//! A data region that would keep a loop's arrays on the device, as a report gives it.

use std::collections::BTreeMap;

use ferry_symbols::variables::without_get;
use serde::{Deserialize, Serialize};

use super::symbols::Place;
use crate::record::Tally;
use crate::source::words;

/// Fortran allows 132 characters.
const WIDTH: usize = 100;
const MAP_TYPES: [&str; 4] = ["tofrom", "to", "from", "alloc"];

/// What a run cannot show.
pub const CAVEAT: &str = "host reads were sought by name in these sources; any other needs an update too";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Region {
    /// The first line of the loop.
    pub place: Place,
    pub last_line: u32,
    pub fortran: bool,
    /// Whether it holds `nowait` constructs, which must finish before an update and before its end.
    pub nowait: bool,
    /// Whether it lists a member that the loop's function may have no right to name.
    #[serde(default)]
    pub private: bool,
    /// Whether the loop follows a label.
    #[serde(default)]
    pub labelled: bool,
    /// The jumps out of the loop. With any, the region is made of `enter data` and `exit data`.
    #[serde(default)]
    pub exits: Vec<Exit>,
    /// The map type of each list item.
    pub maps: BTreeMap<String, String>,
    pub updates: Vec<Update>,
    /// Fortran's `use` statements, for arrays of modules that a procedure may not see.
    #[serde(default)]
    pub imports: Vec<Edit>,
    /// The copies that it would save.
    pub saves: Tally,
    /// All of the above as lines to paste.
    pub edits: Vec<Edit>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Update {
    pub place: Place,
    pub position: Position,
    /// `to` or `from`.
    pub motion: String,
    pub item: String,
    pub condition: Option<String>,
    /// Whether it follows a label.
    #[serde(default)]
    pub labelled: bool,
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Exit {
    pub line: u32,
    pub condition: Option<String>,
    pub labelled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Before,
    /// The line is there already, and must stay.
    Keep,
    After,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub place: Place,
    pub position: Position,
    pub lines: Vec<String>,
    pub reason: Option<String>,
}

impl Edit {
    pub fn heading(&self) -> String {
        let word = match self.position {
            Position::Before => "before",
            Position::Keep => "keep",
            Position::After => "after",
        };
        format!("{word} {}{}", self.place, self.reason.as_ref().map_or_else(String::new, |it| format!(": {it}")))
    }
}

impl Region {
    pub fn map(&mut self, item: &str, to: bool, from: bool) {
        let before = self.maps.get(item).map_or("", |it| it);
        let (to, from) = (to || before.starts_with("to"), from || before.ends_with("from"));
        self.maps.insert(item.into(), MAP_TYPES[2 * usize::from(!to) + usize::from(!from)].into());
    }

    pub fn update(&mut self, update: Update) {
        let key = |it: &Update| (it.place.clone(), it.position, it.motion.clone(), it.item.clone());
        if self.updates.iter().all(|known| key(known) != key(&update)) {
            self.updates.push(update);
        }
    }

    /// `place` is the last line of a procedure's heading.
    pub fn import(&mut self, place: Place, module: &str, name: &str) {
        // Indented for fixed form.
        let lines = vec![format!("      use {module}, only: {name}")];
        let edit = Edit { place, position: Position::After, lines, reason: Some("the directives name it".into()) };
        self.add_import(&edit);
    }

    fn add_import(&mut self, edit: &Edit) {
        if !self.imports.contains(edit) {
            self.imports.push(edit.clone());
        }
    }

    /// Adds what another rank needs of the same loop.
    pub fn absorb(&mut self, other: &Self) {
        other.maps.iter().for_each(|(item, kind)| self.map(item, kind.starts_with("to"), kind.ends_with("from")));
        other.updates.iter().for_each(|update| self.update(update.clone()));
        other.imports.iter().for_each(|edit| self.add_import(edit));
        self.saves += other.saves;
        self.nowait |= other.nowait;
        self.private |= other.private;
        self.write_edits();
    }

    pub fn write_edits(&mut self) {
        let (start, end) = match self.exits.is_empty() {
            true => self.structured(),
            false => {
                let clauses = self.clauses(|it| if it.starts_with("to") { "to" } else { "alloc" });
                let enter =
                    self.standalone(&format!("target enter data{clauses}"), self.maps.keys(), None, self.labelled);
                (enter, self.exit(None, false))
            }
        };
        let is_number = |item: &String| {
            item.rsplit_once("[0:").is_some_and(|(_, it)| it.trim_end_matches(']').parse::<u64>().is_ok())
        };
        let reasons = [
            self.maps.keys().any(is_number).then_some("a length that is a number is this run's"),
            self.private.then_some("the members are private, so make this function their class's `friend`"),
        ];
        let reason = reasons.into_iter().flatten().map(String::from).reduce(|all, next| format!("{all}; {next}"));
        let mut edits = vec![Edit { place: self.place.clone(), position: Position::Before, lines: start, reason }];

        // At one place, what the host is to read comes before what it has written.
        self.updates.sort_by_key(|it| (it.place.clone(), it.position, it.motion.clone(), it.condition.clone()));
        // Clang takes no two elements of one array, as in `u[0][0:n], u[1][0:n]`, in one update.
        let is_element = |it: &Update| it.item.matches('[').count() > 1;
        let is_same = |one: &Update, other: &Update| {
            Update { item: other.item.clone(), reason: other.reason.clone(), ..one.clone() } == *other
                && !is_element(other)
        };
        for group in self.updates.chunk_by(is_same) {
            let Update { place, position, motion, condition, labelled, reason, .. } = group[0].clone();
            let labelled = labelled && edits.last().is_none_or(|it| it.place != place || it.position != position);
            let items = Vec::from_iter(group.iter().map(|it| &*it.item)).join(", ");
            let text = format!("target update {motion}({items})");
            let update = self.standalone(&text, group.iter().map(|it| &it.item), condition.as_deref(), labelled);
            let lines = if position == Position::Keep { Vec::new() } else { update };
            let reason = if position == Position::Keep { format!("{reason} ({items})") } else { reason };
            edits.push(Edit { place, position, lines, reason: Some(reason) });
        }
        let at = |line| Place { line: Some(line), ..self.place.clone() };
        for Exit { line, condition, labelled } in &self.exits {
            let (lines, reason) = (self.exit(condition.as_deref(), *labelled), Some("this leaves the loop".into()));
            edits.push(Edit { place: at(*line), position: Position::Before, lines, reason });
        }
        let place = at(self.last_line);
        edits.extend((!end.is_empty()).then_some(Edit { place, position: Position::After, lines: end, reason: None }));
        edits.extend(self.imports.iter().cloned());
        self.edits = edits;
    }

    /// With `kind` in place of each item's map type.
    fn clauses(&self, kind: fn(&str) -> &str) -> String {
        let clause = |wanted: &str| {
            let items = Vec::from_iter(self.maps.iter().filter(|(_, it)| kind(it) == wanted).map(|(item, _)| &**item));
            (!items.is_empty()).then(|| format!(" map({wanted}: {})", items.join(", ")))
        };
        MAP_TYPES.into_iter().chain(["release"]).filter_map(clause).collect()
    }

    fn wait(&self) -> Vec<String> {
        if self.nowait { self.directive("taskwait") } else { Vec::new() }
    }

    /// The lines before and after the loop.
    fn structured(&self) -> (Vec<String>, Vec<String>) {
        let (mut start, close) = self.with_pointers(&format!("target data{}", self.clauses(|it| it)), self.maps.keys());
        let end = match self.fortran {
            true => [self.wait(), self.directive("end target data")].concat(),
            false if self.nowait => {
                start.push("{".into());
                [self.wait(), vec!["}".into()]].concat()
            }
            false => Vec::new(),
        };
        (start, [end, close].concat())
    }

    fn exit(&self, condition: Option<&str>, is_labelled: bool) -> Vec<String> {
        let clauses = self.clauses(|it| if it.ends_with("from") { "from" } else { "release" });
        self.standalone(&format!("target exit data{clauses}"), self.maps.keys(), condition, is_labelled)
    }

    /// A directive that has no statement. C wants an empty one between it and a label.
    fn standalone<'a>(
        &self,
        text: &str,
        items: impl Iterator<Item = &'a String>,
        condition: Option<&str>,
        is_labelled: bool,
    ) -> Vec<String> {
        let condition = condition.map_or_else(String::new, |it| format!(" if({it})"));
        let (lines, close) = self.with_pointers(&format!("{text}{condition}"), items);
        [Vec::from_iter(is_labelled.then(|| ";".into())), self.wait(), lines, close].concat()
    }

    /// No clause may call a function. So this puts a directive in a block that has a pointer for each container among
    /// its `items`. The line that closes the block is returned apart.
    fn with_pointers<'a>(&self, text: &str, items: impl Iterator<Item = &'a String>) -> (Vec<String>, Vec<String>) {
        let (mut text, mut pointers) = (text.to_owned(), Vec::new());
        for item in items.filter(|_| !self.fortran) {
            let section = ["[0:", "[:"].iter().filter_map(|start| item.find(start)).min();
            let base = &item[..section.unwrap_or(item.len())];
            if base.contains("()") {
                let parts = words(base).filter(|word| !["data", "get"].contains(word));
                let name = String::from_iter(parts.flat_map(|word| [word.trim_matches('_'), "_"])) + "data";
                let (sign, renamed) = (if section.is_some() { '*' } else { '&' }, item.replacen(base, &name, 1));
                for before in [' ', '('] {
                    text = text.replace(&format!("{before}{item}"), &format!("{before}{renamed}"));
                }
                pointers.push(format!("auto {sign}{name} = {};", without_get(base)));
            }
        }
        let brace = |brace: &str| Vec::from_iter((!pointers.is_empty()).then(|| brace.to_owned()));
        ([brace("{"), pointers.clone(), self.directive(&without_get(&text))].concat(), brace("}"))
    }

    /// With continuation lines.
    fn directive(&self, text: &str) -> Vec<String> {
        let extension = self.place.file.as_deref().and_then(|file| file.rsplit('.').next()).unwrap_or("");
        let (start, end, next, width) = match self.fortran {
            true if crate::source::is_fixed_form(extension) => ("!$omp", "", "!$omp&", 70),
            true => ("!$omp", " &", "!$omp&", WIDTH),
            false => ("#pragma omp", " \\", "   ", WIDTH),
        };
        let [start, next, text] = match *super::IS_OPENACC {
            true => {
                [start.replace("omp", "acc"), next.replace("omp", "acc"), ferry_symbols::openacc::reword_bare(text)]
            }
            false => [start, next, text].map(String::from),
        };
        let (mut lines, mut line) = (Vec::new(), start);
        // A map type stays with its first item.
        for word in text.replace(": ", ":\n").split(' ').map(|word| word.replace('\n', " ")) {
            if line.len() + word.len() >= width {
                lines.push(std::mem::replace(&mut line, next.clone()) + end);
            }
            line.extend([" ", &word]);
        }
        lines.push(line);
        lines
    }
}

#[test]
fn a_long_directive_is_continued_in_its_language() {
    for (file, end, next) in
        [("a.c", " \\", "    field"), ("a.f90", " &", "!$omp& field"), ("a.f", ",", "!$omp& field")]
    {
        let place = Place { file: Some(file.into()), ..Place::default() };
        let mut region = Region { place, fortran: file != "a.c", ..Region::default() };
        (10..20).for_each(|number| region.map(&format!("field{number}"), true, false));
        region.map("field10", false, true);
        region.write_edits();
        let [first, second, ..] = &region.edits[0].lines[..] else { panic!("{:?}", region.edits) };
        assert!(first.contains("target data map(tofrom: field10) map(to: field11,") && first.ends_with(end), "{first}");
        assert!(second.starts_with(next), "{second}");
    }
}
