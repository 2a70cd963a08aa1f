//! `ferry check` on real programs: each defect and its correct twin, with arrays of several lengths and places.
//!
//! A program in `tests/programs/check` holds many scenarios; see `scenario.h`. The comments before one say more:
//!
//! ```text
//! // finds: "kind" "a" "b"   the wrong form ends with 23 and this one kind of finding, which has these texts
//! // warns: "kind" "a"       the same, with the status 0
//! // needs: keys             the defect is certain to be seen only with memory protection keys
//! // needs: once             the array does not matter
//! // <- here                 in the scenario: the finding names this line
//! ```
//!
//! Those in `cases` are whole programs, as [`Case`] describes them.

mod advice;
mod program;

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferry_tests::case::Case;
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{LOOPBACK_MPI, clean_command, ferry, output, root};
use libtest_mimic::{Arguments, Trial};
use program::{CLEAN, Program, status_and_errors};
use serde_json::Value;

const LENGTHS: [&str; 3] = ["6", "1001", "600001"];
const PLACES: [&str; 3] = ["stack", "heap", "static"];
const VECTORISED: &[&str] = &["-O3", "-mavx2", "-Xarch_device", "-mavx2"];
const FOUND_ERRORS: i32 = 23;
const INCOMPLETE: i32 = 24;

#[derive(Clone, Default)]
struct Scenario {
    name: String,
    /// The kind, and then other texts. There are none for a scenario that has no wrong form.
    texts: Vec<String>,
    is_error: bool,
    needs: String,
}

fn scenarios(source: &Path) -> Result<Vec<Scenario>> {
    let (mut all, mut next) = (Vec::<Scenario>::new(), Scenario::default());
    let file = source.file_name().unwrap_or_default().to_string_lossy();
    for (line, number) in std::fs::read_to_string(source)?.lines().map(str::trim).zip(1..) {
        let name =
            line.strip_prefix("SCENARIO(").or(line.strip_prefix("case ('")).and_then(|it| it.split([')', '\'']).next());
        match line.trim_start_matches(['/', '!', ' ']).split_once(": ") {
            Some((key @ ("finds" | "warns"), texts)) => {
                (next.texts, next.is_error) = (shlex::split(texts).context("unmatched quotes")?, key == "finds");
            }
            Some(("needs", needs)) => next.needs = needs.into(),
            _ if line.contains("<- here") => {
                all.last_mut().context("no scenario")?.texts.push(format!("{file}:{number}:"))
            }
            _ => all.extend(name.map(|name| Scenario { name: name.into(), ..std::mem::take(&mut next) })),
        }
    }
    Ok(all)
}

/// `FERRY_CHECK_KEYS=off` runs the suite as on a machine without them.
fn has_keys() -> bool {
    std::env::var("FERRY_CHECK_KEYS").as_deref() != Ok("off")
        && std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|info| info.contains(" ospke"))
}

fn play(program: &Program, scenario: &Scenario, [length, place]: [&str; 2], keys: bool) -> Result<()> {
    let run = |form| -> Result<_> {
        let mut command = program.under_check(&[], &[&scenario.name, length, place, form])?;
        Ok(status_and_errors(&command.env("FERRY_CHECK_KEYS", if keys && has_keys() { "on" } else { "off" }).output()?))
    };
    let (status, errors) = run("right")?;
    ensure!(status == Some(0) && errors == CLEAN, "the correct form ends with {status:?}:\n{errors}");

    // Without keys, the runtime's own use of the stack can spend the steps.
    let needs_keys = |kind: &str| scenario.needs == "keys" || kind == "stale on host" && place == "stack";
    let Some(kind) = scenario.texts.first().filter(|kind| keys && has_keys() || !needs_keys(kind)) else {
        return Ok(());
    };
    let (status, errors) = run("wrong")?;
    let (expected, level) = if scenario.is_error { (FOUND_ERRORS, "error") } else { (0, "warning") };
    let mut titles = errors.lines().filter(|line| line.starts_with("error: ") || line.starts_with("warning: "));
    let is_one_kind = titles.all(|title| title.starts_with(&format!("{level}: {kind}: ")));
    ensure!(status == Some(expected) && is_one_kind, "the wrong form ends with {status:?}:\n{errors}");
    scenario.texts.iter().try_for_each(|text| {
        errors.contains(text).then_some(()).with_context(|| format!("{text:?} is missing:\n{errors}"))
    })
}

