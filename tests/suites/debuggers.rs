//! `gdb`, `perf` and Valgrind name a kernel and its source line.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, libdir, output, root};

const KERNEL: &str = "_main_l6";

static LLVM: LazyLock<Llvm> = LazyLock::new(|| Llvm::new(NEWEST));
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("spinning");
    LLVM.build(&root().join("tests/programs/command/spinning.c"), &program, &["-gdwarf-4".into()], &[]).unwrap();
    program
});

/// `name` with ferry in its program's path, and all its files in `home`.
fn tool(name: &str, home: &Path, words: &[&str]) -> Command {
    let mut command = clean_command(name, &[libdir(), &LLVM.libdir]);
    command.args(words).current_dir(home).env("HOME", home).env_remove("XDG_CACHE_HOME").env_remove("DEBUGINFOD_URLS");
    command.env("OMP_TARGET_OFFLOAD", "mandatory");
    command
}

fn assert_names(report: &str, texts: &[&str]) {
    texts.iter().for_each(|text| assert!(report.contains(text), "{text} is not in:\n{report}"));
}

#[test]
fn a_backtrace_names_the_kernel_and_its_line() {
    let home = tempfile::tempdir().unwrap();
    let mut gdb = tool("gdb", home.path(), &["-batch", "-ex", "run", "-ex", "backtrace", "--args"]);
    assert_names(&output(gdb.arg(&*PROGRAM).arg("stop")).unwrap(), &[KERNEL, "spinning.c:9", "ferry"]);
}

#[test]
fn perf_names_the_kernel_and_its_line() {
    let home = tempfile::tempdir().unwrap();
    let record = || tool("perf", home.path(), &["record", "--output=perf.data", "--event=cpu-clock:u", "--"]);
    if let Err(refusal) = output(record().arg("true")) {
        assert!(refusal.to_string().contains("perf_event"), "{refusal}");
        return eprintln!("this kernel or container allows no sampling: {refusal}");
    }
    output(record().arg(&*PROGRAM)).unwrap();
    let report = output(&mut tool(
        "perf",
        home.path(),
        &["report", "--input=perf.data", "--stdio", "--sort=dso,symbol,srcline"],
    ))
    .unwrap();
    assert_names(report.lines().find(|line| !line.starts_with('#')).unwrap(), &["kernels-", KERNEL, "spinning.c:10"]);
}

#[test]
fn valgrind_names_the_kernel_and_its_line() {
    let home = tempfile::tempdir().unwrap();
    let done = tool("valgrind", home.path(), &[]).arg(&*PROGRAM).arg("stop").output().unwrap();
    assert_names(&String::from_utf8_lossy(&done.stderr), &["Invalid read of size 1", KERNEL, "spinning.c:9"]);
    assert_eq!(home.path().join(".cache/ferry/images").read_dir().unwrap().count(), 1);
}
