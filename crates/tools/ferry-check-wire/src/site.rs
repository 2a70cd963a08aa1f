//! Places in the program, and the list items of its directives.

use serde::{Deserialize, Serialize};

/// A place in the source. A column of zero is unknown.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub file: String,
    pub line: u32,
    pub column: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    /// `None` without debug information.
    Directive(Option<Position>),
    /// Addresses inside the instructions of a call stack, innermost first.
    /// A tail call leaves no trace of the kernel in it, and then `directive` stands in.
    Code { process: u32, stack: Vec<usize>, directive: Option<Position> },
    /// The call stack of an allocation, whose innermost calls may only pass the block on.
    Allocation { process: u32, stack: Vec<usize> },
    /// The `target` directive around an instruction of a device.
    KernelOf { process: u32, code: usize },
}

/// The start and the end of `target data` count as `Enter` and `Exit`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Directive {
    #[default]
    Target,
    Enter,
    Exit,
    Update,
    Declare,
}

/// A list item, and the directive that it stands in.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub directive: Directive,
    /// Such as `map(to: a[0:n])`.
    pub clause: String,
    /// Such as `a[0:n]`.
    pub expression: Option<String>,
    pub copies_to: bool,
    pub copies_from: bool,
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
