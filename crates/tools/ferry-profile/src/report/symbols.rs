//! What the program's places, kernels and variables are called in a report.

use std::collections::BTreeSet;
use std::fmt;

use ferry_symbols::{FORTRAN_MAIN, is_fortran, kernel_origin};
use serde::{Deserialize, Serialize};

use crate::record::names::{Site, Variable};
use crate::record::program::Program;
use crate::record::timeline::{Label, Track};
use crate::record::{Direction, Recorder};

/// A line of the source or, without debug information, what is known instead.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The return address, as `program+0x1234`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
}

/// Short: without the file's folder.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line, &self.address) {
            (Some(file), Some(line), _) => write!(f, "{}:{line}", file.rsplit('/').next().unwrap_or(file)),
            (_, Some(line), _) => write!(f, "line {line}"),
            (_, _, Some(address)) => f.write_str(address),
            _ => f.write_str("an unknown place"),
        }
    }
}

impl Place {
    pub fn of(position: &ferry_model::Position) -> Self {
        Self { file: Some(position.file.clone()), line: Some(position.line), address: None }
    }
}

/// Each list is in the order of the recorder's.
pub struct Symbols {
    pub sites: Vec<Place>,
    pub kernels: Vec<(String, Place)>,
    pub variables: Vec<String>,
    devices: Vec<String>,
    has_fortran_kernels: bool,
}

impl Symbols {
    pub fn new(recorder: &mut Recorder) -> Self {
        let mut sites =
            Vec::from_iter(recorder.names.sites.all().iter().map(|site| place(site, &mut recorder.program)));
        let (mut kernels, mut has_fortran_kernels) = (Vec::new(), false);
        for kernel in &recorder.kernels {
            let (function, line) = kernel_origin(&kernel.symbol)
                .map_or((&*kernel.symbol, None), |(function, line)| (function, Some(line)));
            // A kernel's name has the line of its directive. Debug information may have a neighbour's, or none.
            let place = &mut sites[kernel.site as usize];
            place.line = recorder.names.sites[kernel.site].line.or(line).or(place.line);
            if place.file.is_none() && kernel.file.is_some() {
                (place.file, place.address) = (kernel.file.clone(), None);
            }
            kernels.push((demangle(function), place.clone()));
            has_fortran_kernels |= is_fortran(function);
        }
        let variables = variable_names(recorder.names.variables.all(), &sites);
        let devices = recorder.memories.iter().map(|memory| memory.name.clone()).collect();
        Self { kernels, variables, sites, devices, has_fortran_kernels }
    }

    /// Whether a directive at `place` is written in Fortran.
    pub fn is_fortran(&self, place: &Place) -> bool {
        let Some(file) = &place.file else { return self.has_fortran_kernels };
        crate::source::is_fortran(file)
    }

    pub fn track(&self, track: Track) -> String {
        match track {
            Track::Thread(number) => format!("thread {number}"),
            Track::Queue(device, number) => {
                format!("device {device} ({}), queue {number}", self.devices.get(device.index()).map_or("", |it| it))
            }
        }
    }

    /// The name and the category of a span.
    pub fn label(&self, label: Label) -> (String, &'static str) {
        let kernel =
            |number: u32| format!("{} at {}", self.kernels[number as usize].0, self.kernels[number as usize].1);
        let suffix = |nowait| if nowait { " nowait" } else { "" };
        match label {
            Label::Load => ("load an image".into(), "construct"),
            Label::Target { kernel: number, nowait } => {
                (format!("target{} in {}", suffix(nowait), kernel(number)), "construct")
            }
            Label::Data { kind, nowait, site } => {
                (format!("{kind}{} at {}", suffix(nowait), self.sites[site as usize]), "construct")
            }
            Label::Routine { name, site } => (format!("{name} at {}", self.sites[site as usize]), "construct"),
            Label::Kernel(number) => (kernel(number), "kernel"),
            Label::Copy(direction, variable) => {
                let (words, category) = match direction {
                    Direction::Upload => ("to the device", "upload"),
                    Direction::Download => ("to the host", "download"),
                    Direction::Within => ("on the device", "copy"),
                };
                (format!("{} {words}", variable.map_or("data", |it| &self.variables[it as usize])), category)
            }
            Label::Mixed => ("several operations".into(), "mixed"),
        }
    }
}

fn variable_names(variables: &[Variable], sites: &[Place]) -> Vec<String> {
    // The compiler's list also has entries that move no data, which are not counted.
    let unnamed = variables.iter().filter_map(|variable| match *variable {
        Variable::Unnamed { site, item: Some(item) } => Some((site, item)),
        _ => None,
    });
    let unnamed = BTreeSet::from_iter(unnamed);
    let name = |variable: &Variable| match *variable {
        Variable::Named { ref name, .. } => demangle(name),
        Variable::Unnamed { site, item: Some(item) } => {
            format!("item {} at {}", unnamed.range((site, 0)..=(site, item)).count(), sites[site as usize])
        }
        Variable::Unnamed { site, item: None } => format!("data from {}", sites[site as usize]),
    };
    variables.iter().map(name).collect()
}

fn place(site: &Site, program: &mut Program) -> Place {
    let place = Place { file: site.file.clone(), line: site.line, address: None };
    let Some((file, offset)) = &site.code else { return place };
    match program.lines(file).and_then(|lines| lines.of_call(*offset)) {
        Some((source, line)) => Place { file: Some(source), line: place.line.or(Some(line)), address: None },
        None => {
            Place { address: Some(format!("{}+{offset:#x}", file.file_name().unwrap_or_default().display())), ..place }
        }
    }
}

fn demangle(symbol: &str) -> String {
    if symbol == FORTRAN_MAIN { "main program".into() } else { ferry_symbols::demangle(symbol) }
}
