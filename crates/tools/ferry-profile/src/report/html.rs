//! One page with the timeline and the tables. It has no script, and its policy forbids any, and any request.

use std::fmt;
use std::io::{self, Write};

use super::advice::Advice;
use super::region::CAVEAT;
use super::summary::{Summary, VERSION};
use super::symbols::Symbols;
use super::tables::{Table, WORD_COLUMNS};
use super::units::{size, time};
use crate::record::timeline::Timeline;

const STYLE: &str = include_str!("page.css");
/// What a browser lays out without a pause. Perfetto is for more.
const MAX_SPANS: usize = 6000;
const ZOOMS: [u64; 4] = [1, 4, 16, 64];
const TICKS_ACROSS: u64 = 12;
/// The categories of spans, and what the key calls them.
const KEY: [(&str, &str); 6] = [
    ("construct", "construct"),
    ("kernel", "kernel"),
    ("upload", "to the device"),
    ("download", "to the host"),
    ("copy", "on the device"),
    ("mixed", "several"),
];

/// Every text from the program goes through this.
struct Escaped<'a>(&'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            _ => fmt::Write::write_char(f, character),
        })
    }
}

pub fn write(page: &mut dyn Write, timeline: Option<(&Timeline, &Symbols)>, summary: &Summary) -> io::Result<()> {
    writeln!(
        page,
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><meta name="ferry-profile-version" content="{VERSION}">
<title>Profile of {0}</title>
<style>
{STYLE}</style></head><body>
<h1>Profile of {0}</h1>"#,
        Escaped(&summary.title())
    )?;
    if summary.devices.is_empty() {
        return writeln!(page, "<p>No device was used.</p></body></html>");
    }
    writeln!(page, "<dl><div><dt>run</dt><dd>{}</dd></div>", time(summary.nanos.wall))?;
    for (label, share) in summary.shares() {
        writeln!(page, "<div><dt>{label}</dt><dd>{share}</dd></div>")?;
    }
    for (label, text) in [
        ("peak device memory", Some(summary.peak_text())),
        ("transfers on a GPU, estimated", summary.estimate_text()),
        ("imbalance", summary.imbalance()),
    ] {
        text.iter().try_for_each(|text| writeln!(page, "<div><dt>{label}</dt><dd>{}</dd></div>", Escaped(text)))?;
    }
    writeln!(page, "</dl>")?;
    timeline.iter().try_for_each(|&(timeline, symbols)| draw(page, timeline.clone(), symbols))?;
    advise(page, summary)?;
    summary.waste.iter().try_for_each(|waste| list(page, waste))?;
    summary.tables().try_for_each(|table| lay_out(page, &table))?;
    writeln!(page, "</body></html>")
}

