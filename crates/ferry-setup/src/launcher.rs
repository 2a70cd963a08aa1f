//! What `mpirun` and `srun` tell the processes that they start.
//!
//! Each list has the most specific variable first, since one launcher may run inside another's job.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use ferry_profile::Job;

use crate::reader::environment;

/// Open MPI's and MPICH's.
const MPIRUN_RANK: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"];
const OTHER_RANK: [&str; 3] = ["PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID"];
const LOCAL_RANK: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];
const SIZE: [&str; 4] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
/// Each is the same on all ranks of a job, and together they tell it from others.
const IDENTITY: [&str; 5] =
    ["OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE", "PMI_JOBID", "PALS_APID", "SLURM_STEP_ID"];

fn first_number(variable: &dyn Fn(&str) -> Option<OsString>, names: &[&str]) -> Option<u32> {
    names.iter().find_map(|name| variable(name)?.to_str()?.trim().parse().ok())
}

/// `None` outside an MPI job.
pub fn rank() -> Option<u32> {
    rank_in(&environment)
}

pub(crate) fn rank_in(variable: &dyn Fn(&str) -> Option<OsString>) -> Option<u32> {
    let number = |names: &[&str]| first_number(variable, names);
    // Slurm numbers a batch script too, which is no rank. Only `srun` makes a step.
    let under_srun = || number(&["SLURM_STEP_NUM_TASKS"]).and(number(&["SLURM_PROCID"]));
    number(&MPIRUN_RANK).or_else(|| number(&OTHER_RANK)).or_else(under_srun)
}

/// `None` unless the job has several ranks, and the user a cache folder.
pub(crate) fn job_in(variable: &dyn Fn(&str) -> Option<OsString>) -> Option<Job> {
    let size = first_number(variable, &SIZE).filter(|&size| size > 1)? as usize;
    let folder = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?;
    let (identity, mut hasher) = (IDENTITY.map(variable), DefaultHasher::new());
    (&identity, variable("SLURM_JOB_ID"), std::env::args_os().next()).hash(&mut hasher);
    // MPICH's launcher names no job, but the ranks of a host are its children.
    if identity.iter().all(Option::is_none) {
        (std::os::unix::process::parent_id(), std::fs::read("/proc/sys/kernel/random/boot_id").ok()).hash(&mut hasher);
    }
    Some(Job { size, folder: cache.join(format!("ferry/jobs/{:016x}", hasher.finish())) })
}

/// The rank among those on this host.
pub fn local_rank() -> Option<u32> {
    first_number(&environment, &LOCAL_RANK)
}

/// Slurm's variables do not count, because an interactive shell has them too.
pub fn is_under_mpirun() -> bool {
    first_number(&environment, &MPIRUN_RANK).is_some()
}

#[test]
fn a_batch_script_is_no_rank_and_the_inner_launcher_wins() {
    let rank = |pairs: &[(&str, &str)]| rank_in(&|name| pairs.iter().find(|it| it.0 == name).map(|it| it.1.into()));
    assert_eq!(rank(&[("SLURM_PROCID", "0")]), None);
    assert_eq!(rank(&[("SLURM_PROCID", "3"), ("SLURM_STEP_NUM_TASKS", "4")]), Some(3));
    assert_eq!(rank(&[("SLURM_PROCID", "3"), ("SLURM_STEP_NUM_TASKS", "4"), ("PMI_RANK", "9")]), Some(9));
}
