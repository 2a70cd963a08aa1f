//! Builds each program under `tests/programs`, and runs it on CPU devices.
//!
//! Debian's newest compiler builds them all. The others build `compilers`, which holds what they encode differently,
//! and clang 23 `mapping` too, unless `$TEST_CLANG` names them. The mapping rules, and all that only clang 23 can build,
//! are also tried on isolated devices and on MPI ranks, and the latter under the checker and the profiler.

use anyhow::{Context, Result};
use ferry_tests::case::Case;
use ferry_tests::root;
use ferry_tests::toolchain::{Llvm, NEWEST, UNSTABLE, tested_versions};
use libtest_mimic::{Arguments, Trial};

const SUBJECTS: [&str; 9] =
    ["compilers", "mapping", "regions", "errors", "process", "dropin", "interface", "lifetime", "messages"];

fn build_and_run(case: &Case, llvm: &Llvm) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (command, runs) = (case.build(llvm, folder.path())?, case.runs());
    if runs.is_empty() {
        let is_mapping = case.source.parent().is_some_and(|subject| subject.ends_with("mapping"));
        if llvm.version == NEWEST && is_mapping || !case.suits(NEWEST) {
            for under in [["run", "--device", "isolated"], ["mpi", "-n", "2"]] {
                case.check_under(&under, &command, &[&llvm.libdir], &[]).with_context(|| under.join(" "))?;
            }
        }
        for tool in if case.suits(NEWEST) { &[][..] } else { &["check", "profile"] } {
            case.check_under(&[tool], &command, &[&llvm.libdir], &[]).context(*tool)?;
        }
        return case.check(&command, &[&llvm.libdir], &[]);
    }
    let failures = runs.into_iter().filter_map(|(name, run)| {
        let command = [&command[..], &[name.clone().into()]].concat();
        run.check(&command, &[&llvm.libdir], &[]).with_context(|| format!("run {name}")).err()
    });
    failures.reduce(|all, next| anyhow::anyhow!("{all:#}\n{next:#}")).map_or(Ok(()), Err)
}

fn main() -> Result<()> {
    let mut trials = Vec::new();
    for version in tested_versions() {
        let everything = version == NEWEST || std::env::var_os("TEST_CLANG").is_some();
        for subject in &SUBJECTS[..if everything { SUBJECTS.len() } else { 1 + usize::from(version == UNSTABLE) }] {
            let cases = Case::all_in(&root().join("tests/programs").join(subject), &["c", "cpp"])?;
            trials.extend(cases.into_iter().filter(|case| case.suits(version)).map(|case| {
                let name = format!("clang{version}::{subject}::{}", case.name());
                Trial::test(
                    name,
                    move || Ok(build_and_run(&case, &Llvm::new(version)).map_err(|it| format!("{it:#}"))?),
                )
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
