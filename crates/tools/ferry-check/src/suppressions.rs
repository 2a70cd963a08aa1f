//! Findings that are known, and are not to fail a run.
//!
//! ```text
//! version: 1
//! stale on host: scratch_*     # a variable
//! never released: setup.c:40   # a line
//! *: third_party/*             # files
//! ```

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ferry_check_wire::{Kind, Position};
use wildmatch::WildMatch;

use crate::findings::Finding;

const VERSION: &str = "1";

#[derive(Default)]
pub struct Suppressions {
    rules: Vec<(Option<Kind>, WildMatch)>,
    /// For the reasons why a part of the run went unchecked.
    gaps: Vec<WildMatch>,
}

/// `Stale-On-Host` is `stale on host`.
fn plain(word: &str) -> String {
    word.to_lowercase()
        .replace(['-', '_'], " ")
        .replace("ialized", "ialised")
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

/// A function's symbol, and its name in the source with and without scopes. A kernel is named after its caller.
fn function_names(symbol: &str) -> Vec<String> {
    let own = ferry_symbols::kernel_origin(symbol)
        .map_or(symbol, |(function, _)| function)
        .split('.')
        .next()
        .unwrap_or_default();
    let names = [ferry_symbols::demangle(own).replace("(anonymous namespace)::", ""), ferry_symbols::unqualified(own)];
    let without_arguments = names.iter().filter_map(|name| name.split('<').next());
    [symbol, own].into_iter().chain(without_arguments).map(Into::into).collect()
}

/// A member also goes by the names of the variables that hold it.
fn variable_names(variable: &str) -> Vec<String> {
    let ends = variable.match_indices(['.', '-', '%']).map(|(end, _)| end).chain([variable.len()]);
    ends.map(|end| variable[..end].into()).collect()
}

impl Suppressions {
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
        for (line, number) in text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
            self.add_line(line).with_context(|| format!("{}:{number}", path.display()))?;
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Result<()> {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            return Ok(());
        }
        let Some((kind, pattern)) = line.split_once(':').filter(|(_, pattern)| !pattern.is_empty()) else {
            bail!("`{line}` is not `KIND: PATTERN`, such as `stale on host: scratch` or `never released: *`")
        };
        let kind = match &*plain(kind) {
            "version" => {
                ensure!(
                    pattern.trim() == VERSION,
                    "this ferry reads version {VERSION} of suppressions, not {}",
                    pattern.trim()
                );
                return Ok(());
            }
            "unchecked" => {
                self.gaps.push(WildMatch::new(pattern.trim()));
                return Ok(());
            }
            "*" => None,
            name => Some(Kind::ALL.into_iter().find(|kind| kind.name() == name).with_context(|| {
                format!("`{}` is not a kind; they are: {}", kind.trim(), Kind::ALL.map(Kind::name).join(", "))
            })?),
        };
        self.rules.push((kind, WildMatch::new(pattern.trim())));
        Ok(())
    }

    pub(crate) fn accepts_gap(&self, why: &str) -> bool {
        self.gaps.iter().any(|pattern| pattern.matches(why))
    }

    pub(crate) fn matches(&self, finding: &Finding) -> bool {
        // A path matches from the start of any of its folders.
        let names_of = |at: &Position| -> Vec<_> {
            let tails = [0].into_iter().chain(at.file.match_indices('/').map(|(slash, _)| slash + 1));
            tails
                .flat_map(|start| [at.file[start..].to_owned(), format!("{}:{}", &at.file[start..], at.line)])
                .collect()
        };
        let positions = finding.labels.iter().filter_map(|label| label.at.as_ref()).chain(&finding.callers);
        let others = finding
            .functions
            .iter()
            .flat_map(|symbol| function_names(symbol))
            .chain(variable_names(finding.variable.as_deref().unwrap_or_default()));
        let names: Vec<_> = positions.flat_map(names_of).chain(others).collect();
        let mut rules = self.rules.iter().filter(|(kind, _)| kind.is_none_or(|kind| kind == finding.kind));
        rules.any(|(_, pattern)| names.iter().any(|name| pattern.matches(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::Label;

    fn suppresses(line: &str) -> Result<bool> {
        let at = Some(Position { file: "/work/src/solver.c".into(), line: 12, column: 3 });
        let labels = vec![Label { at, text: String::new() }];
        let finding =
            Finding::new(Kind::UninitialisedRead, Some("mesh.cells".into()), String::new(), labels, String::new());
        let finding = Finding { functions: vec!["relax".into()], ..finding };
        let mut suppressions = Suppressions::default();
        suppressions.add_line(line).map(|()| suppressions.matches(&finding))
    }

    #[test]
    fn a_pattern_matches_a_variable_a_function_a_file_or_a_line() {
        for line in [
            "uninitialised read: mesh.*",
            " Uninitialized-Read:relax # known",
            "*: src/*",
            "*: solver.c:12",
            "*: *",
            "*: mesh",
        ] {
            assert!(suppresses(line).unwrap(), "{line}");
        }
        for line in
            ["out of bounds: *", "*: cells", "unchecked: *", "*: solver.c:1", "*: olver.c", "# *: *", "", "version: 1"]
        {
            assert!(!suppresses(line).unwrap(), "{line}");
        }
    }

    #[test]
    fn a_function_has_its_name_in_the_source() {
        for (symbol, name) in [
            ("__omp_offloading_fe00_990c0b_smooth_level_l3.omp_outlined", "smooth_level"),
            ("__omp_offloading_fe00_990c0b__ZN4Mesh5relaxEi_l40_debug__", "Mesh::relax"),
            ("_Z5applyIdEvPT_", "apply"),
            ("_QMmeshPrelax", "relax"),
            ("main.omp_outlined", "main"),
        ] {
            assert!(function_names(symbol).contains(&name.into()), "{:?}", function_names(symbol));
        }
    }

    #[test]
    fn a_bad_line_is_explained() {
        for (line, text) in
            [("stale: x", "stale on host"), ("solver.c", "KIND: PATTERN"), ("*: ", "KIND"), ("version: 2", "not 2")]
        {
            assert!(suppresses(line).unwrap_err().to_string().contains(text), "{line}");
        }
    }
}
