//! What can be learnt about a program from its file.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, ReadCache};

const REGISTER: &str = "__tgt_register_lib";
/// The calls that GCC makes for OpenMP's and OpenACC's offload constructs start with these.
const GCC_OFFLOAD: [&str; 2] = ["GOMP_target", "GOACC_"];
const GLIBC_LOADER: &str = "ld-linux-x86-64.so.2";
/// Where the C library looks when `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Finds a program as a shell would.
pub fn locate(name: &Path) -> Result<PathBuf> {
    if name.components().count() > 1 || name.is_absolute() {
        return name.metadata().map(|_| name.to_owned()).with_context(|| format!("cannot find {}", name.display()));
    }
    let is_executable =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    std::env::split_paths(&folders).map(|folder| folder.join(name)).find(is_executable).with_context(|| {
        let hint = if name.is_file() { format!("; did you mean ./{}?", name.display()) } else { String::new() };
        format!("cannot find {} in PATH{hint}", name.display())
    })
}

/// Whether the program starts MPI, from C or from Fortran.
pub fn uses_mpi(program: &Path) -> bool {
    let Ok(bytes) = File::open(program).map(ReadCache::new) else { return false };
    let starts_mpi = |name: &str| name.to_lowercase().starts_with("mpi_init");
    let elf = ElfFile64::<LittleEndian, _>::parse(&bytes);
    elf.is_ok_and(|elf| elf.dynamic_symbols().any(|symbol| symbol.name().is_ok_and(starts_mpi)))
}

/// Whether a program or a library may call the function `name` of another.
pub fn imports(file: &Path, name: &str) -> bool {
    let Ok(bytes) = File::open(file).map(ReadCache::new) else { return false };
    let elf = ElfFile64::<LittleEndian, _>::parse(&bytes);
    elf.is_ok_and(|elf| elf.dynamic_symbols().any(|symbol| symbol.is_undefined() && symbol.name() == Ok(name)))
}

/// How a program gets its offload runtime.
pub struct Linkage {
    /// The dynamic loader that the program names, if it is glibc's. Asked for a listing, another would run the program.
    pub loader: Option<PathBuf>,
    /// Whether an offload runtime is linked into the file itself.
    pub has_own_runtime: bool,
    /// Whether it calls GCC's offload runtime, and whether that is linked into the file itself.
    pub has_gcc_constructs: bool,
    pub has_own_libgomp: bool,
}

impl Linkage {
    /// `None` for a script, or anything else that is not a readable 64-bit ELF file.
    pub fn of(program: &Path) -> Option<Self> {
        let bytes = ReadCache::new(File::open(program).ok()?);
        let elf = ElfFile64::<LittleEndian, _>::parse(&bytes).ok()?;
        let loader = elf.elf_program_headers().iter().find_map(|it| it.interpreter(LittleEndian, &bytes).ok()?);
        // A program that has offload entries and does not import the call that registers them must define it.
        let has_entries = crate::images::has_entries(&bytes);
        let imports = || elf.dynamic_symbols().any(|it| it.name() == Ok(REGISTER) && it.is_undefined());
        let defines = || elf.symbols().next().is_none() || elf.symbols().any(|it| it.name() == Ok(REGISTER));
        let is_gcc_call = |name: &str| GCC_OFFLOAD.iter().any(|prefix| name.starts_with(prefix));
        let has_gcc_constructs = elf.dynamic_symbols().any(|it| it.is_undefined() && it.name().is_ok_and(is_gcc_call));
        // A stripped file still has the start of libgomp's messages.
        let has_messages = || {
            let constants = elf.section_by_name(".rodata").and_then(|it| it.data().ok()).unwrap_or_default();
            constants.windows(11).any(|text| text == b"\nlibgomp: \0")
        };
        let has_own_libgomp = !has_gcc_constructs
            && !has_entries
            && match elf.symbols().next() {
                Some(_) => elf.symbols().any(|it| it.is_definition() && it.name().is_ok_and(is_gcc_call)),
                None => has_messages(),
            };
        let loader = loader.map(|path| PathBuf::from(String::from_utf8_lossy(path).into_owned()));
        let loader = loader.filter(|path| path.file_name().is_some_and(|name| name == GLIBC_LOADER));
        Some(Self {
            loader,
            has_own_runtime: has_entries && !imports() && defines(),
            has_gcc_constructs,
            has_own_libgomp,
        })
    }
}

/// A library that a program or one of its libraries is linked with.
pub struct NeededLibrary {
    pub soname: String,
    /// `None` if the loader does not find it.
    pub path: Option<PathBuf>,
}

impl NeededLibrary {
    pub fn is_libomptarget(&self) -> bool {
        self.soname.starts_with("libomptarget.so")
    }

    pub fn is_libgomp(&self) -> bool {
        self.soname.starts_with("libgomp.so")
    }
}

/// Asks `loader` what it would load for `program`. `command` supplies the environment.
pub fn libraries(loader: &Path, program: &Path, command: &Command) -> Vec<NeededLibrary> {
    let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    // The loader resolves `$ORIGIN` from the path that it is given, and the kernel from the real one.
    let program = program.canonicalize().unwrap_or_else(|_| program.to_owned());
    let mut listing = Command::new(loader);
    let listing =
        listing.arg(program).envs(variables).env("LD_TRACE_LOADED_OBJECTS", "1").stdin(Stdio::null()).output();
    let listing = listing.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let entry = |line: &str| {
        let line = line.trim().rsplit_once(" (0x").map_or(line.trim(), |(entry, _)| entry);
        let (name, path) = line.split_once(" => ").unwrap_or((line, line));
        let soname = Path::new(name).file_name()?.to_str()?;
        Some(NeededLibrary { soname: soname.to_owned(), path: (path != "not found").then(|| path.into()) })
    };
    listing.lines().filter_map(entry).collect()
}
