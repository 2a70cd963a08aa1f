//! Errors, and the marks that tie each part of a description to its place in a file.

use std::fmt;
use std::sync::Arc;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an error with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}
pub(crate) use refuse;

/// The most characters of a line that an error quotes.
const QUOTED: usize = 160;

/// What is wrong with a description, and where.
///
/// It prints as `FILE:LINE:COLUMN: cause`, as far as these are known. With `{:#}`, the line itself follows.
#[derive(Debug, Clone)]
pub struct Error {
    message: String,
    mark: Mark,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), mark: Mark::default() }
    }

    /// Keeps the first mark that it is given, which is the narrowest.
    pub(crate) fn at(mut self, mark: &Mark) -> Self {
        if self.mark.0.is_none() {
            self.mark = mark.clone();
        }
        self
    }

    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// The line of the description file, counted from 1. A builder's errors have none.
    pub fn line(&self) -> Option<u32> {
        self.mark.position().map(|position| position.line)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Position { file, line, column }) = self.mark.position() else { return f.write_str(&self.message) };
        write!(f, "{file}:{line}:{column}: {}", self.message)?;
        match self.mark.0.as_ref().and_then(|(source, _)| source.text.lines().nth(line as usize - 1)) {
            Some(text) if f.alternate() => write!(f, "\n{line:>5} | {:.QUOTED$}", text.replace(char::is_control, " ")),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

/// The text of a description file.
pub(crate) struct Source {
    pub file: String,
    pub text: String,
    line_starts: Vec<usize>,
}

impl Source {
    pub fn new(file: String, text: String) -> Arc<Self> {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(offset, _)| offset + 1)).collect();
        Arc::new(Self { file, text, line_starts })
    }

    pub fn mark(self: &Arc<Self>, offset: usize) -> Mark {
        Mark(Some((Arc::clone(self), self.text.floor_char_boundary(offset))))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Position {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

/// Where a part of a description was written, if it came from a file.
#[derive(Clone, Default)]
pub(crate) struct Mark(Option<(Arc<Source>, usize)>);

impl Mark {
    pub fn position(&self) -> Option<Position> {
        let (source, offset) = self.0.as_ref()?;
        let line = source.line_starts.partition_point(|start| start <= offset);
        let column = source.text[source.line_starts[line - 1]..*offset].chars().count() + 1;
        Some(Position { file: source.file.clone(), line: line as u32, column: column as u32 })
    }

    pub fn on<T>(&self, value: T) -> Marked<T> {
        Marked { value, mark: self.clone() }
    }
}

impl fmt::Debug for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.position().fmt(f)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Marked<T> {
    pub value: T,
    pub mark: Mark,
}

impl<T> Marked<T> {
    pub fn nowhere(value: T) -> Self {
        Mark::default().on(value)
    }

    /// Blames this part of the description if `step` fails.
    pub fn then<'a, U>(&'a self, step: impl FnOnce(&'a T) -> Result<U>) -> Result<U> {
        step(&self.value).map_err(|error| error.at(&self.mark))
    }
}

/// `a`, `b` and `c`, for the end of a message.
pub(crate) fn listing<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    match &names[..] {
        [] => "none".into(),
        [only] => only.clone(),
        [others @ .., last] => format!("{} and {last}", others.join(", ")),
    }
}
