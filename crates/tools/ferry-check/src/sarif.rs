//! Findings in SARIF 2.1.0, with all that GitHub's code scanning requires.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ferry_check_wire::{Kind, Position};
use serde_json::{Value, json};

use crate::findings::{Finding, Findings};
use crate::sources;

const ROOT: &str = "%SRCROOT%";

fn rule_id(kind: Kind) -> String {
    kind.name().replace(' ', "-")
}

fn level(kind: Kind) -> &'static str {
    if kind.is_error() { "error" } else { "warning" }
}

fn rule(kind: Kind) -> Value {
    let accept = format!("To accept one, put `{}: VARIABLE` in a file for `--suppressions`.", kind.name());
    json!({
        "id": rule_id(kind),
        "name": kind.name(),
        "shortDescription": { "text": kind.name() },
        "fullDescription": { "text": kind.meaning() },
        "help": { "text": format!("{} Each result names the directive to add or change. {accept}", kind.meaning()) },
        "defaultConfiguration": { "level": level(kind) },
        "properties": { "tags": ["correctness", "openmp"], "precision": "high", "problem.severity": level(kind) },
    })
}

impl Findings {
    pub fn sarif(&self) -> String {
        let program = self.programs.first().cloned().unwrap_or_default();
        let mut writer = Writer { root: self.repository(), program, fingerprints: HashMap::new() };
        let results = Vec::from_iter(self.list.iter().map(|finding| writer.result(finding)));
        let notice = |(text, is_suppressed): &(String, bool)| json!({ "level": if *is_suppressed { "note" } else { "error" }, "message": { "text": format!("Incomplete: {text}.") } });
        let invocation = json!({
            "executionSuccessful": !self.is_incomplete(),
            "toolExecutionNotifications": Vec::from_iter(self.gaps.iter().map(notice)),
        });
        let driver =
            json!({ "name": "ferry check", "version": env!("CARGO_PKG_VERSION"), "rules": Kind::ALL.map(rule) });
        let log = json!({
            "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
            "version": "2.1.0",
            "runs": [{
                "tool": { "driver": driver },
                "originalUriBaseIds": { ROOT: { "uri": uri(&writer.root.join("")) } },
                "columnKind": "unicodeCodePoints",
                "invocations": [invocation],
                "results": results,
            }],
        });
        format!("{log:#}\n")
    }

    /// The checkout that holds the current folder, or else the first source, or else the current folder itself.
    fn repository(&self) -> PathBuf {
        let current = std::env::current_dir().unwrap_or_default();
        let files =
            self.list.iter().flat_map(|it| &it.labels).filter_map(|label| Some(current.join(&label.at.as_ref()?.file)));
        let checkout = |path: PathBuf| path.ancestors().find(|folder| folder.join(".git").exists()).map(Path::to_owned);
        [current.clone()].into_iter().chain(files).find_map(checkout).unwrap_or_else(|| current.clone())
    }
}

struct Writer {
    root: PathBuf,
    /// It stands in for the sources of a program without debug information.
    program: PathBuf,
    /// How often each has been given.
    fingerprints: HashMap<u64, usize>,
}

impl Writer {
    fn result(&mut self, finding: &Finding) -> Value {
        let places = finding.labels.iter().filter_map(|label| label.at.as_ref()).chain(&finding.callers);
        let fallback = Position { file: self.program.to_string_lossy().into(), line: 1, column: 1 };
        // An alert is shown only in a file of the repository.
        let primary =
            places.clone().find(|at| self.path(at).is_relative()).or(places.clone().next()).unwrap_or(&fallback);

        let labels = finding.labels.iter().filter_map(|label| Some((label.at.as_ref()?, &*label.text)));
        let label =
            labels.clone().find(|(at, _)| std::ptr::eq(*at, primary)).map_or(&*finding.summary, |(_, text)| text);
        let related = labels.chain(finding.repeats.iter().map(|at| (at, "it shows here too")));
        let related: Vec<_> = related.filter(|(at, _)| !std::ptr::eq(*at, primary)).zip(1..).collect();
        // Related places are shown only as links in the message.
        let links = String::from_iter(related.iter().map(|((_, text), id)| format!("\n[{}]({id})", link_text(text))));
        let related = related.iter().map(|((at, text), id)| {
            json!({ "id": id, "physicalLocation": self.location(at), "message": { "text": escaped(text) } })
        });
        let related = Vec::from_iter(related);
        let message = escaped(&format!("{}: {}. Help: {}.", finding.kind.name(), finding.summary, finding.help));
        json!({
            "ruleId": rule_id(finding.kind),
            "ruleIndex": finding.kind as usize,
            "level": level(finding.kind),
            "message": { "text": message + &links },
            "locations": [{ "physicalLocation": self.location(primary), "message": { "text": escaped(label) } }],
            "relatedLocations": related,
            "partialFingerprints": { "primaryLocationLineHash": self.fingerprint(finding, primary) },
            "occurrenceCount": finding.count(),
            "suppressions": Vec::from_iter(finding.is_suppressed.then(|| json!({ "kind": "external" }))),
            "properties": { "variable": finding.variable },
        })
    }

    fn path(&self, at: &Position) -> PathBuf {
        let path = std::path::absolute(&at.file).unwrap_or_default();
        path.strip_prefix(&self.root).unwrap_or(&path).into()
    }

    fn location(&self, at: &Position) -> Value {
        let text = sources::text(&at.file);
        let column = |offset: usize| text[..offset].rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let (start, end) = sources::span(&text, at).map_or((1, 2), |span| (column(span.start), column(span.end)));
        let region =
            json!({ "startLine": at.line.max(1), "startColumn": start, "endLine": at.line.max(1), "endColumn": end });
        let artifact = match self.path(at) {
            path if path.is_relative() => json!({ "uri": uri(&path), "uriBaseId": ROOT }),
            path => json!({ "uri": uri(&path) }),
        };
        json!({ "artifactLocation": artifact, "region": region })
    }

    /// It depends on what the line says and not on where it stands, so an edit elsewhere leaves it alone.
    fn fingerprint(&mut self, finding: &Finding, at: &Position) -> String {
        let text = sources::text(&at.file);
        let line = String::from_iter(
            text.lines().nth((at.line as usize).wrapping_sub(1)).unwrap_or_default().split_whitespace(),
        );
        let parts = [finding.kind.name(), finding.variable.as_deref().unwrap_or_default(), &uri(&self.path(at)), &line]
            .join("\n");
        // FNV-1a, which unlike the standard library's hash stays the same from one build to the next.
        let hash = parts
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        let count = self.fingerprints.entry(hash).or_default();
        *count += 1;
        format!("{hash:016x}:{count}")
    }
}

/// Braces in a message would make placeholders, and brackets before a parenthesis a link.
fn escaped(text: &str) -> String {
    if text.contains("](") { link_text(text) } else { text.replace('{', "{{").replace('}', "}}") }
}

fn link_text(text: &str) -> String {
    text.replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}")
}

fn uri(path: &Path) -> String {
    let escaped = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let scheme = if path.is_absolute() { "file://" } else { "" };
    [scheme.to_owned()].into_iter().chain(path.as_os_str().as_encoded_bytes().iter().map(escaped)).collect()
}

#[test]
fn paths_become_uris() {
    assert_eq!(["src/a b.c", "/src/é#.c"].map(|path| uri(path.as_ref())), ["src/a%20b.c", "file:///src/%C3%A9%23.c"]);
}
