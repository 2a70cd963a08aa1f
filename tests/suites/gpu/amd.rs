//! AMD images through LLVM's real liboffload and its AMD plugin, on a stand-in that moves data and runs no kernel.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{amd, clean_command, ferry, libdir, root, shell_status};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::liboffload::Liboffload;
use crate::program::{ABORTED, Outcome};
use crate::trial;

pub const GFX90A: &str = "--offload-arch=gfx90a";
/// With a kind of device named, nothing is left to LLVM's runtime.
const ON_AMD: [&str; 3] = ["run", "--device", "amd"];

/// A built program, with the stand-in beside it.
pub struct AmdProgram(TempDir);

impl AmdProgram {
    pub fn build(flags: &[&str]) -> Result<Self> {
        let program = Self(tempfile::tempdir()?);
        amd::build_stand_in(program.0.path())?;
        amd::build(&root().join("tests/programs/gpu/stand_in/amd.cpp"), &program.file("program"), flags)?;
        Ok(program)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that finds the stand-in, and the program's own LLVM behind `first`.
    fn command(&self, name: impl AsRef<Path>, first: &[&Path]) -> Command {
        let mut command = clean_command("timeout", &[first, &[self.0.path(), &Llvm::new(amd::CLANG).libdir]].concat());
        command.args(["--signal=KILL", "120"]).arg(name.as_ref()).env("STAND_IN_LOG", self.file("log"));
        command.env("OMP_TARGET_OFFLOAD", "mandatory");
        command
    }

    pub fn ferry(&self, words: &[&str]) -> Command {
        let mut command = self.command(ferry(), &[]);
        command.args(words).arg(self.file("program"));
        command
    }

    /// LLVM's runtime 22 has the same plugin as its liboffload.
    fn on_llvm(&self) -> Result<Command> {
        let runtime = Llvm::new(NEWEST).libdir;
        let link = self.file("llvm").join(format!("libomptarget.so.{}.1", amd::CLANG));
        if std::fs::create_dir(self.file("llvm")).is_ok() {
            std::os::unix::fs::symlink(runtime.join("libomptarget.so"), link)?;
        }
        Ok(self.command(self.file("program"), &[&self.file("llvm"), &runtime]))
    }

    /// `errors` has standard output too.
    pub fn run(&self, command: &mut Command) -> Result<Outcome> {
        std::fs::write(self.file("log"), "")?;
        let done = command.output()?;
        Ok(Outcome {
            status: shell_status(done.status),
            errors: String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned(),
            log: std::fs::read_to_string(self.file("log"))?,
        })
    }
}

/// The launches of target regions. LLVM 22 no longer gives a heap to the device runtimes before it.
fn regions(outcome: &Outcome) -> Vec<&str> {
    let regions = outcome.kernels().into_iter().filter(|line| line.contains("__omp_offloading"));
    regions.filter_map(|line| line.split(" heap").next()).collect()
}

/// Each dispatch has the shape, the arguments and the device environment that LLVM's runtime gives it.
fn launches_as_llvm(library: Liboffload) -> Result<()> {
    let program = AmdProgram::build(&[GFX90A, "--offload-arch=gfx1100"])?;
    let libdirs = [program.0.path(), &Llvm::new(amd::CLANG).libdir];
    let mut words = library.launcher(&libdirs).into_iter().map(PathBuf::from).chain([program.file("program")]);
    let mut on_ferry = program.command(words.next().unwrap_or_default(), &[libdir()]);
    on_ferry.args(words).env("FERRY_LLVM", library.installation());
    for architecture in ["gfx90a", "gfx1100"] {
        let run = |command: &mut Command| program.run(command.env("STAND_IN_AMD", architecture))?.expect(0, &["right"]);
        let (theirs, ours) = (run(&mut program.on_llvm()?)?, run(&mut on_ferry)?);
        ensure!(regions(&ours).len() == 12, "{}", ours.log);
        ensure!(regions(&ours) == regions(&theirs), "LLVM:\n{}\nferry:\n{}", theirs.log, ours.log);
        // On each GPU, once, with the device's number and a heap of 512 MiB in place.
        for (kernel, number) in [("init", 0), ("init", 1), ("fini", 0), ("fini", 1)] {
            let parts = [format!(".device.{kernel}"), format!("environment 200000000 {number} "), "@ 20000000".into()];
            let count = ours.kernels().iter().filter(|line| parts.iter().all(|part| line.contains(part))).count();
            ensure!(count == 1, "{kernel} has run {count} times on GPU {number}:\n{}", ours.log);
        }
    }
    Ok(())
}

fn bitcode_is_compiled() -> Result<()> {
    let program = AmdProgram::build(&[GFX90A, "-fopenmp-target-jit"])?;
    let outcome = program.run(&mut program.ferry(&["run", "--info", "kernels"]))?.expect(0, &["right", "ferry: "])?;
    ensure!(regions(&outcome).len() == 12 && !outcome.errors.contains("warning"), "{}", outcome.errors);
    Ok(())
}

fn devices_are_named_and_picked() -> Result<()> {
    let program = AmdProgram::build(&[GFX90A])?;
    let parts = ["image 0: AMD GPU code", "device 1: AMDGPU-", "runs image 0, back end liboffload (", ".so.22.1)"];
    program.run(&mut program.ferry(&["devices"]))?.expect(0, &parts)?;
    program.run(program.ferry(&ON_AMD).env("OMP_AVAILABLE_DEVICES", "vendor(amd)"))?.expect(0, &["right"])?;
    let other = ["Stand-in AMD GPU is gfx942", "an image for gfx90a", "--offload-arch=gfx942"];
    program.run(program.ferry(&["devices"]).env("STAND_IN_AMD", "gfx942"))?.expect(0, &other).map(drop)
}

fn unified_memory_needs_xnack() -> Result<()> {
    let program = AmdProgram::build(&[GFX90A, "-DUNIFIED"])?;
    program.run(program.ferry(&ON_AMD).env("HSA_XNACK", "1"))?.expect(0, &["right"])?;
    program.run(&mut program.ferry(&ON_AMD))?.expect(ABORTED, &["cannot reach host memory"]).map(drop)
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("amd::bitcode", bitcode_is_compiled),
        trial("amd::devices", devices_are_named_and_picked),
        trial("amd::unified_memory", unified_memory_needs_xnack),
    ];
    trials.extend(Liboffload::ALL.map(|it| trial(format!("amd::launches_on_{}", it.0), move || launches_as_llvm(it))));
    trials
}
