//! Drivers and GPUs that are missing, unfit or failing, and the mistakes that the stand-in must catch.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ferry_tests::nvidia::Toolchain;
use libtest_mimic::Trial;

use crate::program::{ABORTED, Program};
use crate::trial;

const MISUSE: i32 = 99;

/// A name, a variable and its value, and what the message must say.
const REFUSALS: [(&str, &str, &str, &[&str]); 8] = [
    ("old_driver", "STAND_IN_VERSION", "10020", &["too old", "10.2", "update"]),
    ("driver_older_than_image", "STAND_IN_VERSION", "12060", &["too old", "12.6", "CUDA 12"]),
    ("no_gpu", "STAND_IN_GPUS", "", &["no CUDA-capable device", "CUDA_VISIBLE_DEVICES"]),
    ("older_gpu", "STAND_IN_GPUS", "86", &["sm_90", "--offload-arch=sm_86"]),
    ("newer_gpu", "STAND_IN_GPUS", "120", &["sm_90", "--offload-arch=sm_120"]),
    ("newer_ptx", "STAND_IN_FAIL", "cuModuleLoadDataEx 1 222", &["unsupported toolchain", "older CUDA toolkit"]),
    ("other_architecture", "STAND_IN_FAIL", "cuModuleLoadDataEx 1 209", &["no kernel image", "this GPU's own"]),
    ("stack_too_large", "LIBOMPTARGET_STACK_SIZE", "100000000", &["LIBOMPTARGET_STACK_SIZE", "refused"]),
];

fn sampler(toolchain: Toolchain) -> Result<Program> {
    Program::build("stand_in/sampler.c", toolchain)
}

fn no_driver() -> Result<()> {
    let program = sampler(Toolchain::STOCK)?;
    // It hides a real driver too.
    std::fs::write(program.file("libcuda.so.1"), "")?;
    program.run(&mut program.on_ferry())?.expect(ABORTED, &["no NVIDIA driver", "libcuda.so.1"])?;
    program.run(program.on_ferry().env_remove("OMP_TARGET_OFFLOAD"))?.expect(0, &["right, on the host"]).map(drop)
}

fn child_of_fork() -> Result<()> {
    let program = Program::build("stand_in/fork.c", Toolchain::STOCK)?;
    program.run(&mut program.on_ferry())?.expect(0, &["a child of `fork`"]).map(drop)
}

fn unified_memory_is_refused_once() -> Result<()> {
    const REFUSAL: &str = "cannot reach host memory";
    let program = Program::build("stand_in/unified.c", Toolchain::STOCK)?;
    let errors = program.run(program.on_ferry().env("STAND_IN_GPUS", "90 80 90"))?.expect(ABORTED, &["sm_80"])?.errors;
    ensure!(errors.matches(REFUSAL).count() == 1, "{errors}");
    Ok(())
}

fn a_refused_pitch_is_copied_row_by_row() -> Result<()> {
    let program = sampler(Toolchain::STOCK)?;
    let outcome = program.run(program.on_ferry().env("STAND_IN_FAIL", "cuMemcpy2DAsync_v2 1 1"))?;
    ensure!(outcome.calls().any(|call| call == "cuMemcpy2DAsync_v2"), "no pitch was refused");
    outcome.expect(0, &["right, on the GPU"]).map(drop)
}

fn a_launch_that_lacks_memory_gets_the_pools() -> Result<()> {
    let program = Program::build("stand_in/idle_pool.c", Toolchain::STOCK)?;
    let outcome = program.run(program.on_ferry().env("STAND_IN_FAIL", "cuLaunchKernel 2 2"))?.expect(0, &["right"])?;
    let calls = outcome.calls().filter(|call| ["cuLaunchKernel", "cuMemFree_v2"].contains(call));
    let mut calls = Vec::from_iter(calls);
    calls.dedup();
    // No block is freed for its alignment either, which would wait for running kernels.
    ensure!(calls.starts_with(&["cuLaunchKernel", "cuMemFree_v2", "cuLaunchKernel"]), "{calls:?}");
    Ok(())
}

