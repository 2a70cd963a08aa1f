//! `ferry run`: makes sure that the program will load ferry, and becomes the program.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow, bail, ensure};
use ferry_abi::{NEWER_HELP, SONAMES};
use ferry_device::DeviceNum;
use ferry_inspect::Info;
use ferry_setup::Settings;
use ferry_setup::handover::{CALLED, COMMAND_VARIABLE};
use rustix::fs::Mode;

use crate::program::{self, Linkage, NeededLibrary};
use crate::{devices, fail, handover, launcher, libdir, sanitize};

/// The statuses that `env` and shells use.
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;
/// The runtime of the programs that GCC builds.
const GNU_FILE: &str = "libferry_gnu.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// Use only this kind of device [variable: FERRY_DEVICE]
    #[arg(long, value_name = "KIND", value_parser = ["cpu", "cuda", "amd", "intel", "liboffload", "isolated"], ignore_case = true)]
    device: Option<String>,
    /// The number of CPU devices [default: 4] [variable: FERRY_CPU_DEVICES]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=DeviceNum::LIMIT as i64))]
    cpu_devices: Option<u32>,
    /// Let CPU devices use mapped data where it lies, without copies [variable: FERRY_ZERO_COPY]
    #[arg(long)]
    zero_copy: bool,
    /// Under mpirun or srun, give each rank of a host a default device of its own [variable: FERRY_DEVICE_PER_RANK]
    #[arg(long)]
    device_per_rank: bool,
    /// Log what the runtime does: all, arguments, lookups, table, mappings, kernels, transfers, absent
    /// [variable: LIBOMPTARGET_INFO]
    #[arg(long, value_name = "WORDS", value_parser = info_words, allow_negative_numbers = true)]
    info: Option<String>,
    #[arg(long = CALLED, hide = true, allow_hyphen_values = true)]
    called: Option<OsString>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn info_words(text: &str) -> Result<String, &'static str> {
    Info::parse(&text.to_lowercase()).map(|_| text.into()).ok_or("it should be a bit mask, or words that --help lists")
}

impl Arguments {
    /// Returns only if the program could not be started.
    pub fn run(self) -> ExitCode {
        self.run_with(Vec::new())
    }

    pub fn run_with(self, variables: Vec<(&str, OsString)>) -> ExitCode {
        let program = match program::locate(self.command[0].as_ref()) {
            Ok(program) => program,
            Err(error) => return fail(&error, NOT_FOUND),
        };
        let error = match self.prepare(&program, !variables.is_empty()) {
            Ok(mut command) => exec(command.envs(variables)).context(format!("cannot run {}", program.display())),
            Err(error) => error,
        };
        fail(&error, CANNOT_RUN)
    }

    fn prepare(mut self, program: &Path, is_profiled: bool) -> Result<Command> {
        if let Some(name) = self.called {
            self.command[0] = name;
        }
        let options = [
            ("FERRY_DEVICE", self.device),
            ("FERRY_CPU_DEVICES", self.cpu_devices.map(|count| count.to_string())),
            ("FERRY_ZERO_COPY", self.zero_copy.then(|| "on".into())),
            ("LIBOMPTARGET_INFO", self.info),
        ];
        let variables = Vec::from_iter(options.into_iter().filter_map(|(name, value)| Some((name, value?))));
        // The program will warn of a setting that cannot be read.
        let (mut settings, _) = Settings::read(|name| {
            let option = variables.iter().find(|(known, _)| *known == name);
            option.map(|(_, value)| value.into()).or_else(|| std::env::var_os(name))
        });
        let (mut command, libraries) = on_ferry_with_libraries(program, &self.command, variables)?;
        if !is_profiled && settings.device.is_none() && !libraries.iter().any(NeededLibrary::is_libomptarget) {
            command.envs(std::env::current_exe().map(|path| (COMMAND_VARIABLE, path)));
        }
        let bare = handover::Program::with_libraries(program, libraries);
        bare.apply_to(&mut settings);
        if let Some(why) = bare.probe(&settings)? {
            ensure!(
                !is_profiled,
                "there would be no profile, since ferry {why}\n  help: --device keeps to one kind of device"
            );
            if let Some(command) = bare.on_llvm(&self.command, &settings) {
                eprintln!("ferry: warning: running on LLVM's runtime, since ferry {why}");
                return Ok(command);
            }
            eprintln!("ferry: warning: LLVM's runtime was not found, and ferry {why}");
        }
        if (self.device_per_rank || settings.device_per_rank)
            && let Some(device) = device_of_rank(program, &settings)?
        {
            command.env("OMP_DEFAULT_DEVICE", device.to_string());
        }
        Ok(command)
    }
}

/// Returns only on failure. The program is known to exist.
fn exec(command: &mut Command) -> anyhow::Error {
    match command.exec() {
        error if error.kind() == ErrorKind::NotFound => anyhow!("the interpreter or loader that it names is missing"),
        error => error.into(),
    }
}

/// The ranks of a host take turns through the devices of the program's first kind.
fn device_of_rank(program: &Path, settings: &Settings) -> Result<Option<usize>> {
    let Some(rank) = launcher::local_rank() else {
        eprintln!(
            "ferry: warning: --device-per-rank has no effect outside an MPI job; the order is `mpirun ferry run`"
        );
        return Ok(None);
    };
    Ok((rank as usize).checked_rem(devices::count_first_kind(settings, program)?))
}

