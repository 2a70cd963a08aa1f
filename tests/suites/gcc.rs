//! OpenMP and OpenACC programs that GCC builds. Each fails by itself if its regions share the host's memory.
//!
//! Beside the settings of any [`Case`], `builds:` keeps only some of [`BUILDS`], `under:` names a subcommand other than
//! `run`, and `plugin:` is `linked` or `opened`. A program that is to succeed must also be clean under `ferry check`.
//! `$TEST_GCC` is a prefix for the compilers' names.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ferry_tests::case::Case;
use ferry_tests::{clean_command, ferry, output, root};
use libtest_mimic::{Arguments, Trial};

/// The last loses GCC's table of declared variables, which some builds of GCC never write.
const BUILDS: [(&str, &[&str]); 3] = [
    ("pie", &["-O2", "-fPIE", "-pie"]),
    ("fixed", &["-O1", "-fno-pie", "-no-pie"]),
    ("unlisted", &["-O1", "-Wl,--gc-sections"]),
];

fn build_and_run(case: &Case, build: &str, flags: &[&str], folder: &Path) -> Result<()> {
    let compiler = match case.source.extension().and_then(|it| it.to_str()) {
        Some("f90") => "gfortran",
        Some("cpp") => "g++",
        _ => "gcc",
    };
    let compile = |flags: &[&str], file: &Path| {
        let mut command = Command::new(std::env::var("TEST_GCC").unwrap_or_default() + compiler);
        command.arg("-g").args(flags).args(case.setting("flags")).arg(&case.source).arg("-o").arg(file);
        command.current_dir(folder);
        command
    };
    let (program, plugin) = (folder.join(case.name()), folder.join("plugin.so"));
    let (mut link, mut command) = (compile(flags, &program), vec![program]);
    if let Some(kind) = case.setting("plugin").first() {
        let own = flags.iter().copied().filter(|flag| !flag.to_lowercase().contains("pie"));
        output(&mut compile(&Vec::from_iter(own.chain(["-DPLUGIN", "-fPIC", "-shared"])), &plugin))?;
        link.args((kind == "linked").then_some(&plugin));
        command.push(plugin);
    }
    output(&mut link)?;

    let under = case.setting("under").pop();
    case.run_and_compare(&[under.as_deref().unwrap_or("run")], &command, &[], &[])?;
    if build == "pie" && under.is_none() && case.setting("exit").is_empty() {
        // Reading an old copy is how these programs show that memory is separate.
        std::fs::write(folder.join("proof"), "stale on host: *\nstale on device: *\n")?;
        case.run_and_compare(&["check", "--suppressions", "proof"], &command, &[], &[]).context("under the checker")?;
        case.run_and_compare(&["run", "env"], &command, &[], &[]).context("through a launcher")?;
    }
    Ok(())
}

fn devices_knows_the_program() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("empty.c"), "int main(void) {\n#pragma omp target\n{}\n}\n")?;
    let mut compiler = Command::new(std::env::var("TEST_GCC").unwrap_or_default() + "gcc");
    output(compiler.args(["-fopenmp", "empty.c"]).current_dir(&folder))?;
    let listing = output(clean_command(ferry(), &[]).arg("devices").arg(folder.path().join("a.out")))?;
    ensure!(listing.contains("GCC's regions") && listing.contains("device 3: CPU-3 (CPU) runs image 0"), "{listing}");
    Ok(())
}

fn main() -> Result<()> {
    let mut trials = Vec::new();
    for case in Case::all_in(&root().join("tests/programs/gcc"), &["c", "cpp", "f90"])? {
        let (only, file) = (case.setting("builds"), case.source.file_name().unwrap_or_default().to_string_lossy());
        for (build, flags) in
            BUILDS.into_iter().filter(|(build, _)| only.is_empty() || only.iter().any(|it| it == build))
        {
            let case = case.clone();
            trials.push(Trial::test(format!("{file}::{build}"), move || {
                Ok(build_and_run(&case, build, flags, tempfile::tempdir()?.path())
                    .map_err(|error| format!("{error:#}"))?)
            }));
        }
    }
    trials.push(Trial::test("devices", || Ok(devices_knows_the_program().map_err(|error| format!("{error:#}"))?)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
