//! Builds programs for NVIDIA GPUs, on a machine that need not have one.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::case::Case;
use crate::toolchain::{Llvm, NEWEST, UNSTABLE, install, tools_folder};
use crate::{output, root, target_folder};

const WHEELS: [&str; 2] = ["nvidia-cuda-nvcc-cu12==12.6.85", "nvidia-cuda-nvcc==13.0.88"];
const HEADER_WHEELS: [&str; 2] = ["nvidia-cuda-runtime-cu12==12.6.77", "nvidia-cuda-runtime==13.0.88"];
pub const DEFAULT_ARCH: &str = "sm_90";

/// Programs for CPU devices that mean the same on one GPU.
const PORTABLE: [&str; 14] = [
    "mapping/align_mapped",
    "mapping/always_to_with_attached",
    "mapping/associate_offset_twice",
    "mapping/dup_same_item",
    "mapping/mapper_always",
    "mapping/mapper_many_elements",
    "mapping/threads_first_use",
    "mapping/update_strided_offset",
    "process/dl_only_user_reload",
    "process/exit_static_destructor",
    "process/memcpy_async_depend",
    "process/memset_device",
    "process/nowait_chains",
    "process/uid_round_trip",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Cuda12,
    Cuda13,
    Ptx,
}

impl Format {
    /// The folder that clang is given as its CUDA toolkit.
    fn toolkit(self) -> &'static str {
        match self {
            Self::Cuda12 => "cuda-12",
            Self::Cuda13 => "cuda-13",
            Self::Ptx => "ptx",
        }
    }
}

/// A compiler, and the kind of image that it is to make.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Toolchain {
    pub clang: u32,
    pub format: Format,
}

impl Toolchain {
    /// The newest compiler that Debian ships with a device runtime of its own.
    pub const STOCK: Self = Self { clang: 19, format: Format::Cuda13 };
    pub const NEWEST: Self = Self { clang: NEWEST, format: Format::Cuda13 };
    pub const PTX: Self = Self { clang: NEWEST, format: Format::Ptx };
    /// It has no device runtime, so a program must bring its own.
    pub const UNSTABLE: Self = Self { clang: UNSTABLE, format: Format::Ptx };
    /// For the programs that need clang 23, and make no reduction.
    pub const ADAPTED: Self = Self { clang: UNSTABLE, format: Format::Cuda13 };
    pub const ALL: [Self; 4] = [Self { clang: 16, format: Format::Cuda12 }, Self::STOCK, Self::NEWEST, Self::PTX];

    pub fn name(self) -> String {
        format!("clang{}-{:?}", self.clang, self.format).to_lowercase()
    }

    /// Builds `source` with line tables, which make ptxas keep the PTX that the stand-in driver runs.
    pub fn build(self, source: &Path, program: &Path, arch: &str, flags: &[String]) -> Result<()> {
        let llvm = Llvm::new(self.clang);
        let cuda = folder().join(self.format.toolkit());
        let is_cpp = source.extension().is_some_and(|it| it == "cpp");
        let mut compiler = llvm.driver(if is_cpp { "clang++" } else { "clang" });
        let path = std::env::var("PATH").unwrap_or_default();
        compiler.env("PATH", format!("{}/bin:/usr/lib/llvm-{}/bin:{path}", cuda.display(), self.clang));
        compiler.args(["-O2", "-gline-tables-only", "-w", "-fopenmp", "-nogpuinc"]);
        compiler.arg(format!("-fopenmp-version={}", if self.clang >= 19 { 52 } else { 51 }));
        compiler.arg(format!("--offload-arch={arch}")).arg(format!("--cuda-path={}", cuda.display()));
        compiler.arg("-I").arg(llvm.headers()?).arg("-L").arg(&llvm.libdir).env("LIBRARY_PATH", &llvm.libdir);
        if self.clang == NEWEST || self == Self::ADAPTED {
            let runtime = adapted_device_runtime(arch)?;
            compiler.arg(format!("--libomptarget-nvptx-bc-path={}", runtime.join("runtime.bc").display()));
            compiler.arg("-Xoffload-linker").arg(format!("-L{}", runtime.display()));
        }
        if self == Self::UNSTABLE {
            compiler.args(["-fopenmp-version=61", "-nogpulib", "-mllvm", "-openmp-opt-disable", "-fno-offload-lto"]);
        }
        if self.format == Format::Cuda12 {
            compiler.arg("-fnoopenmp-relocatable-target");
        }
        // Checking what LLVM's own libraries need would take the linker longer than all the rest.
        compiler.arg("-Wl,--allow-shlib-undefined");
        fs::copy(built_once(compiler.args(flags).arg(source), source)?, program)?;
        Ok(())
    }
}

