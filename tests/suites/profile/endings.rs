//! The program's own signals and descriptors, and MPI jobs that end in every way.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{LOOPBACK_MPI, clean_command, ferry, output, root, shell_status};

use crate::{Bench, build, errors, list, named};

#[test]
fn signals_and_descriptors_are_the_programs() {
    let program = build(NEWEST, "tests/programs/profile/process.c", &[]);
    for (scenario, status, signal) in [
        ("chain", 0, None),
        ("look", 143, Some("SIGTERM")),
        ("raise_again", 143, Some("SIGTERM")),
        ("quit", 9, None),
        ("sigwait", 0, None),
        ("descriptors", 0, None),
    ] {
        let bench = Bench::new();
        let done = bench.ferry(NEWEST, "profile --json p.json", &program).arg(scenario).output().unwrap();
        assert_eq!(shell_status(done.status), status, "{scenario}: {}", errors(&done));
        let summary = bench.json("p.json");
        assert!(summary["signal"].as_str() == signal && summary["kernels"][0]["launches"] == 1, "{scenario}");
        assert!(scenario != "descriptors" || bench.text("data") == "results");
    }
}

static JOB: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = |option| {
        Vec::from_iter(output(Command::new("mpicc").arg(option)).unwrap().split_whitespace().map(String::from))
    };
    let (source, program) =
        (root().join("tests/programs/profile/job.c"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("job"));
    Llvm::new(NEWEST).build(&source, &program, &flags("--showme:compile"), &flags("--showme:link")).unwrap();
    program
});

const ALL_FILES: [&str; 11] = [
    "p.html",
    "p.json",
    "p.rank0.html",
    "p.rank0.json",
    "p.rank1.html",
    "p.rank1.json",
    "p.rank2.html",
    "p.rank2.json",
    "t.rank0.json",
    "t.rank1.json",
    "t.rank2.json",
];

fn job(bench: &Bench, arguments: &[&str]) -> Command {
    let mut mpirun = clean_command("mpirun", &[&Llvm::new(NEWEST).libdir]);
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]).arg(ferry());
    mpirun.args("profile --json p.json --html p.html --trace t.json".split(' ')).arg(&*JOB).args(arguments);
    mpirun.envs(LOOPBACK_MPI).env("OMP_TARGET_OFFLOAD", "mandatory").current_dir(&bench.0);
    mpirun
}

fn assert_whole(bench: &Bench) {
    for file in bench.files() {
        let is_whole = if file.contains(".html") {
            bench.text(&file).ends_with("</html>\n")
        } else {
            bench.json(&file).is_object()
        };
        assert!(is_whole, "{file}");
    }
}

/// Sends `signal` to the launcher, or to rank 0, some time after the first step.
fn interrupt(mut job: Command, signal: &str, to_rank: bool, delay: u64) -> Output {
    let mut child = job.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let rank = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    std::thread::sleep(Duration::from_millis(delay));
    let target = if to_rank { rank } else { child.id().to_string() };
    output(Command::new("sh").arg("-c").arg(signal.replace("PID", &target))).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn a_job_has_one_report_with_its_imbalance() {
    let bench = Bench::new();
    let done = job(&bench, &["10"]).output().unwrap();
    let (report, summary) = (errors(&done), bench.json("p.json"));
    assert!(done.status.success() && report.matches("profile of").count() == 1, "{report}");
    let expected = ["(3 ranks)", "bytes moved +80% on rank 1", "target data map(tofrom: field)"];
    assert!(expected.iter().all(|part| report.contains(part)), "{report}");
    assert_eq!(bench.files(), ALL_FILES);
    assert_eq!(Vec::from_iter(list(&summary["ranks"]).map(|rank| &rank["copies"]["count"])), [20, 60, 20]);
    assert_eq!(named(&summary["variables"], "field")["to_device"]["bytes"], 50 * 8192);

    let again = output(
        Command::new(ferry())
            .args(["report", "p.json", "p.rank0.json", "p.rank1.json", "p.rank2.json"])
            .current_dir(&bench.0),
    );
    assert!(report.contains(&again.unwrap()), "{report}");
}

#[test]
fn mpi_abort_leaves_the_files_of_all_ranks() {
    let bench = Bench::new();
    // As some launchers do, this one then kills the other ranks at once.
    let done = job(&bench, &["10", "abort"]).env("OMPI_MCA_odls_base_sigkill_timeout", "0").output().unwrap();
    assert!(
        done.status.code() == Some(5) && errors(&done).contains("3 ranks, cut short by MPI_Abort"),
        "{}",
        errors(&done)
    );
    assert_eq!(bench.files(), ALL_FILES);
    assert_whole(&bench);
}

#[test]
fn an_interrupted_job_leaves_whole_files() {
    std::thread::scope(|scope| {
        for (signal, delays) in [("kill -INT PID", [0, 13, 170]), ("kill -TERM PID", [3, 47, 90])] {
            scope.spawn(move || {
                for delay in delays {
                    let bench = Bench::new();
                    let mut job = job(&bench, &["-1"]);
                    // So that a busy machine does not decide the test.
                    job.env("OMPI_MCA_odls_base_sigkill_timeout", "2");
                    let done = interrupt(job, signal, false, delay);
                    assert_eq!(bench.files(), ALL_FILES, "{}", errors(&done));
                    assert_whole(&bench);
                    assert_eq!(bench.json("p.rank1.json")["signal"], "SIGTERM");
                    assert_eq!(list(&bench.json("p.json")["ranks"]).count(), 3, "{}", errors(&done));
                }
            });
        }
    });
}

#[test]
fn a_rank_that_is_killed_while_it_writes_breaks_no_file() {
    let (bench, cache) = (Bench::new(), tempfile::tempdir().unwrap());
    output(&mut job(&bench, &["10"])).unwrap();
    for pause in [0, 1, 2, 4, 8, 16, 32, 64] {
        let mut job = job(&bench, &["-1"]);
        job.env("OMPI_MCA_odls_base_sigkill_timeout", "0").env("XDG_CACHE_HOME", cache.path());
        interrupt(job, &format!("kill -TERM PID; sleep 0.{pause:03}; kill -KILL PID || true"), true, 20 + pause);
        assert!(ALL_FILES.iter().all(|file| bench.0.path().join(file).exists()));
        assert_whole(&bench);
    }
}
