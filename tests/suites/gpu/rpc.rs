//! The generations of the client of LLVM's GPU C library, beyond those that the toolchains' own programs stand for.

use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::nvidia::Toolchain;
use ferry_tests::{one_core, started_by};
use libtest_mimic::Trial;

use crate::program::{ABORTED, Program};
use crate::trial;

fn build(source: &str, version: u32) -> Result<Program> {
    Program::build_with(source, Toolchain::NEWEST, &[format!("-DLIBC={version}")])
}

/// This holds the tests' own client to LLVM's protocol.
fn prints_as_llvm_does() -> Result<()> {
    let program = Program::build_with("libc_calls.cpp", Toolchain::NEWEST, &["-DFOR_LLVM".into()])?;
    // LLVM's server takes it for granted that new pinned memory is zero.
    let theirs =
        program.run(program.on_llvm()?.env("STAND_IN_ZEROED", "1"))?.expect(0, &["line of 1\nto stderr 1\n"])?;
    let ours = program.run(&mut program.on_ferry())?.expect(0, &[])?;
    ensure!(theirs.calls().ne(ours.calls()), "both runs used the same runtime");
    ensure!(theirs.errors == ours.errors, "LLVM:\n{}\nferry:\n{}", theirs.errors, ours.errors);
    Ok(())
}

/// The same for the program that checks by itself what its kernels have read.
fn reads_as_llvm_does() -> Result<()> {
    let program = Program::build("libc_files.c", Toolchain::NEWEST)?;
    program.run(program.on_llvm()?.env("STAND_IN_ZEROED", "1"))?.expect(0, &[]).map(drop)
}

/// Newer libraries ask the host only for `calloc` and its kin.
fn calloc_fails_with_its_cause() -> Result<()> {
    let program = Program::build_with("libc_files.c", Toolchain::NEWEST, &["-DCALLOC".into()])?;
    program.run(&mut program.on_ferry())?.expect(0, &["`calloc`", "use `malloc`"]).map(drop)
}

/// A thread that spins in the driver would leave the server no time.
fn one_core_is_left_to_the_server() -> Result<()> {
    let program = Program::build("libc_files.c", Toolchain::NEWEST)?;
    let mut pinned = started_by(Command::new("taskset").args(["--cpu-list", &one_core()?]), &program.on_ferry());
    let outcome = program.run(&mut pinned)?.expect(0, &[])?;
    ensure!(outcome.calls().any(|call| call == "cuEventSynchronize"), "no wait has slept");
    Ok(())
}

fn serves_23() -> Result<()> {
    let program = build("libc_calls.cpp", 23)?;
    program.run(&mut program.on_ferry())?.expect(0, &["constructed 1\nline of 1\nto stderr 1\ndestroyed 1\n"]).map(drop)
}

fn refuses_18() -> Result<()> {
    let program = build("libc_printf.c", 18)?;
    program.run(&mut program.on_ferry())?.expect(ABORTED, &["RPC interface is older", "LLVM 19 to 23"]).map(drop)
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("rpc::as_llvm", prints_as_llvm_does),
        trial("rpc::files_as_llvm", reads_as_llvm_does),
        trial("rpc::calloc", calloc_fails_with_its_cause),
        trial("rpc::one_core", one_core_is_left_to_the_server),
        trial("rpc::23", serves_23),
        trial("rpc::18", refuses_18),
    ]
}
