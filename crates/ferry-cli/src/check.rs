//! `ferry check`: runs the program with the checker's agent in it, and prints what that has found.

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{OsStringValueParser, TypedValueParser};
use ferry_check::{AGENT_FILE, FOUND_ERRORS, INCOMPLETE, Session, Suppressions};
use ferry_device::DeviceNum;

use crate::profile::writable;
use crate::run::{CANNOT_RUN, NOT_FOUND, on_ferry};
use crate::{fail, libdir, program};

const BAD_OPTION: u8 = 2;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also write the findings as SARIF, for code scanning
    #[arg(long, value_name = "FILE", env = "FERRY_CHECK_SARIF", value_parser = any_path())]
    sarif: Option<PathBuf>,
    /// Leave out the findings that this file lists, in lines such as `stale on host: scratch`; may be repeated
    #[arg(long, visible_alias = "suppress", value_name = "FILE", env = "FERRY_CHECK_SUPPRESSIONS")]
    #[arg(value_parser = any_path())]
    suppressions: Vec<PathBuf>,
    /// The number of devices [default: 4] [variable: FERRY_CPU_DEVICES]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=DeviceNum::LIMIT as i64))]
    cpu_devices: Option<u32>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// It accepts an empty variable too, which counts as unset.
fn any_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(PathBuf::from)
}

impl Arguments {
    pub fn run(mut self) -> ExitCode {
        self.sarif.take_if(|file| file.as_os_str().is_empty());
        self.suppressions.retain(|file| !file.as_os_str().is_empty());
        let suppressions = match self.read_options() {
            Ok(suppressions) => suppressions,
            Err(error) => return fail(&error, BAD_OPTION),
        };
        match program::locate(self.command[0].as_ref()) {
            Ok(program) => self.check(&program, &suppressions).unwrap_or_else(|error| fail(&error, CANNOT_RUN)),
            Err(error) => fail(&error, NOT_FOUND),
        }
    }

    fn read_options(&self) -> Result<Suppressions> {
        if let Some(file) = &self.sarif {
            writable(file).with_context(|| format!("cannot write {}", file.display()))?;
        }
        let mut suppressions = Suppressions::default();
        self.suppressions.iter().try_for_each(|file| suppressions.add_file(file))?;
        Ok(suppressions)
    }

    fn check(&self, program: &Path, suppressions: &Suppressions) -> Result<ExitCode> {
        let mut command =
            on_ferry(program, &self.command, self.cpu_devices.map(|it| ("FERRY_CPU_DEVICES", it.to_string())))?;
        let mut session = Session::start()?;
        session.instrument(&mut command, &libdir::unpack()?.join(AGENT_FILE))?;
        let status =
            ferry_check::supervise(&mut command).with_context(|| format!("cannot run {}", program.display()))?;

        let findings = session.finish(status, suppressions)?;
        let is_coloured =
            std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        _ = std::io::stderr().write_all(findings.render(is_coloured).as_bytes());
        if let Some(file) = &self.sarif {
            std::fs::write(file, findings.sarif()).with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(match status.success() {
            _ if findings.has_errors() => FOUND_ERRORS.into(),
            true if findings.is_incomplete() => INCOMPLETE.into(),
            _ => ferry_check::end_like(status),
        })
    }
}
