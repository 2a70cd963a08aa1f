//! The project's own commands. Each installs the Debian packages that it needs.

#![forbid(unsafe_code)]

mod bench;
mod example;
mod gpu_bundle;
mod harden;
mod package;
mod page;
mod test;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the linters and all tests
    Test,
    /// Run 16 threads of mixed constructs, and check that memory stays flat
    Soak {
        #[arg(long, default_value_t = 600)]
        seconds: u32,
    },
    /// Run the program tests under Valgrind
    Valgrind {
        /// Only the tests whose names contain this
        filter: Option<String>,
    },
    /// Build the heat solver in examples/heat.c, and run it on ferry
    Example,
    /// Measure ferry beside what it is compared with
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Take the picture of the profiler's page for docs/profiling.md
    Page,
    /// Make a Debian package and a relocatable tarball
    Package(package::Arguments),
    /// Pack tests and timings for a machine that has an NVIDIA GPU
    GpuBundle(gpu_bundle::Arguments),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Test => test::run(),
        Task::Soak { seconds } => harden::soak(seconds),
        Task::Valgrind { filter } => harden::valgrind(filter.as_deref()),
        Task::Example => example::run(),
        Task::Bench(bench) => bench.run(),
        Task::Page => page::run(),
        Task::Package(arguments) => arguments.run(),
        Task::GpuBundle(arguments) => arguments.run(),
    }
}
