//! Gives OpenACC's directives the names of OpenMP's, so that one outline serves both.

use super::is_in_word;

/// Both texts start after the sentinel.
pub fn as_openmp(directive: &str) -> String {
    let directive = directive.trim();
    let (first, rest) = directive.split_at(directive.find(|it| !is_in_word(it)).unwrap_or(directive.len()));
    match first {
        "end" if !rest.trim_start().starts_with("end") => format!("end {}", as_openmp(rest)),
        "parallel" | "kernels" | "serial" => format!("target{rest}"),
        "data" | "host_data" => format!("target data{rest}"),
        "enter" | "exit" => format!("target {directive}"),
        "update" => {
            let rest = rest.replace(" (", "(").replace(" self(", " from(").replace(" host(", " from(");
            format!("target update{}", rest.replace(" device(", " to("))
        }
        _ => directive.into(),
    }
}

#[test]
fn compute_constructs_are_target_regions() {
    assert_eq!(as_openmp(" end kernels loop"), "end target loop");
    assert_eq!(as_openmp("update self (a) device(b)"), "target update from(a) to(b)");
    let text = "!$acc data copy(a)\n!$acc parallel loop &\n!$acc& copy(a)\ndo i = 1, n\nend do\n!$acc end data";
    assert_eq!(super::outline("a.f90", text, 4), "Directive 1..=6, Directive 2..=5, Loop 4..=5");
}
