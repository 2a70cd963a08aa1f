//! `ferry lower`: its output beside clang's, and programs that are built from it.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use ferry_tests::toolchain::{Llvm, NEWEST};
use ferry_tests::{clean_command, ferry, libdir, output, root};
use tempfile::TempDir;

const CLASSIC: &str = "classic";
const CURRENT: &str = "current";
/// Up to version 18, clang maps pointers as the classic ABI does. This one also checks that an older LLVM reads the IR.
const OLDER: u32 = 16;

fn source(name: &str) -> PathBuf {
    root().join("tests/programs/lowering").join(name)
}

/// A folder with the device image for one ABI.
struct Build {
    abi: &'static str,
    llvm: Llvm,
    folder: TempDir,
}

impl Build {
    fn new(abi: &'static str) -> Result<Self> {
        let llvm = Llvm::new(if abi == CLASSIC { OLDER } else { NEWEST });
        let build = Self { abi, llvm, folder: tempfile::tempdir()? };
        build.kernels("image.so", &["-shared", "-fPIC", "-Wl,-Bsymbolic", &format!("-D{}", abi.to_uppercase())])?;
        Ok(build)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.folder);
        command
    }

    fn kernels(&self, name: &str, flags: &[&str]) -> Result<String> {
        output(self.command(format!("clang-{NEWEST}")).arg(source("kernels.c")).args(flags).args(["-o", name]))
    }

    fn lower(&self, name: &str) -> Result<PathBuf> {
        let (description, ir) = (source(&format!("{name}.toml")), format!("{name}.ll"));
        output(self.command(ferry()).arg("lower").arg(description).args([
            "--abi",
            self.abi,
            "--image=image.so",
            "-o",
            &ir,
        ]))?;
        let object = self.folder.path().join(format!("{name}.lowered.o"));
        output(
            self.command(format!("clang-{}", self.llvm.version)).args(["-O1", "-fPIC", "-c", &ir, "-o"]).arg(&object),
        )?;
        Ok(object)
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("program")
    }

    /// Links the program with the `libomptarget.so` in `runtime`.
    fn link(&self, compiler: &mut Command, runtime: &Path) -> Result<Command> {
        let newest = Llvm::new(NEWEST).libdir;
        output(
            compiler.arg(runtime.join("libomptarget.so")).arg(newest.join("libomp.so")).arg("-o").arg(self.program()),
        )?;
        Ok(clean_command(self.program(), &[runtime, &newest]))
    }

    fn host_program(&self, runtime: &Path) -> Result<Command> {
        self.kernels("fallbacks.o", &["-c", "-DON_HOST"])?;
        let mut clang = self.command(format!("clang-{NEWEST}"));
        clang.args(["-w", "fallbacks.o"]).arg(source("host.c")).arg(self.lower("host")?);
        if runtime == libdir() {
            clang.arg("-DSPLIT").arg(self.lower("split")?);
        }
        self.link(&mut clang, runtime)
    }
}

fn errors(done: &Output) -> String {
    String::from_utf8_lossy(&done.stderr).into_owned()
}

/// One construct of `beside_clang.c`: what the runtime was given, and what it did to each host byte.
#[derive(Default)]
struct Trace<'a> {
    name: &'a str,
    items: Vec<&'a str>,
    mappings: BTreeSet<(&'a str, &'a str, &'a str)>,
    copies: BTreeSet<(bool, u64)>,
    attachments: BTreeSet<&'a str>,
}

fn traces(log: &str) -> Result<Vec<Trace<'_>>> {
    let mut traces = Vec::<Trace>::new();
    for line in log.lines() {
        traces.extend(line.strip_prefix("case: ").map(|name| Trace { name, ..Trace::default() }));
        let trace = traces.last_mut().with_context(|| format!("unexpected output:\n{log}"))?;
        let words: Vec<_> = line.split([' ', ',']).filter(|word| !word.is_empty()).collect();
        let event = words.iter().find(|word| ["created", "found", "removed"].contains(word));
        let from = |key: &str| words.iter().position(|word| *word == key).map_or(&[][..], |at| &words[at - 1..]);
        match (from("bytes"), from("attach"), event) {
            _ if line.starts_with("item: ") => trace.items.push(line),
            ([len, _, "at", host, ..], _, Some(event)) => _ = trace.mappings.insert((event, host, len)),
            ([len, _, "from", source, "to", target], ..) => {
                let to_device = line.contains("to the device");
                let host = u64::from_str_radix(if to_device { source } else { target }.trim_start_matches("0x"), 16)?;
                trace.copies.extend((host..host + len.parse::<u64>()?).map(|byte| (to_device, byte)));
            }
            (_, [.., slot, "to", _], _) => _ = trace.attachments.insert(slot),
            _ => ensure!(line.starts_with("case: "), "unexpected line: {line}"),
        }
    }
    Ok(traces)
}

