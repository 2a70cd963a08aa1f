//! Builds programs for AMD GPUs, and the stand-in for AMD's runtime, on a machine that has neither.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::toolchain::Llvm;
use crate::{output, root};

/// The newest compiler that Debian ships with a device runtime of its own.
pub const CLANG: u32 = 19;

/// Puts the stand-in in `folder`, under the names that LLVM and ferry open.
pub fn build_stand_in(folder: &Path) -> Result<()> {
    const SONAME: &str = "libhsa-runtime64.so.1";
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", &format!("-Wl,-soname,{SONAME}"), "-o"]);
    output(compiler.arg(folder.join(SONAME)).arg(root().join("tests/gpu/hsa.c")))?;
    Ok(symlink(SONAME, folder.join("libhsa-runtime64.so"))?)
}

/// `flags` name the architectures. AMD's own device libraries are left out, and so is their mathematics.
pub fn build(source: &Path, program: &Path, flags: &[&str]) -> Result<()> {
    let llvm = Llvm::new(CLANG);
    let mut compiler = llvm.driver("clang++");
    compiler.env("PATH", format!("/usr/lib/llvm-{CLANG}/bin:{}", std::env::var("PATH").unwrap_or_default()));
    compiler.args(["-O2", "-w", "-fopenmp", "-fopenmp-version=52", "-nogpuinc", "-nogpulib"]).args(flags);
    compiler.arg("-I").arg(llvm.headers()?).arg("-L").arg(&llvm.libdir).arg("-Wl,--allow-shlib-undefined");
    output(compiler.arg(source).arg(llvm.libdir.join("libomptarget.devicertl.a")).arg("-o").arg(program)).map(drop)
}
