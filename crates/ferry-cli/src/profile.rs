//! `ferry profile`: `ferry run`, with the library's profiler switched on.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferry_profile::Link;
use rustix::fs::Access;

use crate::program::Linkage;
use crate::{fail, run};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Write a timeline that opens in Perfetto [variable: FERRY_PROFILE_TRACE or LIBOMPTARGET_PROFILE]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the whole summary as JSON [variable: FERRY_PROFILE_JSON]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write one self-contained page with the timeline and the tables [variable: FERRY_PROFILE_HTML]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Do not look for waste, which takes a hash of all that is copied [variable: FERRY_PROFILE_WASTE=off]
    #[arg(long)]
    no_waste: bool,
    #[command(flatten)]
    link: LinkOptions,
    #[command(flatten)]
    run: run::Arguments,
}

/// The link that the transfers' time on a GPU is estimated for.
#[derive(clap::Args)]
pub struct LinkOptions {
    /// Estimate the transfers for a link of this many GB/s [default: 25, as PCIe 4] [variable: FERRY_PROFILE_BANDWIDTH]
    #[arg(long, value_name = "GB/S", value_parser = |text: &str| parsed(Link::parse_bandwidth(text), Link::BANDWIDTH))]
    pub bandwidth: Option<f64>,
    /// And of this many microseconds for each copy [default: 10] [variable: FERRY_PROFILE_LATENCY]
    #[arg(long, value_name = "MICROSECONDS", value_parser = |text: &str| parsed(Link::parse_latency(text), Link::LATENCY))]
    pub latency: Option<f64>,
}

fn parsed(number: Option<f64>, expected: &str) -> Result<f64, String> {
    number.ok_or_else(|| format!("it should be {expected}"))
}

impl Arguments {
    /// Returns only if the program could not be started.
    pub fn run(self) -> ExitCode {
        match self.variables() {
            Ok(variables) => self.run.run_with(variables),
            Err(error) => fail(&error, 2),
        }
    }

    fn variables(&self) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = vec![("FERRY_PROFILE", "on".into())];
        variables.extend(self.no_waste.then(|| ("FERRY_PROFILE_WASTE", "off".into())));
        for (name, number) in
            [("FERRY_PROFILE_BANDWIDTH", self.link.bandwidth), ("FERRY_PROFILE_LATENCY", self.link.latency)]
        {
            variables.extend(number.map(|number| (name, number.to_string().into())));
        }
        for (name, file) in [
            ("FERRY_PROFILE_TRACE", &self.trace),
            ("FERRY_PROFILE_JSON", &self.json),
            ("FERRY_PROFILE_HTML", &self.html),
        ] {
            let Some(file) = file else { continue };
            let path = writable(file).with_context(|| format!("cannot write {}", file.display()))?;
            ensure!(variables.iter().all(|(_, other)| *other != path), "{} is named by two options", file.display());
            variables.push((name, path.into()));
        }
        Ok(variables)
    }
}

/// A long run must not end in a file that cannot be written. The path is made absolute, as scripts change folders.
pub fn writable(file: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(file)?;
    ensure!(!path.is_dir(), "it is a folder");
    let existing = path.parent().filter(|_| !path.exists()).unwrap_or(&path);
    rustix::fs::access(existing, Access::WRITE_OK).map_err(std::io::Error::from)?;
    // `--json solver ./solver` and `--json ./solver 100` are easy slips.
    ensure!(!path.is_file() || Linkage::of(&path).is_none(), "it is a program");
    Ok(path)
}
