//! Finds the folder that holds the runtime: the one installed with this command, or else one of the user's own, into
//! which it is unpacked once for each build.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;

use crate::carried::{self, BUILD, Existing};
use crate::private;

/// Where an installed runtime lies, below the prefix.
pub const INSTALLED: &str = "lib/ferry";
/// The file in that folder that says which build it holds.
pub const STAMP: &str = "build";
const PRELOAD: &str = "preload";

/// The folder that holds the runtime under all its names, and the other files that the command carries.
pub fn unpack() -> Result<PathBuf> {
    installed().map_or_else(|| fill_own_folder(|folder| carried::write_all(folder, Existing::Keep)), Ok)
}

/// A copy of the runtime that calls itself `soname`. Once it is preloaded, the loader does not search for that name.
pub fn runtime_named(soname: &str) -> Result<PathBuf> {
    let folder = fill_own_folder(|folder| carried::write_runtime(&folder.join(PRELOAD), soname, Existing::Keep))?;
    Ok(folder.join(PRELOAD).join(soname))
}

/// Whether `file` is this build's runtime.
pub fn is_runtime(file: &Path, libdir: &Path) -> bool {
    file.starts_with(libdir) || file.parent().is_some_and(|folder| folder.ends_with(Path::new(BUILD).join(PRELOAD)))
}

/// Whether this is the last resort, whose place another user could take once it has been cleaned away. A home or a
/// cache is the user's own choice, wherever it lies.
pub fn is_temporary(libdir: &Path) -> bool {
    libdir.ends_with(Path::new(&temporary_name()).join(BUILD))
}

/// Why the user's cache, which would last, is passed over.
pub fn cache_problem() -> Option<anyhow::Error> {
    let cache = cache().context("neither XDG_CACHE_HOME nor HOME is set");
    cache.and_then(|cache| fill(&cache, |_| Ok(())).with_context(|| cache.display().to_string())).err()
}

fn installed() -> Option<PathBuf> {
    let command = std::env::current_exe().ok()?;
    let folder = command.parent()?.parent()?.join(INSTALLED);
    let is_this_build = fs::read_to_string(folder.join(STAMP)).ok()?.trim() == BUILD;
    // Beside a lone command in `/tmp/mine`, anyone could make `/tmp/lib`.
    let installer = command.metadata().ok()?.uid();
    let is_genuine =
        |path: &Path| path.symlink_metadata().is_ok_and(|it| it.uid() == installer || private::is_trusted(it.uid()));
    let belongs = is_genuine(&folder) && is_genuine(folder.parent()?);
    (is_this_build && belongs && suits_the_loader(&folder).is_ok()).then_some(folder)
}

fn folder_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn cache() -> Option<PathBuf> {
    folder_in("XDG_CACHE_HOME").or_else(|| Some(folder_in("HOME")?.join(".cache"))).map(|cache| cache.join("ferry"))
}

fn temporary_name() -> String {
    format!("ferry-{}", private::user())
}

/// The last two are for machines that mount the others `noexec`.
fn temporary_places() -> impl Iterator<Item = PathBuf> {
    let fixed = |path: &str| Some(PathBuf::from(path));
    let places =
        [folder_in("TMPDIR"), fixed("/tmp"), fixed("/var/tmp"), folder_in("XDG_RUNTIME_DIR"), fixed("/dev/shm")];
    places.into_iter().flatten().map(|place| place.join(temporary_name()))
}

fn fill_own_folder(write: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let mut failures = String::new();
    for place in cache().into_iter().chain(temporary_places()) {
        match fill(&place, &write) {
            Ok(folder) => return Ok(folder),
            Err(error) => failures += &format!("\n  {}: {error:#}", place.display()),
        }
    }
    bail!("there is nowhere to unpack ferry's library; set XDG_CACHE_HOME to a folder of your own{failures}")
}

fn fill(place: &Path, write: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = private::folder(&place.join(BUILD))?;
    suits_the_loader(&folder)?;
    write(&folder).map(|()| folder)
}

fn suits_the_loader(folder: &Path) -> Result<()> {
    let is_special = |letter: char| letter.is_whitespace() || ":;,$".contains(letter);
    ensure!(!folder.to_string_lossy().contains(is_special), "search lists and linker flags cannot hold this path");
    ensure!(!rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    Ok(())
}
