//! The outline of Fortran, in free or fixed form.

use std::ops::RangeInclusive;

use super::{Kind, Statement, bracketed, openacc, words};

/// What lies deeper is taken as plain text.
const DEEPEST: usize = 100;
const TYPES: [&str; 8] = ["integer", "real", "double", "complex", "logical", "character", "type", "class"];
const PREFIXES: [&str; 5] = ["recursive", "pure", "impure", "elemental", "module"];
const CONSTRUCTS: [&str; 5] = ["do", "if", "select", "where", "forall"];
const DECLARATIONS: [&str; 6] = ["dimension", "common", "save", "implicit", "parameter", "equivalence"];

/// A statement with its continuations.
struct Line {
    lines: RangeInclusive<u32>,
    is_directive: bool,
    is_openacc: bool,
    text: String,
}

fn lines(text: &str, fixed: bool) -> Vec<Line> {
    let (mut found, mut continued) = (Vec::<Line>::new(), false);
    for (line, number) in text.to_lowercase().lines().zip(1..) {
        let line = match line.strip_prefix(['c', '*']).filter(|_| fixed) {
            Some(comment) => format!("!{comment}"),
            None => line.into(),
        };
        let is_openacc = line.trim_start().starts_with("!$acc");
        let directive = line.trim_start().strip_prefix(if is_openacc { "!$acc" } else { "!$omp" });
        let mut code = code_of(directive.unwrap_or(&line));
        if code.trim().is_empty() || code.starts_with('#') {
            continue;
        }
        let mark = if directive.is_some() { 0 } else { 5 };
        let is_mark = |it: char| !" 0".contains(it) && (mark == 0 || code.starts_with("     "));
        if fixed && code.chars().nth(mark).is_some_and(is_mark) {
            (code, continued) = (code.chars().skip(mark + 1).collect(), true);
        }
        let goes_on = code.trim_end().ends_with('&');
        let code = code.trim().trim_matches('&');
        match found.last_mut().filter(|_| continued) {
            Some(last) => (last.lines, last.text) = (*last.lines.start()..=number, format!("{} {code}", last.text)),
            None => found.push(Line {
                lines: number..=number,
                is_directive: directive.is_some(),
                is_openacc,
                text: code.into(),
            }),
        }
        continued = goes_on;
    }
    found
}

/// Without the comment and the contents of strings.
fn code_of(line: &str) -> String {
    let (mut code, mut quote) = (String::new(), None);
    for letter in line.chars() {
        match (quote, letter) {
            (None, '!') => break,
            (None, '"' | '\'') => quote = Some(letter),
            (None, _) => code.push(letter),
            (Some(open), _) if open == letter => (quote, code) = (None, code + "''"),
            (Some(_), _) => {}
        }
    }
    code + if quote.is_some() { "&" } else { "" }
}

/// What ends an open statement.
#[derive(PartialEq)]
enum End {
    /// `end` and this word.
    Word(&'static str),
    Label(String),
    /// `!$omp end target`, with or without `data`.
    Target,
    /// The end of its loop.
    Child,
}

#[derive(Default)]
struct Outline {
    done: Vec<Statement>,
    open: Vec<(Statement, End)>,
    in_interface: bool,
    /// Of the statement that is being read.
    labels: Vec<String>,
}

pub fn parse(text: &str, fixed: bool) -> Vec<Statement> {
    let mut outline = Outline::default();
    for Line { lines, is_directive, is_openacc, text } in lines(text, fixed) {
        match is_directive {
            true if is_openacc => outline.directive(lines, &openacc::as_openmp(&text)),
            true => outline.directive(lines, text.trim()),
            false => text.split(';').for_each(|text| outline.statement(lines.clone(), text.trim())),
        }
    }
    outline.close_to(0, 0);
    outline.done
}

impl Outline {
    fn add(&mut self, statement: Statement) {
        let (last, is_loop) = (statement.last(), statement.kind == Kind::Loop);
        let Some((parent, end)) = self.open.last_mut() else { return self.done.push(statement) };
        parent.lines = parent.first()..=last.max(parent.last());
        parent.children.push(statement);
        if is_loop && *end == End::Child {
            self.close_to(self.open.len() - 1, last);
        }
    }

