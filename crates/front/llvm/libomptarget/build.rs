//! Turns `exports.txt` into the library's symbols.
//!
//! Programs ask for each symbol at version `VERS1.0`, and rustc's own version script claims every `#[no_mangle]`
//! function for no version at all. So the functions stay mangled, and each export is a jump that rustc does not know.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=exports.txt");
    let list = fs::read_to_string("exports.txt")?;
    let (mut script, mut jumps) = (String::from("VERS1.0 {\n  global:\n"), String::new());
    for name in list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        writeln!(script, "    {name};")?;
        let jump = format!(".text; .globl {name}; .type {name},@function; {name}: jmp {{}}; .size {name},.-{name}");
        writeln!(jumps, "std::arch::global_asm!({jump:?}, sym exports::{name});")?;
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("exports.map"), script + "};\n")?;
    fs::write(out.join("jumps.rs"), jumps)?;

    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", out.join("exports.map").display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{}", ferry_abi::SONAME_PLACEHOLDER);
    println!("cargo::rustc-cdylib-link-arg=-Wl,--entry=ferry_start");
    // Each new Rust thread calls this, and it takes the loader's lock, which a constructor that waits for the thread
    // may hold. Without it, the standard library uses a thread key.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--defsym=__cxa_thread_atexit_impl=0");
    // Threads, handlers and rebound images point into the library for as long as the process lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
