//! The GPU programs and the mapping programs through LLVM's real liboffload, on its CUDA plugin.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::case::Case;
use ferry_tests::nvidia::{DEFAULT_ARCH, Format, GpuTest, Toolchain};
use ferry_tests::toolchain::{Llvm, NEWEST, UNSTABLE};
use ferry_tests::{clean_command, libdir, root, stand_in};
use libtest_mimic::Trial;

use crate::program::{ABORTED, Program};
use crate::trial;

/// liboffload hands out no stream, its CUDA plugin pins nothing, and its refusals have other words.
const LEFT_OUT: [&str; 3] = ["interop", "host_memory", "no_image"];
/// Older compilers' programs are tried with these alone.
const WITH_EACH_COMPILER: [&str; 3] = ["constructors", "reductions", "geometry"];

/// One release of the library.
#[derive(Clone, Copy)]
pub struct Liboffload(pub u32);

impl Liboffload {
    pub const ALL: [Self; 2] = [Self(NEWEST), Self(UNSTABLE)];

    /// The value of `FERRY_LLVM`.
    pub fn installation(self) -> PathBuf {
        let below = format!("usr/lib/llvm-{}", self.0);
        if self.0 == UNSTABLE { Llvm::new(UNSTABLE).libdir.with_file_name(below) } else { Path::new("/").join(below) }
    }

    /// The words that start a program. Debian's unstable suite needs its own C library, and so its own loader.
    pub fn launcher(self, libdirs: &[&Path]) -> Vec<String> {
        let system = self.installation().with_file_name("x86_64-linux-gnu");
        let path = std::env::join_paths([&[libdir()], libdirs, &[&system]].concat()).expect("plain paths");
        let words = [system.join("ld-linux-x86-64.so.2").into(), "--library-path".into(), path];
        let words = words.map(|word: std::ffi::OsString| word.to_string_lossy().into_owned());
        if self.0 == UNSTABLE { words.into() } else { Vec::new() }
    }

    fn command(self, program: &Program, toolchain: Toolchain) -> Command {
        let libdirs = [stand_in::folder(), &Llvm::new(toolchain.clang).libdir];
        let mut command = clean_command("timeout", &[&[libdir()], &libdirs[..]].concat());
        command.args(["--signal=KILL", "120"]).args(self.launcher(&libdirs)).arg(program.file("program"));
        command.envs([("OMP_TARGET_OFFLOAD", "mandatory"), ("FERRY_DEVICE", "liboffload")]);
        command.env("FERRY_LLVM", self.installation()).env("STAND_IN_LOG", program.file("log"));
        command
    }
}

/// Only LLVM's plugin makes this call.
const PLUGINS_CALL: &str = "cuDevicePrimaryCtxGetState";

fn execute(library: Liboffload, test: &GpuTest) -> Result<()> {
    let (folder, llvm) = (tempfile::tempdir()?, Llvm::new(test.toolchain.clang));
    let (command, libdirs) = (test.build(folder.path(), DEFAULT_ARCH)?, [stand_in::folder(), &llvm.libdir]);
    let (launcher, installation, log) = (library.launcher(&libdirs), library.installation(), folder.path().join("log"));
    let under = ["run", "--device", "liboffload"].into_iter().chain(launcher.iter().map(String::as_str));
    let paths = [installation.to_string_lossy(), log.to_string_lossy()];
    let variables = [("STAND_IN_GPUS", "90 90"), ("FERRY_LLVM", &paths[0]), ("STAND_IN_LOG", &paths[1])];
    test.case.check_under(&Vec::from_iter(under), &command, &libdirs, &variables)?;
    ensure!(std::fs::read_to_string(&log)?.contains(PLUGINS_CALL), "liboffload was not used");
    Ok(())
}

/// Each kernel gets the geometry, the parameters and the bytes that ferry's own back end gives it.
fn launches_as_the_own_back_end(library: Liboffload, source: &str, toolchain: Toolchain) -> Result<()> {
    let program = Program::build(source, toolchain)?;
    // liboffload would misread each of these.
    let settings = [("OMP_NUM_TEAMS", "5"), ("OMP_TEAMS_THREAD_LIMIT", "48"), ("LIBOMPTARGET_INFO", "absent")];
    for settings in [&[][..], &settings] {
        let run = |mut command: Command| program.run(command.envs(settings.iter().copied()))?.expect(0, &[]);
        let (own, through) = (run(program.on_ferry())?, run(library.command(&program, toolchain))?);
        ensure!(through.log.contains(PLUGINS_CALL) && !own.log.contains(PLUGINS_CALL), "both used one back end");
        let [own, through] = [own.kernels(), through.kernels()];
        ensure!(!own.is_empty() && own.len() == through.len(), "{} kernels, not {}", through.len(), own.len());
        for (own, through) in own.into_iter().zip(through) {
            ensure!(own == through, "with {settings:?}\ncuda:       {own}\nliboffload: {through}");
        }
    }
    Ok(())
}