fn draw(page: &mut dyn Write, mut timeline: Timeline, symbols: &Symbols) -> io::Result<()> {
    timeline.coarsen(MAX_SPANS);
    let spans = || timeline.tracks.values().flatten();
    let (first, last) = (spans().map(|it| it.begin).min().unwrap_or(0), spans().map(|it| it.end).max().unwrap_or(0));
    let length = (last - first).max(1);
    let percent = |nanos: u64| 100.0 * nanos as f64 / length as f64;

    writeln!(page, r#"<section id="timeline"><h2>Timeline</h2><div class="controls"><span>"#)?;
    for (class, label) in KEY.into_iter().filter(|(class, _)| spans().any(|span| symbols.label(span.label).1 == *class))
    {
        writeln!(page, r#"<span class="key"><i class="{class}"></i>{label}</span>"#)?;
    }
    write!(page, "</span><span>zoom")?;
    for zoom in ZOOMS {
        let checked = if zoom == 1 { " checked" } else { "" };
        write!(page, r#" <label><input type="radio" name="zoom" id="zoom{zoom}"{checked}>{zoom}×</label>"#)?;
    }
    writeln!(page, r#"</span></div><div class="chart"><div class="names">"#)?;
    timeline.tracks.keys().try_for_each(|&track| writeln!(page, "<div>{}</div>", Escaped(&symbols.track(track))))?;
    writeln!(page, r#"</div><div class="view" tabindex="0"><div class="tracks">"#)?;
    for zoom in ZOOMS {
        write!(page, r#"<div class="axis zoom{zoom}">"#)?;
        let step = round_step(length / (TICKS_ACROSS * zoom));
        for tick in (first.next_multiple_of(step)..last).step_by(step as usize) {
            write!(page, r#"<span style="left:{:.4}%">{}</span>"#, percent(tick - first), tick_text(tick, step))?;
        }
        writeln!(page, "</div>")?;
    }
    for spans in timeline.tracks.values() {
        writeln!(page, r#"<div class="track">"#)?;
        for span in spans {
            let (name, class) = symbols.label(span.label);
            let merged = if span.count > 1 { format!(", {} merged", span.count) } else { String::new() };
            let bytes = if span.bytes != 0 { format!(", {}", size(span.bytes)) } else { String::new() };
            let (left, width, busy) = (percent(span.begin - first), percent(span.end - span.begin), time(span.busy));
            let (style, name) = (format!("left:{left:.4}%;width:{width:.4}%"), Escaped(&name));
            writeln!(
                page,
                r#"<div class="{class}" style="{style}" title="{name}: {busy}{bytes}{merged}"><b>{name}</b></div>"#
            )?;
        }
        writeln!(page, "</div>")?;
    }
    writeln!(page, "</div></div></div></section>")
}

/// The next of 1, 2, 5, 10, 20 and so on.
fn round_step(least: u64) -> u64 {
    let power = 10_u64.pow(least.max(1).ilog10());
    [1, 2, 5].map(|factor| factor * power).into_iter().find(|&step| step >= least).unwrap_or(10 * power)
}

/// With as many decimals as tell one tick from the next.
fn tick_text(nanos: u64, step: u64) -> String {
    let (digits, unit) = if step >= 100_000_000 { (9, "s") } else { (6, "ms") };
    let decimals = u32::saturating_sub(digits, step.ilog10()) as usize;
    format!("{:.decimals$} {unit}", nanos as f64 / 10_u64.pow(digits) as f64)
}

fn advise(page: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    if summary.regions.is_empty() {
        return Ok(());
    }
    writeln!(page, r#"<section id="regions"><h2>Data regions to add</h2>"#)?;
    writeln!(page, r#"<table><tr><th class="number">would save<th>loop<th>edits"#)?;
    for region in &summary.regions {
        let (saved, place, saving) = (time(region.saves.nanos), region.place.to_string(), summary.saving_text(region));
        write!(page, r#"<tr><td class="number">{saved}<td>{}<br>{saving}<td>"#, Escaped(&place))?;
        for edit in &region.edits {
            writeln!(page, "<div>{}</div><pre>{}</pre>", Escaped(&edit.heading()), Escaped(&edit.lines.join("\n")))?;
        }
    }
    writeln!(page, "</table><p>Note: {CAVEAT}.</p></section>")
}

fn list(page: &mut dyn Write, waste: &[Advice]) -> io::Result<()> {
    writeln!(page, r#"<section id="waste"><h2>Waste</h2>"#)?;
    if waste.is_empty() {
        return writeln!(page, "<p>No needless copies or allocations were found.</p></section>");
    }
    writeln!(page, r#"<table><tr><th class="number">would save<th>variable<th>findings<th>help"#)?;
    for advice in waste {
        let (variable, place) = (Escaped(&advice.variable), advice.place.to_string());
        write!(
            page,
            r#"<tr><td class="number">{}<td><code>{variable}</code><br>{}<td>"#,
            time(advice.nanos),
            Escaped(&place)
        )?;
        for finding in &advice.findings {
            write!(page, "<div><strong>{}</strong>: {}</div>", <&str>::from(finding.kind), Escaped(&finding.detail))?;
        }
        write!(page, "<td>")?;
        for (part, is_code) in advice.help_text().split('`').zip([false, true].into_iter().cycle()) {
            if is_code { write!(page, "<code>{}</code>", Escaped(part)) } else { write!(page, "{}", Escaped(part)) }?;
        }
        writeln!(page)?;
    }
    writeln!(page, "</table></section>")
}

fn lay_out(page: &mut dyn Write, table: &Table) -> io::Result<()> {
    let class = |column| if column < WORD_COLUMNS { "" } else { r#" class="number""# };
    write!(page, "<section><h2>{}</h2><table><tr>", table.title)?;
    table.header.iter().enumerate().try_for_each(|(column, cell)| write!(page, "<th{}>{cell}", class(column)))?;
    for row in &table.rows {
        write!(page, "\n<tr>")?;
        row.iter().enumerate().try_for_each(|(column, cell)| write!(page, "<td{}>{}", class(column), Escaped(cell)))?;
    }
    writeln!(page, "\n</table></section>")
}
