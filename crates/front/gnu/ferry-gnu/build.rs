//! Turns `exports.txt` into the library's symbols.
//!
//! Each has libgomp's version, and is not the default for its name. So only code that was linked with libgomp binds to
//! it, and an LLVM program in which the library is preloaded keeps its own `omp_target_alloc`, even through `dlsym`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=exports.txt");
    let list = fs::read_to_string("exports.txt")?;
    let (mut versions, mut jumps) = (BTreeMap::<_, String>::new(), String::new());
    for line in list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let mut words = line.split_whitespace();
        let function = words.next().ok_or("a line is blank")?;
        for symbol in words {
            let (name, version) = symbol.split_once('@').ok_or("a symbol has no version")?;
            let name = if name.is_empty() { function } else { name };
            write!(versions.entry(version).or_default(), " {name};")?;
            let own = format!("ferry_gnu_{name}");
            let jump = format!(
                ".text; .globl {own}; .type {own},@function; {own}: jmp {{}}; .size {own},.-{own}; \
                 .symver {own},{name}@{version}"
            );
            writeln!(jumps, "std::arch::global_asm!({jump:?}, sym exports::{function});")?;
        }
    }
    // The loader lets a reference without a version bind to the first one, so that one is empty.
    let nodes = versions.iter().map(|(version, names)| format!("{version} {{ global:{names} }};\n"));
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("exports.map"), nodes.fold(String::from("FERRY {};\n"), |all, node| all + &node))?;
    fs::write(out.join("jumps.rs"), jumps)?;

    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", out.join("exports.map").display());
    // As for libomptarget, whose `build.rs` gives the reasons.
    for flag in ["--entry=ferry_start", "--defsym=__cxa_thread_atexit_impl=0", "-z,nodelete"] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{flag}");
    }
    Ok(())
}
