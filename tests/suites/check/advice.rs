//! Applies the advice of each finding to the source, as a user would, until the program is right.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::program::{CLEAN, Program, status_and_errors};

/// A mistake may hide behind one that stops the program.
const MOST_ROUNDS: usize = 3;

pub fn ends_every_finding(name: &str, mistakes: usize) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (source, log) = (folder.path().join(name), folder.path().join("log.sarif"));
    std::fs::copy(Program::source_of(&format!("advice/{name}")), &source)?;
    let mut found = 0;
    for _ in 0..MOST_ROUNDS {
        let program = Program::at(source.clone(), &[], folder.path());
        let (status, errors) = status_and_errors(&program.under_check(&["--sarif", "log.sarif"], &[])?.output()?);
        if errors == CLEAN {
            ensure!((status, found) == (Some(0), mistakes), "status {status:?} after {found} findings");
            return Ok(());
        }
        let log: Value = serde_json::from_slice(&std::fs::read(&log)?)?;
        let results = log["runs"][0]["results"].as_array().context("no results")?;
        found += results.len();
        apply(&source, results).with_context(|| errors)?;
    }
    bail!("findings are left in:\n{}", std::fs::read_to_string(source)?)
}

fn apply(source: &Path, results: &[Value]) -> Result<()> {
    let text = std::fs::read_to_string(source)?;
    let sentinel = if source.extension() == Some("f90".as_ref()) { "!$omp" } else { "#pragma omp" };
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    for result in results {
        let message = result["message"]["text"].as_str().context("no message")?;
        let help = message.split_once("Help: ").context("no help")?.1;
        let related = result["relatedLocations"].as_array().into_iter().flatten();
        let index = |place: &Value| place["physicalLocation"]["region"]["startLine"].as_u64().unwrap_or(1) as usize - 1;
        let (fault, mut others) = (index(&result["locations"][0]), related.clone().map(index));
        match help.split('`').collect::<Vec<_>>()[..] {
            ["replace ", old, " with ", new, ..] => {
                let line = others.find(|&line| lines[line].contains(old)).context("no line has that clause")?;
                lines[line] = lines[line].replace(old, new);
            }
            ["add ", clause, ..] if clause.starts_with("map(") => {
                lines[others.next_back().context("no construct")?] += &format!(" {clause}");
            }
            ["add ", directive, place, ..] if place.starts_with(" before the ") => {
                lines[fault].insert_str(0, &format!("{sentinel} {directive}\n"));
            }
            ["add ", directive, place, ..] if place.starts_with(" after the host's change") => {
                let write = related.clone().find(|it| it["message"]["text"] == "the host has written it here");
                lines[index(write.context("no write")?)] += &format!("\n{sentinel} {directive}");
            }
            _ => bail!("cannot follow: {help}"),
        }
    }
    Ok(std::fs::write(source, lines.join("\n") + "\n")?)
}