/// The region that is launched first has nothing wrong with it.
fn a_bad_kernel_fails_its_image(toolchain: Toolchain) -> Result<()> {
    let program = Program::build("reductions.c", toolchain)?;
    let outcome = program.run(program.on_ferry().env("STAND_IN_FAIL", "cuModuleGetFunction 2 200"))?;
    let outcome = outcome.expect(ABORTED, &["cannot load the kernel __omp_offloading_", "image is invalid"])?;
    ensure!(outcome.calls().all(|call| call != "cuLaunchKernel"), "a kernel was launched");
    Ok(())
}

fn ptx_runs_on_a_newer_gpu() -> Result<()> {
    let program = sampler(Toolchain::PTX)?;
    program.run(program.on_ferry().env("STAND_IN_GPUS", "120"))?.expect(0, &["right, on the GPU"]).map(drop)
}

/// Whichever call fails, the program gets the right answer or is told why not.
fn each_call_fails(code: i32, text: &str, is_tried: fn(&str) -> bool) -> Result<()> {
    let program = sampler(Toolchain::STOCK)?;
    let whole = program.run(&mut program.on_ferry())?.expect(0, &["right, on the GPU"])?;
    let mut counts = BTreeMap::<_, u32>::new();
    for call in whole.calls().filter(|call| is_tried(call)) {
        let nth = counts.entry(call).and_modify(|count| *count += 1).or_insert(1);
        let failure = format!("{call} {nth} {code}");
        let outcome = program.run(program.on_ferry().env("STAND_IN_FAIL", &failure))?;
        let (status, text) = if outcome.status == 0 { (0, "right, on the GPU") } else { (ABORTED, text) };
        outcome.expect(status, &[text]).context(failure)?;
    }
    ensure!(!counts.is_empty(), "no call was tried");
    Ok(())
}

fn the_stand_in_is_strict() -> Result<()> {
    let program = Program::build("stand_in/misuse.c", Toolchain::STOCK)?;
    for (mistake, status, text) in [
        ("none", 0, ""),
        ("touch", 139, ""),
        ("no_wait", 1, "host[size - 1] == 7"),
        ("other_stream", 1, "host[size - 1] == 7"),
        ("no_context", MISUSE, "no context is current"),
        ("other_context", MISUSE, "belongs to GPU 0"),
        ("two_blocks", MISUSE, "one live block"),
        ("early_free", MISUSE, "one live block"),
    ] {
        let outcome = program.run(program.on_ferry().arg(mistake).env("STAND_IN_GPUS", "90 90"))?;
        outcome.expect(status, &[text]).context(mistake)?;
    }
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let refusals = REFUSALS.map(|(name, variable, value, texts)| {
        trial(format!("failures::{name}"), move || {
            let program = sampler(Toolchain::STOCK)?;
            program.run(program.on_ferry().env(variable, value))?.expect(ABORTED, texts).map(drop)
        })
    });
    let others = [
        trial("failures::no_driver", no_driver),
        trial("failures::child_of_fork", child_of_fork),
        trial("failures::unified_memory", unified_memory_is_refused_once),
        trial("failures::bad_kernel_in_cubin", || a_bad_kernel_fails_its_image(Toolchain::STOCK)),
        trial("failures::bad_kernel_in_ptx", || a_bad_kernel_fails_its_image(Toolchain::PTX)),
        trial("failures::each_call", || each_call_fails(999, "CUDA_ERROR_UNKNOWN", |_| true)),
        trial("failures::each_allocation", || each_call_fails(2, "memory", |call| call.contains("Alloc"))),
        trial("execution::ptx_on_a_newer_gpu", ptx_runs_on_a_newer_gpu),
        trial("execution::launch_lacks_memory", a_launch_that_lacks_memory_gets_the_pools),
        trial("execution::refused_pitch", a_refused_pitch_is_copied_row_by_row),
        trial("stand_in::is_strict", the_stand_in_is_strict),
    ];
    refusals.into_iter().chain(others).collect()
}
