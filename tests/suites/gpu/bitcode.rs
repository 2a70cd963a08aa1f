//! Programs that are built with `-fopenmp-target-jit`.

use anyhow::{Result, ensure};
use ferry_tests::nvidia::{DEFAULT_ARCH, GpuTest, Toolchain};
use ferry_tests::toolchain::Llvm;
use ferry_tests::{clean_command, ferry, output, stand_in};
use libtest_mimic::Trial;

use crate::trial;

/// Bitcode runs on older and newer GPUs too.
fn execute(test: &GpuTest) -> Result<()> {
    let (folder, llvm) = (tempfile::tempdir()?, Llvm::new(test.toolchain.clang));
    let (program, libdirs) = (folder.path().join("program"), [stand_in::folder(), &llvm.libdir]);
    test.toolchain.build(&test.case.source, &program, DEFAULT_ARCH, &["-fopenmp-target-jit".into()])?;
    let listing = output(clean_command(ferry(), &libdirs).arg("devices").arg(&program))?;
    ensure!(listing.contains("image 0: LLVM bitcode") && listing.contains("back end cuda"), "{listing}");
    // With a kind of device named, nothing is left to LLVM's runtime.
    test.case.check_under(&["run", "--device", "cuda"], &[program], &libdirs, &[("STAND_IN_GPUS", "80 120")])
}

pub fn trials(tests: &[GpuTest]) -> Vec<Trial> {
    // Later compilers have a borrowed device runtime, which does not survive link-time optimisation.
    let is_chosen = |test: &&GpuTest| {
        test.toolchain.clang <= Toolchain::STOCK.clang
            && ["constructors", "globals", "reductions"].contains(&&*test.case.name())
    };
    let chosen = tests.iter().filter(is_chosen).cloned();
    chosen.map(|test| trial(format!("bitcode::{}", test.name()), move || execute(&test))).collect()
}