fn sarif_holds_each_finding_with_its_places(program: &Program) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let options = ["--sarif", &file.path().to_string_lossy()];
    let done = program
        .under_check(&options, &["read_while_resident", "9", "heap", "wrong"])?
        .current_dir(root().join("tests"))
        .output()?;
    let log: Value = serde_json::from_reader(file.reopen()?)?;
    let (run, result) = (&log["runs"][0], &log["runs"][0]["results"][0]);
    ensure!(
        done.status.code() == Some(FOUND_ERRORS) && log["version"] == "2.1.0" && run["results"][1].is_null(),
        "{log:#}"
    );
    ensure!(
        result["ruleId"] == "stale-on-host" && result["level"] == "error" && result["occurrenceCount"] == 5,
        "{log:#}"
    );
    let mut rules = run["tool"]["driver"]["rules"].as_array().into_iter().flatten();
    ensure!(rules.any(|rule| rule["id"] == result["ruleId"]), "{log:#}");
    for (location, text) in [
        (&result["locations"][0], "kept = data[n - 1]"),
        (&result["relatedLocations"][0], "data[n - 1] += 1"),
        (&result["relatedLocations"][2], "target data"),
    ] {
        let place = &location["physicalLocation"];
        let source =
            std::fs::read_to_string(root().join(place["artifactLocation"]["uri"].as_str().context("no uri")?))?;
        let line = source.lines().nth(place["region"]["startLine"].as_u64().context("no line")? as usize - 1);
        ensure!(line.is_some_and(|line| line.contains(text)), "{line:?} in {log:#}");
    }
    Ok(())
}

fn sarif_fingerprints_survive_an_edit() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (source, original) =
        (folder.path().join("a.c"), std::fs::read_to_string(Program::source_of("cases/short_update.c"))?);
    let result = |text: String, flags| -> Result<Value> {
        std::fs::write(&source, text)?;
        Program::at(source.clone(), flags, folder.path()).under_check(&["--sarif", "log"], &[])?.output()?;
        Ok(serde_json::from_slice::<Value>(&std::fs::read(folder.path().join("log"))?)?["runs"][0]["results"][0].take())
    };
    let [before, after] = [result(original.clone(), &[])?, result(format!("int unrelated;\n\n{original}"), &[])?];
    let fingerprint = &before["partialFingerprints"]["primaryLocationLineHash"];
    ensure!(
        fingerprint.is_string() && *fingerprint == after["partialFingerprints"]["primaryLocationLineHash"],
        "{after:#}"
    );
    ensure!(before["locations"] != after["locations"], "{after:#}");
    let bare = &result(original, &["-g0"])?["locations"][0]["physicalLocation"];
    ensure!(bare["artifactLocation"]["uri"] == "a.c-built-g0" && bare["region"]["endColumn"] == 2, "{bare:#}");
    Ok(())
}

fn suppressions_decide_the_status(program: &Program) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (rules, expected, text) in [
        ("\u{feff}version: 1\r\n# known\r\nStale on host: dat?\r\n", 0, "ferry check: 1 suppressed finding\n"),
        ("*: never_copied_back", 0, "1 suppressed"),
        ("*: staleness.c", 0, "1 suppressed"),
        ("stale on device: data\nstale on host: other", FOUND_ERRORS, "1 error"),
        ("\nstale: data", 2, ":2: `stale` is not a kind"),
    ] {
        std::fs::write(&file, rules)?;
        let options = ["--suppressions", &file.path().to_string_lossy()];
        let (status, errors) =
            status_and_errors(&program.under_check(&options, &["never_copied_back", "9", "heap", "wrong"])?.output()?);
        ensure!(status == Some(expected) && errors.contains(text), "{rules:?} gives {status:?}:\n{errors}");
    }
    Ok(())
}

