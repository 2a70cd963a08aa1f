//! What `ferry check` adds to a program's time and memory.

use std::ffi::OsString;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry};

use super::{build, median};

const ROUNDS: usize = 3;
const TABLE_MIB: [&str; 2] = ["64", "512"];
const SAMPLING: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Arguments {
    /// A program and its arguments [default: benches/lookups.c, with two sizes of table]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let llvm = Llvm::install(NEWEST)?;
        if !self.command.is_empty() {
            return compare("program", &self.command, &llvm);
        }
        let lookups = build(&llvm, "lookups", &[])?;
        TABLE_MIB
            .iter()
            .try_for_each(|size| compare(&format!("{size} MiB"), &[lookups.clone().into(), size.into()], &llvm))
    }
}

/// Looking at a process's memory slows it down, so that has runs of its own.
fn compare(name: &str, command: &[OsString], llvm: &Llvm) -> Result<()> {
    let start = |subcommand| {
        let mut ferry = clean_command(ferry(), &[&llvm.libdir]);
        ferry.arg(subcommand).args(command).env("OMP_TARGET_OFFLOAD", "mandatory");
        ferry.stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    };
    // XSBench ends with 1 for any size but its default, so the status need only be that of the first run.
    let first_status = std::cell::OnceCell::new();
    let finish = |subcommand, mut child: Child| {
        let status = child.wait()?;
        let is_usual = status.code().is_some() && status == *first_status.get_or_init(|| status);
        ensure!(is_usual, "`ferry {subcommand}` of {command:?} ended with {status}");
        Ok(())
    };
    let seconds = |subcommand| -> Result<f64> {
        let began = Instant::now();
        finish(subcommand, start(subcommand)?).map(|()| began.elapsed().as_secs_f64())
    };
    let mebibytes = |subcommand| -> Result<f64> {
        let (mut child, mut peak) = (start(subcommand)?, 0);
        while child.try_wait()?.is_none() {
            peak = peak.max(kibibytes(&child.id().to_string()));
            std::thread::sleep(SAMPLING);
        }
        finish(subcommand, child).map(|()| peak as f64 / 1024.0)
    };
    let rounds = (0..ROUNDS).map(|_| Ok([seconds("run")?, seconds("check")?])).collect::<Result<Vec<_>>>()?;
    let times = [0, 1].map(|index| median(rounds.iter().map(|round| round[index])));
    for ([plain, checked], unit) in [(times, "s"), ([mebibytes("run")?, mebibytes("check")?], "MiB")] {
        println!(
            "{name:<8} check {checked:7.2} {unit:<3}   run {plain:7.2} {unit:<3}   {:.2} times it",
            checked / plain
        );
    }
    Ok(())
}

/// The memory of a process and its descendants, with shared pages counted once.
fn kibibytes(process: &str) -> u64 {
    let summary = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).unwrap_or_default();
    let own = summary.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    own.unwrap_or(0) + children.split_whitespace().map(kibibytes).sum::<u64>()
}
