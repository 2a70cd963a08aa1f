//! The `ferry` command.

#![forbid(unsafe_code)]

mod carried;
mod check;
mod devices;
mod flags;
mod handover;
mod images;
mod install;
mod libdir;
mod lower;
mod mpi;
mod private;
mod profile;
mod program;
mod report;
mod run;
mod sanitize;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};
use ferry_setup::launcher;

/// Runs OpenMP offload and OpenACC programs from clang, Flang and GCC on ferry, in place of their own runtimes.
#[derive(Parser)]
#[command(name = "ferry", version, after_help = EXAMPLE)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE: &str = "\
Example:
  clang-22 -O2 -g -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu solver.c -o solver
  ferry run ./solver

`ferry help COMMAND` says more about each command.";

#[derive(Subcommand)]
enum Command {
    /// Run an existing program on ferry
    ///
    /// Arguments, streams, signals and the exit status pass through. Programs that it starts use ferry too, so it
    /// may be a script, an interpreter or mpirun. Each option is also a variable, for job scripts. If the machine has a
    /// GPU for the program that ferry cannot drive, it says so and uses LLVM's runtime, unless --device is given.
    Run(run::Arguments),
    /// Run a program whose devices are those of other MPI ranks
    ///
    /// Under `mpirun -n 5 ferry mpi PROGRAM` or srun, rank 0 runs the program, and each other rank serves its GPUs, or
    /// else one CPU device. Outside a job, `ferry mpi -n 4 PROGRAM` starts the same five ranks.
    Mpi(mpi::Arguments),
    /// Run a program, and find its mapping defects, with no GPU
    ///
    /// Build with -g, and with clang or Flang for x86_64-pc-linux-gnu. The findings go to standard error when the program
    /// ends. The status is 23 if there is an error among them, 24 if a part went unchecked, and else the program's own.
    /// For races, build with $(ferry flags --sanitize thread): the sanitizer's reports then become the findings.
    Check(check::Arguments),
    /// Run a program, and show where its time and bytes go, and which transfers are wasted
    ///
    /// The summary goes to standard error when the program ends, aborts or is interrupted [variable: FERRY_PROFILE=on].
    /// Build with -g to see variables and lines. In a file's name, %p stands for the process and %r for the MPI rank;
    /// a rank that is given no %r adds its number before the extension, and the job gets one report across ranks.
    Profile(profile::Arguments),
    /// Show a stored profile again, or those of several ranks as one job
    Report(report::Arguments),
    /// Print the folder that holds ferry's libomptarget.so under all its names
    ///
    /// LD_LIBRARY_PATH=$(ferry libdir) is all that most programs need.
    Libdir,
    /// List the devices; with a program, its images and kernels, and which devices can run them
    Devices {
        /// An executable or a shared library
        program: Option<PathBuf>,
    },
    #[command(name = ferry_setup::handover::PROBE, hide = true)]
    Probe { program: PathBuf },
    /// Print the flags that link a program against ferry, or build it for a sanitizer
    ///
    /// Such a program needs neither `ferry run` nor LLVM's libomptarget: clang -fopenmp ... $(ferry flags)
    Flags(flags::Arguments),
    /// Emit the host side of an offload program as LLVM IR, from a description of its constructs
    ///
    /// Each construct becomes a C function that takes the addresses of its parameters. Compile the IR with clang,
    /// flang or llc, and link it against ferry or libomptarget.
    Lower(lower::Arguments),
    /// Copy ferry into a prefix, with its library, pkg-config and CMake files, completions and manual pages
    ///
    /// An installed ferry uses the library in PREFIX/lib/ferry, and unpacks none for each user.
    Install {
        /// Such as ~/.local or /usr/local
        #[arg(value_hint = clap::ValueHint::DirPath)]
        prefix: PathBuf,
    },
}

fn main() -> ExitCode {
    let text = match Arguments::parse().command {
        Command::Run(arguments) => return arguments.run(),
        Command::Mpi(arguments) => return arguments.run(),
        Command::Check(arguments) => return arguments.run(),
        Command::Profile(arguments) => return arguments.run(),
        Command::Report(arguments) => arguments.run(),
        Command::Libdir => libdir::unpack().map(|folder| format!("{}\n", folder.display())),
        Command::Devices { program } => devices::describe(program.as_deref()),
        Command::Probe { program } => Ok(handover::probe_text(&program)),
        Command::Flags(arguments) => arguments.run(),
        Command::Install { prefix } => install::install(&prefix, Arguments::command()),
        Command::Lower(arguments) => arguments.run(),
    };
    ferry_remote::close_all();
    text.and_then(|text| print(&text)).map_or_else(|error| fail(&error, 1), |()| ExitCode::SUCCESS)
}

fn print(text: &str) -> Result<()> {
    let mut out = std::io::stdout();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // A reader that has gone, such as `head`, is no failure.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

fn fail(error: &anyhow::Error, status: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "ferry: error: {error:#}");
    ExitCode::from(status)
}

#[test]
fn the_options_are_consistent() {
    Arguments::command().debug_assert();
}
