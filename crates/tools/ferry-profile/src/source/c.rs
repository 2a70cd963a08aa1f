//! The outline of C and C++.

use super::{Kind, Statement, bracketed, openacc, stands_alone, words};

/// What lies deeper is taken as plain text.
const DEEPEST: usize = 100;

pub fn parse(text: &str) -> Vec<Statement> {
    let code = without_comments_and_strings(text);
    let (mut parser, mut statements) = (Parser { rest: &code, line: 1 }, Vec::new());
    while !parser.rest.is_empty() {
        statements.extend(parser.list(0));
        parser.take(parser.rest.len().min(1));
    }
    statements.into_iter().flat_map(lift_procedures).collect()
}

/// Takes functions out of their namespaces and classes.
fn lift_procedures(mut statement: Statement) -> Vec<Statement> {
    match statement.kind {
        Kind::Plain if !statement.children.is_empty() && statement.text.contains('(') => {
            statement.kind = Kind::Procedure;
            vec![statement]
        }
        _ if statement.children.is_empty() => vec![statement],
        _ => statement.children.into_iter().flat_map(lift_procedures).collect(),
    }
}

/// Lines stay where they are.
fn without_comments_and_strings(text: &str) -> String {
    let (mut code, mut rest) = (String::new(), text);
    while let Some(letter) = rest.chars().next() {
        let until = |end: &str| rest[2..].find(end).map_or(rest.len(), |at| at + 2);
        let is_digit_separator = letter == '\'' && code.ends_with(|it: char| it.is_ascii_digit());
        let skipped = match letter {
            '/' if rest.starts_with("//") => until("\n"),
            '/' if rest.starts_with("/*") => (until("*/") + 2).min(rest.len()),
            '"' | '\'' if !is_digit_separator => {
                let mut escaped = true;
                let ends = |it: char| {
                    let was_escaped = escaped;
                    escaped = !was_escaped && it == '\\';
                    !was_escaped && (it == letter || it == '\n')
                };
                code.push_str("\"\"");
                rest.find(ends).map_or(rest.len(), |at| at + 1)
            }
            _ => {
                code.push(letter);
                rest = &rest[letter.len_utf8()..];
                continue;
            }
        };
        code.push(' ');
        code.extend(rest[..skipped].matches('\n'));
        rest = &rest[skipped..];
    }
    code
}

struct Parser<'a> {
    rest: &'a str,
    line: u32,
}

