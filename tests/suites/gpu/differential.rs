//! The same binary on LLVM's runtime and on ferry: each kernel must get the same geometry, parameters and constants,
//! and read and write the same bytes of global memory.

use anyhow::{Result, ensure};
use ferry_tests::nvidia::{Format, GpuTest, Toolchain};
use libtest_mimic::Trial;

use crate::program::Program;
use crate::trial;

const COMPARED: [&str; 7] = ["geometry", "reductions", "globals", "indirect", "limits", "transfers", "libc_printf"];

/// The shapes program runs under each of these.
const SETTINGS: [&[(&str, &str)]; 4] = [
    &[],
    &[("OMP_NUM_TEAMS", "5")],
    &[("OMP_TEAMS_THREAD_LIMIT", "48")],
    &[("LIBOMPTARGET_MIN_THREADS_FOR_LOW_TRIP_COUNT", "64")],
];

fn compare(program: &Program, arguments: &[&str], variables: &[(&str, &str)]) -> Result<()> {
    let run = |mut command: std::process::Command| {
        program
            .run(command.args(arguments).envs(variables.iter().copied()).env("STAND_IN_GPUS", "90 90"))?
            .expect(0, &[])
    };
    let outcomes = [run(program.on_llvm()?)?, run(program.on_ferry())?];
    ensure!(outcomes[0].calls().ne(outcomes[1].calls()), "both runs used the same runtime");
    let [mut theirs, mut ours] = outcomes.each_ref().map(|outcome| outcome.kernels());
    ensure!(!ours.is_empty() && ours.len() == theirs.len(), "{} kernels, and {} on LLVM", ours.len(), theirs.len());
    // Host threads may launch in any order.
    theirs.sort_unstable();
    ours.sort_unstable();
    for (theirs, ours) in theirs.into_iter().zip(ours) {
        ensure!(theirs == ours, "with {variables:?}\nLLVM:  {theirs}\nferry: {ours}");
    }
    Ok(())
}

pub fn trials(tests: &[GpuTest]) -> Vec<Trial> {
    // LLVM's runtime loads no PTX.
    let toolchains = Toolchain::ALL.into_iter().filter(|toolchain| toolchain.format != Format::Ptx);
    let mut trials = Vec::new();
    for toolchain in toolchains {
        // Runtime 16 grants at most 48 KiB of shared memory, misaligns firstprivate arrays, and has fewer settings.
        let is_old = toolchain.clang == 16;
        let is_compared = |name: &str| COMPARED.contains(&name) && !(is_old && ["limits", "transfers"].contains(&name));
        for test in tests.iter().filter(|test| test.toolchain == toolchain && is_compared(&test.case.name())).cloned() {
            trials.push(trial(format!("differential::{}", test.name()), move || {
                let settings = test.case.setting("env");
                let variables = Vec::from_iter(settings.iter().filter_map(|pair| pair.split_once('=')));
                compare(&Program::build(&test.case.source, toolchain)?, &["compared"], &variables)
            }));
        }
        trials.push(trial(format!("differential::{}-shapes", toolchain.name()), move || {
            let program = Program::build("stand_in/shapes.c", toolchain)?;
            SETTINGS[..if is_old { 1 } else { SETTINGS.len() }].iter().try_for_each(|it| compare(&program, &[], it))
        }));
        if !is_old {
            trials.push(trial(format!("differential::{}-pointer_member", toolchain.name()), move || {
                compare(&Program::build("stand_in/steady.c", toolchain)?, &["pointer_member"], &[])
            }));
        }
    }
    trials
}
