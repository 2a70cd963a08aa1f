//! Fortran programs that Flang builds, and C programs that make Classic Flang's calls.
//!
//! Beside the settings of any [`Case`], `! with:` names files that are compiled apart, without ferry's flags, and
//! `! prints:` lists the lines of standard output.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use ferry_tests::case::Case;
use ferry_tests::toolchain::{Llvm, NEWEST, UNSTABLE};
use ferry_tests::{clean_command, ferry, output, root};
use libtest_mimic::{Arguments, Trial};

fn ferry_flags(options: &[&str]) -> Result<Vec<String>> {
    Ok(output(Command::new(ferry()).arg("flags").args(options))?.split_whitespace().map(String::from).collect())
}

fn flang(llvm: &Llvm, folder: &Path) -> Command {
    let mut flang = llvm.driver("flang");
    flang.args(["-O2", "-fopenmp", "-fopenmp-version=52", "-fopenmp-targets=x86_64-pc-linux-gnu"]).current_dir(folder);
    flang
}

fn fortran(version: u32, case: &Case, folder: &Path) -> Result<()> {
    let (llvm, program) = (Llvm::new(version), folder.join(case.name()));
    let mut build = flang(&llvm, folder);
    build.arg(&case.source).args(case.setting("flags"));
    for source in case.setting("with").iter().map(|name| case.source.with_file_name(name)) {
        let unit = folder.join(source.file_name().unwrap_or_default()).with_added_extension("o");
        let mut compile =
            if source.extension() == Some("c".as_ref()) { llvm.compiler(&source) } else { flang(&llvm, folder) };
        output(compile.arg("-c").arg(&source).arg("-o").arg(&unit))?;
        build.arg(unit);
    }
    output(build.args(ferry_flags(&["--fortran"])?).arg("-o").arg(&program))?;

    for device in ["cpu", "isolated"] {
        case.check(std::slice::from_ref(&program), &[&llvm.libdir], &[("FERRY_DEVICE", device)])?;
    }
    if let expected @ [_, ..] = &case.setting("prints")[..] {
        let printed = output(clean_command(&program, &[]).env("OMP_TARGET_OFFLOAD", "mandatory"))?;
        ensure!(printed.lines().eq(expected), "standard output is:\n{printed}");
    }
    Ok(())
}

fn classic_flang(case: &Case, folder: &Path) -> Result<()> {
    let (kernels, program) = (case.source.with_file_name("common/kernels.c"), folder.join(case.name()));
    output(Command::new("cc").args(["-shared", "-fPIC", "-o", "kernels.so"]).arg(kernels).current_dir(folder))?;
    let mut host = Command::new("cc");
    host.arg(&case.source).args(case.setting("flags")).args(ferry_flags(&[])?);
    output(host.args(["-lomptarget", "-o"]).arg(&program).current_dir(folder))?;
    case.check(&[program], &[], &[])
}

fn the_bitcode_is_what_its_source_assembles_to() -> Result<()> {
    let run = |script: String| {
        output(
            Command::new("sh")
                .args(["-ec", &script])
                .current_dir(root().join("crates/front/llvm/ferry-flang-rt/inline")),
        )
    };
    let fresh = run(format!("llvm-as-{NEWEST} < loops.ll | llvm-dis-{NEWEST}"))?;
    ensure!(fresh == run(format!("llvm-dis-{NEWEST} < loops.bc"))?, "loops.bc is out of date; see loops.ll");
    Ok(())
}

fn main() -> Result<()> {
    type Run = fn(&Case, &Path) -> Result<()>;
    let subjects: [(_, _, _, Run); _] = [
        ("fortran", "tests/programs/fortran", "f90", |case, folder| fortran(NEWEST, case, folder)),
        ("flang23", "tests/programs/fortran", "f90", |case, folder| fortran(UNSTABLE, case, folder)),
        ("examples", "examples", "f90", |case, folder| fortran(NEWEST, case, folder)),
        ("classic_flang", "tests/programs/classic_flang", "c", classic_flang),
    ];
    let mut trials = vec![Trial::test("the_bitcode_is_what_its_source_assembles_to", || {
        Ok(the_bitcode_is_what_its_source_assembles_to()?)
    })];
    for (subject, folder, extension, run) in subjects {
        for case in Case::all_in(&root().join(folder), &[extension])? {
            trials.push(Trial::test(format!("{subject}::{}", case.name()), move || {
                Ok(run(&case, tempfile::tempdir()?.path()).map_err(|error| format!("{error:#}"))?)
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