fn a_program_without_debug_information_is_checked_too(program: &Program) -> Result<()> {
    let (status, errors) =
        status_and_errors(&program.under_check(&[], &["write_one_above", "9", "heap", "wrong"])?.output()?);
    let is_told = errors.contains("error: out of bounds") && errors.contains("build with -g");
    ensure!(status == Some(FOUND_ERRORS) && is_told, "{status:?}:\n{errors}");
    Ok(())
}

fn statuses_and_signals_pass_through(program: &Program) -> Result<()> {
    let script = |text: &str| {
        let mut command = clean_command(ferry(), &[&program.llvm.libdir]);
        command.args(["check", "sh", "-c", text]).arg(&program.binary).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    let (status, errors) = status_and_errors(&script("exit 7").output()?);
    ensure!(status == Some(7) && errors.contains("nothing was checked"), "{status:?}:\n{errors}");
    ensure!(script("kill -USR1 $$").output()?.status.signal() == Some(10));

    // The script hides that its program was killed.
    let killed = Program::new("cases/killed_is_not_clean.c", &[], program.binary.parent().context("no folder")?);
    let (status, errors) = status_and_errors(&script("$1; true").arg(killed.binary()?).output()?);
    ensure!(
        status == Some(INCOMPLETE) && errors.contains("was killed") && !errors.contains(CLEAN),
        "{status:?}:\n{errors}"
    );

    // The findings of several processes are folded, and are printed although the run is cut short.
    program.binary()?;
    let mut child = script("for i in 1 2; do $0 far_above 9 heap wrong; done; echo; exec sleep 100").spawn()?;
    BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut String::new())?;
    output(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]))?;
    let (status, errors) = status_and_errors(&child.wait_with_output()?);
    ensure!(status == Some(FOUND_ERRORS) && errors.contains("seen 2 times"), "{status:?}:\n{errors}");
    Ok(())
}

/// The loader cannot preload from a path with a space, and without the agent in front no `free` is seen.
fn odd_settings_do_not_blind_it(program: &Program) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut command = program.under_check(&[], &["freed", "9", "heap", "wrong"])?;
    command.env("XDG_CACHE_HOME", folder.path().join("my cache"));
    command.env("FERRY_CHECK_SARIF", "").env("FERRY_CHECK_SUPPRESSIONS", "");
    let (status, errors) = status_and_errors(&command.output()?);
    ensure!(status == Some(FOUND_ERRORS) && errors.starts_with("error: freed while mapped"), "{status:?}:\n{errors}");
    Ok(())
}

fn every_rank_of_an_mpi_job_is_checked(program: &Program) -> Result<()> {
    let mut mpicc = Command::new("mpicc");
    mpicc.envs(["OMPI_CC", "MPICH_CC"].map(|name| (name, format!("clang-{NEWEST}"))));
    mpicc.arg(&program.source).arg("-L").arg(&program.llvm.libdir);
    output(mpicc.args(["-O2", "-g", "-fopenmp", "-fopenmp-targets=x86_64-pc-linux-gnu", "-o"]).arg(&program.binary))?;
    let run = |arguments: &[&str]| -> Result<_> {
        let mut command = clean_command("timeout", &[&program.llvm.libdir]);
        command.args(["--signal=KILL", "120"]).arg(ferry());
        command.args(["check", "mpirun", "-n", "2"]);
        let permissions =
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"];
        command.envs(permissions.map(|name| (name, "1")));
        command.envs(LOOPBACK_MPI).env_remove("OMPI_MCA_btl_vader_single_copy_mechanism");
        Ok(status_and_errors(&command.arg(&program.binary).args(arguments).output()?))
    };
    let (status, errors) = run(&[])?;
    ensure!(status == Some(0) && errors.ends_with(CLEAN) && !errors.contains("note:"), "{status:?}:\n{errors}");
    let (status, errors) = run(&["wrong"])?;
    let is_told = ["stale on host", "MPI_Sendrecv(", "seen 2 times"].iter().all(|text| errors.contains(text));
    ensure!(status == Some(FOUND_ERRORS) && is_told, "{status:?}:\n{errors}");
    Ok(())
}

