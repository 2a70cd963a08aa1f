//! `ferry mpi`: starts `mpirun`, or plays one rank's part in a job.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferry_device::{DeviceError, DeviceNum};

use crate::{fail, launcher, libdir, program, run};

/// What `-n` asks of Open MPI, unless the environment says otherwise. Rank 0 mostly waits and a rank's kernels have
/// threads, so neither the count of cores nor a binding to one fits.
const OPEN_MPI_DEFAULTS: [(&str, &str); 6] = [
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

/// Put before each word of the program's command line, where `mpirun` would act on `:` or `--mca`.
const ESCAPE: &str = "=";

#[derive(clap::Args)]
pub struct Arguments {
    /// Start mpirun with this many serving ranks. Leave it out under mpirun or srun
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=DeviceNum::LIMIT as i64))]
    ranks: Option<u32>,
    /// Use only this kind of device [variable: FERRY_DEVICE]
    #[arg(long, value_name = "KIND", value_parser = ["cpu", "cuda", "amd", "intel", "liboffload"], ignore_case = true)]
    device: Option<String>,
    #[arg(long, hide = true)]
    escaped: bool,
    /// The program and its arguments. Only rank 0 needs its files
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(mut self) -> ExitCode {
        if self.escaped {
            let plain =
                |word: &OsString| OsStr::from_bytes(word.as_bytes().get(ESCAPE.len()..).unwrap_or_default()).into();
            self.command = self.command.iter().map(plain).collect();
        }
        let (wants_mpirun, rank) = (self.ranks.is_some(), launcher::rank());
        let outcome = match rank {
            Some(rank @ 1..) if !wants_mpirun => serve(rank),
            _ => match program::locate(self.command[0].as_ref()) {
                Ok(program) => self.lead(&program, rank.is_some()),
                Err(error) => return fail_job(&error, run::NOT_FOUND),
            },
        };
        outcome.map_or_else(|error| fail_job(&error, 1), ExitCode::from)
    }

    fn lead(self, program: &Path, is_in_job: bool) -> Result<u8> {
        let libdir = libdir_with_mpi()?;
        if program::uses_mpi(program) {
            return Err(explained(ferry_remote::uses_mpi(&program.to_string_lossy())));
        }
        ensure!(
            !program::Linkage::of(program).is_some_and(|linkage| linkage.has_gcc_constructs),
            "{} was built by GCC, whose regions ferry cannot run on other ranks; use `ferry run`",
            program.display()
        );
        if let Some(sanitizer) = crate::sanitize::of_kernels(program) {
            let (name, sanitizer) = (program.display(), sanitizer.name());
            anyhow::bail!(
                "{name} is built for {sanitizer}, which cannot follow kernels to other ranks; use `ferry run`"
            );
        }
        if let Some(ranks) = self.ranks {
            ensure!(!launcher::is_under_mpirun(), "-n would start mpirun inside an MPI job; leave it out");
            return Err(self.become_mpirun(ranks));
        }
        ensure!(is_in_job, "this is not an MPI job; say how many ranks are to serve devices, as in `ferry mpi -n 4`");
        let mut command = run::on_ferry(program, &self.command, self.device.map(|kind| ("FERRY_DEVICE", kind)))?;
        let ticket =
            tempfile::Builder::new().prefix("ferry-mpi-").tempfile().context("cannot make a temporary file")?;
        ferry_remote::run_program(&mut command, &libdir, &ticket.into_temp_path().keep()?).map_err(explained)
    }

    fn become_mpirun(self, ranks: u32) -> anyhow::Error {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["-n", &(ranks + 1).to_string()]).arg(std::env::current_exe().unwrap_or_else(|_| "ferry".into()));
        mpirun.args(["mpi", "--escaped"]).args(self.device.map(|kind| format!("--device={kind}")));
        mpirun.args(self.command.iter().map(|word| OsString::from_iter([ESCAPE.as_ref(), word.as_os_str()])));
        mpirun.envs(OPEN_MPI_DEFAULTS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
        anyhow!(
            "cannot start mpirun: {}\n  help: install the MPI that ferry was built with; on Debian, `apt install openmpi-bin`",
            mpirun.exec()
        )
    }
}

fn fail_job(error: &anyhow::Error, status: u8) -> ExitCode {
    ferry_remote::end_job_on_exit();
    fail(error, status)
}

fn serve(rank: u32) -> Result<u8> {
    ferry_remote::run_server(rank, &libdir_with_mpi()?).map(|()| 0).map_err(explained)
}

fn libdir_with_mpi() -> Result<std::path::PathBuf> {
    let libdir = libdir::unpack()?;
    if !libdir.join(ferry_remote::MPI_PART).exists() {
        bail!(
            "this ferry was built without MPI\n  help: install MPI's development files and libclang (on Debian, \
             `apt install libopenmpi-dev libclang-dev`), and build ferry again"
        );
    }
    Ok(libdir)
}

fn explained(error: DeviceError) -> anyhow::Error {
    error.help().map_or_else(|| anyhow!("{error}"), |help| anyhow!("{error}\n  help: {help}"))
}
