//! Debian's clang versions, and LLVM's own runtimes for each.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use crate::apt::install;
use crate::{apt, output, root, target_folder};

/// The newest release that Debian 12 has.
pub const NEWEST: u32 = 22;
/// The release that is unpacked from Debian's unstable suite. Its own runtimes do not run here.
pub const UNSTABLE: u32 = 23;
/// The compilers that the program tests use, unless `$TEST_CLANG` lists others.
const TESTED: [u32; 5] = [UNSTABLE, NEWEST, 19, 16, 14];

pub fn tested_versions() -> Vec<u32> {
    let listed =
        |list: String| list.split(',').map(|it| it.trim().parse().expect("TEST_CLANG lists versions")).collect();
    std::env::var("TEST_CLANG").map_or_else(|_| TESTED.to_vec(), listed)
}

/// Where tools that cannot be installed side by side are unpacked.
pub fn tools_folder() -> PathBuf {
    let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
    std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(home)
        .unwrap_or_else(target_folder)
        .join("ferry-tools")
}

#[derive(Debug, Clone)]
pub struct Llvm {
    pub version: u32,
    /// The folder of this release's `libomp.so` and `libomptarget.so`.
    pub libdir: PathBuf,
}

impl Llvm {
    pub fn new(version: u32) -> Self {
        let root = if version == NEWEST { "/".into() } else { tools_folder().join(format!("llvm-{version}")) };
        let libdir = if version == UNSTABLE { "lib".into() } else { format!("usr/lib/llvm-{version}/lib") };
        Self { version, libdir: root.join(libdir) }
    }

    /// The command `clang`, `clang++` or `flang` of this release.
    pub fn driver(&self, name: &str) -> Command {
        match self.version {
            UNSTABLE => Command::new(self.libdir.with_file_name("bin").join(name)),
            version => Command::new(format!("{name}-{version}")),
        }
    }

    /// What must be installed. Debian's libomp packages conflict with each other, so only the newest are among them.
    pub fn packages(version: u32) -> Vec<String> {
        if version == UNSTABLE {
            return [Self::packages(NEWEST), vec!["python3-pip".into()]].concat();
        }
        let mut packages = vec![format!("clang-{version}"), format!("clang-tools-{version}")];
        // These drivers call llvm-objcopy or llvm-offload-binary, which their packages only recommend.
        if version <= 14 || version == NEWEST {
            packages.push(format!("llvm-{version}"));
        }
        if version == NEWEST {
            packages.extend([format!("libomp-{version}-dev"), format!("liboffload-{version}-dev")]);
        }
        packages
    }

    /// An older release's runtimes are only unpacked.
    pub fn install(version: u32) -> Result<Self> {
        let llvm = Self::new(version);
        install(&Self::packages(version))?;
        if version == UNSTABLE {
            // The script writes this file last.
            if !llvm.libdir.with_file_name("bin/clang").exists() {
                eprintln!("unpacking clang and Flang {version}");
                let mut unpack = Command::new(root().join("tests/support/unpack-llvm.sh"));
                unpack.arg(version.to_string()).args(llvm.libdir.parent()).arg(Self::new(NEWEST).libdir);
                output(&mut unpack)?;
            }
        } else if version != NEWEST && !llvm.libdir.exists() {
            std::fs::create_dir_all(tools_folder())?;
            let unpacked = tempfile::tempdir_in(tools_folder())?;
            apt::unpack(&[format!("libomp-{version}-dev"), format!("libomp5-{version}")], unpacked.path())?;
            std::fs::rename(unpacked.keep(), tools_folder().join(format!("llvm-{version}")))?;
        }
        Ok(llvm)
    }

    /// The folder of this release's `omp.h`.
    pub fn headers(&self) -> Result<PathBuf> {
        let releases = std::fs::read_dir(self.libdir.join("clang")).into_iter().flatten().flatten();
        let mut folders = releases.map(|release| release.path().join("include"));
        let found = folders.find(|folder| folder.join("omp.h").exists());
        found.with_context(|| format!("clang {} is not set up; run `cargo xtask test`", self.version))
    }

    /// The compiler for `source`, set to build for CPU devices.
    pub fn compiler(&self, source: &Path) -> Command {
        let driver = match source.extension().and_then(|extension| extension.to_str()) {
            Some("cpp") => "clang++",
            _ => "clang",
        };
        let mut compiler = self.driver(driver);
        compiler.args(["-O2", "-g", "-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"]);
        compiler
    }

    /// Builds `source` and links it the ordinary way, against LLVM's libraries. The two steps are apart because some
    /// compiler flags break the link command.
    pub fn build(&self, source: &Path, program: &Path, flags: &[String], link: &[String]) -> Result<()> {
        let unit = program.with_added_extension("o");
        let standard = format!("-fopenmp-version={}", if self.version >= 19 { 52 } else { 51 });
        let mut compile = self.compiler(source);
        compile.args([&standard, "-w", "-I"]).arg(self.headers()?).args(flags);
        output(compile.arg("-c").arg(source).arg("-o").arg(&unit))?;
        output(
            self.compiler(source).arg(&unit).args(link).arg("-L").arg(&self.libdir).args(["-lm", "-o"]).arg(program),
        )?;
        ensure!(program.exists(), "the compiler wrote no {}", program.display());
        Ok(())
    }
}
