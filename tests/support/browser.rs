//! Opens a local page in Chromium.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{is_root, output};

pub fn browse(page: &Path, options: &[&str]) -> Result<String> {
    let (mut chromium, home) = (Command::new("chromium"), tempfile::tempdir()?);
    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
    chromium.args(["--disable-background-networking", "--disable-component-update"]);
    // The page loads nothing, so no name needs to resolve.
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND");
    // Chromium refuses to start its sandbox as root.
    chromium.args(is_root()?.then_some("--no-sandbox"));
    output(chromium.arg(format!("--user-data-dir={}", home.path().display())).args(options).arg(page))
}
