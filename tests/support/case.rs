//! A self-checking program. It passes by exiting with 0, unless its comments say more:
//!
//! ```text
//! // flags: ...       compiler flags
//! // link-flags: ...  linker flags
//! // links: ferry     link against ferry's library, for symbols that LLVM's lacks
//! // plugin: yes      also built with -DPLUGIN as a shared library, which is passed as argv[1]
//! // clang: 19 [22]   the oldest compiler that builds it, and the newest
//! // measures: WHAT   skipped under `$TEST_UNDER`, which would be measured too
//! // env: A=1 B=2     its environment
//! // exit: 134        the expected status, as a shell reports it
//! // says: "a" "b"    texts that standard error must contain, in any letter case
//! // never-says: "a"  texts that it must not contain
//! // <- here          standard error must name this line as FILE:LINE
//! // run: NAME        one of several runs, with this argument; the lines up to the next are its own
//! ```
//!
//! Offloading is mandatory unless `env` says otherwise, so a region cannot fall back to the host unnoticed.
//! `$TEST_UNDER` is a command to start each program with, such as `valgrind`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::toolchain::Llvm;
use crate::{LOOPBACK_MPI, clean_command, ferry, libdir, output, shell_status};

/// What `ferry run` says when it leaves a program to another runtime.
pub const HANDED_OVER: &str = "running on LLVM's runtime";
const TIME_LIMIT_SECONDS: &str = "120";

#[derive(Clone)]
pub struct Case {
    pub source: PathBuf,
    text: String,
}

impl Case {
    /// The cases in `folder` whose files have one of `extensions`, by name.
    pub fn all_in(folder: &Path, extensions: &[&str]) -> Result<Vec<Self>> {
        let mut sources = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        sources.retain(|source| source.extension().is_some_and(|found| extensions.iter().any(|it| found == *it)));
        sources.sort();
        sources.into_iter().map(|source| Ok(Self { text: std::fs::read_to_string(&source)?, source })).collect()
    }

    pub fn name(&self) -> String {
        self.source.file_stem().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The words after `// KEY:`, or after `! KEY:` in Fortran.
    pub fn setting(&self, key: &str) -> Vec<String> {
        let value = |line: &'_ str| {
            let comment = line.strip_prefix("// ").or_else(|| line.strip_prefix("! "))?;
            let words = shlex::split(comment.strip_prefix(key)?.strip_prefix(':')?);
            // Passing over the line would leave a test that expects nothing.
            Some(words.unwrap_or_else(|| panic!("{}: a quote is not closed in: {line}", self.source.display())))
        };
        self.text.lines().filter_map(value).flatten().collect()
    }

    /// The argument and the expectations of each `run` section. There are none if the program is run just once.
    pub fn runs(&self) -> Vec<(String, Self)> {
        let only = |name: &str| {
            let mut applies = true;
            let lines = self.text.lines().map(|line| {
                let section = line.strip_prefix("// run: ").or_else(|| line.strip_prefix("! run: "));
                applies = section.map_or(applies, |section| section == name);
                if applies { line } else { "" }
            });
            Self { source: self.source.clone(), text: lines.collect::<Vec<_>>().join("\n") }
        };
        self.setting("run").into_iter().map(|name| (name.clone(), only(&name))).collect()
    }

    pub fn suits(&self, clang: u32) -> bool {
        let bounds: Vec<u32> = self.setting("clang").iter().map(|it| it.parse().expect("a version")).collect();
        bounds.first().is_none_or(|&oldest| oldest <= clang) && bounds.get(1).is_none_or(|&newest| clang <= newest)
    }

    /// What standard error must contain.
    pub fn expected_texts(&self) -> Vec<String> {
        let file = self.source.file_name().unwrap_or_default().to_string_lossy();
        let marked = self.text.lines().zip(1..).filter(|(line, _)| line.contains("<- here"));
        self.setting("says").into_iter().chain(marked.map(|(_, number)| format!("{file}:{number}"))).collect()
    }

