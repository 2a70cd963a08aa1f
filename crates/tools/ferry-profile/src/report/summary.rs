//! The totals of a run. `--json` writes exactly this, and the text and the page are made from it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::advice::{self, Advice};
use super::loops;
use super::region::Region;
use super::symbols::{Place, Symbols};
use crate::link::Link;
use crate::options::Options;
use crate::record::names::Variable;
use crate::record::{Recorder, Tally};

/// It changes when a field goes or changes its meaning.
pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub(super) version: u32,
    pub(super) program: String,
    pub(super) process: u32,
    pub(super) rank: Option<usize>,
    /// What cut the program short.
    pub(super) signal: Option<String>,
    #[serde(rename = "nanoseconds")]
    pub(super) nanos: Times,
    pub(super) devices: Vec<Device>,
    pub(super) kernels: Vec<Kernel>,
    pub(super) variables: Vec<Traffic>,
    /// `None` if it was not looked for.
    pub(super) waste: Option<Vec<Advice>>,
    #[serde(default)]
    pub(super) regions: Vec<Region>,
    #[serde(default)]
    pub(super) estimate: Estimate,
    /// Only a job's summary has these: the ranks that it covers, and how many were started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) ranks: Vec<Rank>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) size: Option<usize>,
}

/// What the copies between the host and the devices would take over a link.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Estimate {
    #[serde(flatten)]
    pub link: Link,
    #[serde(rename = "nanoseconds")]
    pub nanos: u64,
}

impl Link {
    pub(crate) fn nanos(self, copies: Tally) -> u64 {
        (copies.count as f64 * self.latency_microseconds * 1000.0 + copies.bytes as f64 / self.gigabytes_per_second)
            as u64
    }
}

/// One process's part in a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rank {
    pub rank: Option<usize>,
    pub process: u32,
    pub signal: Option<String>,
    #[serde(rename = "nanoseconds")]
    pub nanos: Times,
    /// Between the host and the devices.
    pub copies: Tally,
}

/// All but the first are sums over threads.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub wall: u64,
    pub kernels: u64,
    pub transfers: u64,
    pub runtime: u64,
    pub loading: u64,
    pub profiler: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    pub number: usize,
    pub name: String,
    pub peak_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Kernel {
    pub name: String,
    pub symbol: String,
    pub place: Place,
    pub launches: u64,
    #[serde(rename = "nanoseconds")]
    pub nanos: u64,
    /// In a job: the nanoseconds on the rank that took longest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub most_on_a_rank: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub name: String,
    pub declared: Option<Place>,
    pub to_device: Tally,
    pub from_device: Tally,
    pub on_device: Tally,
}

impl Traffic {
    /// Between the host and the device.
    pub fn copies(&self) -> Tally {
        let mut copies = self.to_device;
        copies += self.from_device;
        copies
    }

    pub fn nanos(&self) -> u64 {
        self.to_device.nanos + self.from_device.nanos + self.on_device.nanos
    }
}

impl Summary {
    pub(super) fn new(recorder: &Recorder, symbols: &Symbols, options: &Options, signal: Option<&'static str>) -> Self {
        let kernels =
            recorder.kernels.iter().zip(symbols.kernels.iter().cloned()).map(|(kernel, (name, place))| Kernel {
                name,
                symbol: kernel.symbol.clone(),
                place,
                launches: kernel.launches,
                nanos: kernel.nanos,
                most_on_a_rank: None,
            });
        let mut kernels: Vec<_> = kernels.collect();
        kernels.sort_by_key(|kernel| Reverse(kernel.nanos));

        let families = recorder.waste.families(symbols.variables.len());
        let variables = traffic(recorder, symbols, &families);

        let used = recorder.memories.iter().enumerate().filter(|(_, memory)| !memory.name.is_empty());
        let devices = used.map(|(number, it)| Device { number, name: it.name.clone(), peak_bytes: it.peak as u64 });
        let (regions, mended) = loops::plan(recorder, symbols);
        let mut summary = Self {
            version: VERSION,
            program: std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned(),
            process: std::process::id(),
            rank: options.rank,
            signal: signal.map(String::from),
            nanos: Times {
                wall: recorder.wall_nanos.unwrap_or(0),
                kernels: kernels.iter().map(|kernel| kernel.nanos).sum(),
                transfers: variables.iter().map(Traffic::nanos).sum(),
                runtime: recorder.runtime_nanos,
                loading: recorder.loading_nanos,
                profiler: recorder.profiler_nanos,
            },
            devices: devices.collect(),
            kernels,
            variables,
            waste: options.seeks_waste().then(|| advice::gather(recorder, symbols, &families, &mended)),
            regions,
            estimate: Estimate::default(),
            ranks: Vec::new(),
            size: None,
        };
        summary.estimate_for(options.link);
        summary
    }

    /// Reads what [`write_json`](Self::write_json) has written, in this release or an earlier one.
    pub fn parse(json: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let refuse = |error| io::Error::other(format!("it is no summary of `ferry profile --json`: {error}"));
        let Header { version } = serde_json::from_slice(json).map_err(refuse)?;
        if version != VERSION {
            return Err(io::Error::other(format!("it has version {version}, and this ferry reads version {VERSION}")));
        }
        serde_json::from_slice(json).map_err(refuse)
    }

    pub fn write_json(&self, file: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *file, self)?;
        writeln!(file)
    }

    /// Whether it covers several processes.
    pub fn is_job(&self) -> bool {
        !self.ranks.is_empty()
    }

    pub fn link(&self) -> Link {
        self.estimate.link
    }

    pub fn estimate_for(&mut self, link: Link) {
        self.estimate = Estimate { link, nanos: link.nanos(self.copies()) };
    }

    pub(super) fn copies(&self) -> Tally {
        let mut copies = Tally::default();
        self.variables.iter().for_each(|variable| copies += variable.copies());
        copies
    }

    /// What shares of the run are shares of.
    pub(super) fn whole_nanos(&self) -> u64 {
        if self.is_job() { self.ranks.iter().map(|rank| rank.nanos.wall).sum() } else { self.nanos.wall }
    }

    pub(super) fn title(&self) -> String {
        let who = match (self.ranks.len(), self.size, self.rank) {
            (0, _, None) => format!("process {}", self.process),
            (0, _, Some(rank)) => format!("process {}, rank {rank}", self.process),
            (count, Some(size), _) if count < size => format!("{count} of {size} ranks"),
            (count, ..) => super::units::counted(count as u64, "rank"),
        };
        let signal = self.signal.as_ref().map_or_else(String::new, |signal| format!(", cut short by {signal}"));
        format!("{} ({who}{signal})", self.program)
    }
}

/// Namesakes that have shared storage, such as an array and the parameters that it was passed to, make one row.
fn traffic(recorder: &Recorder, symbols: &Symbols, families: &[usize]) -> Vec<Traffic> {
    let mut rows = BTreeMap::new();
    for (number, tallies) in recorder.traffic.iter().enumerate().filter(|(_, it)| **it != [Tally::default(); 3]) {
        let name = &symbols.variables[number];
        let row = rows.entry((families[number], name)).or_insert_with(|| {
            let declared = match &recorder.names.variables.all()[number] {
                Variable::Named { declared, .. } => declared.as_ref().map(Place::of),
                Variable::Unnamed { .. } => None,
            };
            Traffic { name: name.clone(), declared, ..Traffic::default() }
        });
        let sums = [&mut row.to_device, &mut row.from_device, &mut row.on_device];
        sums.into_iter().zip(tallies).for_each(|(sum, &tally)| *sum += tally);
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_by_key(|row| Reverse(row.nanos()));
    rows
}
