//! Findings in SARIF 2.1.0, for code scanning.

use ferry_check_wire::{Kind, Position};
use serde_json::{Value, json};

use crate::findings::{Finding, Findings};

fn rule_id(kind: Kind) -> String {
    kind.name().replace(' ', "-")
}

fn level(kind: Kind) -> &'static str {
    if kind.is_error() { "error" } else { "warning" }
}

fn rule(kind: Kind) -> Value {
    let configuration = json!({ "level": level(kind) });
    json!({ "id": rule_id(kind), "shortDescription": { "text": kind.name() }, "defaultConfiguration": configuration })
}

impl Findings {
    pub fn sarif(&self) -> String {
        let notices: Vec<_> =
            self.limits.iter().map(|text| json!({ "level": "note", "message": { "text": text } })).collect();
        let driver =
            json!({ "name": "ferry check", "version": env!("CARGO_PKG_VERSION"), "rules": Kind::ALL.map(rule) });
        let log = json!({
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{
                "tool": { "driver": driver },
                "columnKind": "unicodeCodePoints",
                "invocations": [{ "executionSuccessful": true, "toolExecutionNotifications": notices }],
                "results": Vec::from_iter(self.list.iter().map(result)),
            }],
        });
        format!("{log:#}\n")
    }
}

fn result(finding: &Finding) -> Value {
    let related = finding.labels.iter().enumerate().skip(1).filter_map(|(id, label)| {
        Some(json!({ "id": id, "physicalLocation": location(label.at.as_ref()?), "message": { "text": label.text } }))
    });
    json!({
        "ruleId": rule_id(finding.kind),
        "level": level(finding.kind),
        "message": { "text": format!("{}: {}. Help: {}.", finding.kind.name(), finding.summary, finding.help) },
        "locations": Vec::from_iter(finding.position().map(|at| json!({ "physicalLocation": location(at) }))),
        "relatedLocations": Vec::from_iter(related),
        "occurrenceCount": finding.count,
        "suppressions": Vec::from_iter(finding.is_suppressed.then(|| json!({ "kind": "external" }))),
        "properties": { "variable": finding.variable },
    })
}

fn location(at: &Position) -> Value {
    let region = json!({ "startLine": at.line.max(1), "startColumn": at.column.max(1) });
    json!({ "artifactLocation": { "uri": uri(&at.file) }, "region": region })
}

fn uri(path: &str) -> String {
    let escaped = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let scheme = if path.starts_with('/') { "file://" } else { "" };
    [scheme.to_owned()].into_iter().chain(path.bytes().map(escaped)).collect()
}

#[test]
fn paths_become_uris() {
    assert_eq!(["src/a b.c", "/src/é#.c"].map(uri), ["src/a%20b.c", "file:///src/%C3%A9%23.c"]);
}
