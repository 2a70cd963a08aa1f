//! Asks the command whether a program would lose a GPU on ferry. Its `handover` module finds that out, and acts on it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// The hidden subcommand that prints [`MARK`] and a reason if a GPU would be lost.
pub const PROBE: &str = "probe";
/// A driver may print too.
pub const MARK: char = '\0';
/// The hidden option of `ferry run` that gives the program's `argv[0]`.
pub const CALLED: &str = "called";
/// The path of the command, when it has started a script or a launcher, and so has not seen the program.
pub const COMMAND_VARIABLE: &str = "FERRY_INTERNAL_COMMAND";

/// Why ferry cannot drive a GPU that `program` has an image for. Another process looks, so no driver stays in this one.
pub fn probe(command: &OsStr, program: &Path) -> io::Result<Option<String>> {
    let mut probe = Command::new(command);
    let done = probe.args([PROBE, "--"]).arg(program).stdin(Stdio::null()).stderr(Stdio::null()).output()?;
    if !done.status.success() {
        return Ok(Some(format!("cannot drive the GPU: looking for it ended with {}", done.status)));
    }
    Ok(String::from_utf8_lossy(&done.stdout).rsplit_once(MARK).map(|(_, why)| why.replace('\n', " ")))
}

/// Starts this process again through `ferry run`, if that has yet to see it and would hand it over. The program's own
/// code must not have run.
pub fn restart_if_gpu_is_lost() {
    let (Some(command), Ok(program)) = (std::env::var_os(COMMAND_VARIABLE), std::env::current_exe()) else { return };
    // A launcher's other hosts may lack the command. The program is then warned when it looks for its devices.
    if let Ok(Some(_)) = probe(&command, &program) {
        let mut words = std::env::args_os();
        let (mut again, name) = (Command::new(command), words.next().unwrap_or_default());
        _ = again.args(["run", &format!("--{CALLED}")]).arg(name).arg("--").arg(program).args(words).exec();
    }
}
