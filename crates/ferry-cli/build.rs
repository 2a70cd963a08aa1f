//! Builds the files that the command carries, because `cargo install` copies nothing but executables.

use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORKSPACE: &str = "../..";

fn main() -> Result<()> {
    let target = env::var("TARGET")?;
    if target != "x86_64-unknown-linux-gnu" {
        return Err(format!("ferry needs x86-64 Linux with glibc, and cannot be built for {target}").into());
    }
    watch_sources()?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // The outer build holds the lock of its own folder. This one is beside it, and serves every profile.
    let folder = out.ancestors().nth(4).unwrap_or(&out).join("library");
    // In one build, so that their long final steps run side by side.
    run(cargo("build", &folder, "libomptarget")?.args(["--package", "ferry-check-agent", "--package", "ferry-gnu"]))?;
    let mut files = ["libomptarget.so", "libferry_check_agent.so", "libferry_gnu.so"]
        .map(|file| folder.join("runtime").join(file))
        .to_vec();
    files.extend([flang_archive(&folder)?, "../front/llvm/ferry-flang-rt/inline/loops.bc".into()]);
    files.extend(mpi_part(&folder)?);
    carry(&out, &files)
}

fn watch_sources() -> Result<()> {
    println!("cargo::rerun-if-changed={WORKSPACE}/Cargo.lock");
    println!("cargo::rerun-if-changed={WORKSPACE}/Cargo.toml");
    watch_crates_in(Path::new(".."))
}

fn watch_crates_in(folder: &Path) -> Result<()> {
    for member in fs::read_dir(folder)? {
        let member = member?.path();
        if member.is_dir() && !member.join("Cargo.toml").exists() {
            watch_crates_in(&member)?;
        }
        let parts = ["src", "inline", "Cargo.toml", "build.rs", "exports.txt"].map(|part| member.join(part));
        for part in parts.iter().filter(|part| part.exists() && !member.ends_with("ferry-cli")) {
            println!("cargo::rerun-if-changed={}", part.display());
        }
    }
    Ok(())
}

fn cargo(action: &str, folder: &Path, package: &str) -> Result<Command> {
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args([action, "--locked", "--package", package, "--profile", "runtime", "--target-dir"]).arg(folder);
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CARGO_BUILD_TARGET");
    Ok(cargo)
}

/// The library that links MPI, if there is an MPI to link. `FERRY_MPI=on` insists on it, and `off` leaves it out.
fn mpi_part(folder: &Path) -> Result<Option<PathBuf>> {
    println!("cargo::rerun-if-env-changed=FERRY_MPI");
    println!("cargo::rerun-if-env-changed=MPICC");
    println!("cargo::rerun-if-env-changed=LOADEDMODULES");
    let build = || build_mpi_part(folder).map(Some);
    match env::var("FERRY_MPI").unwrap_or_default().trim().to_lowercase().as_str() {
        "on" | "1" => return build(),
        "off" | "0" => return Ok(None),
        "" => {}
        other => return Err(format!("FERRY_MPI is {other:?}; it should be on or off").into()),
    }
    let has_headers =
        mpicc().args(["-E", "-include", "mpi.h", "-xc", "/dev/null"]).output().is_ok_and(|it| it.status.success());
    match has_headers.then(build) {
        Some(Ok(part)) => return Ok(part),
        Some(Err(_)) => {
            println!("cargo::warning=`ferry mpi` is left out (is libclang missing?); FERRY_MPI=on shows why")
        }
        None => {}
    }
    // A package or an environment module may bring what is missing.
    for sign in ["/usr/bin", "/var/lib/dpkg/status"].into_iter().filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={sign}");
    }
    Ok(None)
}

fn mpicc() -> Command {
    Command::new(env::var_os("MPICC").unwrap_or_else(|| "mpicc".into()))
}

fn build_mpi_part(folder: &Path) -> Result<PathBuf> {
    let flags = mpicc().arg("-show").output().map(|shown| shown.stdout).unwrap_or_default();
    // The bindings do not notice by themselves that the MPI is another than the last time.
    let record = folder.join("mpicc-flags");
    if fs::read(&record).is_ok_and(|earlier| earlier != flags) {
        run(&mut cargo("clean", folder, "mpi-sys")?)?;
    }
    fs::write(record, &flags)?;
    // Without a run path, the loader might take the system's MPI for one that is installed elsewhere.
    let flags = String::from_utf8_lossy(&flags);
    let libdirs = flags.split_whitespace().filter_map(|flag| flag.strip_prefix("-L"));
    let mut rustc = cargo("rustc", folder, "ferry-mpi")?;
    rustc.args(["--features", "link", "--crate-type", "cdylib", "--"]);
    run(rustc.args(libdirs.map(|libdir| format!("-Clink-arg=-Wl,-rpath,{libdir}"))))?;
    Ok(folder.join("runtime/libferry_mpi.so"))
}

/// An rlib is an ordinary archive, and unlike a `staticlib` it brings none of Rust's own libraries.
fn flang_archive(folder: &Path) -> Result<PathBuf> {
    let archive = folder.join("libferry_flang_rt.a");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["crates/front/llvm/ferry-flang-rt/src/lib.rs", "--edition=2024", "--crate-type=rlib"]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Ccodegen-units=1", "-Cembed-bitcode=no"]);
    run(rustc.args(["--crate-name=ferry_flang_rt", "-o"]).arg(&archive))?;
    Ok(archive)
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.current_dir(WORKSPACE).status()?;
    if status.success() { Ok(()) } else { Err(format!("{command:?} ended with {status}").into()) }
}

/// Writes `carried.rs`, a list of names and contents, and names the build after those contents.
fn carry(out: &Path, files: &[PathBuf]) -> Result<()> {
    let (mut list, mut hasher) = (String::new(), DefaultHasher::new());
    for file in files {
        let (name, bytes) = (file.file_name().ok_or("a carried file has no name")?, fs::read(file)?);
        bytes.hash(&mut hasher);
        fs::write(out.join(name), bytes)?;
        writeln!(list, "({name:?}, include_bytes!({name:?})),")?;
    }
    println!("cargo::rustc-env=FERRY_LIBRARY_HASH={:016x}", hasher.finish());
    Ok(fs::write(out.join("carried.rs"), format!("&[\n{list}]\n"))?)
}
