//! The outline of a source file: its procedures, loops, branches and directives, by line.
//!
//! Debug information has no loops, and nothing but the text says what the host reads. Macros are not expanded.

#![forbid(unsafe_code)]

mod c;
mod fortran;
mod jumps;
mod layout;
mod modules;
mod openacc;

use std::collections::HashMap;
use std::ops::RangeInclusive;

pub use layout::Layout;

/// A larger file is not read.
const MAX_BYTES: u64 = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Procedure,
    Loop,
    /// `if`, `switch`, `select` or `where`.
    Branch,
    /// C's braces, or one arm of Fortran's `if` or `select`.
    Block,
    Directive,
    Plain,
}

#[derive(Debug)]
pub struct Statement {
    pub kind: Kind,
    pub lines: RangeInclusive<u32>,
    /// Without its children, comments and strings. Fortran's is in lower case, and a directive's starts after `omp`.
    /// OpenACC's directives have OpenMP's names.
    pub text: String,
    pub children: Vec<Statement>,
    /// What a jump may call it: its labels, and the name of a Fortran construct.
    pub labels: Vec<String>,
    pub layout: Layout,
}

pub struct Source {
    pub is_fortran: bool,
    pub statements: Vec<Statement>,
}

impl Statement {
    fn new(kind: Kind, lines: RangeInclusive<u32>, text: &str) -> Self {
        let layout = Layout::new(*lines.end());
        Self { kind, lines, text: text.trim().into(), children: Vec::new(), labels: Vec::new(), layout }
    }

    pub fn first(&self) -> u32 {
        *self.lines.start()
    }

    pub fn last(&self) -> u32 {
        *self.lines.end()
    }

    /// Whether it is a `target` directive of any kind.
    pub fn is_target(&self) -> bool {
        self.kind == Kind::Directive && self.text.starts_with("target")
    }

    /// Whether its statements run on the device.
    pub fn is_kernel(&self) -> bool {
        self.is_target() && !stands_alone(&self.text) && words(&self.text).nth(1) != Some("data")
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.any(&mut |it| words(&it.text).any(|other| other == word))
    }

    /// Of a procedure.
    pub fn name(&self) -> Option<&str> {
        (self.kind == Kind::Procedure).then(|| words(self.text.split('(').next()?).last())?
    }

    /// Asks of this statement and all in it.
    pub fn any(&self, test: &mut dyn FnMut(&Self) -> bool) -> bool {
        test(self) || self.children.iter().any(|child| child.any(test))
    }

    /// This statement and all in it, in the order of the text.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        let mut left = vec![self];
        std::iter::from_fn(move || left.pop().inspect(|it| left.extend(it.children.iter().rev())))
    }
}

impl Source {
    pub fn parse(file: &str, text: &str) -> Self {
        let extension = file.rsplit_once('.').map_or_else(String::new, |(_, it)| it.to_ascii_lowercase());
        let is_fortran = is_fortran(file);
        let mut statements = match is_fortran {
            true => fortran::parse(text, is_fixed_form(&extension)),
            false => c::parse(text),
        };
        layout::measure(&mut statements, text, is_fortran);
        Self { is_fortran, statements }
    }

    /// The statements that `line` lies in, outermost first.
    pub fn around(&self, line: u32) -> impl Iterator<Item = &Statement> {
        fn among(statements: &[Statement], line: u32) -> Option<&Statement> {
            statements.iter().find(|statement| statement.lines.contains(&line))
        }
        std::iter::successors(among(&self.statements, line), move |outer| among(&outer.children, line))
    }

    pub fn procedure_around(&self, line: u32) -> Option<&Statement> {
        self.around(line).find(|statement| statement.kind == Kind::Procedure)
    }

    pub fn has_word(&self, word: &str) -> bool {
        self.statements.iter().any(|statement| statement.has_word(word))
    }
}

/// The files that have been read.
#[derive(Default)]
pub struct Sources(HashMap<String, Option<Source>>);

impl Sources {
    pub fn read(&mut self, file: &str) {
        let read = || {
            std::fs::metadata(file).ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
            Some(Source::parse(file, &String::from_utf8_lossy(&std::fs::read(file).ok()?)))
        };
        self.0.entry(file.into()).or_insert_with(read);
    }

    pub fn get(&self, file: &str) -> Option<&Source> {
        self.0.get(file)?.as_ref()
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &Source)> {
        self.0.iter().filter_map(|(file, source)| Some((&**file, source.as_ref()?)))
    }
}

pub fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The identifiers and numbers in some code.
pub fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

pub fn is_fortran(file: &str) -> bool {
    file.rsplit_once('.').is_some_and(|(_, extension)| extension.starts_with(['f', 'F']))
}

/// What stands in the brackets after `name`, without spaces.
pub fn arguments(text: &str, name: &str) -> Option<Vec<String>> {
    let is_apart = |at: usize| !text[..at].ends_with(|it: char| it.is_alphanumeric() || it == '_');
    let mut after =
        text.match_indices(name).filter(|&(at, _)| is_apart(at)).map(|(at, _)| text[at + name.len()..].trim_start());
    let list = after.find(|after| after.starts_with('('))?;
    let mut depth = 0;
    let is_separator = |letter: char| {
        depth += i32::from("([".contains(letter)) - i32::from(")]".contains(letter));
        letter == ',' && depth == 0
    };
    Some(list.get(1..bracketed(list) - 1)?.split(is_separator).map(|it| it.split_whitespace().collect()).collect())
}

pub fn is_fixed_form(extension: &str) -> bool {
    ["f", "for", "ftn", "f77"].iter().any(|known| known.eq_ignore_ascii_case(extension))
}

/// The length of the brackets that `text` starts with.
pub fn bracketed(text: &str) -> usize {
    let mut depth = 0;
    let mut closes = |letter: char| {
        depth += i32::from("([{".contains(letter)) - i32::from(")]}".contains(letter));
        depth <= 0
    };
    text.char_indices().find(|&(_, letter)| closes(letter)).map_or(text.len(), |(at, letter)| at + letter.len_utf8())
}

/// Whether a directive, given from after `omp`, has no statement of its own.
fn stands_alone(directive: &str) -> bool {
    let mut words = words(directive);
    match words.next().unwrap_or("") {
        "target" => ["update", "enter", "exit"].contains(&words.next().unwrap_or("")),
        first => !["parallel", "for", "simd", "teams", "distribute", "loop", "taskloop", "task", "single", "master"]
            .contains(&first),
    }
}

#[cfg(test)]
fn outline(file: &str, text: &str, line: u32) -> String {
    let source = Source::parse(file, text);
    Vec::from_iter(source.around(line).map(|it| format!("{:?} {:?}", it.kind, it.lines))).join(", ")
}

#[test]
fn any_text_has_an_outline() {
    let text = "do {\n#pragma omp target\n if (é] 'x /* \"\n end do & \n!$omp end target\n 10 continue\n}}) else for";
    for (start, _) in text.char_indices() {
        for file in ["a.c", "a.f90", "a.f"] {
            assert!(Source::parse(file, &text[start..]).statements.iter().all(|it| it.first() <= it.last()));
            assert!(Source::parse(file, &text[..start]).statements.iter().all(|it| it.first() <= it.last()));
        }
    }
    assert!(!Source::parse("a.c", &"{".repeat(100_000)).statements.is_empty());
}
