//! The summary for a terminal. It shows the top of each list, so that it fits a screen.

use super::advice::Advice;
use super::region::CAVEAT;
use super::summary::Summary;
use super::tables::{Table, WORD_COLUMNS};
use super::units::time;

/// Of each table.
const ROWS: usize = 6;
const WASTE_LINES: usize = 18;
const NAME_WIDTH: usize = 48;

pub fn render(summary: &Summary) -> String {
    let mut lines = vec![format!("profile of {}: {}", summary.title(), time(summary.nanos.wall))];
    if summary.devices.is_empty() {
        lines.push("  no device was used; `ferry devices PROGRAM` says which can run it".into());
    } else {
        let shares = summary.shares().map(|(label, share)| format!("{label} {share}"));
        lines.extend(shares.chunks(3).map(|shares| format!("  {}", shares.join(", "))));
        lines.push(format!("  peak device memory: {}", summary.peak_text()));
        lines.extend(summary.estimate_text().map(|text| format!("  transfers on a GPU, estimated: {text}")));
        lines.extend(summary.imbalance().map(|text| format!("  imbalance: {text}")));
        summary.tables().for_each(|table| lay_out(&table, &mut lines));
        summary.waste.iter().for_each(|waste| list(waste, &mut lines));
        advise(summary, &mut lines);
    }
    if summary.kernels.iter().any(|kernel| kernel.place.file.is_none()) {
        lines.push("  note: build with -g to see variables and lines".into());
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

/// A name from the program must not steer the terminal.
fn printable(line: &str) -> String {
    let escaped = |it: char| if it.is_control() { it.escape_default().to_string() } else { it.into() };
    line.trim_end().chars().map(escaped).collect()
}

/// The end of a long name says more than its middle.
fn shortened(name: &str) -> String {
    let mut characters: Vec<_> = name.chars().collect();
    if characters.len() > NAME_WIDTH {
        characters.splice(NAME_WIDTH / 2 - 1..characters.len() - NAME_WIDTH / 2, ['…']);
    }
    characters.into_iter().collect()
}

fn lay_out(table: &Table, lines: &mut Vec<String>) {
    let header = table.header.iter().map(ToString::to_string).collect();
    let mut rows: Vec<Vec<_>> = [header].into_iter().chain(table.rows.iter().take(ROWS).cloned()).collect();
    rows.iter_mut().for_each(|row| row[0] = shortened(&row[0]));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let pad = |(column, cell): (usize, &String)| match width(column) {
        width if column < WORD_COLUMNS => format!("  {cell:<width$}"),
        width => format!("  {cell:>width$}"),
    };
    lines.push(String::new());
    lines.extend(rows.iter().map(|row| row.iter().enumerate().map(pad).collect()));
    if table.rows.len() > ROWS {
        lines.push(format!("  and {} more", table.rows.len() - ROWS));
    }
}

fn advise(summary: &Summary, lines: &mut Vec<String>) {
    if summary.regions.is_empty() {
        return;
    }
    lines.extend([String::new(), "  data regions to add, by the time that each would save:".into()]);
    for region in summary.regions.iter().take(ROWS) {
        let saving = summary.saving_text(region);
        lines.push(format!("  {:>8}  the loop at {}: {saving}", time(region.saves.nanos), region.place));
        for edit in &region.edits {
            lines.push(format!("{:12}{}", "", edit.heading()));
            lines.extend(edit.lines.iter().map(|line| format!("{:14}{line}", "")));
        }
    }
    if summary.regions.len() > ROWS {
        lines.push(format!("  and {} more; --html and --json have them all", summary.regions.len() - ROWS));
    }
    lines.push(format!("  note: {CAVEAT}"));
}

fn list(waste: &[Advice], lines: &mut Vec<String>) {
    lines.push(String::new());
    if waste.is_empty() {
        return lines.push("  no needless copies or allocations were found".into());
    }
    lines.push("  waste, by the time that mending it would save:".into());
    let (limit, mut rest) = (lines.len() + WASTE_LINES, waste);
    while let [advice, after @ ..] = rest
        && let help = advice.help_text()
        && lines.len() + advice.findings.len() + help.lines().count() < limit
    {
        lines.push(heading(advice));
        let findings =
            advice.findings.iter().map(|finding| format!("{}: {}", <&str>::from(finding.kind), finding.detail));
        let help =
            help.lines().zip(0..).map(|(line, number)| format!("{:6}{line}", if number == 0 { "help:" } else { "" }));
        lines.extend(findings.chain(help).map(|line| format!("{:12}{line}", "")));
        rest = after;
    }
    for advice in rest.iter().take(ROWS) {
        let kinds: Vec<&str> = advice.findings.iter().map(|finding| finding.kind.into()).collect();
        lines.push(format!("{}: {}", heading(advice), kinds.join(", ")));
    }
    match rest.len() {
        0 => {}
        1..=ROWS => lines.push("  --html and --json have the details".into()),
        count => lines.push(format!("  and {} more; --html and --json have them all", count - ROWS)),
    }
}

fn heading(advice: &Advice) -> String {
    // Data without a name is called after its place already.
    let place = advice.place.to_string();
    let at_place = if advice.variable.ends_with(&format!(" {place}")) { String::new() } else { format!(" at {place}") };
    format!("  {:>8}  {}{at_place}", time(advice.nanos), advice.variable)
}

#[test]
fn names_are_made_short_and_harmless() {
    assert_eq!(printable("a\u{1b}[2J\nb"), "a\\u{1b}[2J\\nb");
    let short = shortened(&format!("Grid<{}>::relax", "é".repeat(100)));
    assert!(short.chars().count() == NAME_WIDTH && short.starts_with("Grid<") && short.ends_with("::relax"));
}
