//! From an agent to the command.

use serde::{Deserialize, Serialize};

use crate::Span;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    UnmappedPointer,
    OutOfBounds,
    UninitialisedRead,
    StaleOnDevice,
    StaleOnHost,
    SectionTooLong,
    FreedWhileMapped,
    UseAfterFree,
    SwappedDevices,
    NeverReleased,
    UpdateNotMapped,
    AliasedItems,
}

impl Kind {
    pub const ALL: [Self; 12] = [
        Self::UnmappedPointer,
        Self::OutOfBounds,
        Self::UninitialisedRead,
        Self::StaleOnDevice,
        Self::StaleOnHost,
        Self::SectionTooLong,
        Self::FreedWhileMapped,
        Self::UseAfterFree,
        Self::SwappedDevices,
        Self::NeverReleased,
        Self::UpdateNotMapped,
        Self::AliasedItems,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::UnmappedPointer => "unmapped pointer",
            Self::OutOfBounds => "out of bounds",
            Self::UninitialisedRead => "uninitialised read",
            Self::StaleOnDevice => "stale on device",
            Self::StaleOnHost => "stale on host",
            Self::SectionTooLong => "section too long",
            Self::FreedWhileMapped => "freed while mapped",
            Self::UseAfterFree => "use after free",
            Self::SwappedDevices => "swapped devices",
            Self::NeverReleased => "never released",
            Self::UpdateNotMapped => "update of unmapped data",
            Self::AliasedItems => "aliased items",
        }
    }

    pub fn is_error(self) -> bool {
        !matches!(self, Self::NeverReleased | Self::UpdateNotMapped | Self::AliasedItems)
    }
}

/// A place in the source. A column of zero is unknown.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

/// A list item, and the directive that it stands in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// Such as `map(to: a[0:n])`.
    pub clause: String,
    /// Such as `a[0:n]`.
    pub expression: Option<String>,
    pub at: Option<Position>,
    pub fortran: bool,
}

impl Site {
    /// The expression without the sections at its end.
    pub fn variable(&self) -> Option<&str> {
        let mut name = self.expression.as_deref()?;
        let (open, close) = if self.fortran { ('(', ')') } else { ('[', ']') };
        while name.ends_with(close) {
            let mut depth = 0;
            let opens = |letter| {
                depth += i32::from(letter == close) - i32::from(letter == open);
                depth == 0
            };
            let Some(start) = name.rfind(opens).filter(|&start| name[start..].contains(':')) else { break };
            name = &name[..start];
        }
        Some(name)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    /// `None` without debug information.
    Directive(Option<Position>),
    /// Addresses inside the instructions of a call stack, innermost first.
    /// A tail call leaves no trace of the kernel in it, and then `directive` stands in.
    Code { process: u32, stack: Vec<usize>, directive: Option<Position> },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Note {
    pub place: Place,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub kind: Kind,
    pub variable: Option<String>,
    pub summary: String,
    /// The place of the fault, and then the places that explain it.
    pub notes: Vec<Note>,
    pub help: String,
}

/// The registers that locate the variables of one call.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Frame {
    pub code: usize,
    /// From the stack pointer up to and with the return address.
    pub stack: Span,
    pub rbp: usize,
    pub rbx: usize,
}

/// Asks which static variable, or which variable of `frame`, holds `address`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExtentQuery {
    pub address: usize,
    pub frame: Option<Frame>,
}

pub type Extent = Option<Span>;

/// One connection carries one message, after the sender's process ID. The sender waits until the connection is
/// closed, so that its memory map can be looked at.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The process has used a checked device.
    Checking,
    /// `id` is unique in the process.
    /// Sightings that fold into one finding count once for each `occasion`.
    Report { id: usize, occasion: u64, report: Report },
    /// The sender does not wait for this one.
    Again { id: usize, occasion: u64 },
    /// Something cannot be checked.
    Limit(String),
    /// Answered by an [`Extent`].
    Extent(ExtentQuery),
}

#[test]
fn a_variable_is_its_expression_without_sections() {
    for (expression, variable) in [
        ("a[0:n]", "a"),
        ("g[i].row[0:len[i]]", "g[i].row"),
        ("m[:2][:3]", "m"),
        ("rows[i][:n]", "rows[i]"),
        ("x", "x"),
        ("g(i)%row(1:n(i),2)", "g(i)%row"),
    ] {
        let fortran = expression.contains('%');
        assert_eq!(Site { expression: Some(expression.into()), fortran, ..Site::default() }.variable(), Some(variable));
    }
}
