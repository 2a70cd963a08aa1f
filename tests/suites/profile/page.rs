//! The page in a real browser, and summaries that are opened again.

use std::process::Command;

use ferry_tests::browser::browse;
use ferry_tests::toolchain::NEWEST;
use ferry_tests::{ferry, output, root};

use crate::{Bench, build, list};

/// The document as the browser has understood it, without tooltips, whose angle brackets it may leave as they are.
fn rendered(bench: &Bench) -> String {
    let document = browse(&bench.0.path().join("p.html"), &["--dump-dom"]).unwrap();
    document
        .split("title=\"")
        .enumerate()
        .map(|(at, it)| if at == 0 { it } else { it.split_once('"').unwrap().1 })
        .collect()
}

#[test]
fn a_browser_shows_the_timeline_and_keeps_names_as_text() {
    let bench = Bench::new();
    output(&mut bench.all_files(&["exit"])).unwrap();
    let page = rendered(&bench);
    assert!(!page.contains("<img") && !page.contains("<double"), "{page}");
    assert!(page.contains("<td>&lt;img src=x onerror=alert(1)&gt;") && page.contains("over PCIe 4"), "{page}");
    assert_eq!(page.matches("<div class=\"kernel\"").count(), 16);
}

#[test]
fn a_browser_shows_the_advice() {
    let bench = Bench::new();
    output(&mut bench.ferry(
        NEWEST,
        "profile --html p.html",
        &build(NEWEST, "tests/programs/profile/first_port.c", &[]),
    ))
    .unwrap();
    let page = rendered(&bench);
    assert!(page.contains("<div>before first_port.c:36</div><pre>#pragma omp target data map("), "{page}");
}

#[test]
fn a_summary_of_the_first_release_opens() {
    let (bench, stored) = (Bench::new(), root().join("tests/suites/profile/summary-0.1.0.json"));
    let report = |file| {
        output(
            Command::new(ferry())
                .args(["report", "--json", "p.json", "--html", "p.html"])
                .arg(file)
                .current_dir(&bench.0),
        )
    };
    let printed = report(stored.clone()).unwrap();
    assert!(
        ["relax", "jacobi.c:10", "640 MiB", "round trip", "over PCIe 4"].iter().all(|it| printed.contains(it)),
        "{printed}"
    );
    let (old, new) = (bench.json(stored.to_str().unwrap()), bench.json("p.json"));
    assert!(
        old.as_object().unwrap().iter().all(|(field, value)| new[field] == *value) && list(&old["waste"]).count() != 0
    );
    assert!(bench.text("p.html").contains("heat[0:CELLS]"));

    for (content, reason) in
        [(r#"{"version": 2}"#, "has version 2"), (r#"{"version": 1"#, "no summary"), ("[]", "no summary")]
    {
        std::fs::write(bench.0.path().join("bad.json"), content).unwrap();
        assert!(report("bad.json".into()).unwrap_err().to_string().contains(reason), "{content}");
    }
}
