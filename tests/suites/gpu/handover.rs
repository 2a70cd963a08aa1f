//! A GPU that ferry cannot drive is left to LLVM's runtime, and is never passed over in silence.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ferry_tests::case::HANDED_OVER;
use ferry_tests::nvidia::{DEFAULT_ARCH, Toolchain};
use ferry_tests::toolchain::{Llvm, NEWEST, UNSTABLE};
use ferry_tests::{clean_command, ferry, libdir, output, root, shell_status, stand_in, started_by};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::amd::{AmdProgram, GFX90A};
use crate::program::Outcome;
use crate::trial;

const SOURCE: &str = "tests/programs/gpu/stand_in/where.c";
const NOT_USED: &str = "a GPU is not used";
/// The driver fails a call that only ferry makes.
const FAILING: (&str, &str) = ("STAND_IN_FAIL", "cuDeviceGetUuid_v2 1 999");
const REASON: &str = "in cuDeviceGetUuid_v2";

/// A program for an NVIDIA GPU and for CPU devices, which says where it has run, and on which runtime.
struct Program(TempDir);

impl Program {
    fn build(flags: &[&str]) -> Result<Self> {
        let program = Self(tempfile::tempdir()?);
        let targets = [
            "-fopenmp-targets=nvptx64-nvidia-cuda,x86_64-pc-linux-gnu",
            "-Xopenmp-target=x86_64-pc-linux-gnu",
            &format!("--no-offload-arch={DEFAULT_ARCH}"),
        ];
        let flags = Vec::from_iter(targets.iter().chain(flags).map(|&flag| flag.into()));
        let source = root().join(SOURCE);
        Toolchain::NEWEST.build(&source, &program.path(), DEFAULT_ARCH, &flags)?;
        Ok(program)
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("program")
    }

    fn ferry(&self, words: &[&str]) -> Command {
        let mut command = clean_command(ferry(), &[stand_in::folder(), &Llvm::new(NEWEST).libdir]);
        command.args(words).arg(self.path());
        command
    }
}

fn run(command: &mut Command) -> Result<Outcome> {
    let done = command.output()?;
    let errors = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
    Ok(Outcome { status: shell_status(done.status), errors, log: String::new() })
}

/// Its whole output must be `said`, after a line from ferry that has all of `warning`, if that is not empty.
fn expect(command: &mut Command, warning: &[&str], said: &str) -> Result<()> {
    let text = run(command)?.expect(0, warning)?.errors;
    let lines = Vec::from_iter(text.lines());
    ensure!(lines.len() == 1 + usize::from(!warning.is_empty()) && lines.last() == Some(&said), "{text}");
    Ok(())
}

/// `command` on a machine whose only GPU has this PCI vendor, or that has none.
fn on_machine(command: &Command, vendor: &str) -> Command {
    let script = root().join("tests/gpu/machine.sh");
    started_by(Command::new("unshare").args(["--map-root-user", "--mount"]).arg(script).arg(vendor), command)
}

fn a_driver_that_fails_ferry_is_left_to_llvm() -> Result<()> {
    let program = Program::build(&[])?;
    expect(&mut program.ferry(&["run"]), &[], "GPU, ferry")?;
    let failing = |words: &[&str]| {
        let mut command = program.ferry(words);
        command.envs([FAILING]);
        command
    };
    let warning = [HANDED_OVER, "NVIDIA GPU", REASON];
    expect(&mut failing(&["run"]), &warning, "GPU, LLVM")?;
    // LLVM would abort on the word, and would not be loaded behind ferry's folder.
    expect(failing(&["run"]).env("LIBOMPTARGET_INFO", "absent"), &warning, "GPU, LLVM")?;
    let path = std::env::join_paths([libdir(), stand_in::folder(), &Llvm::new(NEWEST).libdir])?;
    expect(failing(&["run"]).env("LD_LIBRARY_PATH", path), &warning, "GPU, LLVM")?;

    expect(&mut failing(&["run", "--device", "cpu"]), &[], "CPU, ferry")?;
    expect(failing(&["run"]).env("OMP_AVAILABLE_DEVICES", "kind(cpu)"), &[], "CPU, ferry")?;
    expect(failing(&["run"]).env("OMP_TARGET_OFFLOAD", "disabled"), &[], "host, ferry")?;
    run(&mut failing(&["profile"]))?.expect(126, &["no profile", REASON])?;
    run(&mut failing(&["devices"]))?.expect(0, &[REASON, "leave the program to LLVM's runtime"])?;
    // With no device at all, this program starts no region.
    run(&mut failing(&["run", "--device", "cuda"]))?.expect(0, &[NOT_USED, "host, ferry"]).map(drop)
}

