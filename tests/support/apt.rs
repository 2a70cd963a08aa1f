//! Installs Debian packages, through `sudo` unless this is root.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{is_root, output, run};

/// Installs those of `packages` that are missing.
pub fn install(packages: &[impl AsRef<str>]) -> Result<()> {
    Missing::among(packages)?.install()
}

/// Packages that are ready to be installed.
pub struct Missing(Vec<String>);

impl Missing {
    /// This is the step that may ask for a password.
    pub fn among(packages: &[impl AsRef<str>]) -> Result<Self> {
        let status = |package| output(Command::new("dpkg-query").args(["-W", "-f=${db:Status-Status}", package]));
        let absent =
            packages.iter().map(AsRef::as_ref).filter(|package| !status(package).is_ok_and(|it| it == "installed"));
        let missing = Self(absent.map(String::from).collect());
        if !missing.0.is_empty() {
            eprintln!("installing {}", missing.0.join(" "));
            update_lists().with_context(|| missing.advice())?;
        }
        Ok(missing)
    }

    pub fn install(self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut apt = apt_get_as_root()?;
        let log = output(apt.args(["install", "-y", "--no-install-recommends"]).args(&self.0))
            .with_context(|| self.advice())?;
        for line in log.lines().filter(|line| line.starts_with("Removing ")) {
            eprintln!("{line} (it conflicts with one of those)");
        }
        Ok(())
    }

    fn advice(&self) -> String {
        format!("cannot install packages; on Debian 12, have root run: apt-get install {}", self.0.join(" "))
    }
}

/// Puts the files of `packages` in `folder`, without installing them.
pub fn unpack(packages: &[String], folder: &Path) -> Result<()> {
    let downloads = tempfile::tempdir()?;
    let download = || output(Command::new("apt-get").arg("download").args(packages).current_dir(&downloads));
    // The lists may be out of date, and container images have none.
    download().or_else(|_| update_lists().and_then(|()| download()))?;
    for package in std::fs::read_dir(&downloads)? {
        output(Command::new("dpkg").arg("-x").arg(package?.path()).arg(folder))?;
    }
    Ok(())
}

fn update_lists() -> Result<()> {
    run(apt_get_as_root()?.arg("update"))
}

fn apt_get_as_root() -> Result<Command> {
    let mut apt = Command::new(if is_root()? { "env" } else { "sudo" });
    // A machine that has just started is often busy with its own upgrades.
    apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]);
    Ok(apt)
}
