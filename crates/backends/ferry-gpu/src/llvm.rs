//! The user's own LLVM: the one that is named, or else the one that the program was linked with.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ferry_sys::files::MappedFiles;

/// Where an installation may keep its libraries.
const LIBRARY_FOLDERS: [&str; 4] = ["lib", "lib/x86_64-unknown-linux-gnu", "lib/x86_64-pc-linux-gnu", "lib64"];

#[derive(Debug, Clone, Copy, Default)]
pub struct Llvm {
    /// The folder that holds its `bin` and `lib`.
    pub named: Option<&'static Path>,
    /// `None` if the program is this process.
    pub linked: Option<&'static Linked>,
}

/// What a program's libraries tell of its LLVM.
#[derive(Debug)]
pub struct Linked {
    /// The folder of its libomp.
    folder: Option<PathBuf>,
    release: Option<u32>,
}

impl Linked {
    /// From the names of the libraries that the program asks for, and the files that it gets.
    pub fn new<'a>(sonames: impl Iterator<Item = &'a str>, mut files: impl Iterator<Item = &'a Path>) -> Self {
        let release = |soname: &str| soname.strip_prefix("libomptarget.so.")?.split('.').next()?.parse().ok();
        let is_libomp =
            |file: &&Path| file.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"libomp.so"));
        let folder = files.find(is_libomp).and_then(|file| Some(file.canonicalize().ok()?.parent()?.to_owned()));
        Self { folder, release: sonames.filter_map(release).max() }
    }

    fn of_this_process() -> &'static Self {
        static LINKED: OnceLock<Linked> = OnceLock::new();
        LINKED.get_or_init(|| {
            let mut sonames = Vec::new();
            ferry_sys::objects::for_each(|it| {
                sonames.extend(it.needed().map(|name| name.to_string_lossy().into_owned()))
            });
            Self::new(sonames.iter().map(String::as_str), MappedFiles::read().paths())
        })
    }
}

impl Llvm {
    fn linked(self) -> &'static Linked {
        self.linked.unwrap_or_else(Linked::of_this_process)
    }

    /// The release whose libomptarget the program asks for. One that was linked with ferry's does not say.
    pub fn release(self) -> Option<u32> {
        self.linked().release
    }

    /// Its libraries whose names start with `prefix`, in order of name.
    pub fn libraries(self, prefix: &str) -> Vec<PathBuf> {
        let folders = match self.named {
            Some(named) => LIBRARY_FOLDERS.map(|folder| named.join(folder)).to_vec(),
            None => Vec::from_iter(self.linked().folder.clone()),
        };
        let entries = folders.iter().flat_map(std::fs::read_dir).flatten().flatten();
        let matching = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        let mut files = Vec::from_iter(matching.map(|entry| entry.path()));
        files.sort();
        files
    }

    /// Its program `name`. Unless the installation is named, one that is called after the release comes first.
    pub fn program(self, name: &str) -> Option<PathBuf> {
        if let Some(named) = self.named {
            return Some(named.join("bin").join(name)).filter(|file| file.is_file());
        }
        let beside = self.linked().folder.iter().flat_map(|it| it.ancestors().skip(1).take(2)).map(|it| it.join("bin"));
        let path = std::env::var_os("PATH").filter(|_| trusts_environment()).unwrap_or_default();
        let folders = Vec::from_iter(beside.chain(std::env::split_paths(&path).filter(|it| it.is_absolute())));
        let names = self.release().map(|release| format!("{name}-{release}")).into_iter().chain([name.to_owned()]);
        names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name))).find(|file| file.is_file())
    }
}

/// Whether the environment may choose code to run, which it may not in a set-user-ID program.
pub fn trusts_environment() -> bool {
    // SAFETY: it only reads what the kernel has passed to the process.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}
