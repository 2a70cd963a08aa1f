//! The totals of a run. `--json` writes exactly this, and the text and the page are made from it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::advice::{self, Advice};
use super::symbols::{Place, Symbols};
use crate::Options;
use crate::record::names::Variable;
use crate::record::{Recorder, Tally};

/// It changes when a field goes or changes its meaning.
pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Summary {
    pub version: u32,
    pub program: String,
    pub process: u32,
    pub rank: Option<usize>,
    /// What cut the program short.
    pub signal: Option<&'static str>,
    #[serde(rename = "nanoseconds")]
    pub nanos: Times,
    pub devices: Vec<Device>,
    pub kernels: Vec<Kernel>,
    pub variables: Vec<Traffic>,
    /// `None` if it was not looked for.
    pub waste: Option<Vec<Advice>>,
}

/// All but the first are sums over threads.
#[derive(Serialize)]
pub struct Times {
    pub wall: u64,
    pub kernels: u64,
    pub transfers: u64,
    pub runtime: u64,
    pub loading: u64,
    pub profiler: u64,
}

#[derive(Serialize)]
pub struct Device {
    pub number: usize,
    pub name: String,
    pub peak_bytes: u64,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub symbol: String,
    pub place: Place,
    pub launches: u64,
    #[serde(rename = "nanoseconds")]
    pub nanos: u64,
}

#[derive(Default, Serialize)]
pub struct Traffic {
    pub name: String,
    pub declared: Option<Place>,
    pub to_device: Tally,
    pub from_device: Tally,
    pub on_device: Tally,
}

impl Traffic {
    fn nanos(&self) -> u64 {
        self.to_device.nanos + self.from_device.nanos + self.on_device.nanos
    }
}

impl Summary {
    pub fn new(recorder: &Recorder, symbols: &Symbols, options: &Options, signal: Option<&'static str>) -> Self {
        let kernels = recorder.kernels.iter().zip(symbols.kernels.iter().cloned()).map(|(kernel, (name, place))| {
            Kernel { name, symbol: kernel.symbol.clone(), place, launches: kernel.launches, nanos: kernel.nanos }
        });
        let mut kernels: Vec<_> = kernels.collect();
        kernels.sort_by_key(|kernel| Reverse(kernel.nanos));

        let families = recorder.waste.families(symbols.variables.len());
        let variables = traffic(recorder, symbols, &families);

        let used = recorder.memories.iter().enumerate().filter(|(_, memory)| !memory.name.is_empty());
        let devices = used.map(|(number, it)| Device { number, name: it.name.clone(), peak_bytes: it.peak as u64 });
        Self {
            version: VERSION,
            program: std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned(),
            process: std::process::id(),
            rank: options.rank,
            signal,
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
            waste: options.seeks_waste().then(|| advice::gather(recorder, symbols, &families)),
        }
    }

    pub fn title(&self) -> String {
        let rank = self.rank.map_or_else(String::new, |rank| format!(", rank {rank}"));
        let signal = self.signal.map_or_else(String::new, |signal| format!(", cut short by {signal}"));
        format!("{} (process {}{rank}{signal})", self.program, self.process)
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
