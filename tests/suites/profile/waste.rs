//! Findings of waste, against the marks in the scenarios' sources. `scenarios.h` explains those.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use ferry_tests::toolchain::{NEWEST, UNSTABLE};
use ferry_tests::{output, root};
use serde_json::Value;

use crate::{Bench, build, compile, errors, list, named, text};

const WASTE: &str = "tests/programs/profile/waste.c";
const LOOKALIKES: &str = "tests/programs/profile/lookalikes.c";

struct Mark<'a> {
    line: u64,
    /// How its name starts.
    variable: &'a str,
    kinds: BTreeSet<&'a str>,
    /// A part of the advice.
    help: &'a str,
}

fn scenarios(source: &str) -> Vec<(&str, Vec<Mark<'_>>)> {
    let mut scenarios = Vec::new();
    for (text, line) in source.lines().zip(1..) {
        let start = text.strip_prefix("SCENARIO(").or_else(|| text.strip_prefix("  case ('"));
        scenarios.extend(start.and_then(|rest| rest.split([')', '\'']).next()).map(|name| (name, Vec::new())));
        for mark in text.split(" finds: ").skip(1) {
            let fields: Vec<_> = mark.trim_end_matches(" //").split(" | ").collect();
            let [variable, kinds, help] = fields[..] else { panic!("a mark has three fields: {text}") };
            scenarios.last_mut().unwrap().1.push(Mark { line, variable, kinds: kinds.split(", ").collect(), help });
        }
    }
    assert!(!scenarios.is_empty());
    scenarios
}

fn check_scenarios(source: &str, program: &Path, llvm: u32, device: &str) {
    let (bench, file) = (Bench::new(), source.rsplit('/').next().unwrap());
    for (name, marks) in scenarios(&std::fs::read_to_string(root().join(source)).unwrap()) {
        let mut profile = bench.ferry(llvm, &format!("profile --device {device} --json p.json"), program);
        let done = profile.env("SCENARIO", name).output().unwrap();
        let (summary, printed) = (bench.json("p.json"), errors(&done));
        let (waste, context) = (&summary["waste"], format!("{name} on {device}:\n{printed}"));
        assert!(done.status.success() && list(&summary["kernels"]).count() != 0, "{context}");
        assert_eq!(list(waste).count(), marks.len(), "{context}");
        assert!(list(waste).is_sorted_by_key(|advice| Reverse(advice["nanoseconds"].as_u64())));
        for Mark { line, variable, kinds, help } in marks {
            let is_marked = |it: &&Value| it["place"]["line"] == line && text(&it["variable"]).starts_with(variable);
            let advice = list(waste).find(is_marked).expect(&context);
            assert_eq!(kinds, list(&advice["findings"]).map(|finding| text(&finding["kind"])).collect(), "{context}");
            assert!(text(&advice["help"]).contains(help), "{context}");
            let place = format!("{file}:{line}");
            let help = if advice["region"].is_null() { help } else { "data regions to add" };
            assert!(kinds.into_iter().chain([help, &place]).all(|part| printed.contains(part)), "{context}");
        }
    }
}

fn check_c_scenarios(llvm: u32, devices: &[&str]) {
    for source in [WASTE, LOOKALIKES] {
        let program = build(llvm, source, &[]);
        devices.iter().for_each(|device| check_scenarios(source, &program, llvm, device));
    }
}

#[test]
fn waste_is_found_and_the_advice_removes_it() {
    check_c_scenarios(NEWEST, &["cpu", "isolated"]);
}

#[test]
fn waste_is_found_after_other_compilers() {
    [19, UNSTABLE].into_iter().for_each(|llvm| check_c_scenarios(llvm, &["cpu"]));
}

#[test]
fn waste_is_found_in_fortran() {
    let (source, program) =
        ("tests/programs/profile/waste.f90", Path::new(env!("CARGO_TARGET_TMPDIR")).join("waste-f"));
    compile(&root().join(source), &program, &[]);
    check_scenarios(source, &program, NEWEST, "cpu");
}

#[test]
fn without_debug_information_items_are_kept_apart_and_have_a_place() {
    let (bench, program) = (Bench::new(), build(NEWEST, WASTE, &["-g0"]));
    let profile = |name| errors(&bench.ferry(NEWEST, "profile", &program).env("SCENARIO", name).output().unwrap());
    let printed = profile("two_arrays_in_one_clause");
    let expected = ["duplicate transfer: 5 of 6", "item 2 at line ", "item 3 at line ", "build with -g"];
    assert!(expected.iter().all(|part| printed.contains(part)), "{printed}");
    assert!(profile("needless_update").contains("-g0+0x"));
}

#[test]
fn the_walk_through_ends_without_waste() {
    let (bench, source) = (Bench::new(), "examples/profiling/jacobi.c");
    let [(naive, before), (resident, after)] = [&[][..], &["-DRESIDENT"]].map(|flags| {
        let mut profile = bench.ferry(NEWEST, "profile --json p.json", &build(NEWEST, source, flags));
        (output(profile.env("OMP_NUM_THREADS", "1")).unwrap(), bench.json("p.json"))
    });
    assert_eq!(naive, resident);
    // An array is one variable, with one piece of advice, in all the functions that it is passed to.
    assert_eq!(named(&before["variables"], "heat")["to_device"]["count"], 80);
    let clauses = list(&before["waste"]).filter_map(|advice| text(&advice["help"]).split(['(', ')']).nth(1));
    assert_eq!(
        BTreeSet::from_iter(clauses),
        ["tofrom: heat[0:CELLS]", "from: next[0:CELLS]", "to: source[0:CELLS]"].into()
    );
    let region = "#pragma omp target data map(tofrom: heat[0:CELLS]) map(to: source[0:CELLS]) map(from: next[0:CELLS])";
    let pasted = String::from_iter(list(&before["regions"][0]["edits"]).flat_map(|it| list(&it["lines"])).map(text));
    assert_eq!(pasted.replace(" \\   ", ""), region);
    assert_eq!(after["waste"], Value::Array(Vec::new()));
}
