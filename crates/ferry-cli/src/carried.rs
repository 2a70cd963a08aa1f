//! The files that the command carries, and how they are written out.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use ferry_abi::{SONAME_PLACEHOLDER, SONAMES};
use tempfile::NamedTempFile;

/// Names and contents, as `build.rs` lists them. The first is the runtime.
static FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/carried.rs"));
/// Differs whenever their contents do.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("FERRY_LIBRARY_HASH"));

pub const PLAIN: u32 = 0o644;
pub const EXECUTABLE: u32 = 0o755;

/// What to do about a file that is already there.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    /// It belongs to this build, so it stays unless it has been cut short.
    Keep,
    Replace,
}

pub fn has(name: &str) -> bool {
    FILES.iter().any(|&(carried, _)| carried == name)
}

/// Fills `folder` with the runtime under all its names, and with the other files.
pub fn write_all(folder: &Path, existing: Existing) -> Result<()> {
    let (file, links) = SONAMES.split_first().context("no sonames")?;
    write_runtime(folder, file, existing)?;
    for &(name, bytes) in &FILES[1..] {
        write_carried(&folder.join(name), bytes.len(), existing, || Ok(bytes.to_vec()))?;
    }
    for link in links.iter().map(|name| folder.join(name)).filter(|link| !link.exists()) {
        // Another rank may be a step ahead.
        symlink(file, &link).or_else(|error| if link.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

/// Writes a copy of the runtime that calls itself `soname`.
pub fn write_runtime(folder: &Path, soname: &str, existing: Existing) -> Result<()> {
    let (library, placeholder) = (FILES[0].1, SONAME_PLACEHOLDER.as_bytes());
    write_carried(&folder.join(soname), library.len(), existing, || {
        let start = library.windows(placeholder.len()).position(|window| window == placeholder).context("no soname")?;
        let mut library = library.to_vec();
        let room = &mut library[start..][..placeholder.len()];
        room.fill(0);
        room[..soname.len()].copy_from_slice(soname.as_bytes());
        Ok(library)
    })
}

fn write_carried(path: &Path, len: usize, existing: Existing, bytes: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    let mode =
        if path.file_name().is_some_and(|name| name.to_string_lossy().contains(".so")) { EXECUTABLE } else { PLAIN };
    match fs::metadata(path) {
        Ok(found) if existing == Existing::Keep && found.len() == len as u64 => Ok(()),
        Ok(_) => replace(path, &bytes()?, mode),
        // The first rank wins. On NFS, replacing its file would pull it from under programs on other nodes.
        Err(_) => match staged(path, &bytes()?, mode)?.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error.into()),
            _ => Ok(()),
        },
    }
}

/// The file appears whole or not at all, and programs that are using an older one keep it.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    staged(path, bytes, mode)?.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

fn staged(path: &Path, bytes: &[u8], mode: u32) -> Result<NamedTempFile> {
    let write = || -> std::io::Result<_> {
        let folder = path.parent().unwrap_or(path);
        make_folder(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        Ok(file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Whatever the umask, only the owner can write to it.
pub fn make_folder(folder: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder)
}
