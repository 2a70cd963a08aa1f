//! Takes the agents' messages, and answers their questions.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use ferry_check_wire::{Kind, Message, Place, Position, Region, Report, encode};
use ferry_symbols::openacc;

use crate::findings::{self, Finding, Findings, Label};
use crate::sources::{self, Sources};
use crate::supervise::signal_name;
use crate::suppressions::Suppressions;
use crate::symbols::Symbols;
use crate::text;

/// How many callers are named.
const CALLERS: usize = 3;
/// Functions that only the compiler's own code calls.
const ROOTS: [&str; 6] = [
    "omp_outlined",
    "..omp_par",
    ferry_symbols::GCC_REGION,
    ferry_symbols::GFORTRAN_MAIN,
    ferry_symbols::KERNEL_PREFIX,
    ferry_symbols::FORTRAN_MAIN,
];

#[derive(Default)]
pub struct Collector {
    symbols: Symbols,
    /// What one process has said about one instruction or directive.
    sightings: Vec<Finding>,
    by_id: HashMap<(u32, usize), usize>,
    regions: Vec<Region>,
    gaps: Vec<String>,
    notes: Vec<String>,
    programs: Vec<PathBuf>,
    /// The processes that have used a device and have not ended, with their programs.
    running: BTreeMap<u32, PathBuf>,
    /// Those whose findings are to be in OpenACC's words.
    openacc: Vec<u32>,
}

impl Collector {
    pub fn answer(&mut self, process: u32, message: Message) -> Vec<u8> {
        match message {
            Message::Checking => {
                let program = std::fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
                self.programs.extend((!self.programs.contains(&program)).then(|| program.clone()));
                self.running.insert(process, program);
                self.openacc.extend(openacc::is_model_of(process).then_some(process));
            }
            Message::Ended => _ = self.running.remove(&process),
            Message::Report { id, occasion, report } => {
                // That warning is about a difference between OpenMP's runtimes.
                if report.kind == Kind::AliasedItems && self.openacc.contains(&process) {
                    return Vec::new();
                }
                let mut finding = self.locate(report);
                finding.occasions.insert((process, occasion));
                self.by_id.insert((process, id), self.sightings.len());
                self.sightings.push(finding);
            }
            Message::Again { id, occasion } => {
                if let Some(&index) = self.by_id.get(&(process, id)) {
                    self.sightings[index].occasions.insert((process, occasion));
                }
            }
            Message::Unchecked(why) => self.gaps.extend((!self.gaps.contains(&why)).then_some(why)),
            Message::Note(text) => self.notes.extend((!self.notes.contains(&text)).then_some(text)),
            Message::Region(region) => {
                self.regions.extend(self.regions.iter().all(|it| it.at != region.at).then_some(region))
            }
            Message::Extent { address, frame } => return encode(&self.symbols.extent(process, address, frame)),
            Message::Member { place: Place::Code { process, stack, .. }, expression, offset } => {
                return encode(&self.symbols.member(process, &stack, &expression, offset));
            }
            Message::IsPolling(Place::Code { process, stack, .. }) => {
                let at = self.symbols.lines(process, &stack).into_iter().next().map(|line| line.position);
                return encode(&at.map(|at| text::is_polling(&sources::text(&at.file), at.line)));
            }
            Message::Member { .. } | Message::IsPolling(_) => {}
        }
        Vec::new()
    }

    fn locate(&mut self, Report { kind, variable, summary, notes, help }: Report) -> Finding {
        let mut finding = Finding::new(kind, variable, summary, Vec::new(), help);
        let origin = notes.last().map(|note| note.place.clone());
        for note in notes {
            let (is_first, is_directive) = (finding.labels.is_empty(), matches!(note.place, Place::Directive(_)));
            let at = match note.place {
                Place::Directive(at) => at,
                Place::Allocation { process, stack } => {
                    let mut places = self.symbols.lines(process, &stack).into_iter().map(|line| line.position);
                    places.find(|at| !text::passes_block_on(&sources::text(&at.file), at.line))
                }
                Place::KernelOf { process, code } => {
                    // A kernel that is also the origin of the data is shown once.
                    let is_origin =
                        |at: &Position| matches!(&origin, Some(Place::Directive(Some(it))) if it.line == at.line);
                    self.kernel_of(process, code).filter(|at| !is_origin(at))
                }
                Place::Code { process, stack, directive } => {
                    let lines = self.symbols.lines(process, &stack);
                    if is_first {
                        finding.functions = lines.iter().filter_map(|line| line.function.clone()).collect();
                        let is_called = |function: &String| !ROOTS.iter().any(|root| function.contains(root));
                        let calls =
                            lines.windows(2).take_while(|pair| pair[0].function.as_ref().is_some_and(is_called));
                        finding.callers = calls.take(CALLERS).map(|pair| pair[1].position.clone()).collect();
                    }
                    lines.into_iter().next().map(|line| line.position).or(directive)
                }
            };
            // A note that says only "here" is of no use without its line.
            if is_first || is_directive || at.is_some() {
                finding.labels.push(Label { at, text: note.text });
            }
        }
        finding
    }

    /// The parts of a kernel are named after its directive's line.
    fn kernel_of(&mut self, process: u32, code: usize) -> Option<Position> {
        let outermost = self.symbols.lines(process, &[code]).pop()?;
        let (_, line) = ferry_symbols::kernel_origin(outermost.function.as_deref()?)?;
        Some(Position { line, column: 0, ..outermost.position })
    }

    pub fn finish(mut self, status: ExitStatus, suppressions: &Suppressions) -> Findings {
        let is_quiet = self.sightings.is_empty() && self.regions.is_empty();
        let sources = Sources::new(if is_quiet { &[] } else { &self.programs });
        for mut region in self.regions {
            region.at.file = sources.name(&region.at.file);
            self.sightings.extend(text::lost_scalars(&sources::text(&region.at.file), &region));
        }
        for finding in &mut self.sightings {
            let positions = finding.labels.iter_mut().filter_map(|label| label.at.as_mut()).chain(&mut finding.callers);
            positions.for_each(|at| at.file = sources.name(&at.file));
            finding.is_suppressed = suppressions.matches(finding);
        }
        if let Some(signal) = status.signal() {
            self.gaps.push(format!("the program was killed by {}", signal_name(signal)));
        } else if let Some((process, program)) = self.running.first_key_value() {
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            let others = if self.running.len() > 1 {
                format!(", and so were {} more", self.running.len() - 1)
            } else {
                String::new()
            };
            self.gaps.push(format!("{name}, process {process}, was killed or was still running{others}"));
        }
        let with_rule = |gap: String| (gap.clone(), suppressions.accepts_gap(&gap));
        let gaps =
            self.gaps.into_iter().map(with_rule).chain(self.notes.into_iter().map(|note| (note, true))).collect();
        let mut list = findings::fold(self.sightings);
        let is_openacc = |finding: &&mut Finding| finding.occasions.iter().any(|it| self.openacc.contains(&it.0));
        list.iter_mut().filter(is_openacc).for_each(Finding::reword_for_openacc);
        Findings { list, gaps, programs: self.programs }
    }
}
