//! Builds for ThreadSanitizer and AddressSanitizer: the flags that they take, and what a program shows to be missing.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use ferry_model::ImageFormat;
use ferry_sys::sanitizer::Sanitizer;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
use object::{Object, ObjectSection, ObjectSymbol, ReadCache};

use crate::images;
use crate::program::{Linkage, NeededLibrary};

/// The longest access that clang's ThreadSanitizer instruments.
const LONGEST_ACCESS: usize = 16;
/// A race is dropped if the earlier access has left the sanitizer's history. This holds about 300,000 accesses of each
/// fiber, three times the default; more makes each race slower to report. GCC's may take the number for an exponent.
const LONGER_HISTORY: &str = "history_size=8";

pub enum Family {
    Clang,
    Gcc,
}

pub struct Compiler {
    command: OsString,
    pub family: Family,
}

fn ask(compiler: &OsStr, question: &str) -> Result<String> {
    let answer = Command::new(compiler).arg(question).output();
    let answer = answer.with_context(|| format!("cannot run the compiler {}", compiler.display()))?;
    Ok(String::from_utf8_lossy(&answer.stdout).trim().into())
}

/// `clang` or `clang-N`, with the highest version in `PATH`.
fn newest_clang() -> Option<OsString> {
    let folders = std::env::split_paths(&std::env::var_os("PATH")?).collect::<Vec<_>>();
    let names =
        folders.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten()).map(|it| it.file_name());
    let version = |name: &OsStr| match name.to_str()?.strip_prefix("clang")? {
        "" => ask(name, "-dumpversion").ok()?.split('.').next()?.parse().ok(),
        suffix => suffix.strip_prefix('-')?.parse::<u32>().ok(),
    };
    names.filter_map(|name| Some((version(&name)?, name))).max().map(|(_, name)| name)
}

impl Compiler {
    pub fn find(named: Option<OsString>) -> Result<Self> {
        let command =
            named.or_else(newest_clang).context("there is no clang in PATH; name a compiler with --compiler")?;
        let family = match ask(&command, "--version")? {
            text if text.contains("flang") => bail!("Flang has no sanitizers; for Fortran, use --compiler gfortran"),
            text if text.contains("clang") => Family::Clang,
            text if text.contains("Free Software Foundation") => Family::Gcc,
            _ => bail!("{} is neither clang nor GCC", command.display()),
        };
        Ok(Self { command, family })
    }

    /// One list serves for compiling and for linking.
    pub fn flags(&self, sanitizer: Sanitizer) -> Result<String> {
        let own = match (&self.family, sanitizer) {
            // Masked and gathering vector instructions are not instrumented. Each device loads a copy of the executable.
            (Family::Gcc, Sanitizer::Thread) => "-fPIC -fno-tree-loop-vectorize".into(),
            (Family::Gcc, Sanitizer::Address) => "-fPIC".into(),
            // No other flag keeps `simd` loops scalar.
            (Family::Clang, Sanitizer::Thread) => {
                self.shared_runtime("tsan")? + " -mno-implicit-float -Wno-pass-failed"
            }
            (Family::Clang, Sanitizer::Address) => self.shared_runtime("asan")?,
        };
        Ok(format!("-g -fsanitize={} -fno-omit-frame-pointer {own}", sanitizer.option()))
    }

    /// The flags that link one of clang's shared libraries. The driver's own way would put the static one, or start-up
    /// code, into the device image too.
    fn shared_runtime(&self, name: &str) -> Result<String> {
        for file in [format!("libclang_rt.{name}.so"), format!("libclang_rt.{name}-x86_64.so")] {
            let path = PathBuf::from(ask(&self.command, &format!("-print-file-name={file}"))?);
            if let Some(folder) = path.parent().filter(|_| path.is_absolute() && path.exists()) {
                let folder = folder.display();
                return Ok(format!(
                    "-fno-sanitize-link-runtime -L{folder} -Wl,-rpath,{folder} -Wl,--push-state,--no-as-needed -l:{file} \
                     -Wl,--pop-state -Qunused-arguments"
                ));
            }
        }
        let version = ask(&self.command, "-dumpversion")?;
        bail!(
            "{} has no libclang_rt.{name}; install compiler-rt, which Debian and Ubuntu call libclang-rt-{}-dev",
            self.command.display(),
            version.split('.').next().unwrap_or_default()
        )
    }
}

