//! `ferry flags`: what a compiler needs to build against ferry. The pkg-config and CMake files use the same.

use std::ffi::OsString;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferry_sys::sanitizer::Sanitizer;

use crate::libdir;
use crate::sanitize::{Compiler, Family};

#[derive(clap::Args)]
pub struct Arguments {
    /// Add what flang needs for CPU devices; pass these when compiling too, for faster loops
    #[arg(long)]
    fortran: bool,
    /// Add what it takes to find races (thread) or overruns (address) in kernels; pass these when compiling too
    #[arg(long, value_name = "KIND", value_parser = sanitizers(), ignore_case = true)]
    sanitize: Option<Sanitizer>,
    /// The clang, gcc or gfortran that --sanitize is for [default: the newest clang in PATH]
    #[arg(long, value_name = "COMMAND", requires = "sanitize", value_hint = clap::ValueHint::CommandName)]
    compiler: Option<OsString>,
}

fn sanitizers() -> impl TypedValueParser<Value = Sanitizer> {
    let named = |name: String| if name.eq_ignore_ascii_case("thread") { Sanitizer::Thread } else { Sanitizer::Address };
    PossibleValuesParser::new([Sanitizer::Thread, Sanitizer::Address].map(Sanitizer::option)).map(named)
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let Some(sanitizer) = self.sanitize else { return Ok(linking(self.fortran)? + "\n") };
        let has_compiler = self.compiler.is_some();
        anyhow::ensure!(has_compiler || !self.fortran, "Flang has no sanitizers; for Fortran, use --compiler gfortran");
        let compiler = Compiler::find(self.compiler)?;
        let flags = compiler.flags(sanitizer)?;
        Ok(match compiler.family {
            Family::Clang => format!("{flags} {}\n", linking(false)?),
            // GCC's programs are started with `ferry run`.
            Family::Gcc => flags + "\n",
        })
    }
}

fn linking(for_fortran: bool) -> Result<String> {
    let folder = libdir::unpack()?;
    let path = folder.display().to_string();
    let mut flags = vec![format!("-L{path}")];
    if libdir::is_temporary(&folder) {
        // The path would stay in the program for longer than the folder stays ours.
        let cause = libdir::cache_problem().map_or_else(String::new, |error| format!("\n  note: {error:#}"));
        eprintln!(
            "ferry: warning: {path} is temporary, so start the program with `ferry run`{cause}\n  \
             help: to link one that runs by itself, set XDG_CACHE_HOME to a folder that lasts, or use `ferry install`"
        );
    } else {
        flags.push(format!("-Wl,-rpath,{path}"));
    }
    flags.extend(for_fortran.then(|| fortran(&path)));
    Ok(flags.join(" "))
}

/// What Flang needs beside the runtime. One list serves for compiling and for linking.
pub fn fortran(libdir: &str) -> String {
    let archive = format!("-Xoffload-linker {libdir}/libferry_flang_rt.a");
    // It must follow a path, or pkgconf takes the first `-Xflang` for a repeat and drops it.
    let inline_loops = format!("-Xflang -mlink-builtin-bitcode -Xflang {libdir}/loops.bc");
    // Through these two, a region that prints has the host's earlier output written out first.
    let host_flush =
        "-Wl,--export-dynamic-symbol=_FortranAioBeginFlush,--export-dynamic-symbol=_FortranAioEndIoStatement";
    format!("{archive} {inline_loops} {host_flush} -Qunused-arguments")
}
