//! What only the source's text can tell.
//!
//! A scalar that a region takes by value leaves no trace when it is changed: the optimiser deletes the assignment. So
//! the region's statements are searched for one, with a lexer that knows C, C++ and free-form Fortran just well enough.

use std::ops::Range;

use ferry_check_wire::{Kind, Position, Region};

use crate::findings::{Finding, Label};

const ASSIGNMENTS: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "|=", "&=", "^=", "++", "--"];
const OTHER_PAIRS: [&str; 8] = ["==", "!=", "<=", ">=", "->", "::", "=>", "&&"];
/// How many lines a function that only allocates may have behind the allocation.
const RETURN_REACH: usize = 12;
const SCALAR_TYPES: [&str; 5] = ["real", "integer", "logical", "complex", "double"];

#[derive(Debug)]
struct Token {
    text: String,
    line: u32,
    /// Lines that are continued have one number here.
    statement: u32,
    is_in_directive: bool,
}

struct Source {
    tokens: Vec<Token>,
    is_fortran: bool,
}

/// Whether the read on `line` is there to wait until its value changes.
pub fn is_polling(source: &str, line: u32) -> bool {
    let lines: Vec<_> = source.lines().skip((line as usize).saturating_sub(2)).take(3).map(str::to_lowercase).collect();
    let has =
        |line: &String, words: &[&str]| line.split(|it: char| !it.is_alphanumeric()).any(|word| words.contains(&word));
    let [before, own, after] = &lines[..] else { return false };
    has(before, &["atomic"])
        || has(own, &["while", "break", "atomic"])
        || has(own, &["if"]) && (has(after, &["break"]) || own.trim_end().ends_with("exit"))
}

/// Whether the allocation on `line` is made for the function's caller: its block is returned, or goes through a pointer.
pub fn passes_block_on(source: &str, line: u32) -> bool {
    let mut lines = source.lines().skip((line as usize).saturating_sub(1)).map(str::trim_start);
    let own = lines.next().unwrap_or_default();
    let variable =
        own.split_once('=').and_then(|(left, _)| left.trim_end().rsplit(|letter| !is_in_name(letter)).next());
    let is_returned = |name| lines.take(RETURN_REACH).any(|line| line.starts_with(&format!("return {name};")));
    own.starts_with('*') || own.starts_with("return") || variable.is_some_and(is_returned)
}