impl<'a> Parser<'a> {
    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        (self.rest, self.line) = (rest, self.line + taken.matches('\n').count() as u32);
        taken
    }

    fn skip_space(&mut self) {
        self.take(self.rest.len() - self.rest.trim_start().len());
    }

    fn word(&self) -> &'a str {
        &self.rest[..self.rest.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(self.rest.len())]
    }

    /// Up to a closing brace, which stays.
    fn list(&mut self, depth: usize) -> Vec<Statement> {
        std::iter::from_fn(|| self.statement(depth)).collect()
    }

    fn statement(&mut self, depth: usize) -> Option<Statement> {
        let (mut directive, mut labels, mut label_line) = (self.directive(), Vec::new(), 0);
        while directive.is_none()
            && let Some(label) = self.label()
        {
            labels.push(label.into());
            (label_line, directive) = (self.line, self.directive());
        }
        if directive.is_none() && (self.rest.is_empty() || self.rest.starts_with('}')) {
            return None;
        }
        let (first, word) = (directive.as_ref().map_or(self.line, |it| it.0), self.word());
        let (mut kind, mut text, mut children) = (Kind::Plain, String::new(), Vec::new());
        let mut end = None;
        if let Some((_, directive)) = directive {
            end = Some(self.line);
            children
                .extend((depth < DEEPEST && !stands_alone(&directive)).then(|| self.statement(depth + 1)).flatten());
            (kind, text) = (Kind::Directive, directive);
        } else if depth >= DEEPEST {
            text = self.take(bracketed(self.rest)).into();
        } else if self.rest.starts_with('{') {
            self.take(1);
            (kind, children) = (Kind::Block, self.list(depth + 1));
            self.take(self.rest.len().min(1));
        } else if ["for", "while", "if", "switch"].contains(&word) {
            let open = self.rest.find('(').unwrap_or(0);
            text = self.take(open + bracketed(&self.rest[open..])).into();
            kind = if ["for", "while"].contains(&word) { Kind::Loop } else { Kind::Branch };
            end = Some(self.line);
            children.extend(self.statement(depth + 1));
            self.skip_space();
            if word == "if" && self.word() == "else" {
                self.take(4);
                children.extend(self.statement(depth + 1));
            }
        } else if word == "do" {
            self.take(2);
            children.extend(self.statement(depth + 1));
            (kind, text) = (Kind::Loop, self.plain().into());
        } else {
            text = self.plain().into();
            if !text.ends_with(';') && self.rest.starts_with('{') {
                children.extend(self.statement(depth + 1));
            }
        }
        let last = end.map_or(self.line, |end| children.last().map_or(end, Statement::last));
        let mut statement = Statement { children, labels, ..Statement::new(kind, first..=last, &text) };
        (statement.layout.is_labelled, statement.layout.opens_line) = (label_line != 0, label_line != first);
        Some(statement)
    }

    /// Takes `name:` or `case value:`, and returns its first word.
    fn label(&mut self) -> Option<&'a str> {
        let (word, rest) = (self.word(), self.rest);
        let is_single = |&at: &usize| !rest[..at].ends_with(':') && !rest[at + 1..].starts_with(':');
        let colon = match word {
            "" => return None,
            "case" => rest.match_indices(':').map(|(at, _)| at).find(is_single)?,
            _ => Some(rest.len() - rest[word.len()..].trim_start().strip_prefix(':')?.len() - 1).filter(is_single)?,
        };
        self.take(colon + 1);
        Some(word)
    }

    /// Skips the preprocessor's lines, up to the end of a directive. Returns its line and its text.
    fn directive(&mut self) -> Option<(u32, String)> {
        loop {
            self.skip_space();
            self.rest.strip_prefix('#')?;
            let mut ends = self.rest.match_indices('\n').map(|(at, _)| at);
            let end = ends.find(|&at| !self.rest[..at].trim_end_matches([' ', '\r']).ends_with('\\'));
            let (first, text) = (self.line, self.take(end.unwrap_or(self.rest.len())));
            if let ["pragma", model @ ("omp" | "acc")] = Vec::from_iter(words(text).take(2))[..] {
                let text = text.split_once(model)?.1.replace(['\\', '\n'], " ");
                return Some((first, if model == "acc" { openacc::as_openmp(&text) } else { text.trim().into() }));
            }
        }
    }

    /// Up to and with a semicolon, or up to a brace or a line of the preprocessor's.
    fn plain(&mut self) -> &'a str {
        let mut depth = 0;
        let end = self.rest.find(|letter: char| {
            depth += i32::from(letter == '(') - i32::from(letter == ')');
            depth <= 0 && ";{}#".contains(letter)
        });
        self.take(end.map_or(self.rest.len(), |at| at + usize::from(self.rest[at..].starts_with(';'))))
    }
}

#[test]
fn loops_end_where_their_statements_do() {
    let text = "namespace n { void f(int *a) { // for (
  const char *s = \"}\\\"{\"; /* {
  */ for (int i = 0; i < 1'000; i++)
#pragma omp target \\
    map(a[0:n])
    if (a[i]) a[i] = '}';
    else { a[i]--; }

  do {
#pragma omp target update to(a[0:n])
    g(a);
  } while (*a);
} }";
    let outline = |line| super::outline("a.cpp", text, line);
    assert_eq!(outline(5), "Procedure 1..=13, Block 1..=13, Loop 3..=7, Directive 4..=7");
    assert_eq!(outline(11), "Procedure 1..=13, Block 1..=13, Loop 9..=12, Block 9..=12, Plain 11..=11");
}

#[test]
fn a_label_is_no_part_of_its_statement() {
    let text = "f() { switch (k) {\ncase A::b: default:\n for (;;)\n#pragma acc kernels\n std::g();\n} }";
    let outline = super::outline("a.cpp", text, 5);
    assert!(outline.ends_with("Block 1..=6, Loop 3..=5, Directive 4..=5, Plain 5..=5"), "{outline}");
}