/// `ferry run` cannot see what a script or a launcher will start, so the program comes back to it.
fn a_program_that_a_script_starts() -> Result<()> {
    let program = Program::build(&[])?;
    let script = |first: &[&str]| {
        program.ferry(&[first, &["bash", "-c", r#"(exec -a -name "$0" "two words" "") && test $? = 0"#]].concat())
    };
    expect(&mut script(&["run"]), &[], "GPU, ferry as `-name` `two words` ``")?;
    expect(script(&["run"]).envs([FAILING]), &[HANDED_OVER, REASON], "GPU, LLVM as `-name` `two words` ``")?;
    expect(program.ferry(&["run", "--device", "cpu", "env"]).envs([FAILING]), &[], "CPU, ferry")?;
    // It would leave no profile on LLVM's runtime.
    let profiled = ["run", "env", ferry().to_str().context("the command's path")?, "profile", "env"];
    run(program.ferry(&profiled).envs([FAILING]))?.expect(0, &[NOT_USED, REASON, "CPU, ferry"]).map(drop)
}

/// The program has run by then, so it cannot start again.
fn a_library_that_is_opened_late() -> Result<()> {
    let library = Program::build(&["-shared", "-fPIC"])?;
    let opener = Program(tempfile::tempdir()?);
    let llvm = Llvm::new(NEWEST);
    let mut compiler = llvm.driver("clang");
    compiler.args(["-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu", "-L"]).arg(&llvm.libdir);
    output(compiler.arg(root().join("tests/programs/gpu/stand_in/opens_late.c")).arg("-o").arg(opener.path()))?;
    let errors = run(opener.ferry(&["run", "env"]).arg(library.path()).envs([FAILING]))?
        .expect(0, &[NOT_USED, REASON, "CPU, ferry"])?
        .errors;
    ensure!(errors.matches("started").count() == 1, "{errors}");
    Ok(())
}

/// LLVM's runtime asks nothing of the GPU, and the program may touch only managed memory.
fn unified_memory_that_the_gpu_lacks() -> Result<()> {
    let program = Program::build(&["-fopenmp-force-usm"])?;
    let reason = "cannot reach host memory";
    expect(&mut program.ferry(&["run"]), &[HANDED_OVER, reason], "GPU, LLVM")?;
    run(&mut program.ferry(&["devices"]))?.expect(0, &["not used:", reason, "leave the program to LLVM's runtime"])?;
    expect(program.ferry(&["run"]).env("FERRY_CUDA_ASSUME_UNIFIED", "on"), &[], "GPU, ferry")
}

fn a_program_that_is_linked_with_ferry() -> Result<()> {
    let flags = output(Command::new(ferry()).arg("flags"))?;
    // The library is named, since the tests' compiler has LLVM's folder first.
    let library = libdir().join("libomptarget.so").display().to_string();
    let program =
        Program::build(&[&["-Wl,--as-needed", &library], &Vec::from_iter(flags.split_whitespace())[..]].concat())?;
    let mut alone = clean_command(program.path(), &[stand_in::folder(), libdir(), &Llvm::new(NEWEST).libdir]);
    run(alone.envs([FAILING]))?.expect(0, &[NOT_USED, REASON, "CPU, ferry"])?;
    expect(program.ferry(&["run"]).envs([FAILING]), &[HANDED_OVER], "GPU, LLVM")
}

fn the_image_of_a_library_counts() -> Result<()> {
    let library = Program::build(&["-shared", "-fPIC"])?;
    // The library has `main` too.
    let program = Program(tempfile::tempdir()?);
    output(Command::new("cc").arg(library.path()).args(["-Wl,--allow-shlib-undefined", "-o"]).arg(program.path()))?;
    expect(&mut program.ferry(&["run"]), &[], "GPU, ferry")?;
    expect(program.ferry(&["run"]).envs([FAILING]), &[HANDED_OVER], "GPU, LLVM")
}

fn no_gpu_is_no_loss() -> Result<()> {
    let program = Program::build(&[])?;
    expect(&mut on_machine(program.ferry(&["run"]).env("STAND_IN_GPUS", ""), "none"), &[], "CPU, ferry")?;
    // It hides a real driver too.
    std::fs::write(program.0.path().join("libcuda.so.1"), "")?;
    let path = std::env::join_paths([program.0.path(), stand_in::folder(), &Llvm::new(NEWEST).libdir])?;
    let no_driver = |words: &[&str], vendor| on_machine(program.ferry(words).env("LD_LIBRARY_PATH", &path), vendor);
    expect(&mut no_driver(&["run"], "none"), &[], "CPU, ferry")?;
    expect(&mut no_driver(&["run"], "0x1002"), &[], "CPU, ferry")?;
    expect(no_driver(&["run"], "0x10de").env("CUDA_VISIBLE_DEVICES", ""), &[], "CPU, ferry")?;
    // LLVM opens the driver by another name.
    expect(&mut no_driver(&["run"], "0x10de"), &[HANDED_OVER, "no NVIDIA driver"], "GPU, LLVM")?;
    run(&mut no_driver(&["devices"], "0x10de"))?
        .expect(0, &["no back end: NVIDIA GPU at /dev/nvidia0: no NVIDIA driver"])?;
    // LLVM has no use for a GPU of another generation either.
    let other = run(program.ferry(&["run"]).env("STAND_IN_GPUS", "80"))?;
    other.expect(0, &[NOT_USED, "--offload-arch=sm_80", "CPU, ferry"]).map(drop)
}

/// ferry would find that out only when it loads the image.
fn an_old_c_library() -> Result<()> {
    let program = crate::program::Program::build_with("libc_printf.c", Toolchain::NEWEST, &["-DLIBC=18".into()])?;
    let mut command = clean_command(ferry(), &[stand_in::folder(), &Llvm::new(NEWEST).libdir]);
    let texts = ["RPC interface is older", "leave the program to LLVM's runtime"];
    run(command.arg("devices").arg(program.file("program")))?.expect(0, &texts).map(drop)
}

/// The program's own image runs, and that of its library does not.
fn each_file_counts() -> Result<()> {
    let library = Program::build(&["-DLIBC=18", "-shared", "-fPIC"])?;
    let program = Program::build(&[])?;
    // A program that named the library's temporary folder would be built anew for every run.
    let mut command = program.ferry(&["run"]);
    let preloads = [Llvm::new(NEWEST).libdir.join("libomp.so.5"), library.path()];
    run(command.env("LD_PRELOAD", std::env::join_paths(preloads)?))?
        .expect(0, &[HANDED_OVER, "RPC interface is older", "GPU, LLVM"])
        .map(drop)
}

/// Flang's programs serve their kernels' I/O in this way.
fn a_callback_for_llvms_server() -> Result<()> {
    let ferry = |flags: &[String]| {
        let program = crate::program::Program::build_with("stand_in/callback.c", Toolchain::NEWEST, flags)?;
        let mut command = clean_command(ferry(), &[stand_in::folder(), &Llvm::new(NEWEST).libdir]);
        run(command.arg("run").arg(program.file("program")).env("STAND_IN_ZEROED", "1"))
    };
    ferry(&[])?.expect(0, &[HANDED_OVER, "RPC callback", "printed 1"])?;
    let silent = ferry(&["-DSILENT".into()])?.expect(0, &[])?.errors;
    ensure!(silent.is_empty(), "kernels that never call the host stay with ferry:\n{silent}");
    Ok(())
}

/// LLVM 19 has no liboffload, and its runtime drives the GPU.
fn amd_without_liboffload() -> Result<()> {
    let program = AmdProgram::build(&[GFX90A])?;
    let ferry = |words: &[&str]| on_machine(program.ferry(words).env("FERRY_LLVM", program.file("")), "0x1002");
    let outcome =
        program.run(&mut ferry(&["run"]))?.expect(0, &[HANDED_OVER, "AMD GPU", "has no liboffload", "right"])?;
    ensure!(outcome.errors.lines().count() == 2 && outcome.log.contains("amdgcn.device.init"), "{}", outcome.errors);
    // The driver's word is enough.
    program.run(program.ferry(&["run"]).env("FERRY_LLVM", program.file("")))?.expect(0, &[HANDED_OVER, "right"])?;
    let listed = "no back end: AMD GPU at /dev/dri/renderD128: ";
    program.run(&mut ferry(&["devices"]))?.expect(0, &[listed, "has no liboffload"]).map(drop)
}

/// Debian's runtimes cannot compile bitcode, so it is left open how the program ends.
fn bitcode_without_a_compiler() -> Result<()> {
    let program = AmdProgram::build(&[GFX90A, "-fopenmp-target-jit"])?;
    std::os::unix::fs::symlink(Llvm::new(NEWEST).libdir, program.file("lib"))?;
    let is_handed_over = |why| {
        let said = program.run(program.ferry(&["run"]).env("FERRY_LLVM", program.file("")))?.errors;
        ensure!(said.contains(HANDED_OVER) && said.contains(why), "{said}");
        Ok(())
    };
    is_handed_over("no clang was found")?;
    // This clang is too old to read it.
    std::fs::create_dir(program.file("bin"))?;
    std::os::unix::fs::symlink("/usr/lib/llvm-16/bin/clang", program.file("bin/clang"))?;
    std::os::unix::fs::symlink("/usr/lib/llvm-19/bin/ld.lld", program.file("bin/ld.lld"))?;
    is_handed_over("cannot compile the program's bitcode")
}

/// Neither a device runtime nor a plugin for Intel's GPUs is at hand, so their images can only be recognised.
fn intel_is_routed_to_liboffload() -> Result<()> {
    let build = |clang| {
        let (program, llvm) = (Program(tempfile::tempdir()?), Llvm::new(clang));
        let mut compiler = llvm.driver("clang");
        compiler.env("PATH", format!("/usr/lib/llvm-{clang}/bin:{}", std::env::var("PATH")?));
        compiler.args(["-O2", "-w", "-fopenmp", "-fopenmp-targets=spirv64-intel,x86_64-pc-linux-gnu", "-nogpulib"]);
        compiler.args(["-Xoffload-linker-spirv64-intel", "--allow-partial-linkage", "-L"]).arg(&llvm.libdir);
        output(compiler.arg(root().join(SOURCE)).arg("-o").arg(program.path())).map(|_| program)
    };
    let newer = build(UNSTABLE)?;
    run(&mut on_machine(&newer.ferry(&["devices"]), "0x8086"))?.expect(0, &["SPIR-V", "no back end: Intel GPU at"])?;
    let program = build(NEWEST)?;
    let ferry = |words: &[&str], vendor| on_machine(&program.ferry(words), vendor);
    expect(&mut ferry(&["run"], "none"), &[], "CPU, ferry")?;
    run(&mut ferry(&["run"], "0x8086"))?
        .expect(0, &[HANDED_OVER, "Intel GPU", "liboffload of LLVM 22", "CPU, LLVM"])?;
    run(&mut ferry(&["devices"], "0x8086"))?.expect(0, &["Intel GPU code", "no back end: Intel GPU at"]).map(drop)
}

fn each_gpu_is_one_device() -> Result<()> {
    let program = Program::build(&[])?;
    for (kind, back_end) in [("", "back end cuda"), ("liboffload", "back end liboffload")] {
        let listing = output(program.ferry(&["devices"]).envs([("STAND_IN_GPUS", "90 90"), ("FERRY_DEVICE", kind)]))?;
        ensure!(listing.matches("Stand-in GPU").count() == 2 && listing.matches(back_end).count() == 2, "{listing}");
    }
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    vec![
        trial("handover::failing_driver", a_driver_that_fails_ferry_is_left_to_llvm),
        trial("handover::script", a_program_that_a_script_starts),
        trial("handover::late_library", a_library_that_is_opened_late),
        trial("handover::unified_memory", unified_memory_that_the_gpu_lacks),
        trial("handover::linked_with_ferry", a_program_that_is_linked_with_ferry),
        trial("handover::library", the_image_of_a_library_counts),
        trial("handover::no_gpu", no_gpu_is_no_loss),
        trial("handover::old_c_library", an_old_c_library),
        trial("handover::each_file", each_file_counts),
        trial("handover::callback", a_callback_for_llvms_server),
        trial("handover::amd", amd_without_liboffload),
        trial("handover::bitcode", bitcode_without_a_compiler),
        trial("handover::intel", intel_is_routed_to_liboffload),
        trial("handover::one_device", each_gpu_is_one_device),
    ]
}
