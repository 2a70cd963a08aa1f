//! `cargo xtask example`: the heat solver, from nothing to its result.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{ferry, root, target_folder};

pub fn run() -> Result<()> {
    Llvm::install(NEWEST)?;
    eprintln!("building ferry, which takes a few minutes the first time");
    run_on(ferry())
}

/// Shows each command as it runs it, since they are the ones that a user needs for a program of their own.
pub fn run_on(ferry: &Path) -> Result<()> {
    let (llvm, source, program) = (Llvm::new(NEWEST), root().join("examples/heat.c"), target_folder().join("heat"));
    let mut build = llvm.compiler(&source);
    build.arg(&source).args(["-lm", "-o"]).arg(&program);
    for command in [&mut build, Command::new(ferry).arg("run").arg(&program)] {
        let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
        let line = words.join(" ".as_ref()).to_string_lossy().replace(&format!("{}/", root().display()), "");
        eprintln!("$ {line}");
        ferry_tests::run(command)?;
    }
    Ok(())
}
