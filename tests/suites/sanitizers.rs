//! Programs that are built with `ferry flags --sanitize`, by clang and by GCC.
//!
//! Beside the settings of any [`Case`], `sanitize:` names the sanitizer, `only:` keeps one compiler, and `finds:` lists what
//! `ferry check` must say. Each run is tried on all cores and on one. The programs that test mappings and regions are
//! correct, so they must give no report.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ferry_tests::case::Case;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry, one_core, output, root, shell_status};
use libtest_mimic::{Arguments, Trial};

/// ThreadSanitizer otherwise sleeps for a second at the end.
const QUICK: (&str, &str) = ("TSAN_OPTIONS", "atexit_sleep_ms=0");

fn flags(sanitizer: &str, compiler: &str) -> Result<Vec<String>> {
    let text = output(Command::new(ferry()).args(["flags", "--sanitize", sanitizer, "--compiler", compiler]))?;
    Ok(text.split_whitespace().map(Into::into).collect())
}

fn build_with_clang(case: &Case, program: &Path, compile: &[String], link: &[String]) -> Result<()> {
    let [compile, link] =
        [("flags", compile), ("link-flags", link)].map(|(key, own)| [own, &case.setting(key)].concat());
    Llvm::new(NEWEST).build(&case.source, program, &compile, &link)
}

fn build(case: &Case, family: &str, sanitizer: &str, folder: &Path) -> Result<PathBuf> {
    let compiler = match (family, case.source.extension().and_then(|it| it.to_str())) {
        ("clang", Some("cpp")) => format!("clang++-{NEWEST}"),
        ("clang", _) => format!("clang-{NEWEST}"),
        (_, Some("f90")) => "gfortran".into(),
        (_, Some("cpp")) => "g++".into(),
        _ => "gcc".into(),
    };
    let prefix = if family == "gcc" { std::env::var("TEST_GCC").unwrap_or_default() } else { String::new() };
    let (compiler, program) = (prefix + &compiler, folder.join(case.name()));
    let compile = |own: &[&str], file: &Path| {
        let mut command = Command::new(&compiler);
        command.args(["-O2", "-w"]).args(own).arg(&case.source).args(flags(sanitizer, &compiler)?).arg("-o").arg(file);
        output(command.current_dir(folder))
    };
    let openmp: &[&str] =
        if family == "gcc" { &["-fopenmp"] } else { &["-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu"] };
    if case.setting("plugin").is_empty() {
        compile(openmp, &program)?;
    } else {
        compile(&[openmp, &["-DPLUGIN", "-fPIC", "-shared"]].concat(), &folder.join("plugin.so"))?;
        compile(&[], &program)?;
    }
    Ok(program)
}

/// The status, and standard error.
fn on_ferry(arguments: &[&str], command: &[PathBuf]) -> Result<(i32, String)> {
    let mut run = clean_command("timeout", &[]);
    run.args(["--signal=KILL", "120"]).arg(ferry()).args(arguments).args(command).envs([QUICK]);
    let done = run.current_dir(command[0].parent().context("the program has no folder")?).output()?;
    Ok((shell_status(done.status), String::from_utf8_lossy(&done.stderr).into()))
}

fn expect(arguments: &[&str], command: &[PathBuf], status: i32, texts: &[impl AsRef<str>]) -> Result<String> {
    let (found, errors) = on_ferry(arguments, command)?;
    ensure!(found == status, "{arguments:?}: status {found}, not {status}:\n{errors}");
    for text in texts.iter().map(AsRef::as_ref) {
        ensure!(errors.contains(text), "{arguments:?}: standard error lacks {text:?}:\n{errors}");
    }
    Ok(errors)
}

fn judge(run: &Case, command: &[PathBuf]) -> Result<()> {
    run.run_and_compare(&["run"], command, &[], &[QUICK])?;
    run.run_and_compare(&["run", "taskset", "--cpu-list", &one_core()?], command, &[], &[QUICK])
        .context("on one core")?;
    if run.setting("exit").is_empty() {
        run.run_and_compare(&["profile"], command, &[], &[QUICK]).context("under the profiler")?;
    }
    let mut texts = run.setting("finds");
    let status = if texts.is_empty() { 0 } else { 23 };
    texts.push(if status == 0 { "no findings" } else { "ferry's own checks were off" }.into());
    texts.extend(run.expected_texts().into_iter().filter(|text| !text.contains("Sanitizer")));
    expect(&["check"], command, status, &texts).map(drop)
}

fn suits(case: &Case, family: &str) -> bool {
    case.setting("only").iter().all(|only| only == family)
}

fn judge_runs(case: &Case, family: &str, folder: &Path) -> Result<()> {
    let program = build(case, family, &case.setting("sanitize")[0], folder)?;
    let runs = case.runs().into_iter().filter(|(_, run)| suits(run, family));
    let failures = runs.filter_map(|(name, run)| judge(&run, &[program.clone(), (&name).into()]).context(name).err());
    failures.reduce(|all, next| anyhow::anyhow!("{all:#}\n{next:#}")).map_or(Ok(()), Err)
}