/// A command that runs `program` on ferry. `words` start with the name that it was called by.
pub fn on_ferry(
    program: &Path,
    words: &[OsString],
    variables: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<Command> {
    on_ferry_with_libraries(program, words, variables).map(|(command, _)| command)
}

/// Listing a program's libraries takes a process, so the list is passed on.
fn on_ferry_with_libraries(
    program: &Path,
    words: &[OsString],
    variables: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<(Command, Vec<NeededLibrary>)> {
    let mut command = Command::new(program);
    command.arg0(&words[0]).args(&words[1..]).envs(variables).env_remove(COMMAND_VARIABLE);
    let libdir = libdir::unpack()?;
    command.env("LD_LIBRARY_PATH", joined([libdir.clone().into(), inherited("LD_LIBRARY_PATH")]));
    let mut libraries = Vec::new();
    if let Some(linkage) = Linkage::of(program) {
        ensure!(
            !linkage.has_own_runtime,
            "{} has an offload runtime linked in statically, which cannot be replaced; \
                 link it again with $(ferry flags)",
            program.display()
        );
        ensure!(
            !linkage.has_own_libgomp,
            "{} has libgomp linked in statically, which cannot be replaced; link it again without -static",
            program.display()
        );
        ensure!(
            !(linkage.has_gcc_constructs && changes_identity(program)?),
            "{} is set-user-ID or set-group-ID, so the loader ignores ferry; run a copy that is not",
            program.display()
        );
        if let Some(loader) = linkage.loader {
            libraries = program::libraries(&loader, program, &command);
            override_search_path(&mut command, &loader, program, &libdir, &libraries)?;
        }
    }
    // A library that is opened later may have a `DT_RPATH` that leads to LLVM's runtime. It binds to ferry all the same
    // if that is loaded first.
    if !libraries.iter().any(NeededLibrary::is_libomptarget) {
        command.env("LD_PRELOAD", joined([inherited("LD_PRELOAD"), libdir.join(SONAMES[0]).into()]));
    }
    // A script, a launcher or an interpreter may go on to run code of either family.
    if libraries.iter().any(NeededLibrary::is_libgomp) || !libraries.iter().any(NeededLibrary::is_libomptarget) {
        preload_gnu(&mut command, &libdir);
    }
    sanitize::prepare(&mut command, program, &libraries)?;
    Ok((command, libraries))
}

/// Only code that was linked with libgomp binds to this library, and until then it does nothing.
fn preload_gnu(command: &mut Command, libdir: &Path) {
    let own = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").and_then(|(_, value)| value.map(Into::into));
    command.env("LD_PRELOAD", joined([own.unwrap_or_else(|| inherited("LD_PRELOAD")), libdir.join(GNU_FILE).into()]));
    // GCC's AddressSanitizer would refuse to start behind any library, even one that replaces nothing of the C library's.
    command.env("ASAN_OPTIONS", joined(["verify_asan_link_order=0".into(), inherited("ASAN_OPTIONS")]));
}

/// A `DT_RPATH` beats `LD_LIBRARY_PATH`, but a library that is already loaded under the name beats both.
fn override_search_path(
    command: &mut Command,
    loader: &Path,
    program: &Path,
    libdir: &Path,
    libraries: &[NeededLibrary],
) -> Result<()> {
    let name = program.display();
    let is_foreign = |it: &NeededLibrary| {
        it.is_libomptarget() && !it.path.as_ref().is_some_and(|path| libdir::is_runtime(path, libdir))
    };
    if libraries.iter().any(NeededLibrary::is_libomptarget) && changes_identity(program)? {
        bail!("{name} is set-user-ID or set-group-ID, so the loader ignores ferry; link it with $(ferry flags)");
    }
    let mut preloads = Vec::new();
    for NeededLibrary { soname, .. } in libraries.iter().filter(|it| is_foreign(it)) {
        ensure!(
            SONAMES.contains(&soname.as_str()),
            "{name} needs {soname}, whose interface this ferry does not know; {NEWER_HELP}"
        );
        preloads.push(libdir::runtime_named(soname)?.into());
    }
    if preloads.is_empty() {
        return Ok(());
    }
    command.env("LD_PRELOAD", joined([inherited("LD_PRELOAD")].into_iter().chain(preloads)));
    if let Some(NeededLibrary { soname, path }) =
        program::libraries(loader, program, command).into_iter().find(is_foreign)
    {
        let path = path.unwrap_or_else(|| soname.into());
        bail!("{name} or LD_PRELOAD names {} by its path; remove that, or link with $(ferry flags)", path.display());
    }
    Ok(())
}

fn changes_identity(program: &Path) -> Result<bool> {
    let file = program.metadata()?;
    let mode = Mode::from_raw_mode(file.mode());
    let changes_user = mode.contains(Mode::SUID) && file.uid() != rustix::process::getuid().as_raw();
    let changes_group = mode.contains(Mode::SGID) && file.gid() != rustix::process::getgid().as_raw();
    Ok(changes_user || changes_group)
}

fn inherited(name: &str) -> OsString {
    std::env::var_os(name).unwrap_or_default()
}

/// An empty entry in a search list would mean the current folder.
fn joined(parts: impl IntoIterator<Item = OsString>) -> OsString {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(OsStr::new(":"))
}
