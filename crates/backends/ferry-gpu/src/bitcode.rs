//! Compiles the images of `-fopenmp-target-jit`, with the user's clang. They already hold the device runtime.

#![forbid(unsafe_code)]

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use ferry_device::{Cause, DeviceError, Result};
use ferry_model::{Image, Vendor};
use ferry_sys::files::in_memory;
use ferry_sys::unpoisoned;

use crate::llvm::Llvm;

/// Any machine code beats bitcode.
pub const RANK: u32 = 1;
/// The newest that every clang with `-fopenmp-target-jit` knows. The driver compiles its PTX for later GPUs too.
const NEWEST_SM: u32 = 90;

/// The architecture for which an NVIDIA GPU's PTX is made.
pub fn ptx_architecture(sm: u32) -> String {
    format!("sm_{}", sm.min(NEWEST_SM))
}

pub struct Compiler {
    clang: PathBuf,
    /// AMD's code is linked, and NVIDIA's stays PTX.
    linker: Option<PathBuf>,
}

impl Compiler {
    /// `vendor` is NVIDIA or AMD.
    pub fn find(llvm: Llvm, vendor: Vendor) -> Result<Self> {
        let find = |name: &str| {
            llvm.program(name).ok_or_else(|| {
                let what = format!("the program has LLVM bitcode for the GPU, and no {name} was found to compile it");
                let help = "set FERRY_LLVM to the folder of the program's LLVM, or build without -fopenmp-target-jit";
                DeviceError::with_help(what, help).caused_by(Cause::Unsupported)
            })
        };
        Ok(Self { clang: find("clang")?, linker: (vendor == Vendor::Amd).then(|| find("ld.lld")).transpose()? })
    }

    /// GPUs of one `architecture` share one compilation.
    pub fn compile(&self, image: &Image<'_>, architecture: &str) -> Result<Arc<[u8]>> {
        static COMPILED: Mutex<Vec<(u64, Arc<[u8]>)>> = Mutex::new(Vec::new());
        let mut hasher = DefaultHasher::new();
        (image.bytes, architecture).hash(&mut hasher);
        let key = hasher.finish();
        if let Some((_, code)) = unpoisoned(COMPILED.lock()).iter().find(|(known, _)| *known == key) {
            return Ok(Arc::clone(code));
        }
        let code: Arc<[u8]> = self.run(image.bytes, architecture).map(Vec::into).map_err(|why| {
            let what =
                format!("{} cannot compile the program's bitcode for {architecture}: {why}", self.clang.display());
            DeviceError::with_help(what, "set FERRY_LLVM to the folder of the LLVM that built the program")
                .caused_by(Cause::Unsupported)
        })?;
        unpoisoned(COMPILED.lock()).push((key, Arc::clone(&code)));
        Ok(code)
    }

    fn run(&self, bitcode: &[u8], architecture: &str) -> io::Result<Vec<u8>> {
        let mut clang = Command::new(&self.clang);
        match &self.linker {
            Some(linker) => {
                clang.args(["--target=amdgcn-amd-amdhsa", &format!("-mcpu={architecture}")]);
                clang.arg(std::ffi::OsString::from_iter(["--ld-path=".as_ref(), linker.as_os_str()]))
            }
            // That is the PTX of CUDA 11.8, the first with sm_90.
            None => clang.args([
                "--target=nvptx64-nvidia-cuda",
                &format!("-march={architecture}"),
                "--cuda-feature=+ptx78",
                "-S",
            ]),
        };
        clang.args(["-O3", "-w", "-nogpulib", "-fno-crash-diagnostics", "-x", "ir", "-", "-o", "-"]);
        // Files, since a pipe's early end would raise SIGPIPE in the program.
        let (mut input, output, errors) = (in_memory(c"bitcode")?, in_memory(c"code")?, in_memory(c"errors")?);
        input.write_all(bitcode).and_then(|()| input.rewind())?;
        clang.env_remove("LD_PRELOAD").stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        // A program that reaps its children itself leaves no status.
        let has_failed = clang.spawn()?.wait().is_ok_and(|status| !status.success());
        match contents(output)? {
            code if !has_failed && !code.is_empty() => {
                Ok(if self.linker.is_some() { code } else { with_kernels(&code) })
            }
            _ => Err(io::Error::other(
                String::from_utf8_lossy(&contents(errors)?).lines().next().unwrap_or("it has failed"),
            )),
        }
    }
}

/// In some runs clang 19 makes a plain function of the kernel for the constructors, which would then never run.
fn with_kernels(ptx: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(ptx).replace(".func nvptx$device$", ".entry nvptx$device$").into()
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
}

#[test]
fn constructors_and_destructors_get_their_kernels() {
    let ptx = b".weak .func nvptx$device$init()\n.func other()\n.weak .entry nvptx$device$fini()";
    assert_eq!(with_kernels(ptx), b".weak .entry nvptx$device$init()\n.func other()\n.weak .entry nvptx$device$fini()");
}
