//! Finds source files, and gives each one name however the compiler has spelled it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use ferry_check_wire::Position;

use crate::debug_info::DebugInfo;

pub struct Sources {
    current: PathBuf,
    folders: Vec<PathBuf>,
}

impl Sources {
    /// Relative paths are tried where `programs` were built, then where they lie, and then in the current folder.
    pub fn new(programs: &[PathBuf]) -> Self {
        let built_in =
            programs.iter().filter_map(|program| DebugInfo::read(program)).flat_map(|info| info.build_folders());
        let mut folders: Vec<_> =
            built_in.chain(programs.iter().filter_map(|it| it.parent().map(Path::to_owned))).collect();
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

/// Empty if the file cannot be read.
pub fn text(file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned()
}

/// The bytes to underline: a whole directive, or else the token at the column.
pub fn span(text: &str, at: &Position) -> Option<Range<usize>> {
    let line = text.split('\n').nth((at.line as usize).checked_sub(1)?)?.trim_end();
    let start = line.as_ptr().addr() - text.as_ptr().addr();
    let indent = line.len() - line.trim_start().len();
    let column =
        (at.column as usize).checked_sub(1).filter(|&column| column < line.len() && line.is_char_boundary(column));
    let is_directive = line[indent..].starts_with(['#', '!']);
    let Some(column) = column.filter(|_| !is_directive) else { return Some(start + indent..start + line.len()) };
    let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let len = line[column..].find(|letter| !is_word(letter)).unwrap_or(line.len() - column);
    Some(start + column..line.ceil_char_boundary(column + len.max(1)) + start)
}

#[test]
fn a_directive_is_underlined_whole_and_a_statement_by_token() {
    let text = "  #pragma omp target\r\n  s += größe[i];\n";
    let at = |line, column| span(text, &Position { file: String::new(), line, column }).map(|span| &text[span]);
    assert_eq!([at(1, 3), at(2, 8), at(2, 5)], [Some("#pragma omp target"), Some("größe"), Some("+")]);
    assert_eq!([at(2, 0), at(2, 11), at(2, 99)], [Some("s += größe[i];"); 3]);
    assert_eq!([at(0, 1), at(9, 1)], [None, None]);
}
