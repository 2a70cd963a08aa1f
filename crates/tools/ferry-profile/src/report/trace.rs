//! The timeline in Chrome's trace format, which Perfetto opens.

use std::io::{self, Write};

use serde::Serialize;

use super::summary::{Summary, VERSION};
use super::symbols::Symbols;
use crate::record::timeline::Timeline;

/// Times are in microseconds.
#[derive(Serialize)]
struct TraceEvent<'a> {
    name: &'a str,
    cat: &'a str,
    ph: &'a str,
    pid: u32,
    tid: u32,
    ts: f64,
    dur: f64,
    args: Details<'a>,
}

#[derive(Default, Serialize)]
struct Details<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    merged: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    busy_us: Option<f64>,
}

pub fn write(file: &mut dyn Write, timeline: &Timeline, symbols: &Symbols, summary: &Summary) -> io::Result<()> {
    let (pid, micros) = (summary.process, |nanos: u64| nanos as f64 / 1000.0);
    let about = format!(r#""producer":"ferry","version":{VERSION},"granularity_us":{}"#, micros(timeline.grain));
    write!(file, r#"{{"displayTimeUnit":"ns","otherData":{{{about}}},"traceEvents":["#)?;
    let mut separator = "\n";
    let mut add = |event: TraceEvent<'_>| {
        file.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        io::Result::Ok(serde_json::to_writer(&mut *file, &event)?)
    };
    add(naming("process_name", pid, 0, &summary.title()))?;
    for ((&track, spans), tid) in timeline.tracks.iter().zip(1..) {
        add(naming("thread_name", pid, tid, &symbols.track(track)))?;
        for span in spans {
            let ((name, cat), merged) = (symbols.label(span.label), Some(span.count).filter(|&count| count > 1));
            let (bytes, busy_us) = (Some(span.bytes).filter(|&it| it != 0), merged.map(|_| micros(span.busy)));
            let (ts, dur) = (micros(span.begin), micros(span.end - span.begin));
            add(TraceEvent {
                name: &name,
                cat,
                ph: "X",
                pid,
                tid,
                ts,
                dur,
                args: Details { name: None, bytes, merged, busy_us },
            })?;
        }
    }
    writeln!(file, "\n]}}")
}

fn naming<'a>(what: &'a str, pid: u32, tid: u32, name: &'a str) -> TraceEvent<'a> {
    let args = Details { name: Some(name), ..Details::default() };
    TraceEvent { name: what, cat: "", ph: "M", pid, tid, ts: 0.0, dur: 0.0, args }
}
