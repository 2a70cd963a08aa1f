//! A built program, which a test runs in several ways.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::nvidia::{DEFAULT_ARCH, Toolchain};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, libdir, root, shell_status, stand_in};
use tempfile::TempDir;

pub const ABORTED: i32 = 134;

pub struct Program {
    folder: TempDir,
    toolchain: Toolchain,
}

pub struct Outcome {
    /// As a shell reports it.
    pub status: i32,
    pub errors: String,
    /// The stand-in's log.
    pub log: String,
}

impl Program {
    /// `source` lies under `tests/programs/gpu`.
    pub fn build(source: impl AsRef<Path>, toolchain: Toolchain) -> Result<Self> {
        Self::build_with(source, toolchain, &[])
    }

    pub fn build_with(source: impl AsRef<Path>, toolchain: Toolchain, flags: &[String]) -> Result<Self> {
        let program = Self { folder: tempfile::tempdir()?, toolchain };
        toolchain.build(
            &root().join("tests/programs/gpu").join(source),
            &program.file("program"),
            DEFAULT_ARCH,
            flags,
        )?;
        Ok(program)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The program's own folder comes first, so a test can put a library there.
    fn command(&self, runtime: &Path, clang: u32) -> Command {
        let libdirs = [self.folder.path(), runtime, stand_in::folder(), &Llvm::new(clang).libdir];
        let mut command = clean_command("timeout", &libdirs);
        command.args(["--signal=KILL", "120"]).arg(self.file("program")).current_dir(&self.folder);
        command.env("OMP_TARGET_OFFLOAD", "mandatory").env("STAND_IN_LOG", self.file("log"));
        command
    }

    pub fn on_ferry(&self) -> Command {
        self.command(libdir(), self.toolchain.clang)
    }

    /// Runtime 19 refuses the cubins of CUDA 13, so 22 takes its place.
    pub fn on_llvm(&self) -> Result<Command> {
        let clang = if self.toolchain.clang == 19 { NEWEST } else { self.toolchain.clang };
        let runtime = self.file("llvm");
        if std::fs::create_dir(&runtime).is_ok() {
            std::os::unix::fs::symlink(
                Llvm::new(clang).libdir.join("libomptarget.so"),
                runtime.join("libomptarget.so.19.1"),
            )?;
        }
        Ok(self.command(&runtime, clang))
    }

    pub fn run(&self, command: &mut Command) -> Result<Outcome> {
        std::fs::write(self.file("log"), "")?;
        let done = command.output()?;
        Ok(Outcome {
            status: shell_status(done.status),
            errors: String::from_utf8_lossy(&done.stderr).into_owned(),
            log: std::fs::read_to_string(self.file("log"))?,
        })
    }
}

impl Outcome {
    pub fn expect(self, status: i32, texts: &[&str]) -> Result<Self> {
        ensure!(self.status == status, "status {}, not {status}:\n{}", self.status, self.errors);
        for text in texts {
            ensure!(self.errors.contains(text), "standard error lacks {text:?}:\n{}", self.errors);
        }
        Ok(self)
    }

    pub fn calls(&self) -> impl Iterator<Item = &str> {
        self.log.lines().filter(|line| line.starts_with("cu"))
    }

    pub fn kernels(&self) -> Vec<&str> {
        self.log.lines().filter(|line| line.starts_with("kernel ")).collect()
    }
}