fn other_processes_run_as_usual() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("bystander");
    output(Command::new("cc").args(["-O0", "-pthread", "-o"]).arg(&program).arg(Program::source_of("bystander.c")))?;
    output(clean_command("timeout", &[]).args(["--signal=KILL", "60"]).arg(ferry()).arg("check").arg(program)).map(drop)
}

/// It is run with memory protection keys, if there are any, and without.
fn check_case(case: &Case) -> Result<()> {
    let (folder, llvm) = (tempfile::tempdir()?, Llvm::new(NEWEST));
    let command = match case.source.extension() == Some("f90".as_ref()) {
        true => vec![Program::at(case.source.clone(), &[], folder.path()).binary()?.into()],
        false => case.build(&llvm, folder.path())?,
    };
    case.check_under(&["check"], &command, &[&llvm.libdir], &[])?;
    case.check_under(&["check"], &command, &[&llvm.libdir], &[("FERRY_CHECK_KEYS", "off")]).context("without keys")
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || Ok(test().map_err(|error| format!("{error:#}"))?))
}

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let names = ["kernels.c", "staleness.c", "storage.c", "innocent.c", "classes.cpp", "arrays.f90"];
    let programs = names.map(|name| Program::new(name, &[], folder.path()));
    let unoptimised = Program::new("staleness.c", &["-O0", "-gz"], folder.path());
    let vectorised = names[..4].iter().filter(|_| is_x86_feature_detected!("avx2"));
    let vectorised: Vec<_> = vectorised.map(|name| Program::new(name, VECTORISED, folder.path())).collect();
    let mut trials = Vec::new();
    for program in programs.iter().chain([&unoptimised]).chain(&vectorised) {
        for (index, scenario) in scenarios(&program.source)?.into_iter().enumerate() {
            // Each length meets each place in every third scenario, and each is tried without keys as often.
            let with_keys = (0..LENGTHS.len()).map(|length| (length, true));
            let runs = if scenario.needs == "once" || !program.flags.is_empty() { 1 } else { LENGTHS.len() + 1 };
            for (length, keys) in with_keys.chain([(index % LENGTHS.len(), false)]).take(runs) {
                let array = [LENGTHS[length], PLACES[(index / if keys { 1 } else { 3 } + length) % PLACES.len()]];
                let file = program.binary.file_name().unwrap_or_default().to_string_lossy();
                let name = format!(
                    "{file}::{}::{}{}",
                    scenario.name,
                    array.join("_"),
                    if keys { "" } else { "_without_keys" }
                );
                let (program, scenario) = (Arc::clone(program), scenario.clone());
                trials.push(trial(name, move || play(&program, &scenario, array, keys)));
            }
        }
    }
    let bare = Program::new("kernels.c", &["-g0", "-O0"], folder.path());
    let ranks = Program::new("ranks.c", &[], folder.path());
    type Test = fn(&Program) -> Result<()>;
    let others: [(_, _, Test); _] = [
        ("sarif", &programs[1], sarif_holds_each_finding_with_its_places),
        ("suppressions", &programs[1], suppressions_decide_the_status),
        ("no_debug_information", &bare, a_program_without_debug_information_is_checked_too),
        ("statuses_and_signals", &programs[0], statuses_and_signals_pass_through),
        ("odd_settings", &programs[2], odd_settings_do_not_blind_it),
        ("mpi", &ranks, every_rank_of_an_mpi_job_is_checked),
    ];
    for (name, program, test) in others {
        let program = Arc::clone(program);
        trials.push(trial(name.into(), move || test(&program)));
    }
    for case in Case::all_in(&Program::source_of("cases"), &["c", "cpp", "f90"])? {
        trials.push(trial(format!("cases::{}", case.name()), move || check_case(&case)));
    }
    for (name, mistakes) in [("mistakes.c", 15), ("mistakes.f90", 4)] {
        trials.push(trial(format!("advice::{name}"), move || advice::ends_every_finding(name, mistakes)));
    }
    trials.push(trial("sarif_fingerprints".into(), sarif_fingerprints_survive_an_edit));
    trials.push(trial("other_processes".into(), other_processes_run_as_usual));
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    drop(folder);
    conclusion.exit()
}
