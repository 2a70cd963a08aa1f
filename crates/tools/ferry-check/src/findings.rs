//! Reports with their places found and their repeats folded.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use ferry_check_wire::{Kind, Message, Place, Position, Report};

use crate::sources::Sources;
use crate::suppressions::Suppressions;
use crate::symbols::Symbols;

/// How many callers are named.
const CALLERS: usize = 3;
/// Functions that only the compiler's own code calls.
const ROOTS: [&str; 4] = ["omp_outlined", "..omp_par", "__omp_offloading", "_QQmain"];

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
    /// The fault first.
    pub labels: Vec<Label>,
    pub callers: Vec<Position>,
    /// Those of the fault and of its callers, as the linker knows them.
    pub functions: Vec<String>,
    pub help: String,
    pub count: u64,
    pub is_suppressed: bool,
}

impl Finding {
    /// The fault and the origin of its data. Columns are left out, since one statement can make several accesses.
    fn identity(&self) -> impl Eq + Hash + use<> {
        let lines = self
            .labels
            .first()
            .into_iter()
            .chain(self.labels.last())
            .map(|label| label.at.as_ref().map(|at| (at.file.clone(), at.line)));
        (self.kind, self.variable.clone(), lines.collect::<Vec<_>>())
    }

    pub fn position(&self) -> Option<&Position> {
        self.labels.iter().find_map(|label| label.at.as_ref())
    }
}

#[derive(Default)]
pub struct Findings {
    /// In the order in which they happened.
    pub(crate) list: Vec<Finding>,
    /// What went unchecked.
    pub(crate) limits: Vec<String>,
}

impl Findings {
    pub fn suppress(&mut self, suppressions: &Suppressions) {
        self.list.iter_mut().for_each(|finding| finding.is_suppressed = suppressions.matches(finding));
    }

    pub fn has_errors(&self) -> bool {
        self.list.iter().any(|finding| finding.kind.is_error() && !finding.is_suppressed)
    }
}

/// What one process has said about one instruction or directive.
struct Sightings {
    process: u32,
    finding: Finding,
    occasions: Vec<u64>,
}

#[derive(Default)]
pub struct Collector {
    pub symbols: Symbols,
    reports: Vec<Sightings>,
    by_id: HashMap<(u32, usize), usize>,
    limits: Vec<String>,
    has_checked: bool,
}

impl Collector {
    pub fn take(&mut self, process: u32, message: Message) {
        match message {
            Message::Checking => {
                self.has_checked = true;
                self.symbols.note_program(process);
            }
            Message::Report { id, occasion, report } => {
                let finding = self.locate(report);
                self.by_id.insert((process, id), self.reports.len());
                self.reports.push(Sightings { process, finding, occasions: vec![occasion] });
            }
            Message::Again { id, occasion } => {
                if let Some(&index) = self.by_id.get(&(process, id)) {
                    self.reports[index].occasions.push(occasion);
                }
            }
            Message::Limit(text) if !self.limits.contains(&text) => self.limits.push(text),
            Message::Limit(_) | Message::Extent(_) => {}
        }
    }

    fn locate(&mut self, Report { kind, variable, summary, notes, help }: Report) -> Finding {
        let (mut labels, mut callers, mut functions) = (Vec::new(), Vec::new(), Vec::new());
        for note in notes {
            let is_code = matches!(note.place, Place::Code { .. });
            let at = match note.place {
                Place::Directive(at) => at,
                Place::Code { process, stack, directive } => {
                    let lines = self.symbols.lines(process, &stack);
                    if labels.is_empty() {
                        functions = lines.iter().filter_map(|line| line.function.clone()).collect();
                        let is_called = |function: &String| !ROOTS.iter().any(|root| function.contains(root));
                        let calls =
                            lines.windows(2).take_while(|pair| pair[0].function.as_ref().is_some_and(is_called));
                        callers = calls.take(CALLERS).map(|pair| pair[1].position.clone()).collect();
                    }
                    lines.into_iter().next().map(|line| line.position).or(directive)
                }
            };
            // A note that says only "here" is of no use without its line.
            if labels.is_empty() || !is_code || at.is_some() {
                labels.push(Label { at, text: note.text });
            }
        }
        Finding { kind, variable, summary, labels, callers, functions, help, count: 0, is_suppressed: false }
    }

    pub fn finish(mut self) -> Findings {
        let sources = Sources::new(if self.reports.is_empty() { Vec::new() } else { self.symbols.source_folders() });
        let (mut list, mut places) = (Vec::<Finding>::new(), HashMap::new());
        let mut counted = HashSet::new();
        for Sightings { process, mut finding, occasions } in self.reports {
            let positions = finding.labels.iter_mut().filter_map(|label| label.at.as_mut()).chain(&mut finding.callers);
            positions.for_each(|at| at.file = sources.name(&at.file));
            let place = *places.entry(finding.identity()).or_insert(list.len());
            if place == list.len() {
                list.push(finding);
            }
            // The instructions of one line fault in the same rounds, or in different ones if its loop was unrolled.
            let new = occasions.into_iter().filter(|&occasion| counted.insert((place, process, occasion)));
            list[place].count += new.count() as u64;
        }
        // What was freed while mapped is never released either, and one finding is enough.
        let origin = |it: &Finding| (it.variable.clone(), it.labels.last().and_then(|label| label.at.clone()));
        let freed: Vec<_> = list.iter().filter(|it| it.kind == Kind::FreedWhileMapped).map(origin).collect();
        list.retain(|it| it.kind != Kind::NeverReleased || !freed.contains(&origin(it)));
        if !self.has_checked {
            let why = "it must offload to x86_64-pc-linux-gnu, and not require unified shared memory";
            self.limits.push(format!("the program has used no device, so nothing was checked; {why}"));
        }
        Findings { list, limits: self.limits }
    }
}
