//! `cargo xtask test`: all that CI does.

use std::process::Command;

use anyhow::{Context, Result};
use ferry_tests::apt::Missing;
use ferry_tests::nvidia::Toolchain;
use ferry_tests::toolchain::{Llvm, tested_versions};
use ferry_tests::{cargo, output, root, target_folder};

const PACKAGES: [&str; 15] = [
    "gdb",
    "linux-perf",
    "valgrind",
    "shellcheck",
    "chromium",
    "g++",
    "gfortran",
    "flang-22",
    "libclang-rt-22-dev",
    "libopenmpi-dev",
    "cmake",
    "make",
    "pkgconf",
    "lld-19",
    "spirv-tools",
];

pub fn run() -> Result<()> {
    add_linters()?;
    // Before the builds start to print, or a prompt for a password would scroll away.
    let missing = Missing::among(&packages())?;
    std::thread::scope(|scope| {
        let installing = scope.spawn(|| install_tools(missing));
        // These need none of the tools.
        let carried =
            ["build", "--locked", "--package=libomptarget", "--package=ferry-check-agent", "--package=ferry-gnu"];
        ferry_tests::run(cargo().args(carried).args(as_the_command_builds()))?;
        ferry_tests::run(cargo().args(["test", "--package=ferry-core", "--features=shuttle", "--test=constructs"]))?;
        installing.join().expect("installing does not panic")
    })?;
    lint()?;
    // A debug build of the command carries the same optimised library as a release build.
    ferry_tests::run(cargo().args(["build", "--workspace", "--all-targets"]))?;
    let ferry = target_folder().join("debug/ferry");
    crate::example::run_on(&ferry)?;
    ferry_tests::run(cargo().args(["test", "--workspace", "--no-fail-fast"]).env("FERRY", ferry))
}

/// The profile and the folder in which `ferry-cli/build.rs` builds the libraries, so that the work is done once.
fn as_the_command_builds() -> [std::ffi::OsString; 3] {
    ["--profile=runtime".into(), "--target-dir".into(), target_folder().join("library").into()]
}

/// rustup's minimal profile, as in container images, lacks them.
fn add_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(cargo().args([subcommand, "--version"])).is_err() {
            let added = ferry_tests::run(Command::new("rustup").args(["component", "add", component]));
            added.with_context(|| format!("`cargo {subcommand}` is missing; install {component}"))?;
        }
    }
    Ok(())
}

fn packages() -> Vec<String> {
    let versions = tested_versions().into_iter().chain(Toolchain::ALL.map(|toolchain| toolchain.clang));
    let mut packages = Vec::from_iter(versions.flat_map(Llvm::packages).chain(PACKAGES.map(String::from)));
    packages.sort();
    packages.dedup();
    packages
}

fn install_tools(missing: Missing) -> Result<()> {
    missing.install()?;
    for version in tested_versions() {
        Llvm::install(version)?;
    }
    ferry_tests::nvidia::install_tools()
}

fn lint() -> Result<()> {
    let deny = ["--", "-D", "warnings"];
    ferry_tests::run(cargo().args(["fmt", "--all", "--check"]))?;
    ferry_tests::run(cargo().args(["clippy", "--workspace", "--all-targets"]).args(deny))?;
    let mpi_part = ["clippy", "--package=ferry-mpi", "--features=link"];
    ferry_tests::run(cargo().args(mpi_part).args(as_the_command_builds()).args(deny))?;
    ferry_tests::run(
        Command::new("shellcheck")
            .args([".ci/run", "examples/lowering/run", "tests/support/unpack-llvm.sh"])
            .current_dir(root()),
    )
}