/// Several suites and the bundle use the same programs, so each is kept under a digest of its inputs.
fn built_once(compiler: &mut Command, source: &Path) -> Result<PathBuf> {
    let mut digest = DefaultHasher::new();
    (format!("{compiler:?}"), fs::read(source)?).hash(&mut digest);
    for header in ["check.h", "gpu/gpu.h", "gpu/libc.h"] {
        fs::read(root().join("tests/programs").join(header))?.hash(&mut digest);
    }
    let kept = target_folder().join("gpu-programs");
    let program = kept.join(format!("{:016x}", digest.finish()));
    if !program.exists() {
        fs::create_dir_all(&kept)?;
        let scratch = tempfile::tempdir_in(&kept)?;
        let built = scratch.path().join("program");
        compiler.args(["-o", "program"]).current_dir(&scratch);
        // In some runs clang 19 makes a plain function of the kernel for the constructors or the destructors.
        for _ in 0..20 {
            output(compiler)?;
            if !String::from_utf8_lossy(&fs::read(&built)?).contains(".func nvptx$device$") {
                break;
            }
        }
        fs::rename(built, &program)?;
    }
    Ok(program)
}

/// A self-checking program and the toolchain for it. It has two settings beyond those of any [`Case`]:
///
/// ```text
/// // arch: sm_75      built for this GPU instead of the one that runs it
/// // alone: yes       nothing else may use the GPU meanwhile
/// ```
#[derive(Clone)]
pub struct GpuTest {
    pub case: Case,
    pub toolchain: Toolchain,
}

impl GpuTest {
    /// The GPU programs with every toolchain, and the failures and the portable programs with one.
    pub fn all() -> Result<Vec<Self>> {
        let cases = |subject: &str| Case::all_in(&root().join("tests/programs").join(subject), &["c", "cpp"]);
        let mut tests = Vec::new();
        for case in cases("gpu")? {
            let mut suited = Vec::from_iter(Toolchain::ALL.into_iter().filter(|it| case.suits(it.clang)));
            if suited.is_empty() {
                suited.push(Toolchain::ADAPTED);
            }
            tests.extend(suited.into_iter().map(|toolchain| Self { case: case.clone(), toolchain }));
        }
        tests.extend(cases("gpu/failures")?.into_iter().map(|case| Self { case, toolchain: Toolchain::STOCK }));
        for (subject, name) in PORTABLE.iter().filter_map(|path| path.split_once('/')) {
            let case = cases(subject)?.into_iter().find(|case| case.name() == name);
            let case = case.with_context(|| format!("there is no program {subject}/{name}"))?;
            tests.push(Self { case, toolchain: Toolchain::NEWEST });
        }
        Ok(tests)
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.toolchain.name(), self.case.name())
    }

    /// Builds `folder/program`, and returns the command line that runs it.
    pub fn build(&self, folder: &Path, arch: &str) -> Result<Vec<PathBuf>> {
        let arch = self.case.setting("arch").pop().unwrap_or_else(|| arch.into());
        let mut command = vec![folder.join("program")];
        self.toolchain.build(&self.case.source, &command[0], &arch, &self.case.setting("flags"))?;
        if !self.case.setting("plugin").is_empty() {
            command.push(folder.join("program.so"));
            let flags = ["-DPLUGIN", "-fPIC", "-shared"].map(String::from);
            self.toolchain.build(&self.case.source, &command[1], &arch, &flags)?;
        }
        Ok(command)
    }
}

