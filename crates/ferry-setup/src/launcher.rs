//! What `mpirun` and `srun` tell the processes that they start.
//!
//! Each list has the most specific variable first, since one launcher may run inside another's job.

use std::ffi::OsString;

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
