//! Names, and data regions that are pasted into a first port as the report gives them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ferry_tests::toolchain::NEWEST;
use ferry_tests::{output, root};
use serde_json::Value;

use crate::{Bench, compile, errors, list, named, text};

/// What the program prints, its summary, and the report.
fn profile(bench: &Bench, source: &Path, optimisation: &str) -> (Vec<u8>, Value, String) {
    let program = bench.0.path().join("port");
    let mut ferry = bench.ferry(NEWEST, "profile --json p.json", &program);
    if source.ends_with("openacc.c") {
        // LLVM's folder has a libgomp without OpenACC.
        ferry.env_remove("LD_LIBRARY_PATH");
        output(
            Command::new(std::env::var("TEST_GCC").unwrap_or_default() + "gcc")
                .args(["-g", "-fopenacc", optimisation])
                .arg(source)
                .arg("-o")
                .arg(&program),
        )
        .unwrap();
    } else {
        compile(source, &program, &[optimisation]);
    }
    let done = ferry.output().unwrap();
    assert!(done.status.success(), "{}", errors(&done));
    (done.stdout.clone(), bench.json("p.json"), errors(&done))
}

fn bytes_moved(summary: &Value) -> u64 {
    let tallies = list(&summary["variables"]).flat_map(|it| [&it["to_device"], &it["from_device"]]);
    tallies.map(|tally| tally["bytes"].as_u64().unwrap()).sum()
}

fn with_edits(source: &str, summary: &Value) -> String {
    let edits = Vec::from_iter(list(&summary["regions"]).flat_map(|region| list(&region["edits"])));
    let added = |number: u32, position: &'static str| {
        let here = edits.iter().filter(move |it| it["place"]["line"] == number && it["position"] == position);
        here.flat_map(|edit| list(&edit["lines"]).map(text))
    };
    let lines =
        source.lines().zip(1..).flat_map(|(line, at)| added(at, "before").chain([line]).chain(added(at, "after")));
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn follow_advice(name: &str, expected: &[&str]) {
    follow_advice_to(5, name, expected);
}

/// `percent` of the bytes may still be moved.
fn follow_advice_to(percent: u64, name: &str, expected: &[&str]) {
    for optimisation in ["-O0", "-O2"] {
        let (bench, source) = (Bench::new(), root().join("tests/programs/profile").join(name));
        let (results, before, report) = profile(&bench, &source, optimisation);
        assert!(expected.iter().all(|part| report.contains(part)), "{optimisation}: {report}");

        let mended = bench.0.path().join(name);
        std::fs::write(&mended, with_edits(&std::fs::read_to_string(source).unwrap(), &before)).unwrap();
        let (new_results, after, new_report) = profile(&bench, &mended, optimisation);
        let context = format!("{optimisation}: {report}\n{new_report}");
        assert_eq!(results, new_results, "{context}");
        assert!(bytes_moved(&after) < bytes_moved(&before) * percent / 100, "{context}");
        assert_eq!(list(&after["regions"]).count(), 0, "{context}");
        let promised: u64 = list(&before["regions"]).map(|it| it["saves"]["bytes"].as_u64().unwrap()).sum();
        let saved = bytes_moved(&before) - bytes_moved(&after);
        assert!(promised.abs_diff(saved) < saved / 20, "{context}");
    }
}

#[test]
fn the_advice_mends_a_port_in_c() {
    let clause = "before first_port.c:36\n              #pragma omp target data map(tofrom: heat[0:";
    follow_advice("first_port.c", &[clause, "mesh.weight[0:", "update to(force[0:64])", "]) if(step % 20 == 0)"]);
}

#[test]
fn the_advice_follows_swapped_pointers_and_containers() {
    follow_advice("first_port.cpp", &["update from(sums[0:", "]) if(step % 50 == 0)"]);
}

#[test]
fn the_advice_takes_pointers_from_containers() {
    follow_advice("vectors.cpp", &["auto *heat_data = heat.data();", "update from(heat_data[0:"]);
}