/// Many of these never free their arrays.
fn is_clean(case: &Case, sanitizer: &str, folder: &Path) -> Result<()> {
    let (program, flags) = (folder.join(case.name()), flags(sanitizer, &format!("clang-{NEWEST}"))?);
    build_with_clang(case, &program, &flags, &flags)?;
    case.check_under(&["run"], &[program], &[], &[QUICK, ("ASAN_OPTIONS", "detect_leaks=0")])
}

fn findings_are_like_any_other(racy: &Case, folder: &Path) -> Result<()> {
    let command = [build(racy, "clang", "thread", folder)?, "no_reduction".into()];
    let errors = expect(&["check", "--sarif", "found.sarif", "env"], &command, 23, &["1 error"])?;
    ensure!(!errors.contains("WARNING"), "the sanitizer has printed its report too:\n{errors}");
    let sarif: serde_json::Value = serde_json::from_str(&std::fs::read_to_string(folder.join("found.sarif"))?)?;
    let result = &sarif["runs"][0]["results"][0];
    ensure!(result["ruleId"] == "data-race" && result["relatedLocations"][0].is_object(), "{result:#}");
    ensure!(result["locations"][0]["message"]["text"].as_str().is_some_and(|it| it.contains("4 bytes")), "{result:#}");
    std::fs::write(folder.join("known"), "data race: sum\n")?;
    expect(&["check", "--suppressions", "known"], &command, 0, &["1 suppressed finding"]).map(drop)
}

fn a_build_is_told_what_it_lacks(racy: &Case, folder: &Path) -> Result<()> {
    let (command, all) = ([folder.join("racy"), "simd".into()], flags("thread", &format!("clang-{NEWEST}"))?);
    let without = |part: &str| Vec::from_iter(all.iter().filter(|flag| !flag.contains(part)).cloned());
    let advice = "$(ferry flags --sanitize thread)";

    build_with_clang(racy, &command[0], &[], &all)?;
    expect(&["run"], &command, 0, &["not instrumented", advice])?;
    expect(&["check"], &command, 24, &["not instrumented", advice])?;
    build_with_clang(racy, &command[0], &all, &all)?;
    expect(&["mpi", "-n", "1"], &command, 1, &["cannot follow kernels to other ranks"])?;
    build_with_clang(racy, &command[0], &all, &without("-rpath,/usr"))?;
    expect(&["run"], &command, 126, &["cannot find", advice])?;
    build_with_clang(racy, &command[0], &[without("implicit-float"), vec!["-mavx2".into()]].concat(), &all)?;
    let (_, errors) = on_ferry(&["run"], &command)?;
    ensure!(errors.contains("vectors") && errors.contains(advice), "{errors}");

    for (sanitizer, library) in [("thread", "-static-libtsan"), ("address", "-static-libasan")] {
        let gcc = std::env::var("TEST_GCC").unwrap_or_default() + "gcc";
        let mut link = Command::new(&gcc);
        output(
            link.args(["-fopenmp", "-s", library, "-o"])
                .args([&command[0], &racy.source])
                .args(flags(sanitizer, &gcc)?),
        )?;
        expect(&["check"], &command, 126, &[format!("without {library}")])?;
    }

    let flang = Command::new(ferry()).args(["flags", "--sanitize", "thread", "--compiler", "flang-22"]).output()?;
    ensure!(!flang.status.success() && String::from_utf8_lossy(&flang.stderr).contains("gfortran"));
    Ok(())
}

fn trial(name: String, body: impl FnOnce(&Path) -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || Ok(body(tempfile::tempdir()?.path()).map_err(|error| format!("{error:#}"))?))
}

fn main() -> Result<()> {
    let (programs, mut trials) = (root().join("tests/programs"), Vec::new());
    for case in Case::all_in(&programs.join("sanitize"), &["c", "cpp", "f90"])? {
        for family in ["clang", "gcc"].into_iter().filter(|family| case.runs().iter().any(|it| suits(&it.1, family))) {
            let case = case.clone();
            trials.push(trial(format!("{family}::{}", case.name()), move |folder| judge_runs(&case, family, folder)));
        }
        if case.name() == "races_in_kernels" {
            let other = case.clone();
            trials.push(trial("findings".into(), move |folder| findings_are_like_any_other(&case, folder)));
            trials.push(trial("flags".into(), move |folder| a_build_is_told_what_it_lacks(&other, folder)));
        }
    }
    for subject in ["mapping", "regions"] {
        let is_plain = |case: &Case| {
            case.suits(NEWEST) && ["plugin", "run", "exit"].iter().all(|key| case.setting(key).is_empty())
        };
        for case in Case::all_in(&programs.join(subject), &["c", "cpp"])?.into_iter().filter(is_plain) {
            for sanitizer in ["thread", "address"] {
                let (name, case) = (format!("clean::{sanitizer}::{}", case.name()), case.clone());
                trials.push(trial(name, move |folder| is_clean(&case, sanitizer, folder)));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
