//! Names and writes the files of a profile. One appears whole or not at all, whenever the process is killed.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

pub type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

fn is_stream(path: &Path) -> bool {
    path.starts_with("/proc")
        || [Path::new("/dev"), Path::new("/dev/fd")].map(Some).contains(&path.parent())
        || path.metadata().is_ok_and(|it| !it.is_file())
}

fn fill(file: &File, content: Content<'_>) -> io::Result<()> {
    let mut buffer = BufWriter::with_capacity(1 << 16, file);
    content(&mut buffer).and(buffer.flush())
}

pub fn write(path: &Path, content: Content<'_>) -> io::Result<()> {
    if is_stream(path) {
        return fill(&File::options().append(true).open(path)?, content);
    }
    // A link stays one, even if it leads nowhere yet.
    let mut path = std::path::absolute(path)?;
    for _ in 0..40 {
        let Ok(target) = path.read_link() else { break };
        path = path.with_file_name("").join(target);
    }
    let draft =
        path.with_file_name(format!(".{}.{}", path.file_name().unwrap_or_default().display(), std::process::id()));
    let written = write_draft(&draft, content).and_then(|file| {
        path.metadata().iter().try_for_each(|earlier| file.set_permissions(earlier.permissions()))?;
        std::fs::rename(&draft, &path)
    });
    match written.inspect_err(|_| _ = std::fs::remove_file(&draft)) {
        // The file is the user's, but its folder is not, or the file is mounted by itself.
        Err(error)
            if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ResourceBusy) && path.exists() =>
        {
            let mut bytes = Vec::new();
            content(&mut bytes).and_then(|()| std::fs::write(&path, bytes))
        }
        written => written,
    }
}

/// The draft has no name until it is whole, where the file system allows that. NFS and Lustre do not.
fn write_draft(draft: &Path, content: Content<'_>) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    if let Ok(file) = rustix::fs::open(draft.with_file_name(""), flags, Mode::from_raw_mode(0o666)).map(File::from) {
        fill(&file, content)?;
        let unnamed = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
        if rustix::fs::linkat(CWD, unnamed, CWD, draft, AtFlags::SYMLINK_FOLLOW).is_ok() {
            return Ok(file);
        }
    }
    _ = std::fs::remove_file(draft);
    File::create_new(draft).and_then(|file| fill(&file, content).map(|()| file))
}

/// What keeps the files of this process apart from those of others.
pub struct Owner {
    pub process: u32,
    pub rank: Option<usize>,
    pub is_child: bool,
}

impl Owner {
    /// Replaces `%p` and `%r` in the file's name. What is then still needed goes before the extension.
    pub fn own_path(&self, pattern: &Path) -> PathBuf {
        let Some(name) = pattern.file_name().filter(|_| !is_stream(pattern)) else { return pattern.into() };
        let mut name = name.to_string_lossy().into_owned();
        // Ranks on different machines may have one process number, and one file system.
        let needed = [(".rank", "%r", self.rank.is_some()), (".pid", "%p", self.is_child)];
        let missing = needed.into_iter().filter(|&(_, placeholder, needed)| needed && !name.contains(placeholder));
        let suffix: String = missing.flat_map(|(word, placeholder, _)| [word, placeholder]).collect();
        name.insert_str(name.rfind('.').filter(|&dot| dot != 0).unwrap_or(name.len()), &suffix);
        let (process, rank) = (self.process.to_string(), self.rank.unwrap_or(0).to_string());
        pattern.with_file_name(name.replace("%p", &process).replace("%r", &rank))
    }

    /// Of the report across ranks.
    pub fn job_path(&self, pattern: &Path) -> PathBuf {
        let Some(name) = pattern.file_name().filter(|_| !is_stream(pattern)) else { return pattern.into() };
        pattern.with_file_name(name.to_string_lossy().replace("%p", &self.process.to_string()).replace("%r", "all"))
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

#[test]
fn an_earlier_file_stays_until_the_new_one_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("p.json"), folder.path().join("link"));
    std::os::unix::fs::symlink("p.json", &link).unwrap();
    write(&link, &|out| out.write_all(b"first")).unwrap();
    let fails = |out: &mut dyn Write| out.write_all(&[0; 1 << 20]).and(Err(ErrorKind::StorageFull.into()));
    assert!(write(&link, &fails).is_err());
    assert_eq!(std::fs::read(file).unwrap(), b"first");
    assert!(link.is_symlink() && folder.path().read_dir().unwrap().count() == 2);
}
