//! Whole programs on ferry, on LLVM's runtime, and built for the host alone.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{output, root};

use super::{build, median, on_ferry, on_llvm};

/// Its arrays are mapped by every kernel, so it is also timed with zero copy.
const UNPORTED: &str = "first_port";

#[derive(clap::Args)]
pub struct Arguments {
    /// Programs of benches/programs.c [default: all]
    programs: Vec<String>,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

/// Seconds, and the checksum.
fn measure(command: &mut Command) -> Result<(f64, f64)> {
    let printed = output(command)?;
    let (seconds, checksum) = printed.trim().split_once(' ').context("a program prints two numbers")?;
    Ok((seconds.parse()?, checksum.parse()?))
}

impl Arguments {
    pub fn run(mut self) -> Result<()> {
        let llvm = Llvm::install(NEWEST)?;
        let offloading = build(&llvm, "programs", &[])?;
        let host = offloading.with_extension("host");
        let mut compiler = Command::new(format!("clang-{NEWEST}"));
        compiler.args(["-O2", "-g", "-w", "-fopenmp", "-DHOST_BUILD", "-L"]).arg(&llvm.libdir);
        output(compiler.arg(root().join("benches/programs.c")).arg("-o").arg(&host))?;
        if self.programs.is_empty() {
            self.programs = output(&mut on_llvm(&host, &llvm))?.lines().map(String::from).collect();
        }
        println!("| Seconds | LLVM {NEWEST} | Host build | ferry | LLVM {NEWEST} / ferry | Host build / ferry |");
        println!("|---|{}", "--:|".repeat(5));
        let rows = self.programs.iter().flat_map(|name| [(name, "off"), (name, "on")]);
        for (name, zero_copy) in rows.filter(|&(name, zero_copy)| zero_copy == "off" || name == UNPORTED) {
            let mut commands = [on_llvm(&offloading, &llvm), on_llvm(&host, &llvm), on_ferry(&offloading, &llvm)];
            commands.iter_mut().for_each(|command| _ = command.arg(name).env("FERRY_ZERO_COPY", zero_copy));
            let round = |_| commands.iter_mut().map(measure).collect::<Result<Vec<_>>>();
            let rounds = (0..self.rounds).map(round).collect::<Result<Vec<_>>>()?;
            let expected = rounds[0][0].1;
            let agree =
                rounds.iter().flatten().all(|(_, checksum)| (checksum - expected).abs() <= 1e-6 * expected.abs());
            ensure!(agree, "the checksums of {name} differ: {rounds:?}");
            let [peer, host, ferry] = [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column].0)));
            let label = if zero_copy == "on" { ", zero copy" } else { "" };
            println!(
                "| `{name}`{label} | {peer:.2} | {host:.2} | {ferry:.2} | {:.2} | {:.2} |",
                peer / ferry,
                host / ferry
            );
        }
        Ok(())
    }
}
