//! What `ferry mpi` does in each rank. A status other than zero makes the launcher end the whole job.

use std::ffi::c_int;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use ferry_device::{DeviceError, Result};

use super::cluster::Cluster;
use super::{PART, ROLE, TICKET, host_name, name_of};
use crate::client::Shutdown;
use crate::process::{self, CrashRecord};

/// Launchers pass these on to every process of every rank, for the program's sake.
const USER_SIGNALS: [c_int; 2] = [libc::SIGUSR1, libc::SIGUSR2];

fn ignore(signals: &[c_int]) {
    // SAFETY: no handler is involved.
    signals.iter().for_each(|&signal| _ = unsafe { libc::signal(signal, libc::SIG_IGN) });
}

/// Starts a child that does not outlive this process.
fn start(command: &mut Command, libdir: &Path) -> Result<Child> {
    let parent = std::process::id();
    // SAFETY: these calls are safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if libc::getppid() as u32 == parent { Ok(()) } else { Err(std::io::ErrorKind::BrokenPipe.into()) }
        });
    }
    // Otherwise Open MPI prints a stack of its own for each fatal signal, and yields in every poll on a full host.
    command
        .env("OMPI_MCA_opal_signal", "")
        .env("OMPI_MCA_mpi_yield_when_idle", "0")
        .env(PART, libdir.join(ferry_mpi::FILE));
    command
        .spawn()
        .map_err(|error| DeviceError::new(format!("cannot run {}: {error}", command.get_program().display())))
}

fn wait(mut child: Child) -> Result<ExitStatus> {
    child.wait().map_err(|error| DeviceError::new(format!("cannot wait for process {}: {error}", child.id())))
}

/// Rank 0. `ticket` is a file that nothing else uses, and is gone afterwards. A signal that kills the program kills
/// this process too.
pub fn run_program(program: &mut Command, libdir: &Path, ticket: &Path) -> Result<u8> {
    let status = start(program.env(TICKET, ticket), libdir).and_then(|program| {
        ignore(&[libc::SIGINT, libc::SIGTERM]);
        ignore(&USER_SIGNALS);
        wait(program)
    });
    // The other ranks still wait for a program that has never loaded the runtime.
    let is_awaited = std::fs::remove_file(ticket).is_ok();
    let status = status?;
    if let Some(signal) = status.signal() {
        // SAFETY: the limit is valid. This process's core would be of no use.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        ferry_mpi::hydra::end_job_on_exit();
        process::die_of(signal, 0);
    }
    if is_awaited {
        Cluster::greet(&libdir.join(ferry_mpi::FILE))?.close();
    }
    Ok(status.code().unwrap_or(1) as u8)
}

/// Any other rank.
pub fn run_server(rank: u32, libdir: &Path) -> Result<()> {
    let name = name_of(rank, &host_name());
    let (crash_record, shared) = process::create_shared::<CrashRecord>()
        .map_err(|error| DeviceError::new(format!("cannot start {name}: {error}")))?;
    ignore(&USER_SIGNALS);
    let mut server = process::run_library(&libdir.join("libomptarget.so"));
    let status = wait(start(shared.pass_to(process::for_serving(&mut server).arg(ROLE)), libdir)?)?;
    if status.success() && crash_record.was_closing() {
        Ok(())
    } else {
        Err(crash_record.cause_of_death(&name, Some(status)))
    }
}
