//! Where a line can be pasted, so that it runs exactly when its neighbour does.

use super::{Kind, Statement, words};

#[derive(Debug, Default)]
pub struct Layout {
    /// The last line of a Fortran construct's first statement.
    pub heading_ends: u32,
    /// Whether nothing stands before it on its first line.
    pub opens_line: bool,
    pub closes_line: bool,
    /// Whether it is one of a list, unlike a body without braces or an assignment in `where`.
    pub is_listed: bool,
    /// Whether a jump may lead to it.
    pub is_labelled: bool,
    /// The line of the innermost `#if` or `#else` that its first line lies under, or zero.
    pub conditional: u32,
    /// Whether its last line lies under another.
    pub is_split: bool,
}

impl Layout {
    pub(super) fn new(heading_ends: u32) -> Self {
        Self { heading_ends, opens_line: true, ..Self::default() }
    }

    /// For a directive that has no statement of its own.
    pub fn has_room_before(&self) -> bool {
        self.opens_line && self.is_listed
    }

    pub fn has_room_after(&self) -> bool {
        self.closes_line && self.is_listed
    }
}

pub fn measure(statements: &mut [Statement], text: &str, is_fortran: bool) {
    let mut open = Vec::new();
    let conditional = |(line, number): (&str, u32)| {
        match line.trim_start().strip_prefix('#').and_then(|it| words(it).next()).unwrap_or("") {
            "if" | "ifdef" | "ifndef" => open.push(number),
            "else" | "elif" | "elifdef" | "elifndef" => open.last_mut().into_iter().for_each(|it| *it = number),
            "endif" => _ = open.pop(),
            _ => {}
        }
        open.last().copied().unwrap_or(0)
    };
    let conditionals = Vec::from_iter([0].into_iter().chain(text.lines().zip(1..).map(conditional)));
    File { conditionals, is_fortran }.list(statements, 0, u32::MAX, true);
}

struct File {
    /// By line.
    conditionals: Vec<u32>,
    is_fortran: bool,
}

impl File {
    /// `previous` and `end` are the lines of what stands around the statements.
    fn list(&self, statements: &mut [Statement], mut previous: u32, end: u32, is_list: bool) {
        let conditional = |line: u32| self.conditionals.get(line as usize).copied().unwrap_or(0);
        // The `#if` of a labelled statement. If that is false, the label is that of a later one.
        let (outer, mut doubtful) = (conditional(previous), None);
        for index in 0..statements.len() {
            let next = statements.get(index + 1).map_or(end, Statement::first);
            let statement = &mut statements[index];
            let (first, last) = (statement.first(), statement.last());
            let layout = &mut statement.layout;
            layout.opens_line &= previous < first;
            (layout.closes_line, layout.is_listed) = (last < next, is_list);
            (layout.conditional, layout.is_split) = (conditional(first), conditional(first) != conditional(last));
            layout.is_labelled |= doubtful.is_some_and(|it| it != layout.conditional);
            if layout.is_labelled && !self.is_fortran {
                doubtful = Some(layout.conditional).filter(|&it| it != outer);
            }
            let has_list = match statement.kind {
                Kind::Block => true,
                Kind::Loop | Kind::Procedure => self.is_fortran,
                Kind::Directive => self.is_fortran && statement.is_target() && !statement.is_kernel(),
                Kind::Branch | Kind::Plain => false,
            };
            // Only a list has a last line of its own.
            self.list(&mut statement.children, first, if has_list { last } else { next }, has_list);
            previous = last;
        }
    }
}
