//! Benchmarks. Each times its contenders in turns within one run, and reports ratios.

mod chart;
mod check;
mod overhead;
mod profile;
mod programs;
mod remote;
mod scaling;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::Subcommand;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, libdir, root, target_folder};

#[derive(Subcommand)]
pub enum Bench {
    /// Whole programs on ferry, on LLVM's runtime, and built for the host alone
    Programs(programs::Arguments),
    /// The cost of launches, mappings and routines, on ferry and on LLVM's runtimes
    Overhead(overhead::Arguments),
    /// How time and memory grow with the number of mappings and the size of a mapper
    Scaling,
    /// A split transfer beside host work, against the same in turn
    Split,
    /// Programs under `ferry profile` against `ferry run`
    Profile(profile::Arguments),
    /// The time and memory of a program under `ferry check`, against `ferry run`
    Check(check::Arguments),
    /// A launch on an isolated device, and its copies against memcpy
    Isolated,
    /// A launch and copies on an MPI rank against plain MPI, and two ranks against one
    Mpi,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Programs(arguments) => arguments.run(),
            Self::Overhead(arguments) => arguments.run(),
            Self::Scaling => scaling::run(),
            Self::Profile(arguments) => arguments.run(),
            Self::Check(arguments) => arguments.run(),
            Self::Isolated => remote::isolated(),
            Self::Mpi => remote::mpi(),
            Self::Split => {
                let ours = libdir().join("libomptarget.so").display().to_string();
                let llvm = Llvm::install(NEWEST)?;
                ferry_tests::run(on_ferry(&build(&llvm, "split", &[ours])?, &llvm).env("FERRY_COPY_THREADS", "1"))
            }
        }
    }
}

/// Builds `benches/NAME.c` for CPU devices.
fn build(llvm: &Llvm, name: &str, link: &[String]) -> Result<PathBuf> {
    let folder = target_folder().join("benches");
    std::fs::create_dir_all(&folder)?;
    let program = folder.join(format!("{name}-{}", llvm.version));
    llvm.build(&root().join(format!("benches/{name}.c")), &program, &[], link)?;
    Ok(program)
}

fn on_ferry(program: &Path, llvm: &Llvm) -> Command {
    clean_command(program, &[libdir(), &llvm.libdir])
}

fn on_llvm(program: &Path, llvm: &Llvm) -> Command {
    clean_command(program, &[&llvm.libdir])
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
