//! What the program's places, kernels and variables are called in a report.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use cpp_demangle::DemangleOptions;
use object::LittleEndian;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use serde::Serialize;

use crate::record::names::{Site, Variable};
use crate::record::timeline::{Label, Track};
use crate::record::{Direction, Recorder};

/// How the names that Flang mangles start.
const FLANG_PREFIX: &str = "_Q";

/// A line of the source or, without debug information, what is known instead.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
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
    pub fn of(position: &ferry_abi::Position) -> Self {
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
    pub fn new(recorder: &Recorder) -> Self {
        let mut sites = places(recorder.names.sites.all());
        let (mut kernels, mut has_fortran_kernels) = (Vec::new(), false);
        for kernel in &recorder.kernels {
            let (function, line) = enclosing_function(&kernel.symbol);
            // A kernel's name has the line of its directive. Debug information may have a neighbour's, or none.
            let place = &mut sites[kernel.site as usize];
            place.line = recorder.names.sites[kernel.site].line.or(line).or(place.line);
            kernels.push((demangle(function), place.clone()));
            has_fortran_kernels |= function.starts_with(FLANG_PREFIX);
        }
        let variables = variable_names(recorder.names.variables.all(), &sites);
        let devices = recorder.memories.iter().map(|memory| memory.name.clone()).collect();
        Self { kernels, variables, sites, devices, has_fortran_kernels }
    }

    /// Whether a directive at `place` is written in Fortran.
    pub fn is_fortran(&self, place: &Place) -> bool {
        let Some(file) = &place.file else { return self.has_fortran_kernels };
        file.rsplit_once('.').is_some_and(|(_, extension)| extension.starts_with(['f', 'F']))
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

fn places(sites: &[Site]) -> Vec<Place> {
    let mut places: Vec<_> =
        sites.iter().map(|site| Place { file: site.file.clone(), line: site.line, address: None }).collect();
    let mut by_file = BTreeMap::<&Path, Vec<_>>::new();
    for (site, place) in sites.iter().zip(&mut places) {
        if let Some((file, offset)) = &site.code {
            by_file.entry(file).or_default().push((*offset, place));
        }
    }
    for (file, calls) in by_file {
        let mut lines = source_lines(file, calls.iter().map(|&(offset, _)| offset)).into_iter();
        for (offset, place) in calls {
            match lines.next().flatten() {
                Some((source, line)) => (place.file, place.line) = (Some(source), place.line.or(Some(line))),
                None => place.address = Some(format!("{}+{offset:#x}", file.file_name().unwrap_or_default().display())),
            }
        }
    }
    places
}

/// Asks `addr2line` about return addresses. A DWARF reader of our own would weigh on every program that runs on ferry.
fn source_lines(file: &Path, offsets: impl Iterator<Item = usize>) -> Vec<Option<(String, u32)>> {
    let base = link_address(file).unwrap_or(0);
    let addresses: Vec<_> = offsets.map(|offset| format!("{:#x}", (base + offset).saturating_sub(1))).collect();
    let ask = |tool| {
        let mut command = Command::new(tool);
        command.arg("-e").arg(file).args(&addresses).env_remove("LD_PRELOAD").env_remove("DEBUGINFOD_URLS");
        command.stdin(Stdio::null()).output().ok()
    };
    let answer = ["llvm-addr2line", "addr2line"].into_iter().find_map(ask).map(|it| it.stdout).unwrap_or_default();
    let parse = |text: &str| {
        let (source, line) = text.split(" (discriminator").next()?.rsplit_once(':')?;
        Some((source.to_owned(), line.parse().ok()?)).filter(|&(_, line)| line != 0 && source != "??")
    };
    String::from_utf8_lossy(&answer).lines().map(parse).collect()
}

/// The address that the first byte of an ELF file was linked for. It is zero unless the file cannot be moved.
fn link_address(file: &Path) -> Option<usize> {
    /// The program headers follow the file's own.
    const HEADERS_LEN: u64 = 4096;
    let mut start = Vec::new();
    std::fs::File::open(file).and_then(|file| file.take(HEADERS_LEN).read_to_end(&mut start)).ok()?;
    let segments = FileHeader64::<LittleEndian>::parse(&*start).ok()?.program_headers(LittleEndian, &*start).ok()?;
    let first = segments.iter().find(|segment| segment.p_type(LittleEndian) == PT_LOAD)?;
    first.p_vaddr(LittleEndian).checked_sub(first.p_offset(LittleEndian))?.try_into().ok()
}

fn enclosing_function(symbol: &str) -> (&str, Option<u32>) {
    ferry_abi::kernel_origin(symbol).map_or((symbol, None), |(function, line)| (function, Some(line)))
}

fn demangle(name: &str) -> String {
    if name == "_QQmain" {
        return "main program".into();
    }
    // Flang writes each scope as a capital letter and a name in lower case.
    if let Some(scopes) = name.strip_prefix(FLANG_PREFIX) {
        return scopes.split(char::is_uppercase).filter(|scope| !scope.is_empty()).collect::<Vec<_>>().join("::");
    }
    let options = DemangleOptions::new().no_params().no_return_type();
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok()).unwrap_or_else(|| name.into())
}

#[test]
fn a_kernel_is_named_after_its_function() {
    for (symbol, name, line) in [
        ("__omp_offloading_803_2a1f_main_l12", "main", Some(12)),
        ("__omp_offloading_803_2a1f_add_lower_l7_1", "add_lower", Some(7)),
        ("__omp_offloading_803_2a1f__ZN4mesh4GridIdE5relaxEi_l40", "mesh::Grid<double>::relax", Some(40)),
        ("__omp_offloading_803_2a1f__QMheatPstep_all_l9", "heat::step_all", Some(9)),
        ("f", "f", None),
    ] {
        let found = enclosing_function(symbol);
        assert_eq!((demangle(found.0).as_str(), found.1), (name, line));
    }
}