    fn begin(&mut self, kind: Kind, lines: RangeInclusive<u32>, text: &str, end: End) {
        if self.open.len() < DEEPEST {
            let statement = self.labelled(kind, lines, text);
            self.open.push((statement, end));
        }
    }

    fn labelled(&mut self, kind: Kind, lines: RangeInclusive<u32>, text: &str) -> Statement {
        let mut statement = Statement { labels: std::mem::take(&mut self.labels), ..Statement::new(kind, lines, text) };
        let has_number = statement.labels.iter().any(|it| it.starts_with(|it: char| it.is_ascii_digit()));
        (statement.layout.is_labelled, statement.layout.opens_line) = (has_number, !has_number);
        statement
    }

    fn plain(&mut self, lines: RangeInclusive<u32>, text: &str) {
        let statement = self.labelled(Kind::Plain, lines, text);
        self.add(statement);
    }

    fn close_to(&mut self, depth: usize, line: u32) {
        while self.open.len() > depth
            && let Some((mut statement, _)) = self.open.pop()
        {
            statement.lines = statement.first()..=line.max(statement.last());
            self.add(statement);
        }
    }

    fn close(&mut self, end: &End, line: u32) -> bool {
        self.open.iter().rposition(|(_, other)| other == end).map(|depth| self.close_to(depth, line)).is_some()
    }

    fn directive(&mut self, lines: RangeInclusive<u32>, text: &str) {
        let name = Vec::from_iter(words(text.split('(').next().unwrap_or(text)));
        let has_loop = name.iter().any(|word| ["do", "distribute", "loop", "simd", "taskloop"].contains(word));
        match name[..] {
            ["end", "target", ..] if !has_loop => _ = self.close(&End::Target, *lines.end()),
            // It belongs to the directive before it, so that nothing is put in between.
            ["end", ..] if has_loop => {
                let siblings = self.open.last_mut().map_or(&mut self.done, |(parent, _)| &mut parent.children);
                siblings.last_mut().into_iter().for_each(|last| last.lines = last.first()..=*lines.end());
            }
            _ if has_loop && name[0] != "declare" => self.begin(Kind::Directive, lines, text, End::Child),
            ["target", ..] if !super::stands_alone(text) => self.begin(Kind::Directive, lines, text, End::Target),
            _ => self.add(Statement::new(Kind::Directive, lines, text)),
        }
    }