/// Makes `command` suit the sanitizer among its program's `libraries`, and says what the build lacks.
pub fn prepare(command: &mut Command, program: &Path, libraries: &[NeededLibrary]) -> Result<()> {
    // Each team of a region may get new threads from libgomp, far more than there are cores for them to spin on.
    if libraries.iter().any(|it| it.soname.starts_with("libtsan.")) && std::env::var_os("OMP_WAIT_POLICY").is_none() {
        command.env("OMP_WAIT_POLICY", "passive");
    }
    // Each device loads a copy of the executable, and a sanitizer does not work twice in one process.
    if libraries.iter().any(NeededLibrary::is_libgomp)
        && let Some(sanitizer) = linked_statically(program)
        && Linkage::of(program).is_some_and(|it| it.has_gcc_constructs)
    {
        let (name, option) = (program.display(), sanitizer.option());
        bail!(
            "{name} has {} linked in statically, which devices cannot share; link it again without -static-lib{}san, and \
             with $(ferry flags --sanitize {option} --compiler gcc)",
            sanitizer.name(),
            &option[..1]
        );
    }
    let of_clang = |library: &NeededLibrary| match library.soname.strip_prefix("libclang_rt.")?.get(..4)? {
        "tsan" => Some(Sanitizer::Thread),
        "asan" => Some(Sanitizer::Address),
        _ => None,
    };
    let Some((sanitizer, library)) = libraries.iter().find_map(|it| Some((of_clang(it)?, it))) else { return Ok(()) };
    let (name, flags) = (program.display(), format!("$(ferry flags --sanitize {})", sanitizer.option()));
    if library.path.is_none() {
        bail!("{name} needs {}, which the loader cannot find; link it with {flags}", library.soname);
    }
    let (variable, option) = match sanitizer {
        Sanitizer::Thread => ("TSAN_OPTIONS", LONGER_HISTORY),
        // A build may name other libraries first, and those of the runtimes replace nothing of the C library's.
        Sanitizer::Address => ("ASAN_OPTIONS", "verify_asan_link_order=0"),
    };
    let mut options = OsString::from(format!("{option}:"));
    options.extend(std::env::var_os(variable));
    command.env(variable, options);
    if sanitizer == Sanitizer::Thread && has_unseen_vectors(program) {
        eprintln!(
            "ferry: warning: the kernels of {name} use vectors of over {LONGEST_ACCESS} bytes, in which ThreadSanitizer \
             finds no race\n  help: compile with {flags}"
        );
    }
    Ok(())
}

/// Even a stripped file then exports the allocator, and has the name that the reports start with.
fn linked_statically(program: &Path) -> Option<Sanitizer> {
    let bytes = ReadCache::new(File::open(program).ok()?);
    let file = object::File::parse(&bytes).ok()?;
    file.dynamic_symbols().find(|it| it.is_definition() && it.name() == Ok("malloc"))?;
    let constants = file.section_by_name(".rodata")?.data().ok()?;
    let is_named = |it: &Sanitizer| constants.split(|&byte| byte == 0).any(|text| text == it.name().as_bytes());
    [Sanitizer::Thread, Sanitizer::Address].into_iter().find(is_named)
}

/// The sanitizer that the program's own images for CPU devices are built for.
pub fn of_kernels(program: &Path) -> Option<Sanitizer> {
    [Sanitizer::Thread, Sanitizer::Address].into_iter().find(|&sanitizer| any_image(program, sanitizer, |_| true))
}

fn any_image(program: &Path, sanitizer: Sanitizer, is_it: impl Fn(&object::File<'_>) -> bool) -> bool {
    let Ok(file) = File::open(program).map(ReadCache::new) else { return false };
    let images = images::in_file(&file).unwrap_or_default();
    let mut files =
        images.iter().filter(|it| it.format == ImageFormat::X86_64).flat_map(|it| object::File::parse(it.bytes));
    files.any(|file| file.dynamic_symbols().any(|it| it.name() == Ok(sanitizer.constructor())) && is_it(&file))
}

fn has_unseen_vectors(program: &Path) -> bool {
    // The compiler's own spills lie on the stack.
    let is_wide = |it: Instruction| {
        let is_in_memory = it.op_kinds().any(|kind| kind == OpKind::Memory) && it.mnemonic() != Mnemonic::Lea;
        let is_own = it.is_ip_rel_memory_operand() || it.memory_base() == iced_x86::Register::RSP;
        is_in_memory && !is_own && it.memory_size().size() > LONGEST_ACCESS
    };
    any_image(program, Sanitizer::Thread, |image| {
        let code = image.section_by_name(".text").and_then(|section| section.data().ok()).unwrap_or_default();
        Decoder::new(64, code, DecoderOptions::NONE).into_iter().any(is_wide)
    })
}
