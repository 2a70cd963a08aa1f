//! Findings as a compiler would print them.

use std::collections::BTreeMap;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use ferry_check_wire::Position;

use crate::findings::{Finding, Findings};

/// Long lines are cut around their label only beyond this.
const WIDTH: usize = 200;

impl Findings {
    pub fn render(&self, coloured: bool) -> String {
        let renderer = if coloured { Renderer::styled() } else { Renderer::plain() }.term_width(WIDTH);
        let shown = || self.list.iter().filter(|finding| !finding.is_suppressed);
        let mut text: String = shown().map(|finding| render(&renderer, finding) + "\n\n").collect();
        text.extend(self.limits.iter().map(|limit| format!("ferry check: note: {limit}\n")));
        let errors = shown().filter(|finding| finding.kind.is_error()).count();
        let counts = [
            (errors, "error"),
            (shown().count() - errors, "warning"),
            (self.list.len() - shown().count(), "suppressed finding"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count != 0);
        let counts: Vec<_> =
            counts.map(|(count, noun)| format!("{count} {noun}{}", if *count == 1 { "" } else { "s" })).collect();
        text + &format!("ferry check: {}\n", if counts.is_empty() { "no findings".into() } else { counts.join(", ") })
    }
}

fn render(renderer: &Renderer, finding: &Finding) -> String {
    let level = if finding.kind.is_error() { Level::ERROR } else { Level::WARNING };
    let files = finding.labels.iter().filter_map(|label| Some(&label.at.as_ref()?.file));
    let texts: BTreeMap<_, _> = files.map(|file| (file, std::fs::read(file).unwrap_or_default())).collect();
    let texts: BTreeMap<_, _> = texts.iter().map(|(&file, bytes)| (file, String::from_utf8_lossy(bytes))).collect();

    let mut groups =
        vec![Group::with_title(level.primary_title(format!("{}: {}", finding.kind.name(), finding.summary)))];
    for (index, label) in finding.labels.iter().enumerate() {
        let mut group = match index {
            0 => groups.remove(0),
            _ => Group::with_title(Level::NOTE.secondary_title(&label.text)),
        };
        let span = label.at.as_ref().and_then(|at| span(&texts[&at.file], at));
        if let Some(at) = &label.at {
            group = match span.clone() {
                Some(span) => {
                    let mark = AnnotationKind::Primary.span(span).label((index == 0).then_some(&*label.text));
                    group.element(Snippet::source(&*texts[&at.file]).path(&at.file).annotation(mark))
                }
                None => group.element(Origin::path(&at.file).line(at.line as usize)),
            };
        }
        if index == 0 {
            let callers = finding.callers.iter().map(|at| format!("called from {}:{}", at.file, at.line));
            let notes = span.is_none().then(|| label.text.clone()).into_iter().chain(callers);
            group = group.elements(notes.map(|note| Level::NOTE.message(note)));
        }
        groups.push(group);
    }
    let mut closing =
        Vec::from_iter((finding.count > 1).then(|| Level::NOTE.message(format!("seen {} times", finding.count))));
    if finding.labels.first().is_some_and(|label| label.at.is_none()) {
        closing.push(Level::NOTE.message("build with -g to see lines and names"));
    }
    closing.push(Level::HELP.message(&finding.help));
    let last = groups.pop().map(|group| group.elements(closing));
    groups.extend(last);
    renderer.render(&groups)
}

/// The bytes to underline: a whole directive, or else the token at the column.
fn span(text: &str, at: &Position) -> Option<Range<usize>> {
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
