//! Finds source files, and gives each one name however the compiler has spelled it.

use std::path::{Path, PathBuf};

pub struct Sources {
    current: PathBuf,
    folders: Vec<PathBuf>,
}

impl Sources {
    /// Relative paths are tried in `folders`, and then in the current one.
    pub fn new(mut folders: Vec<PathBuf>) -> Self {
        let current = std::env::current_dir().unwrap_or_default();
        folders.dedup();
        folders.push(current.clone());
        Self { current, folders }
    }

    /// Relative for a file below the current folder. A file that cannot be found keeps its name.
    pub fn name(&self, file: &str) -> String {
        let found = self.folders.iter().find_map(|folder| folder.join(file).canonicalize().ok());
        let path = found.as_deref().unwrap_or(Path::new(file));
        path.strip_prefix(&self.current).unwrap_or(path).to_string_lossy().into_owned()
    }
}
