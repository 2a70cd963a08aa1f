//! What the program tests and `cargo xtask` share: the compilers, the built ferry, and self-checking programs.

#![forbid(unsafe_code)]

pub mod amd;
pub mod apt;
pub mod browser;
pub mod bundle;
pub mod case;
pub mod cuda_header;
pub mod nvidia;
pub mod stand_in;
pub mod toolchain;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};

/// Keeps Open MPI on this machine's loopback, and from probing for other networks.
pub const LOOPBACK_MPI: [(&str, &str); 5] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    // Containers often forbid one process to read another's memory.
    ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
];

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests lie in the workspace")
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(root());
    // What cargo tells a test about its package would make the inner build think that its inputs have changed.
    for name in variables_starting_with(&["CARGO_PKG_", "CARGO_MANIFEST_"]) {
        cargo.env_remove(name);
    }
    cargo
}

fn variables_starting_with(prefixes: &[&str]) -> impl Iterator<Item = OsString> {
    let names = std::env::vars_os().map(|(name, _)| name);
    names.filter(|name| prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
}

pub fn is_root() -> Result<bool> {
    Ok(output(Command::new("id").arg("-u"))?.trim() == "0")
}

pub fn target_folder() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The `ferry` command: `$FERRY`, from the workspace's root, or else a release build that is brought up to date first.
pub fn ferry() -> &'static Path {
    static FERRY: OnceLock<PathBuf> = OnceLock::new();
    FERRY.get_or_init(|| {
        std::env::var_os("FERRY").map(|path| root().join(path)).unwrap_or_else(|| {
            output(cargo().args(["build", "--release", "--package", "ferry-cli"])).expect("ferry builds");
            target_folder().join("release/ferry")
        })
    })
}

/// The folder that holds ferry's `libomptarget.so`.
pub fn libdir() -> &'static Path {
    static LIBDIR: OnceLock<PathBuf> = OnceLock::new();
    LIBDIR.get_or_init(|| output(Command::new(ferry()).arg("libdir")).expect("ferry unpacks").trim().into())
}

/// A command that inherits no OpenMP setting, and finds its libraries in `libdirs`.
pub fn clean_command(program: impl AsRef<Path>, libdirs: &[&Path]) -> Command {
    let mut command = Command::new(program.as_ref());
    for name in variables_starting_with(&["OMP_", "KMP_", "LIBOMPTARGET_", "FERRY_"]) {
        command.env_remove(name);
    }
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libdirs).expect("plain paths")).stdin(Stdio::null());
    command
}

/// Has `starter` run `command`, in that one's folder and environment.
pub fn started_by(starter: &Command, command: &Command) -> Command {
    let mut whole = Command::new(starter.get_program());
    whole.args(starter.get_args()).arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    command.get_current_dir().map(|folder| whole.current_dir(folder));
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => whole.env(name, value),
            None => whole.env_remove(name),
        };
    }
    whole
}

/// The number of a core that this process may use.
pub fn one_core() -> Result<String> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).context("no affinity mask")?;
    Ok(list.trim().chars().take_while(char::is_ascii_digit).collect())
}

/// A status as a shell reports it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1)
}

/// The standard output of a command that must succeed.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    let [out, errors] = [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(done.status.success(), "{command:?} ended with {}:\n{out}{errors}", done.status);
    Ok(out)
}

/// Runs a command that must succeed, on this process's streams.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {:?}", command.get_program()))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}
