//! Writes the record down: as text, as JSON, as a trace and as a page.

#![forbid(unsafe_code)]

mod advice;
mod html;
mod summary;
mod symbols;
mod tables;
mod text;
mod trace;
mod units;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use summary::Summary;
use symbols::Symbols;

use crate::Options;
use crate::record::Recorder;

/// Writes the files, and returns the text for standard error.
pub fn deliver(recorder: &Recorder, options: &Options, signal: Option<&'static str>) -> Option<String> {
    if recorder.is_child && !recorder.saw_work() {
        return None;
    }
    let symbols = Symbols::new(recorder);
    let summary = Summary::new(recorder, &symbols, options, signal);
    let mut lines = Vec::from_iter(options.summary.then(|| text::render(&summary)));
    let owner = Owner { process: summary.process, rank: options.rank, is_child: recorder.is_child };
    let mut write = |pattern: &PathBuf, content: &dyn Fn(&mut dyn Write) -> io::Result<()>| {
        let path = owner.own_path(pattern);
        let written = File::create(&path).map(BufWriter::new).and_then(|mut file| content(&mut file).and(file.flush()));
        match written {
            Ok(()) if options.summary => lines.push(format!("wrote {}", path.display())),
            Ok(()) => {}
            Err(error) => lines.push(format!("error: cannot write the profile to {}: {error}", path.display())),
        }
    };
    if let Some(path) = &options.json {
        write(path, &|file| serde_json::to_writer_pretty(&mut *file, &summary).map_err(Into::into).and(writeln!(file)));
    }
    if let Some(timeline) = &recorder.timeline {
        options.traces.iter().for_each(|path| write(path, &|file| trace::write(file, timeline, &symbols, &summary)));
        options.html.iter().for_each(|path| write(path, &|file| html::write(file, timeline, &symbols, &summary)));
    }
    (!lines.is_empty()).then(|| lines.join("\nferry: "))
}

/// What keeps the files of this process apart from those of others.
struct Owner {
    process: u32,
    rank: Option<usize>,
    is_child: bool,
}

impl Owner {
    /// Replaces `%p` and `%r` in the file's name. What is then still needed goes before the extension.
    fn own_path(&self, pattern: &Path) -> PathBuf {
        let is_stream = pattern.parent() == Some(Path::new("/dev")) || pattern.metadata().is_ok_and(|it| !it.is_file());
        let Some(name) = pattern.file_name().filter(|_| !is_stream) else { return pattern.into() };
        let mut name = name.to_string_lossy().into_owned();
        // Ranks on different machines may have one process number, and one file system.
        let needed = [(".rank", "%r", self.rank.is_some()), (".pid", "%p", self.is_child)];
        let missing = needed.into_iter().filter(|&(_, placeholder, needed)| needed && !name.contains(placeholder));
        let suffix: String = missing.flat_map(|(word, placeholder, _)| [word, placeholder]).collect();
        name.insert_str(name.rfind('.').filter(|&dot| dot != 0).unwrap_or(name.len()), &suffix);
        let (process, rank) = (self.process.to_string(), self.rank.unwrap_or(0).to_string());
        pattern.with_file_name(name.replace("%p", &process).replace("%r", &rank))
    }
}

#[test]
fn ranks_and_children_get_files_of_their_own() {
    for (pattern, rank, is_child, path) in [
        ("a.b/run.json", None, false, "a.b/run.json"),
        ("a.b/run", Some(3), false, "a.b/run.rank3"),
        ("run.json", Some(3), true, "run.rank3.pid77.json"),
        ("%r/100%-%r-%p.json", Some(3), true, "%r/100%-3-77.json"),
        ("/dev/null", Some(3), false, "/dev/null"),
    ] {
        assert_eq!(Owner { process: 77, rank, is_child }.own_path(Path::new(pattern)), Path::new(path));
    }
}