    fn statement(&mut self, lines: RangeInclusive<u32>, text: &str) {
        let (label, text) = text.split_at(text.len() - text.trim_start_matches(|it: char| it.is_ascii_digit()).len());
        let is_name = |name: &str| words(name).eq([name.trim()]);
        let named = text.split_once(':').filter(|(name, rest)| is_name(name) && !rest.starts_with(':'));
        let (text, last) = (named.map_or(text, |(_, rest)| rest).trim(), *lines.end());
        let all = Vec::from_iter(words(text));
        let Some(&first) = all.first() else { return };
        let labels = [label, named.map_or("", |(name, _)| name.trim())];
        self.labels = labels.into_iter().filter(|it| !it.is_empty()).map(String::from).collect();
        let starts_arm = ["else", "elseif", "case"].contains(&first)
            || matches!(all[..], ["type" | "class", "is", ..] | ["class", "default", ..]);
        let after = text.get(first.len()..).unwrap_or("").trim_start();
        let after_brackets = if after.starts_with('(') { after[bracketed(after)..].trim_start() } else { after };
        let ended =
            first.strip_prefix("end").map(|it| if it.is_empty() { all.get(1).copied().unwrap_or("") } else { it });
        match (first, ended) {
            _ if after_brackets.starts_with(['=', '%']) => self.plain(lines, text),
            (_, Some("interface")) => self.in_interface = false,
            ("interface" | "abstract", _) => self.in_interface = true,
            _ if self.in_interface => {}
            (_, Some("module")) => {
                self.close_to(0, last);
                self.plain(lines, "end module");
            }
            (_, Some("" | "subroutine" | "function" | "program")) | ("contains", _) => self.close_to(0, last),
            (_, Some(word)) if let Some(word) = CONSTRUCTS.into_iter().find(|known| *known == word) => {
                self.close(&End::Word(word), last);
            }
            _ if starts_arm && self.open.last().is_some_and(|(it, _)| it.kind == Kind::Block) => self.arm(lines, text),
            ("where", _) if after_brackets.is_empty() => self.begin(Kind::Branch, lines, text, End::Word("where")),
            ("forall", _) if after_brackets.is_empty() => self.begin(Kind::Branch, lines, text, End::Word("forall")),
            ("do", _) => {
                let label = all.get(1).filter(|it| it.bytes().all(|digit| digit.is_ascii_digit()));
                self.begin(Kind::Loop, lines, text, label.map_or(End::Word("do"), |it| End::Label(it.to_string())));
            }
            ("if", _) if after_brackets == "then" => self.branch(lines, text, "if"),
            ("select" | "selectcase", _) => self.branch(lines, text, "select"),
            ("if", _) => {
                let children = vec![Statement::new(Kind::Plain, lines.clone(), after_brackets)];
                let head = &text[..text.len() - after_brackets.len()];
                let branch = self.labelled(Kind::Branch, lines, head);
                self.add(Statement { children, ..branch });
            }
            _ if let Some(header) = procedure_header(text, &all) => {
                self.close_to(0, 0);
                self.begin(Kind::Procedure, lines, header, End::Word(""));
            }
            _ if TYPES.contains(&first) || DECLARATIONS.contains(&first) => {}
            _ => self.plain(lines, text),
        }
        self.labels.clear();
        while !label.is_empty() && self.close(&End::Label(label.into()), last) {}
    }

    /// The conditions of all arms are the branch's text, since nothing can be put between them.
    fn arm(&mut self, lines: RangeInclusive<u32>, text: &str) {
        self.close_to(self.open.len() - 1, *lines.start());
        self.open.last_mut().into_iter().for_each(|(branch, _)| branch.text.extend([" ", text]));
        self.begin(Kind::Block, lines, "", End::Word(""));
    }

    fn branch(&mut self, lines: RangeInclusive<u32>, text: &str, word: &'static str) {
        self.begin(Kind::Branch, lines.clone(), text, End::Word(word));
        self.begin(Kind::Block, lines, "", End::Word(""));
    }
}

/// From the keyword on.
fn procedure_header<'a>(text: &'a str, words: &[&str]) -> Option<&'a str> {
    let keyword = words.iter().position(|word| ["subroutine", "function", "program"].contains(word))?;
    let has_prefix = TYPES.contains(&words[0]) || PREFIXES.contains(&words[0]);
    (keyword == 0 || has_prefix && !text.contains("::")).then(|| text.find(words[keyword]).map(|at| &text[at..]))?
}

#[test]
fn loops_and_regions_have_their_ends() {
    let free = "program p
  real :: do(3) ! do
  time: DO WHILE (t < 1)
    do(1) = 2; print *, 'end do'
    !$omp target teams distribute &
    !$omp& map(a)
    do i = 1, n
      if (a(i) > 0) then
        a(i) = 0
      endif
    enddo
    !$omp end target teams distribute
    if (t > 0) call show(a, &
      b)
  end do time
contains
  pure real(8) function f(x)
  end function
end";
    let outline = |line| super::outline("a.F90", free, line);
    assert_eq!(outline(6), "Procedure 1..=16, Loop 3..=15, Directive 5..=12");
    assert_eq!(outline(14), "Procedure 1..=16, Loop 3..=15, Branch 13..=14, Plain 13..=14");
    assert_eq!(outline(17), "Procedure 17..=18");
    let fixed = "      do 10 k = 1, 9\nc$omp target\nc$omp+ map(a)\n      a(1) = 1\n     +  + 2\nc$omp end target\n   10 continue\n";
    assert_eq!(super::outline("a.f", fixed, 5), "Loop 1..=7, Directive 2..=6, Plain 4..=5");
}