#[test]
fn the_advice_follows_member_functions() {
    follow_advice("solver_class.cpp", &["_data = field_.data();", "update from(field_data[0:field_.size()]) if(step"]);
    follow_advice("solver_object.cpp", &["_data = solver->next;", "update from(solver_field_data[0:solver->n])"]);
}

#[test]
fn a_private_member_is_said_to_be_so() {
    let (bench, source) = (Bench::new(), root().join("tests/programs/profile/solver_object.cpp"));
    let private = bench.0.path().join("private.cpp");
    std::fs::write(&private, std::fs::read_to_string(&source).unwrap().replace("struct", "class")).unwrap();
    assert!(profile(&bench, &private, "-O0").2.contains("`friend`"));
    assert!(!profile(&bench, &source, "-O0").2.contains("`friend`"));
}

#[test]
fn the_advice_mends_a_port_in_fortran() {
    let clause = "before first_port.f90:52\n              !$omp target data map(tofrom: outgoing, pressure, work)";
    let read = "!$omp target update from(pressure) if(mod(step, 20) == 0)";
    follow_advice("first_port.f90", &[clause, "grid%weight", read, "keep first_port.f90:30", "keep first_port.f90:32"]);
}

#[test]
fn an_update_spares_the_other_arrays_of_a_kernel() {
    follow_advice_to(25, "stages.c", &["update to(state[0:", "update from(slope[0:"]);
}

#[test]
fn the_advice_allows_for_labels_and_jumps() {
    follow_advice(
        "jumps.c",
        &["enter data map(to: field[0][0:", "exit data map(from: field[0][0:", "if(step == last)"],
    );
}

#[test]
fn the_advice_follows_fortrans_branches_and_modules() {
    follow_advice("branches.f90", &["use fields, only: heat", "use fields, only: next", "from(heat) if(step == 90)"]);
}

#[test]
fn the_advice_mends_a_port_in_openacc() {
    follow_advice("openacc.c", &["#pragma acc data copy(heat[0:", "#pragma acc update self(heat[0:"]);
}

#[test]
fn every_fortran_array_has_its_name() {
    let (_, summary, report) = profile(&Bench::new(), &root().join("tests/programs/profile/names.f90"), "-O0");
    let names = BTreeSet::from_iter(list(&summary["variables"]).map(|variable| text(&variable["name"])));
    assert_eq!(
        names,
        ["aimed", "assumed", "automatic", "explicit", "fixed", "grid%v", "local", "pressure"].into(),
        "{report}"
    );
    assert_eq!(named(&summary["variables"], "fixed")["to_device"]["bytes"], 3 * 300 * 8);
}

#[test]
fn transfers_are_estimated_for_the_stated_link() {
    let bench = Bench::new();
    for (options, link, per_copy, per_byte) in [
        ("", "PCIe 4 (25 GB/s, 10 µs", 10_000.0, 0.04),
        (" --bandwidth 2 --latency 0.5", "(2 GB/s, 0.5 µs", 500.0, 0.5),
    ] {
        let done = bench.ferry(NEWEST, &format!("profile --json p.json{options}"), &crate::RUNS).arg("exit").output();
        let (report, summary) = (errors(&done.unwrap()), bench.json("p.json"));
        let tallies = list(&summary["variables"]).flat_map(|it| [&it["to_device"], &it["from_device"]]);
        let copies: f64 = tallies.map(|tally| tally["count"].as_f64().unwrap()).sum();
        let expected = copies * per_copy + bytes_moved(&summary) as f64 * per_byte;
        assert!((summary["estimate"]["nanoseconds"].as_f64().unwrap() - expected).abs() < 2.0 && expected > 0.0);
        assert!(report.contains("estimated") && report.contains(link), "{report}");
    }
    let refusal = output(&mut bench.ferry(NEWEST, "profile --bandwidth 0", &crate::RUNS)).unwrap_err();
    assert!(refusal.to_string().contains("above zero"));
}
