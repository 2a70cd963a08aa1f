//! Findings as a compiler would print them.

use std::collections::BTreeMap;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

use crate::findings::{Finding, Findings};
use crate::sources;

/// Long lines are cut around their label only beyond this.
const WIDTH: usize = 200;
/// How many other lines of one finding are named.
const REPEATS: usize = 4;

impl Findings {
    pub fn render(&self, coloured: bool) -> String {
        let renderer = if coloured { Renderer::styled() } else { Renderer::plain() }.term_width(WIDTH);
        let shown = || self.list.iter().filter(|finding| !finding.is_suppressed);
        let mut text: String = shown().map(|finding| render(&renderer, finding) + "\n\n").collect();
        let gap = |(why, is_suppressed): &(String, bool)| {
            format!("ferry check: {}: {why}\n", if *is_suppressed { "note" } else { "unchecked" })
        };
        text.extend(self.gaps.iter().map(gap));
        let errors = shown().filter(|finding| finding.kind.is_error()).count();
        let counts = [
            (errors, "error"),
            (shown().count() - errors, "warning"),
            (self.list.len() - shown().count(), "suppressed finding"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count != 0);
        let counts: Vec<_> =
            counts.map(|(count, noun)| format!("{count} {noun}{}", if *count == 1 { "" } else { "s" })).collect();
        let summary = match (counts.is_empty(), self.is_incomplete()) {
            (false, false) => counts.join(", "),
            (false, true) => counts.join(", ") + "; the check is incomplete",
            (true, true) => "the check is incomplete".into(),
            (true, false) if self.programs.is_empty() => {
                "nothing was checked, since no process has used a device".into()
            }
            (true, false) => "no findings".into(),
        };
        text + &format!("ferry check: {summary}\n")
    }
}

fn render(renderer: &Renderer, finding: &Finding) -> String {
    let level = if finding.kind.is_error() { Level::ERROR } else { Level::WARNING };
    let files = finding.labels.iter().filter_map(|label| Some(&label.at.as_ref()?.file));
    let texts: BTreeMap<_, _> = files.map(|file| (file, sources::text(file))).collect();

    let mut groups =
        vec![Group::with_title(level.primary_title(format!("{}: {}", finding.kind.name(), finding.summary)))];
    for (index, label) in finding.labels.iter().enumerate() {
        let mut group = match index {
            0 => groups.remove(0),
            _ => Group::with_title(Level::NOTE.secondary_title(&label.text)),
        };
        let span = label.at.as_ref().and_then(|at| sources::span(&texts[&at.file], at));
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
        Vec::from_iter((finding.count() > 1).then(|| Level::NOTE.message(format!("seen {} times", finding.count()))));
    if !finding.repeats.is_empty() {
        let mut lines =
            Vec::from_iter(finding.repeats.iter().take(REPEATS).map(|at| format!("{}:{}", at.file, at.line)));
        lines.extend(finding.repeats.get(REPEATS).map(|_| format!("and {} more", finding.repeats.len() - REPEATS)));
        closing.push(Level::NOTE.message(format!("it also shows at {}", lines.join(", "))));
    }
    closing.extend(finding.consequences.iter().map(|text| Level::NOTE.message(text)));
    if finding.labels.first().is_some_and(|label| label.at.is_none()) {
        closing.push(Level::NOTE.message("build with -g to see lines and names"));
    }
    closing.push(Level::HELP.message(&finding.help));
    let last = groups.pop().map(|group| group.elements(closing));
    groups.extend(last);
    renderer.render(&groups)
}
