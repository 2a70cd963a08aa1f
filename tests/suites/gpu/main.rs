//! Runs programs for NVIDIA GPUs against the stand-in driver.

mod amd;
mod bitcode;
mod calls;
mod differential;
mod failures;
mod handover;
mod liboffload;
mod program;
mod rpc;

use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::nvidia::{DEFAULT_ARCH, GpuTest, Toolchain};
use ferry_tests::toolchain::Llvm;
use ferry_tests::{bundle, clean_command, ferry, output, root, stand_in};
use libtest_mimic::{Arguments, Trial};

fn trial(name: impl Into<String>, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || Ok(test().map_err(|error| format!("{error:#}"))?))
}

fn execute(test: &GpuTest, variables: &[(&str, &str)]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let command = test.build(folder.path(), DEFAULT_ARCH)?;
    test.case.check(&command, &[stand_in::folder(), &Llvm::new(test.toolchain.clang).libdir], variables)
}

/// One rank serves both GPUs, and two serve one each.
fn execute_on_ranks(test: &GpuTest) -> Result<()> {
    let (folder, llvm) = (tempfile::tempdir()?, Llvm::new(test.toolchain.clang));
    let (command, libdirs) = (test.build(folder.path(), DEFAULT_ARCH)?, [stand_in::folder(), &llvm.libdir]);
    let on = |ranks| test.case.check_under(&["mpi", "-n", ranks], &command, &libdirs, &[("STAND_IN_GPUS", "90 90")]);
    on("1").and_then(|()| on("2"))
}

fn commands_see_the_gpus() -> Result<()> {
    let program = program::Program::build("stand_in/sampler.c", Toolchain::STOCK)?;
    let command = |name: &str| {
        let mut command = clean_command(ferry(), &[stand_in::folder(), &Llvm::new(Toolchain::STOCK.clang).libdir]);
        command.arg(name).arg(program.file("program")).env("STAND_IN_GPUS", "90 80");
        command.env("STAND_IN_LOG", program.file("log")).current_dir(program.file(""));
        command
    };
    let listing = output(&mut command("devices"))?;
    let texts = ["Stand-in GPU 0", "Stand-in GPU 1", "GPU-01010101-", "GPU-02020202-", "sm_80", "kernel in main"];
    ensure!(texts.iter().all(|text| listing.contains(text)), "{listing}");
    let profiled = program.run(&mut command("profile"))?.expect(0, &["right, on the GPU", "sampler.c:15"])?;
    ensure!(profiled.calls().any(|call| call == "cuEventElapsedTime"), "the GPU's own clock was not read");
    Ok(())
}

fn clang_23_gets_its_launch_environment() -> Result<()> {
    let program = program::Program::build("stand_in/clang23.c", Toolchain::UNSTABLE)?;
    program.run(&mut program.on_ferry())?.expect(0, &["right, on the GPU"]).map(drop)
}

/// The script runs a program of each kind and the timings, and reports a test that fails.
fn run_bundle(tests: &[GpuTest]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    bundle::add_tools(folder.path(), DEFAULT_ARCH)?;
    bundle::gather_llvm(folder.path())?;
    let chosen = ["constructors", "limits", "memory_pressure", "kernel_fault", "dl_only_user_reload"];
    let is_chosen = |test: &&GpuTest| chosen.contains(&&*test.case.name());
    tests.iter().filter(is_chosen).try_for_each(|test| bundle::add_test(folder.path(), test, DEFAULT_ARCH))?;
    let script = || clean_command(folder.path().join("run.sh"), &[stand_in::folder()]);

    let report = output(script().envs([("ROUNDS", "1"), ("BUDGET", "0"), ("JOBS", "2")]))?;
    let count = tests.iter().filter(is_chosen).count();
    ensure!(report.contains(&format!("{count} of {count} tests passed")), "{report}");
    for workload in ["launch_bare_driver", "launch_empty", "reduction_2x8kB", "download_256MiB", "4_regions_nowait"] {
        let row = report.lines().find(|row| row.starts_with(workload));
        ensure!(row.is_some_and(|row| row.matches('(').count() == 2), "{workload} lacks a time:\n{report}");
    }

    let broken = script().args(["test", "cuda12-limits"]).env("STAND_IN_FAIL", "cuLaunchKernel 1 999").output()?;
    let report = String::from_utf8_lossy(&broken.stdout);
    ensure!(!broken.status.success() && report.contains("FAILED clang16-cuda12-limits"), "{report}");
    output(
        Command::new("shellcheck")
            .args(["run.sh", "machine.sh", "nvlink.sh", "ptxas.sh"])
            .current_dir(root().join("tests/gpu")),
    )
    .map(drop)
}

fn main() -> Result<()> {
    let tests = GpuTest::all()?;
    let mut trials = Vec::new();
    for test in tests.iter().cloned() {
        if ["globals", "transfers", "constructors"].contains(&&*test.case.name()) && test.toolchain == Toolchain::STOCK
        {
            let test = test.clone();
            trials.push(trial(format!("mpi::{}", test.name()), move || execute_on_ranks(&test)));
        }
        if test.case.name() == "globals" && test.toolchain == Toolchain::STOCK {
            let (test, variables) = (test.clone(), [("STAND_IN_GPUS", "90 90 90"), ("STAND_IN_PEERS", "0")]);
            trials.push(trial("execution::without_peer_access", move || execute(&test, &variables)));
        }
        trials
            .push(trial(format!("execution::{}", test.name()), move || execute(&test, &[("STAND_IN_GPUS", "90 90")])));
    }
    trials.extend(differential::trials(&tests).into_iter().chain(calls::trials()).chain(failures::trials()));
    trials.extend(rpc::trials());
    trials.extend(
        [liboffload::trials(&tests)?, bitcode::trials(&tests), amd::trials(), handover::trials()].into_iter().flatten(),
    );
    trials.push(trial("clang23", clang_23_gets_its_launch_environment));
    trials.push(trial("commands", commands_see_the_gpus));
    trials.push(trial("bundle", move || run_bundle(&tests)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
