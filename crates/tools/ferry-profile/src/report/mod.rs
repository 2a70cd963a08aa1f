//! Writes the record down: as text, as JSON, as a trace and as a page.

#![forbid(unsafe_code)]

mod advice;
pub mod files;
mod html;
pub mod job;
mod loops;
mod ranks;
mod region;
mod summary;
mod symbols;
mod tables;
mod text;
mod trace;
mod units;

use std::io;
use std::path::Path;

use files::{Content, Owner};
use job::Member;
pub use summary::Summary;
use symbols::Symbols;

use crate::options::{Ending, Options};
use crate::record::Recorder;

/// Whether the advice is for a program that is written in OpenACC.
static IS_OPENACC: std::sync::LazyLock<bool> =
    std::sync::LazyLock::new(|| ferry_symbols::openacc::is_model_of(std::process::id()));

/// Writes the files, and gives `print` the text for standard error.
pub fn deliver(
    recorder: &mut Recorder,
    options: &Options,
    member: Option<&Member>,
    ending: Ending,
    print: &dyn Fn(&str),
) {
    if recorder.is_child && !recorder.saw_work() {
        return;
    }
    let symbols = Symbols::new(recorder);
    let summary = Summary::new(recorder, &symbols, options, ending.cause());
    let owner = Owner { process: summary.process, rank: options.rank, is_child: recorder.is_child };
    let mut notes = Notes { lines: Vec::new(), is_wordy: options.summary };
    options.json.iter().for_each(|path| notes.write(&owner.own_path(path), &|file| summary.write_json(file)));
    if let Some(timeline) = &recorder.timeline {
        let page = |file: &mut dyn io::Write| html::write(file, Some((timeline, &symbols)), &summary);
        options.html.iter().for_each(|path| notes.write(&owner.own_path(path), &page));
        let trace = |file: &mut dyn io::Write| trace::write(file, timeline, &symbols, &summary);
        options.traces.iter().for_each(|path| notes.write(&owner.own_path(path), &trace));
    }
    // After a crash the other ranks run on, and may be killed before they have reported.
    let member = member.filter(|member| member.hand_in(&summary).is_ok());
    if member.is_none() || matches!(ending, Ending::Crash(_)) {
        notes.print(&summary, print);
    } else {
        notes.lines.iter().filter(|line| line.starts_with("error")).for_each(|line| print(line));
    }
    let report = |summaries| {
        let Some(mut job) = Summary::across(summaries) else { return };
        job.size = options.job.as_ref().map(|job| job.size);
        let mut notes = Notes { lines: Vec::new(), is_wordy: options.summary };
        options.json.iter().for_each(|path| notes.write(&owner.job_path(path), &|file| job.write_json(file)));
        options.html.iter().for_each(|path| notes.write(&owner.job_path(path), &|file| job.write_page(file)));
        if notes.is_wordy && (options.json.is_some() || options.html.is_some() || !options.traces.is_empty()) {
            notes.lines.push("each rank has written files of its own".into());
        }
        notes.print(&job, print);
    };
    member.inspect(|member| member.leave(matches!(ending, Ending::Signal(_) | Ending::Abort), report));
}

/// What is said after the summary.
struct Notes {
    lines: Vec<String>,
    is_wordy: bool,
}

impl Notes {
    fn write(&mut self, path: &Path, content: Content<'_>) {
        match files::write(path, content) {
            Ok(()) if self.is_wordy => self.lines.push(format!("wrote {}", path.display())),
            Ok(()) => {}
            Err(error) => self.lines.push(format!("error: cannot write the profile to {}: {error}", path.display())),
        }
    }

    fn print(&self, summary: &Summary, print: &dyn Fn(&str)) {
        let lines = Vec::from_iter(self.is_wordy.then(|| summary.text()).into_iter().chain(self.lines.clone()));
        if !lines.is_empty() {
            print(&lines.join("\nferry: "));
        }
    }
}

impl Summary {
    /// For a terminal.
    pub fn text(&self) -> String {
        text::render(self)
    }

    /// A summary has no timeline.
    pub fn write_page(&self, file: &mut dyn io::Write) -> io::Result<()> {
        html::write(file, None, self)
    }
}
