//! `cargo xtask gpu-bundle`: builds the GPU tests, and packs them with what they need.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use ferry_tests::nvidia::{DEFAULT_ARCH, GpuTest, install_tools};
use ferry_tests::toolchain::{install, tools_folder};
use ferry_tests::{bundle, output, target_folder};

const LIMIT: u64 = 60 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The GPU to build for
    #[arg(long, default_value = DEFAULT_ARCH, value_parser = ["sm_80", "sm_86", "sm_89", "sm_90"])]
    arch: String,
    /// The archive to write [default: target/gpu-bundle.tar]
    #[arg(long, short)]
    output: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        install(&["xz-utils"])?;
        install_tools()?;
        let scratch = tempfile::tempdir()?;
        let folder = scratch.path().join("gpu-bundle");
        bundle::add_tools(&folder, &self.arch)?;
        add_tests(&folder, &self.arch)?;
        fs::copy(packed_llvm()?, folder.join("llvm.tar.xz"))?;

        let archive = self.output.unwrap_or_else(|| target_folder().join("gpu-bundle.tar"));
        output(Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(scratch.path()).arg("gpu-bundle"))?;
        let size = archive.metadata()?.len();
        ensure!(size < LIMIT, "{} has {size} bytes, which is over 60 MiB", archive.display());
        println!("{} ({} MiB): unpack it beside a GPU and run gpu-bundle/run.sh", archive.display(), size >> 20);
        Ok(())
    }
}

fn add_tests(folder: &Path, arch: &str) -> Result<()> {
    let waiting = Mutex::new(GpuTest::all()?);
    let next = || waiting.lock().expect("no builder panics").pop();
    let build = || std::iter::from_fn(next).try_for_each(|test| bundle::add_test(folder, &test, arch));
    std::thread::scope(|scope| {
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        let builders: Vec<_> = (0..count).map(|_| scope.spawn(build)).collect();
        builders.into_iter().try_for_each(|builder| builder.join().expect("no builder panics"))
    })
}

/// Packing takes a while, so the result is kept for as long as the installed release stays the same.
fn packed_llvm() -> Result<PathBuf> {
    let release = output(Command::new("dpkg-query").args(["-W", "-f=${Version}", "libllvm22"]))?;
    let packed = tools_folder().join(format!("runtime-{}.tar.xz", release.replace(':', "-")));
    if !packed.exists() {
        let scratch = tempfile::tempdir_in(tools_folder())?;
        bundle::gather_llvm(scratch.path())?;
        let mut tar = Command::new("tar");
        tar.args(["--dereference", "-cJf", "llvm.tar.xz", "llvm"]).env("XZ_OPT", "--x86 --lzma2=preset=1");
        output(tar.current_dir(&scratch))?;
        fs::rename(scratch.path().join("llvm.tar.xz"), &packed)?;
    }
    Ok(packed)
}
