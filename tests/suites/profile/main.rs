//! `ferry profile` on real programs: its totals and files, however the program ends.

mod advice;
mod endings;
mod ompt;
mod page;
mod waste;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry, output, root};
use serde_json::Value;
use tempfile::TempDir;

fn build(llvm: u32, source: &str, flags: &[&str]) -> PathBuf {
    let (source, folder) = (root().join(source), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let program = folder.join(format!("{}{llvm}{}", source.file_stem().unwrap().display(), flags.concat()));
    let flags = Vec::from_iter(flags.iter().map(ToString::to_string));
    Llvm::new(llvm).build(&source, &program, &flags, &[]).unwrap();
    program
}

/// C, C++ or Fortran, with the newest compiler.
fn compile(source: &Path, program: &Path, flags: &[&str]) {
    if source.extension().is_some_and(|extension| extension != "f90") {
        let flags = Vec::from_iter(flags.iter().map(ToString::to_string));
        return Llvm::new(NEWEST).build(source, program, &flags, &[]).unwrap();
    }
    let (runtime, modules) = (output(Command::new(ferry()).args(["flags", "--fortran"])).unwrap(), Bench::new());
    let mut flang = Command::new(format!("flang-{NEWEST}"));
    flang.args(["-g", "-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"]).args(flags).arg(source);
    output(flang.args(runtime.split_whitespace()).arg("-o").arg(program).current_dir(&modules.0)).unwrap();
}

static RUNS: LazyLock<PathBuf> = LazyLock::new(|| build(NEWEST, "tests/programs/profile/runs.cpp", &[]));

/// A folder to profile in.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn ferry(&self, llvm: u32, words: &str, program: &Path) -> Command {
        let mut command = clean_command(ferry(), &[&Llvm::new(llvm).libdir]);
        command.args(words.split(' ')).arg(program).env("OMP_TARGET_OFFLOAD", "mandatory").current_dir(&self.0);
        command
    }

    fn all_files(&self, arguments: &[&str]) -> Command {
        let mut command = self.ferry(NEWEST, "profile --json p.json --trace t.json --html p.html", &RUNS);
        command.args(arguments);
        command
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    fn files(&self) -> Vec<String> {
        let names = self.0.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The spans of a trace, by the name of their track.
    fn tracks(&self, name: &str) -> BTreeMap<String, Vec<Value>> {
        let trace = self.json(name);
        let events = || list(&trace["traceEvents"]);
        let track = |track: &Value| {
            let spans = events().filter(|event| event["ph"] == "X" && event["tid"] == track["tid"]);
            (text(&track["args"]["name"]).to_owned(), spans.cloned().collect())
        };
        events().filter(|event| event["name"] == "thread_name").map(track).collect()
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn named<'a>(rows: &'a Value, name: &str) -> &'a Value {
    list(rows).find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {name} in {rows:#}"))
}

fn errors(done: &Output) -> String {
    String::from_utf8_lossy(&done.stderr).into_owned()
}

const RELAX: &str = "mesh::Grid<double>::relax";

#[test]
fn totals_and_tracks_cover_all_threads() {
    let bench = Bench::new();
    let done = bench.all_files(&["exit"]).output().unwrap();
    assert!(done.status.success() && errors(&done).contains(RELAX) && errors(&done).lines().count() < 60);

    let summary = bench.json("p.json");
    assert_eq!((&summary["version"], &summary["signal"]), (&1.into(), &Value::Null));
    let kernel = named(&summary["kernels"], RELAX);
    assert!(
        kernel["launches"] == 15 && kernel["nanoseconds"] != 0 && text(&kernel["place"]["file"]).ends_with("runs.cpp")
    );
    for direction in ["to_device", "from_device"] {
        let cells = &named(&summary["variables"], "cells")[direction];
        assert!(cells["count"] == 15 && cells["bytes"] == 15 << 17 && cells["nanoseconds"] != 0, "{cells}");
    }
    assert_eq!(summary["devices"][1]["peak_bytes"], (3 << 17) + 1024);

    let tracks = bench.tracks("t.json");
    let count = |track: &str, span: &str| {
        let spans = tracks.iter().filter(|(name, _)| name.starts_with(track)).map(|(_, spans)| spans);
        spans.map(|spans| spans.iter().filter(|it| text(&it["name"]).starts_with(span)).count()).collect::<Vec<_>>()
    };
    assert_eq!(count("thread", "target in mesh"), [5; 3]);
    assert_eq!([RELAX, "cells to the device"].map(|span| count("device 0", span).iter().sum::<usize>()), [15; 2]);
    let time = |span: &Value, field| span[field].as_f64().unwrap();
    let apart = |first: &Value, next: &Value| time(first, "ts") + time(first, "dur") <= time(next, "ts") + 1e-6;
    assert!(tracks.values().all(|spans| spans.is_sorted_by(apart)));
}

#[test]
fn names_stay_text() {
    let bench = Bench::new();
    let done = bench.all_files(&["exit"]).output().unwrap();
    let file = "<img src=x onerror=alert(1)>\"&amp\u{1b}[2J.cpp";
    assert!(errors(&done).contains("<img") && !errors(&done).contains('\u{1b}'));
    assert_eq!(named(&bench.json("p.json")["kernels"], "hostile")["place"]["file"], file);
    assert!(bench.tracks("t.json").values().flatten().any(|span| text(&span["name"]).contains(file)));
    let page = bench.text("p.html");
    assert!(page.contains("&lt;img src=x onerror=alert(1)&gt;&quot;&amp;amp") && page.contains("Grid&lt;double&gt;"));
    assert!(["<img", "<b>\"", "<double>", "<script"].iter().all(|markup| !page.contains(markup)));
}

#[test]
fn every_ending_leaves_the_profile_and_keeps_its_status() {
    for (ending, status, signal) in [
        ("abort", 134, Some("SIGABRT")),
        ("heap", 134, Some("SIGABRT")),
        ("error", 134, Some("SIGABRT")),
        ("crash", 139, Some("SIGSEGV")),
        ("overflow", 139, Some("SIGSEGV")),
        ("trap", 133, Some("SIGTRAP")),
        ("wait", 130, Some("SIGINT")),
        ("wait", 143, Some("SIGTERM")),
        ("handled", 7, None),
        ("pthread_exit", 0, None),
    ] {
        // A test that runs in the background inherits an ignored SIGINT.
        let (bench, mut command) = (Bench::new(), Command::new("env"));
        let profile = bench.all_files(&[ending]);
        command.arg("--default-signal").arg(profile.get_program()).args(profile.get_args()).current_dir(&bench.0);
        command.envs(profile.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        if ending == "wait" {
            BufReader::new(child.stdout.take().unwrap()).lines().next();
            output(Command::new("sh").arg("-c").arg(format!("kill -{} {}", status - 128, child.id()))).unwrap();
        }
        let done = child.wait_with_output().unwrap();
        let context = format!("{ending}:\n{}", errors(&done));
        assert_eq!(done.status.code().or(done.status.signal().map(|it| 128 + it)), Some(status), "{context}");
        assert_eq!(errors(&done).matches("profile of").count(), 1, "{context}");
        let summary = bench.json("p.json");
        assert!(
            summary["signal"].as_str() == signal && named(&summary["kernels"], RELAX)["launches"] == 15,
            "{context}"
        );
        assert!(bench.text("p.html").ends_with("</html>\n"));
        let crashed = |span: &Value| span["cat"] == "kernel" && text(&span["name"]).starts_with("main");
        assert_eq!(bench.tracks("t.json").values().flatten().any(crashed), ending == "crash");
    }
}

#[test]
fn ranks_and_children_keep_their_files_apart() {
    let bench = Bench::new();
    for (variable, rank) in [("OMPI_COMM_WORLD_RANK", "0"), ("PMI_RANK", "1")] {
        output(bench.ferry(NEWEST, "profile --json p.json", &RUNS).arg("exit").env(variable, rank)).unwrap();
    }
    assert_eq!(bench.files(), ["p.rank0.json", "p.rank1.json"]);
    assert_eq!(bench.json("p.rank1.json")["rank"], 1);

    let bench = Bench::new();
    output(bench.ferry(NEWEST, "profile --json p.json", &RUNS).arg("fork")).unwrap();
    let [parent, child] = &bench.files()[..] else { panic!("{:?}", bench.files()) };
    let launches = |file| list(&bench.json(file)["kernels"]).map(|it| it["launches"].as_u64().unwrap()).sum::<u64>();
    assert_eq!((launches(parent), launches(child)), (16, 2));
}

#[test]
fn a_long_run_is_counted_whole_in_bounded_memory() {
    let (bench, launches) = (Bench::new(), 1_600_000);
    let growth = output(&mut bench.all_files(&["long", &launches.to_string()])).unwrap();
    assert!(growth.trim().parse::<u64>().unwrap() < 24 << 10, "grew by {growth} KiB");
    assert_eq!(named(&bench.json("p.json")["kernels"], "idle")["launches"], launches);
    assert!(bench.text("t.json").lines().count() < 201_000 && bench.text("p.html").len() < 2 << 20);
}

#[test]
fn the_variable_of_llvm_writes_only_the_trace() {
    let bench = Bench::new();
    let done =
        bench.ferry(NEWEST, "run", &RUNS).arg("exit").env("LIBOMPTARGET_PROFILE", "Trace.json").output().unwrap();
    assert_eq!((errors(&done), bench.files()), (String::new(), vec!["Trace.json".into()]));
    assert_eq!(bench.tracks("Trace.json").values().flatten().filter(|span| span["cat"] == "kernel").count(), 16);
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_run() {
    let program = RUNS.display();
    for (options, reason) in [
        ("--json missing/p.json".into(), "No such file"),
        ("--html .".into(), "is a folder"),
        ("--json p --trace p".into(), "two options"),
        (format!("--trace {program}"), "is a program"),
    ] {
        let done = Bench::new().ferry(NEWEST, &format!("profile {options}"), &RUNS).arg("abort").output().unwrap();
        assert!(done.status.code() == Some(2) && errors(&done).contains(reason), "{}", errors(&done));
    }
}