/// Every construct must do to the table and the data what clang's does. All but those in `other_items` must also pass
/// the very same bases, begins, sizes and types.
fn compare_with_clang(abi: &'static str, other_items: &[&str]) -> Result<()> {
    let build = Build::new(abi)?;
    let data =
        ["begin", "end", "update"].into_iter().flat_map(|it| [format!("_data_{it}"), format!("_data_{it}_mapper")]);
    let calls = data.chain(["", "_teams", "_teams_parallel", "_kernel"].map(String::from));
    let mut link: Vec<_> = calls.map(|call| format!("-Wl,--wrap=__tgt_target{call}")).collect();
    link.extend([build.lower("beside_clang")?, libdir().join("libomptarget.so")].map(|it| it.display().to_string()));
    build.llvm.build(&source("beside_clang.c"), &build.program(), &["-O0".into()], &link)?;

    let mut run = clean_command(build.program(), &[libdir(), &build.llvm.libdir]);
    let done = run.env("LIBOMPTARGET_INFO", "mappings,lookups,transfers").output()?;
    let log = errors(&done);
    ensure!(done.status.success(), "{log}");
    let traces = traces(&log)?;
    let (clang, lowered) = traces.split_at(traces.len() / 2);
    ensure!(
        clang.iter().any(|it| !(it.mappings.is_empty() || it.copies.is_empty() || it.attachments.is_empty())),
        "{log}"
    );
    let mut differences = Vec::new();
    for (clang, lowered) in clang.iter().zip(lowered) {
        let name = clang.name;
        let is_same_table = (&clang.mappings, &clang.attachments) == (&lowered.mappings, &lowered.attachments);
        if !is_same_table
            || clang.copies != lowered.copies
            || (clang.items != lowered.items) != other_items.contains(&name)
        {
            let both = log.split("case: ").filter(|part| part.lines().next() == Some(name));
            differences.extend(both);
        }
    }
    ensure!(differences.is_empty(), "clang's, then the lowered one:\n{}", differences.join("\n"));
    Ok(())
}

/// Neither a lone member nor an update needs an item that spans it, and a section with gaps starts at its first element.
const SIMPLER: [&str; 3] = ["section_of_member", "update_members", "update_with_gaps"];

#[test]
fn the_current_abi_agrees_with_clang() -> Result<()> {
    // Clang leaves out the `ATTACH` item of a pointer to arrays.
    compare_with_clang(CURRENT, &[&SIMPLER[..], &["pointer_to_rows"]].concat())
}

#[test]
fn the_classic_abi_agrees_with_an_older_clang() -> Result<()> {
    // A struct that is mapped whole is its own span.
    compare_with_clang(CLASSIC, &[&SIMPLER[..], &["struct_and_member_pointer"]].concat())
}

/// Each ABI with the runtimes that have it.
fn pairings() -> [(&'static str, PathBuf); 3] {
    [(CLASSIC, libdir().into()), (CURRENT, libdir().into()), (CURRENT, Llvm::new(NEWEST).libdir)]
}

#[test]
fn a_c_host_gets_what_its_constructs_say() -> Result<()> {
    pairings().into_iter().try_for_each(|(abi, runtime)| {
        let build = Build::new(abi)?;
        output(&mut build.host_program(&runtime)?).map(drop).with_context(|| format!("{abi} on {}", runtime.display()))
    })
}

#[test]
fn a_fortran_host_maps_allocatables_and_derived_types() -> Result<()> {
    pairings().into_iter().try_for_each(|(abi, runtime)| {
        let build = Build::new(abi)?;
        let mut flang = build.command(format!("flang-{NEWEST}"));
        let mut program = build.link(flang.arg(source("derived.f90")).arg(build.lower("derived")?), &runtime)?;
        output(&mut program).map(drop).with_context(|| format!("{abi} on {}", runtime.display()))
    })
}

#[test]
fn failures_at_run_time_name_their_cause() -> Result<()> {
    let build = Build::new(CURRENT)?;
    let mut program = build.host_program(libdir())?;
    program.arg("fail");
    for (offload, texts) in [
        ("mandatory", &["map(present, to: values[1:count-1])", "solver.f90:17:9 in need_values"][..]),
        ("disabled", &["`need_values` did not run on a device, and it has no host fallback"]),
    ] {
        let done = program.env("OMP_TARGET_OFFLOAD", offload).output()?;
        ensure!(done.status.signal() == Some(6) && texts.iter().all(|text| errors(&done).contains(text)), "{done:?}");
    }
    Ok(())
}

#[test]
fn a_wrong_description_is_quoted_and_leaves_the_output_alone() -> Result<()> {
    let build = Build::new(CURRENT)?;
    let text = "version = 1\nimages = 'image.so'\n[constructs.run]\ndirective = 'target'\nkernel = 'nothing'\n";
    let [description, ir] = ["wrong.toml", "kept.ll"].map(|name| build.folder.path().join(name));
    std::fs::write(&description, text)?;
    std::fs::write(&ir, "kept")?;
    let done = Command::new(ferry()).args(["lower", "--abi=classic", "-o"]).args([&ir, &description]).output()?;
    let expected = format!(
        "ferry: error: {}:5:10: in `run`: image 1 (x86-64 code) exports no kernel `nothing_`; the classic ABI adds an \
         underscore to a kernel's name\n    5 | kernel = 'nothing'\n",
        description.display()
    );
    assert_eq!((done.status.code(), errors(&done), std::fs::read(&ir)?), (Some(1), expected, b"kept".into()));
    Ok(())
}

#[test]
fn the_output_does_not_replace_an_input() -> Result<()> {
    let build = Build::new(CURRENT)?;
    let (description, text) = (build.folder.path().join("d.toml"), "version = 1\nglobals.weights = 'i32[4]'\n");
    std::fs::write(&description, text)?;
    for input in ["./d.toml", "image.so"] {
        let done = build.command(ferry()).args(["lower", "d.toml", "--image=image.so", "-o", input]).output()?;
        ensure!(done.status.code() == Some(1) && errors(&done).contains("is an input"), "{done:?}");
    }
    assert_eq!(std::fs::read_to_string(description)?, text);
    Ok(())
}

#[test]
fn the_example_runs_on_ferry_and_on_llvm() -> Result<()> {
    let printed = output(clean_command(root().join("examples/lowering/run"), &[]).env("FERRY", ferry()))?;
    let checked: Vec<_> = printed.lines().filter_map(|line| Some(line.split_once(": the plate matches")?.0)).collect();
    assert_eq!(checked, ["classic ABI on ferry", "current ABI on ferry", "current ABI on LLVM 22"]);
    Ok(())
}
