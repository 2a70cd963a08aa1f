//! The runtime's own cost, on ferry and on several of LLVM's runtimes.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferry_tests::output;
use ferry_tests::toolchain::{Llvm, NEWEST};

use super::{build, chart, median, on_ferry, on_llvm};

const PEERS: [u32; 3] = [14, 19, NEWEST];
const STARTS: u32 = 20;
/// A workload gets no further round after this long. LLVM's deep copy takes more than that for one.
const PATIENCE: Duration = Duration::from_secs(45);

#[derive(clap::Args)]
pub struct Arguments {
    /// Workloads of benches/overhead.c [default: all]
    workloads: Vec<String>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Draw the ratios as an SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

/// Nanoseconds for one operation.
fn measure(mut command: Command, workload: &str) -> Result<f64> {
    command.arg(workload);
    if workload != "startup" {
        return Ok(output(&mut command)?.trim().parse()?);
    }
    let start = Instant::now();
    (0..STARTS).try_for_each(|_| output(&mut command).map(drop))?;
    Ok((start.elapsed() / STARTS).as_nanos() as f64)
}

impl Arguments {
    pub fn run(mut self) -> Result<()> {
        let peer = |version| Llvm::install(version).and_then(|llvm| Ok((build(&llvm, "overhead", &[])?, llvm)));
        let peers = PEERS.into_iter().map(peer).collect::<Result<Vec<_>>>()?;
        let (program, newest) = &peers[PEERS.len() - 1];
        if self.workloads.is_empty() {
            let listed = output(&mut on_llvm(program, newest))?;
            self.workloads = listed.lines().chain(["startup"]).map(String::from).collect();
        }
        println!(
            "| ns for one operation | {} | ferry | LLVM {NEWEST} / ferry |",
            PEERS.map(|it| format!("LLVM {it}")).join(" | ")
        );
        println!("|---|{}", "--:|".repeat(PEERS.len() + 2));
        let mut ratios = Vec::new();
        for workload in &self.workloads {
            let round = |_| {
                let commands =
                    peers.iter().map(|(program, llvm)| on_llvm(program, llvm)).chain([on_ferry(program, newest)]);
                commands.map(|command| measure(command, workload)).collect::<Result<Vec<_>>>()
            };
            let start = Instant::now();
            let rounds =
                (0..self.rounds).take_while(|_| start.elapsed() < PATIENCE).map(round).collect::<Result<Vec<_>>>()?;
            let costs = (0..=PEERS.len()).map(|column| median(rounds.iter().map(|round| round[column])));
            let cells: Vec<_> = costs.map(|cost| format!("{cost:.*}", usize::from(cost < 100.0))).collect();
            let ratio = median(rounds.iter().map(|round| round[PEERS.len() - 1] / round[PEERS.len()]));
            println!("| `{workload}` | {} | {ratio:.1} |", cells.join(" | "));
            // The floor is plain `memcpy`, the same on every runtime.
            ratios.extend((workload != "floor_large").then_some((workload.as_str(), ratio)));
        }
        self.chart.map_or(Ok(()), |file| Ok(std::fs::write(file, chart::bars(&mut ratios))?))
    }
}
