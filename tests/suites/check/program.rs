//! A program of `tests/programs/check`, and the command that checks it.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry, output, root};

pub const CLEAN: &str = "ferry check: no findings\n";

/// It is built when a test first wants it.
pub struct Program {
    pub source: PathBuf,
    pub llvm: Llvm,
    pub flags: &'static [&'static str],
    pub binary: PathBuf,
    built: OnceLock<Result<(), String>>,
}

impl Program {
    pub fn source_of(name: &str) -> PathBuf {
        root().join("tests/programs/check").join(name)
    }

    pub fn new(name: &str, flags: &'static [&'static str], folder: &Path) -> Arc<Self> {
        Self::at(Self::source_of(name), flags, folder)
    }

    pub fn at(source: PathBuf, flags: &'static [&'static str], folder: &Path) -> Arc<Self> {
        let binary =
            folder.join(format!("{}-built{}", source.file_name().unwrap_or_default().display(), flags.concat()));
        Arc::new(Self { source, llvm: Llvm::new(NEWEST), flags, binary, built: OnceLock::new() })
    }

    fn build(&self) -> Result<()> {
        if self.source.extension() != Some("f90".as_ref()) {
            let flags: Vec<_> = self.flags.iter().map(|&flag| flag.into()).collect();
            let link: Vec<_> = flags.iter().filter(|&flag| flag == "-gz").cloned().collect();
            return self.llvm.build(&self.source, &self.binary, &flags, &link);
        }
        let flags = output(Command::new(ferry()).args(["flags", "--fortran"]))?;
        let mut flang = Command::new(format!("flang-{NEWEST}"));
        flang.args(["-O2", "-g", "-fopenmp", "-fopenmp-version=52", "-fopenmp-targets=x86_64-pc-linux-gnu"]);
        output(
            flang
                .current_dir(self.binary.parent().context("a program lies in a folder")?)
                .arg(&self.source)
                .args(flags.split_whitespace())
                .arg("-o")
                .arg(&self.binary),
        )
        .map(drop)
    }

    pub fn binary(&self) -> Result<&Path> {
        let built = self.built.get_or_init(|| self.build().map_err(|error| format!("{error:#}")));
        built.clone().map(|()| &*self.binary).map_err(|it| anyhow!(it))
    }

    pub fn under_check(&self, options: &[&str], arguments: &[&str]) -> Result<Command> {
        let mut command = clean_command("timeout", &[&self.llvm.libdir]);
        command
            .args(["--signal=KILL", "120"])
            .arg(ferry())
            .arg("check")
            .args(options)
            .arg(self.binary()?)
            .args(arguments);
        command.env("OMP_TARGET_OFFLOAD", "mandatory").env("KMP_BLOCKTIME", "0");
        command.current_dir(self.binary.parent().context("a program lies in a folder")?);
        Ok(command)
    }
}

pub fn status_and_errors(done: &Output) -> (Option<i32>, String) {
    (done.status.code(), String::from_utf8_lossy(&done.stderr).into_owned())
}