fn other_releases_are_refused() -> Result<()> {
    let program = Program::build("stand_in/sampler.c", Toolchain::STOCK)?;
    let refusal = |texts: &[&str]| {
        let mut command = Liboffload(NEWEST).command(&program, Toolchain::STOCK);
        program.run(command.env("FERRY_LLVM", program.file("")))?.expect(ABORTED, texts).map(drop)
    };
    refusal(&["has no liboffload", "FERRY_LLVM"])?;
    std::fs::create_dir(program.file("lib"))?;
    for name in ["libLLVMOffload.so.21.1", "libLLVMOffload.so.23.0git", "libLLVMOffload.so.24.1"] {
        std::fs::write(program.file("lib").join(name), "")?;
        refusal(&["does not know the interface", name, "22 or 23"])?;
    }
    Ok(())
}

/// With no variable, the library is the one beside the program's libomp.
fn the_programs_own_is_found() -> Result<()> {
    let program = Program::build("stand_in/sampler.c", Toolchain::NEWEST)?;
    let run = || program.run(program.on_ferry().env("FERRY_DEVICE", "liboffload"));
    ensure!(run()?.expect(0, &["right, on the GPU"])?.log.contains(PLUGINS_CALL), "liboffload was not used");
    std::fs::copy(Llvm::new(NEWEST).libdir.join("libomp.so.5"), program.file("libomp.so.5"))?;
    std::fs::write(program.file("libLLVMOffload.so.24.1"), "")?;
    run()?.expect(ABORTED, &["libLLVMOffload.so.24.1"]).map(drop)
}

/// liboffload's own server answers the client of its release, from constructors and destructors too.
fn serves_the_c_library(library: Liboffload) -> Result<()> {
    let run = |client: u32| {
        let flags = ["-DFOR_LLVM".into(), format!("-DLIBC={client}")];
        let program = Program::build_with("libc_calls.cpp", Toolchain::NEWEST, &flags)?;
        program.run(library.command(&program, Toolchain::NEWEST).env("STAND_IN_ZEROED", "1"))
    };
    run(library.0)?.expect(0, &["constructed 1\n", "line of 1\nto stderr 1\n", "destroyed 1\n"])?;
    let files = Program::build_with("libc_files.c", Toolchain::NEWEST, &[format!("-DLIBC={}", library.0)])?;
    files.run(library.command(&files, Toolchain::NEWEST).env("STAND_IN_ZEROED", "1"))?.expect(0, &[])?;
    run(NEWEST + UNSTABLE - library.0)?.expect(ABORTED, &["cannot serve the GPU C library"]).map(drop)
}

fn callbacks_reach_the_server() -> Result<()> {
    let program = Program::build_with("stand_in/callback.c", Toolchain::NEWEST, &[format!("-DLIBC={UNSTABLE}")])?;
    let mut command = Liboffload(UNSTABLE).command(&program, Toolchain::NEWEST);
    program.run(command.env("STAND_IN_ZEROED", "1"))?.expect(0, &["the callback has 32 lanes", "printed 1"]).map(drop)
}

fn child_of_fork() -> Result<()> {
    let program = Program::build("stand_in/fork.c", Toolchain::STOCK)?;
    let mut command = Liboffload(NEWEST).command(&program, Toolchain::STOCK);
    program.run(&mut command)?.expect(0, &["a child of `fork`"]).map(drop)
}

/// The GPU programs, and every mapping program that uses a device.
fn with_mapping(tests: &[GpuTest]) -> Result<Vec<GpuTest>> {
    let mut cases = Case::all_in(&root().join("tests/programs/mapping"), &["c"])?;
    cases.retain(|case| {
        case.name() != "offload_disabled_default" && tests.iter().all(|it| it.case.source != case.source)
    });
    let mapping = cases.into_iter().map(|case| GpuTest { case, toolchain: Toolchain::NEWEST });
    Ok(tests.iter().cloned().chain(mapping).collect())
}

pub fn trials(tests: &[GpuTest]) -> Result<Vec<Trial>> {
    let tests = with_mapping(tests)?;
    let mut trials = vec![
        trial("liboffload::other_releases", other_releases_are_refused),
        trial("liboffload::found", the_programs_own_is_found),
        trial("liboffload::callback", callbacks_reach_the_server),
        trial("liboffload::child_of_fork", child_of_fork),
    ];
    for library in Liboffload::ALL {
        let is_run = |test: &GpuTest| {
            let (name, is_failure) = (test.case.name(), !test.case.setting("exit").is_empty());
            let is_tried = test.toolchain.clang >= NEWEST || is_failure || WITH_EACH_COMPILER.contains(&&*name);
            // The GPU C library has a test of its own, and 23 grants no more than 48 KiB of shared memory.
            let is_left_out = LEFT_OUT.contains(&&*name)
                || name.starts_with("libc_")
                || name.ends_with("rpc_client")
                || (library.0, &*name) == (UNSTABLE, "limits");
            is_tried && test.toolchain.format != Format::Ptx && !is_left_out
        };
        for test in tests.clone().into_iter().filter(is_run) {
            trials.push(trial(format!("liboffload::{}::{}", library.0, test.name()), move || execute(library, &test)));
        }
        trials.push(trial(format!("liboffload::{}::c_library", library.0), move || serves_the_c_library(library)));
        trials.push(trial(format!("liboffload::{}::shapes", library.0), move || {
            launches_as_the_own_back_end(library, "stand_in/shapes.c", Toolchain::NEWEST)
        }));
    }
    Ok(trials)
}
