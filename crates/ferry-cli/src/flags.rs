//! `ferry flags`: what a compiler needs to build against ferry. The pkg-config and CMake files use the same.

use anyhow::Result;

use crate::libdir;

pub fn text(for_fortran: bool) -> Result<String> {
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
    Ok(flags.join(" ") + "\n")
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
