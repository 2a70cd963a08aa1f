//! `ferry report`: shows stored summaries again, alone or as one job.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ferry_profile::{Summary, write_whole};

use crate::profile::{LinkOptions, writable};

type Writer = fn(&Summary, &mut dyn std::io::Write) -> std::io::Result<()>;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Write the summary as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the tables and the advice as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    link: LinkOptions,
    /// Files that `ferry profile --json` has written
    #[arg(value_name = "SUMMARY", required = true)]
    summaries: Vec<PathBuf>,
}

impl Arguments {
    pub fn run(self) -> Result<String> {
        let read = |path: &PathBuf| {
            let summary = std::fs::read(path).and_then(|bytes| Summary::parse(&bytes));
            summary.with_context(|| format!("cannot read {}", path.display()))
        };
        let mut summaries = self.summaries.iter().map(read).collect::<Result<Vec<_>>>()?;
        // `p*.json` names a job's own summary too, which would count each rank twice.
        if summaries.iter().any(|summary| !summary.is_job()) {
            summaries.retain(|summary| !summary.is_job());
        }
        let summary = if summaries.len() == 1 { summaries.pop() } else { Summary::across(summaries) };
        let mut summary = summary.context("there is no summary")?;
        summary.estimate_for(summary.link().with(self.link.bandwidth, self.link.latency));
        for (file, write) in [(self.json, Summary::write_json as Writer), (self.html, Summary::write_page)] {
            let Some(file) = file else { continue };
            let written = writable(&file).and_then(|path| Ok(write_whole(&path, &|out| write(&summary, out))?));
            written.with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(summary.text() + "\n")
    }
}