/// The scalars to which the region only gives a result, and which the host then reads.
pub fn lost_scalars(text: &str, region: &Region) -> Vec<Finding> {
    let source = Source::new(text, region.scalars.is_none());
    let Some((directive, body)) = source.construct_at(region.at.line) else { return Vec::new() };
    let is_listed =
        |name: &str| source.tokens[directive.clone()].iter().any(|it| [name, "defaultmap"].contains(&&*it.text));
    let mut findings = Vec::<Finding>::new();
    for write in body.clone().filter(|&index| source.is_assigned(index)) {
        let name = &source.tokens[write].text;
        let is_by_value =
            region.scalars.as_ref().map_or_else(|| source.is_scalar(name, directive.start), |it| it.contains(name));
        let is_new = findings.iter().all(|finding| finding.variable.as_ref() != Some(name));
        if !is_by_value || !is_new || is_listed(name) || !source.is_result(name, body.clone()) {
            continue;
        }
        let Some(read) = source.later_read(name, directive.start..body.end) else { continue };
        let label = |line, text: String| Label { at: Some(Position { line, column: 0, ..region.at.clone() }), text };
        let labels = vec![
            label(source.tokens[read].line, "reads the value from before the region".into()),
            label(source.tokens[write].line, "the region changes its own copy here".into()),
            label(region.at.line, format!("no clause names `{name}` here")),
        ];
        let summary =
            format!("the region's result in `{name}` is lost, since a scalar is firstprivate unless it is mapped");
        let help = format!("add `map(tofrom: {name})` to the construct");
        findings.push(Finding {
            occasions: [(0, 0)].into(),
            ..Finding::new(Kind::LostResult, Some(name.clone()), summary, labels, help)
        });
    }
    findings
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

impl Source {
    fn new(text: &str, is_fortran: bool) -> Self {
        let (mut tokens, mut in_comment, mut continued) = (Vec::new(), false, None);
        for (whole, line) in text.lines().zip(1..) {
            let whole = if is_fortran { whole.trim().to_lowercase() } else { whole.trim().into() };
            let sentinel = whole.strip_prefix(if is_fortran { "!$omp" } else { "#" }).filter(|_| !in_comment);
            let (statement, is_in_directive) = continued.take().unwrap_or((line, sentinel.is_some()));
            let mut rest = sentinel.unwrap_or(&whole).trim_start();
            while let Some(first) = rest.chars().next() {
                let mut len = first.len_utf8();
                match first {
                    _ if in_comment || !is_fortran && rest.starts_with("/*") => {
                        let end = rest.find("*/");
                        (in_comment, len) = (end.is_none(), end.map_or(rest.len(), |end| end + 2));
                    }
                    _ if rest.starts_with(if is_fortran { "!" } else { "//" }) => break,
                    '"' | '\'' => len = rest[1..].find(first).map_or(rest.len(), |end| end + 2),
                    '&' | '\\' if is_fortran == (first == '&') => {
                        let after = rest[1..].trim_start();
                        continued =
                            (after.is_empty() || after.starts_with('!')).then_some((statement, is_in_directive));
                    }
                    _ => {
                        if is_in_name(first) {
                            len = rest.find(|letter| !is_in_name(letter)).unwrap_or(rest.len());
                        } else if ASSIGNMENTS[1..].iter().chain(&OTHER_PAIRS).any(|pair| rest.starts_with(pair)) {
                            len = 2;
                        }
                        tokens.push(Token { text: rest[..len].into(), line, statement, is_in_directive });
                    }
                }
                rest = rest[len..].trim_start();
            }
        }
        Self { tokens, is_fortran }
    }

    fn text(&self, index: usize) -> &str {
        self.tokens.get(index).map_or("", |token| &token.text)
    }

    /// The tokens of the line that holds one, with its continuations.
    fn line_of(&self, index: usize) -> Range<usize> {
        let statement = self.tokens[index].statement;
        let bound = |is_before: &dyn Fn(u32) -> bool| self.tokens.partition_point(|token| is_before(token.statement));
        bound(&|other| other < statement)..bound(&|other| other <= statement)
    }

    fn words(&self, range: Range<usize>) -> Vec<&str> {
        range.map(|index| self.text(index)).collect()
    }

    /// The directive, and the statements that it applies to.
    fn construct_at(&self, line: u32) -> Option<(Range<usize>, Range<usize>)> {
        let first = self.tokens.iter().position(|token| token.line == line && token.is_in_directive)?;
        let directive = Some(self.line_of(first)).filter(|it| self.words(it.clone()).contains(&"target"))?;
        let end =
            if self.is_fortran { self.end_of_fortran(directive.clone()) } else { self.end_of_statement(directive.end) };
        Some((directive.clone(), directive.end..end?))
    }

    fn end_of_fortran(&self, directive: Range<usize>) -> Option<usize> {
        let is_loop =
            self.words(directive.clone()).iter().any(|word| ["do", "loop", "distribute", "simd"].contains(word));
        let (mut next, mut depth) = (directive.end, 0);
        loop {
            let is_directive = self.tokens.get(next)?.is_in_directive;
            let line = self.line_of(next);
            next = line.end;
            match self.words(line)[..] {
                ["end", "target", ..] if is_directive => return Some(next),
                _ if is_directive || !is_loop => {}
                ["do", ..] | [_, ":", "do", ..] => depth += 1,
                ["end", "do", ..] | ["enddo", ..] if depth == 1 => return Some(next),
                ["end", "do", ..] | ["enddo", ..] => depth -= 1,
                _ => {}
            }
        }
    }

    /// Behind the first `last` that is in no brackets.
    fn behind(&self, first: usize, last: &str) -> Option<usize> {
        let mut depth = 0;
        let is_last = |token: &Token| {
            let is_one_of = |brackets: [&str; 2]| i32::from(!token.is_in_directive && brackets.contains(&&*token.text));
            depth += is_one_of(["(", "{"]) - is_one_of([")", "}"]);
            depth == 0 && !token.is_in_directive && token.text == last
        };
        Some(first + self.tokens.get(first..)?.iter().position(is_last)? + 1)
    }

    fn end_of_statement(&self, first: usize) -> Option<usize> {
        match self.text(first) {
            _ if self.tokens.get(first)?.is_in_directive => self.end_of_statement(self.line_of(first).end),
            "{" => self.behind(first, "}"),
            word @ ("for" | "while" | "if") => {
                let end = self.end_of_statement(self.behind(first, ")")?)?;
                if word == "if" && self.text(end) == "else" { self.end_of_statement(end + 1) } else { Some(end) }
            }
            _ => self.behind(first, ";"),
        }
    }

    /// Whether the token is a whole variable that gets a value, other than in a declaration or as a loop's counter.
    fn is_assigned(&self, index: usize) -> bool {
        let (before, token) = (self.text(index.wrapping_sub(1)), &self.tokens[index]);
        let starts_statement = index == self.line_of(index).start || [";", "{", "}", ")", "else"].contains(&before);
        let assigns =
            if self.is_fortran { self.text(index + 1) == "=" } else { ASSIGNMENTS.contains(&self.text(index + 1)) };
        let is_counter = self.text(index + 2) == ")" && before == ";";
        !token.is_in_directive && token.text.starts_with(is_in_name) && starts_statement && assigns && !is_counter
    }

    fn mentions(&self, name: &str, range: Range<usize>) -> impl Iterator<Item = usize> {
        range.filter(move |&index| {
            self.text(index) == name && ![".", "->", "%"].contains(&self.text(index.wrapping_sub(1)))
        })
    }

    /// A result is reduced, or is named only where it is assigned. Any other scalar is the region's temporary.
    fn is_result(&self, name: &str, body: Range<usize>) -> bool {
        let clause = |index: usize| {
            (self.line_of(index).start..index).rfind(|&it| self.text(it + 1) == "(").map(|it| self.text(it))
        };
        let is_reduced = |index: usize| self.tokens[index].is_in_directive && clause(index) == Some("reduction");
        let is_updated = |index: usize| self.mentions(name, self.line_of(index)).any(|it| self.is_assigned(it));
        self.mentions(name, body.clone()).any(is_reduced) || self.mentions(name, body).all(is_updated)
    }

    /// The first use after the construct, if it reads. Without one, the condition of a loop around the construct does.
    fn later_read(&self, name: &str, construct: Range<usize>) -> Option<usize> {
        let function = self.function_around(construct.clone());
        let Some(next) = self.mentions(name, construct.end..function.end).next() else {
            let is_condition = |&index: &usize| self.words(self.line_of(index)).contains(&"while");
            return self.mentions(name, function.start..construct.start).filter(is_condition).last();
        };
        let (line, before) = (self.line_of(next), self.text(next - 1));
        let is_overwritten = self.text(next + 1) == "=" && self.mentions(name, next + 1..line.end).next().is_none();
        let is_counter = self.text(next + 1) == "=" && ["do", "("].contains(&before);
        let may_be_written = before == "&" || self.is_fortran && ["call", "read"].contains(&self.text(line.start));
        (!is_overwritten && !is_counter && !may_be_written && !self.tokens[next].is_in_directive).then_some(next)
    }

    fn function_around(&self, construct: Range<usize>) -> Range<usize> {
        let is_boundary = |&index: &usize| match self.words(self.line_of(index))[..] {
            ["contains"] | ["end"] | ["end", "program" | "subroutine" | "function", ..] => self.is_fortran,
            _ => false,
        };
        if self.is_fortran {
            let start = (0..construct.start).rfind(is_boundary).unwrap_or(0);
            return start..(construct.end..self.tokens.len()).find(is_boundary).unwrap_or(self.tokens.len());
        }
        // The outermost braces around it that follow a list of parameters.
        let opens_body =
            |&index: &usize| self.text(index) == "{" && [")", "const"].contains(&self.text(index.wrapping_sub(1)));
        let mut bodies = (0..construct.start).filter(opens_body).filter_map(|open| Some(open..self.behind(open, "}")?));
        bodies.find(|body| body.end >= construct.end).unwrap_or(construct)
    }

    /// Whether the nearest declaration of a Fortran variable before `end` makes it a plain scalar.
    fn is_scalar(&self, name: &str, end: usize) -> bool {
        let is_declaration = |&index: &usize| SCALAR_TYPES.contains(&self.text(self.line_of(index).start));
        let is_global =
            |index: usize| self.tokens[index].is_in_directive && self.text(self.line_of(index).start) == "declare";
        let declaration = self.mentions(name, 0..end).filter(is_declaration).last();
        !self.mentions(name, 0..end).any(is_global)
            && declaration.is_some_and(|index| {
                let attributes = self.words(self.line_of(index));
                self.text(index + 1) != "("
                    && !["dimension", "allocatable", "pointer"].iter().any(|it| attributes.contains(it))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The directive is on the third line.
    fn lost(source: &str, scalars: Option<&[&str]>) -> Vec<String> {
        let at = Position { file: String::new(), line: 3, column: 1 };
        let scalars = scalars.map(|names| names.iter().map(|&name| name.into()).collect());
        lost_scalars(source, &Region { at, scalars }).into_iter().filter_map(|finding| finding.variable).collect()
    }

    #[test]
    fn a_result_is_told_from_a_temporary_in_c() {
        let lost = |clauses: &str, body: &str, after: &str| {
            let source = format!(
                "int f(void) {{\nint i, s, t;\n#pragma omp target \\\n {clauses}\n{body}\n{after}\n}}\nint g = s;"
            );
            lost(&source, Some(&["i", "s", "t"]))
        };
        let sum = "for (i = 0; i < n; i++) {\n t = a[i]; /* s\n */ s += t;\n}";
        assert_eq!(lost("", sum, "return s + t + i;"), ["s"]);
        assert_eq!(
            lost("", "#pragma omp parallel for reduction(+ : s)\nfor (;;)\n s += 1,\n a[0] = s;", "use(s);"),
            ["s"]
        );
        for (clauses, after) in
            [("firstprivate(s)", "return s;"), ("", "s = 0;\nreturn s;"), ("", "get(&s);"), ("", "// s")]
        {
            assert!(lost(clauses, sum, after).is_empty(), "{clauses} {after}");
        }
    }

    #[test]
    fn only_scalars_are_lost_in_fortran() {
        let source = "real :: Top, all(9)\nreal, allocatable :: more(:)\n!$omp target teams distribute &\n!$omp& map(x)\n\
                      do i = 1, 9\n if (x(i) > top) top = x(i)\n all = 0\n more = 0\nend do\nprint *, top, all, more\nend";
        assert_eq!(lost(source, None), ["top"]);
    }

    #[test]
    fn a_wait_is_told_from_a_read() {
        let source = "{\nwhile (!*done) {}\n#pragma omp atomic read\nseen = *done;\nsum += r[5];\n}";
        assert_eq!([2, 4, 5].map(|line| is_polling(source, line)), [true, true, false]);
    }
}
