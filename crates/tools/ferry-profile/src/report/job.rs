//! Brings the ranks of an MPI job together without MPI, which may be shut down, or be what has failed.
//!
//! They meet in a folder of the user's cache. Each leaves a mark there while it runs, and then its summary in place of
//! the mark. The one that finds no mark left writes the report across ranks, and removes the folder.

use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::files;
use super::summary::Summary;
use crate::options::Job;

/// Open MPI kills the ranks a second after `SIGTERM`, or as soon as the first of them has ended.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);
/// The folder of a job that was killed outright is removed after this.
const STALE: Duration = Duration::from_secs(30 * 24 * 3600);

const RUNNING: &str = "running";
const SUMMARY: &str = "json";
/// Whoever makes this folder writes the report.
const CLAIM: &str = "claim";
/// What becomes of the claim after a report without some ranks.
const PARTIAL: &str = "partial";
const ABORTED: &str = "aborted";

/// This process in its job.
pub struct Member {
    folder: PathBuf,
    mark: PathBuf,
}

impl Member {
    pub fn join(job: &Job, rank: usize) -> io::Result<Self> {
        let jobs = job.folder.parent().filter(|_| rank == 0).and_then(|jobs| jobs.read_dir().ok());
        for old in jobs.into_iter().flatten().flatten() {
            if old.metadata().and_then(|it| it.modified()).is_ok_and(|it| it.elapsed().is_ok_and(|age| age > STALE)) {
                _ = std::fs::remove_dir_all(old.path());
            }
        }
        let mark = job.folder.join(format!("{rank}-{}.{RUNNING}", std::process::id()));
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&mark)?;
        Ok(Self { folder: job.folder.clone(), mark })
    }

    fn all(&self, extension: &str) -> Vec<PathBuf> {
        let paths = self.folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.extension().is_some_and(|it| it == extension)).collect()
    }

    /// Tells the other ranks that the job is about to be killed.
    pub fn abort(&self) {
        _ = std::fs::create_dir(self.folder.join(ABORTED));
    }

    pub fn is_aborted(&self) -> bool {
        self.folder.join(ABORTED).exists()
    }

    pub fn hand_in(&self, summary: &Summary) -> io::Result<()> {
        let written = files::write(&self.mark.with_extension(SUMMARY), &|file| summary.write_json(file));
        std::fs::remove_dir(&self.mark).and(written)
    }

    /// Calls `report` with all summaries, if that falls to this rank. While `is_dying`, it stays until some rank has
    /// done so, and does not wait for ever for one that has been killed.
    pub fn leave(&self, is_dying: bool, report: impl Fn(Vec<Summary>)) {
        let (began, claim, partial) = (Instant::now(), self.folder.join(CLAIM), self.folder.join(PARTIAL));
        let read = |path: &Path| Summary::parse(&std::fs::read(path).ok()?).ok();
        while self.folder.exists() {
            let is_complete = self.all(RUNNING).is_empty();
            let is_overdue = began.elapsed() > PATIENCE / 3 && !partial.exists();
            if (is_complete || is_dying && is_overdue) && std::fs::create_dir(&claim).is_ok() {
                report(self.all(SUMMARY).iter().filter_map(|path| read(path)).collect());
                if is_complete {
                    // In one step, or another rank could claim what is left of it.
                    let done = self.folder.with_extension(std::process::id().to_string());
                    _ = std::fs::rename(&self.folder, &done).and_then(|()| std::fs::remove_dir_all(done));
                    return;
                }
                // The summaries stay, in case that the missing ranks are only slow.
                _ = std::fs::rename(&claim, &partial);
            }
            if !is_dying || began.elapsed() > PATIENCE {
                return;
            }
            std::thread::sleep(POLL);
        }
    }
}