/// Its number changes whenever its contents do.
fn folder() -> PathBuf {
    tools_folder().join("nvidia-1")
}

fn unpack_wheels(wheels: &[&str], folder: &Path) -> Result<()> {
    let pip = || {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip"]);
        pip
    };
    if output(pip().arg("--version")).is_err() {
        install(&["python3-pip"])?;
    }
    eprintln!("installing {wheels:?}");
    output(pip().args(["install", "--no-deps", "--target"]).arg(folder).args(wheels)).map(drop)
}

/// The folders with the `cuda.h` of CUDA 12 and 13, which are installed if they are missing.
pub fn headers() -> Result<[PathBuf; 2]> {
    let folder = tools_folder().join("nvidia-headers-1");
    if !folder.exists() {
        let new = tempfile::tempdir_in(tools_folder())?;
        unpack_wheels(&HEADER_WHEELS, new.path())?;
        settle(new.path(), &folder)?;
    }
    Ok(["cuda_runtime", "cu13"].map(|wheel| folder.join("nvidia").join(wheel).join("include")))
}

/// Gives a new folder its name, unless another test has been a step ahead.
fn settle(new: &Path, folder: &Path) -> Result<()> {
    Ok(fs::rename(new, folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?)
}

/// Installs the compilers, and lays out NVIDIA's wheels as the CUDA toolkits that clang looks for.
pub fn install_tools() -> Result<()> {
    for toolchain in Toolchain::ALL.into_iter().chain([Toolchain::ADAPTED]) {
        Llvm::install(toolchain.clang)?;
    }
    headers()?;
    if folder().exists() {
        return Ok(());
    }
    let new = tempfile::tempdir_in(tools_folder())?;
    unpack_wheels(&WHEELS, &new.path().join("wheels"))?;
    let wheel = |tool: &str| Path::new("../../wheels/nvidia").join(tool);
    let script = |name: &str| root().join("tests/gpu").join(name);
    for (format, ptxas, nvlink) in [
        (Format::Cuda12, wheel("cuda_nvcc/bin/ptxas"), script("nvlink.sh")),
        (Format::Cuda13, wheel("cu13/bin/ptxas"), wheel("cu13/bin/nvlink")),
        (Format::Ptx, script("ptxas.sh"), script("nvlink.sh")),
    ] {
        let toolkit = new.path().join(format.toolkit());
        for part in ["bin", "include", "lib64"] {
            fs::create_dir_all(toolkit.join(part))?;
        }
        for (tool, place) in [(ptxas, toolkit.join("bin/ptxas")), (nvlink, toolkit.join("bin/nvlink"))] {
            if tool.is_relative() { symlink(tool, place) } else { fs::copy(tool, place).map(drop) }?;
        }
        symlink("../wheels/nvidia/cuda_nvcc/nvvm", toolkit.join("nvvm"))?;
        // clang takes the PTX version from this. It is the newest that clang 16 knows, and the first with sm_90.
        fs::write(toolkit.join("include/cuda.h"), "#define CUDA_VERSION 11080\n")?;
    }
    Ok(fs::rename(new.keep(), folder())?)
}

/// Debian has no device runtime for clang 22, so it gets that of clang 19 with an adapter. Returns its folder.
fn adapted_device_runtime(arch: &str) -> Result<PathBuf> {
    let adapted = folder().join(format!("device-runtime-{arch}"));
    if !adapted.exists() {
        let new = tempfile::tempdir_in(folder())?;
        let stock = Llvm::new(19).libdir.join(format!("libomptarget-nvptx-{arch}.bc"));
        let inputs = [stock, root().join("tests/gpu/clang22.ll")];
        output(Command::new("llvm-link-22").args(inputs).args(["-o", "runtime.bc"]).current_dir(&new))?;
        // clang links this archive too, but the bitcode that it has compiled in leaves nothing to take from it.
        fs::write(new.path().join("libompdevice.a"), "!<arch>\n")?;
        settle(new.path(), &adapted)?;
    }
    Ok(adapted)
}