    /// Builds the case for CPU devices in `folder`, and returns the command line that runs it.
    pub fn build(&self, llvm: &Llvm, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut command = vec![folder.join(self.name())];
        let link = Vec::from_iter(self.setting("links").first().map(|_| format!("-L{}", libdir().display())));
        llvm.build(&self.source, &command[0], &self.setting("flags"), &[link, self.setting("link-flags")].concat())?;
        if !self.setting("plugin").is_empty() {
            command.push(command[0].with_extension("so"));
            let [flags, link] = [["-DPLUGIN", "-fPIC"], ["-shared", "-fPIC"]].map(|words| words.map(String::from));
            llvm.build(&self.source, &command[1], &flags, &link)?;
        }
        Ok(command)
    }

    /// Runs `command` under `ferry run`, with `libdirs` behind ferry's own, and compares with what the case expects.
    pub fn check(&self, command: &[PathBuf], libdirs: &[&Path], variables: &[(&str, &str)]) -> Result<()> {
        let wrapper = shlex::split(&std::env::var("TEST_UNDER").unwrap_or_default()).unwrap_or_default();
        if !wrapper.is_empty() && !self.setting("measures").is_empty() {
            return Ok(());
        }
        let under = Vec::from_iter(["run"].into_iter().chain(wrapper.iter().map(String::as_str)));
        self.check_under(&under, command, libdirs, variables)
    }

    /// Like [`check`](Self::check), with `under` as ferry's own arguments.
    pub fn check_under(
        &self,
        under: &[&str],
        command: &[PathBuf],
        libdirs: &[&Path],
        variables: &[(&str, &str)],
    ) -> Result<()> {
        ensure_loads_ferry(&command[0], libdirs)?;
        self.run_and_compare(under, command, libdirs, variables)
    }

    /// Like [`check_under`](Self::check_under), for a program that shows by itself which runtime it has.
    pub fn run_and_compare(
        &self,
        under: &[&str],
        command: &[PathBuf],
        libdirs: &[&Path],
        variables: &[(&str, &str)],
    ) -> Result<()> {
        let mut run = clean_command("timeout", libdirs);
        run.args(["--signal=KILL", TIME_LIMIT_SECONDS]).arg(ferry()).args(under).envs(LOOPBACK_MPI);
        run.args(command);
        run.env("OMP_TARGET_OFFLOAD", "mandatory").envs(variables.iter().copied());
        run.envs(self.setting("env").iter().filter_map(|pair| pair.split_once('=')));
        let done = run.current_dir(command[0].parent().unwrap_or(Path::new("."))).output()?;
        let status = shell_status(done.status);
        let (out, errors) = (String::from_utf8_lossy(&done.stdout), String::from_utf8_lossy(&done.stderr));
        let expected = self.setting("exit").first().map_or(Ok(0), |status| status.parse())?;
        ensure!(status == expected, "status {status}, not {expected}:\n{out}{errors}");
        ensure!(!errors.contains(HANDED_OVER), "{errors}");

        let has = |text: &str| errors.to_lowercase().contains(&text.to_lowercase());
        for text in self.expected_texts() {
            ensure!(has(&text), "standard error lacks {text:?}:\n{errors}");
        }
        for text in self.setting("never-says") {
            ensure!(!has(&text), "standard error has {text:?}:\n{errors}");
        }
        Ok(())
    }
}

fn ensure_loads_ferry(program: &Path, libdirs: &[&Path]) -> Result<()> {
    let listing = output(clean_command(ferry(), libdirs).args(["run", "ldd"]).arg(program))?;
    let mut runtimes = listing.lines().filter(|line| line.contains("libomptarget")).peekable();
    let ours = runtimes.peek().is_some() && runtimes.all(|line| line.contains(&*libdir().to_string_lossy()));
    ensure!(ours, "the program does not load ferry:\n{listing}");
    Ok(())
}
