//! Leaves a program to LLVM's runtime when the machine has a GPU for it that ferry cannot drive.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use ferry_device::{Cause, Device, DeviceError};
use ferry_gpu::{Linked, Llvm};
use ferry_inspect::Info;
use ferry_model::{Image, Requires};
use ferry_setup::Settings;
use ferry_setup::handover::MARK;
use object::ReadCache;

use crate::images;
use crate::program::{self, Linkage, NeededLibrary};

/// With it, a program adds calls of its own to LLVM's RPC server.
const REGISTER_CALLBACK: &str = "__tgt_register_rpc_callback";
/// Every folder of ferry's libraries has it.
const FERRYS_FILE: &str = "libferry_check_agent.so";

/// A program, and the libraries that it is linked with.
pub struct Program {
    path: PathBuf,
    libraries: Vec<NeededLibrary>,
}

impl Program {
    /// As it would run without ferry.
    pub fn new(path: &Path) -> Self {
        let loader = Linkage::of(path).and_then(|linkage| linkage.loader);
        let libraries = loader.map(|loader| program::libraries(&loader, path, &without_ferry(path)));
        Self::with_libraries(path, libraries.unwrap_or_default())
    }

    /// For a caller that has asked the loader already. Whose libomptarget is among the `libraries` does not matter.
    pub fn with_libraries(path: &Path, libraries: Vec<NeededLibrary>) -> Self {
        Self { path: path.to_owned(), libraries }
    }

    /// Has `settings` look for LLVM where this program would.
    pub fn apply_to(&self, settings: &mut Settings) {
        let sonames = self.libraries.iter().map(|library| &*library.soname);
        settings.gpu.llvm.linked = Some(Box::leak(Box::new(Linked::new(sonames, self.library_files()))));
    }

    /// As [`apply_to`](Self::apply_to), for `settings` whose devices will examine its images.
    pub fn describe_to(&self, settings: &mut Settings) {
        self.apply_to(settings);
        settings.gpu.has_rpc_callback = self.files().any(|file| program::imports(file, REGISTER_CALLBACK));
    }

    fn files(&self) -> impl Iterator<Item = &Path> {
        self.library_files().chain([&*self.path])
    }

    fn library_files(&self) -> impl Iterator<Item = &Path> {
        self.libraries.iter().filter_map(|library| library.path.as_deref())
    }

    /// What its files ask of a device, together.
    pub fn requires(&self) -> Requires {
        let files = self.files().flat_map(File::open).map(ReadCache::new);
        files.filter(|file| images::has_entries(file)).map(|file| images::requires(&file)).collect()
    }

    /// Shows `look` the images in each of the program's files, for the GPUs that `settings` leave to ferry's choice.
    fn with_gpu_images<T>(&self, settings: &Settings, look: impl FnOnce(&[Vec<Image<'_>>]) -> T) -> T {
        let is_disabled =
            std::env::var("OMP_TARGET_OFFLOAD").is_ok_and(|it| it.trim().eq_ignore_ascii_case("disabled"));
        if is_disabled || settings.device.is_some() || !self.libraries.iter().any(NeededLibrary::is_libomptarget) {
            return look(&[]);
        }
        let files = self.files().flat_map(File::open).map(ReadCache::new);
        let files = Vec::from_iter(files.filter(|file| images::has_entries(file)));
        let is_wanted = |vendor| settings.available.as_ref().is_none_or(|selector| selector.may_pick(vendor));
        let mut images = Vec::from_iter(files.iter().flat_map(images::in_file));
        images.iter_mut().for_each(|images| images.retain(|image| image.vendor().is_some_and(is_wanted)));
        images.retain(|images| !images.is_empty());
        look(&images)
    }

    /// Why ferry cannot drive a GPU that the program has an image for. This loads drivers, and compiles bitcode.
    fn lost_gpu(&self, settings: &Settings) -> Option<String> {
        let requires = self.requires();
        self.with_gpu_images(settings, |files| {
            settings.backends().into_iter().find_map(|backend| {
                let vendor = files.iter().flatten().find(|image| backend.claims(image))?.vendor()?;
                let why = match backend.devices() {
                    Err(error) => Some(error).filter(|error| error.cause() != Cause::Absent),
                    // Each file has kernels of its own, so one that cannot run is enough.
                    Ok(devices) => devices
                        .iter()
                        .flat_map(|device| {
                            files.iter().filter_map(|images| best_image(&**device, images, requires).err())
                        })
                        .flatten()
                        .find(|refusal| refusal.cause() == Cause::Unsupported),
                };
                Some(format!("cannot drive the {vendor} GPU: {}", explain(&why?)))
            })
        })
    }

    /// As [`lost_gpu`](Self::lost_gpu), in another process, so that nothing of a driver is left to the program.
    pub fn probe(&self, settings: &Settings) -> Result<Option<String>> {
        if self.with_gpu_images(settings, |images| images.is_empty()) {
            return Ok(None);
        }
        Ok(ferry_setup::handover::probe("/proc/self/exe".as_ref(), &self.path)?)
    }

    /// A command that runs it on LLVM's runtime, if there is one. `words` start with the name that it was called by.
    pub fn on_llvm(&self, words: &[OsString], settings: &Settings) -> Option<Command> {
        let mut command = without_ferry(&self.path);
        command.arg0(&words[0]).args(&words[1..]);
        // LLVM's runtime aborts on a word.
        if std::env::var_os("LIBOMPTARGET_INFO").is_some() || !settings.info.is_empty() {
            command.env("LIBOMPTARGET_INFO", (settings.info - Info::LLVM).bits().to_string());
        }
        let is_llvms = |library: &&NeededLibrary| library.path.as_deref().is_some_and(|path| !is_ferrys(path));
        let bare = Self::new(&self.path);
        let mut runtimes = bare.libraries.iter().filter(|library| library.is_libomptarget());
        // One that was linked with ferry binds to a library that is loaded first.
        if let Some(NeededLibrary { soname, .. }) = runtimes.find(|library| !is_llvms(library)) {
            let preloads = [runtime_of(settings.gpu.llvm, soname)?].into_iter().chain(not_ferrys("LD_PRELOAD"));
            command.env("LD_PRELOAD", std::env::join_paths(preloads).ok()?);
        }
        Some(command)
    }
}

/// What the hidden subcommand prints.
pub fn probe_text(path: &Path) -> String {
    let (mut settings, program) = (Settings::read(|name| std::env::var_os(name)).0, Program::new(path));
    program.describe_to(&mut settings);
    program.lost_gpu(&settings).map(|why| format!("{MARK}{why}")).unwrap_or_default()
}

/// The index of the image that a program would load on `device`, or why it would fail to. With no `images` it is zero.
pub fn best_image(device: &dyn Device, images: &[Image<'_>], requires: Requires) -> Result<usize, Vec<DeviceError>> {
    let fits = Vec::from_iter(images.iter().map(|image| device.fit(image)));
    match fits.iter().zip(0..).filter_map(|(fit, index)| Some((*fit.as_ref().ok()?, Reverse(index)))).max() {
        Some((_, Reverse(best))) => {
            let usable = device.info().meets(requires).and_then(|()| device.examine(&images[best]));
            usable.map(|()| best).map_err(|error| vec![error])
        }
        None if images.is_empty() => Ok(0),
        None => Err(fits.into_iter().filter_map(Result::err).collect()),
    }
}

pub fn explain(error: &DeviceError) -> String {
    error.help().map_or_else(|| error.to_string(), |help| format!("{error}; {help}"))
}

fn runtime_of(llvm: Llvm, soname: &str) -> Option<PathBuf> {
    llvm.libraries(soname).into_iter().find(|file| file.is_file() && !is_ferrys(file))
}

/// Whether `path` is a folder of ferry's libraries, or lies in one.
fn is_ferrys(path: &Path) -> bool {
    path.ancestors().take(3).any(|folder| folder.join(FERRYS_FILE).exists())
}

fn not_ferrys(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).filter(|list| !list.is_empty());
    list.iter().flat_map(std::env::split_paths).filter(|path| !is_ferrys(path)).collect()
}

/// A job script, or an outer `ferry run`, may have put ferry on the loader's lists.
fn without_ferry(program: &Path) -> Command {
    let mut command = Command::new(program);
    for variable in ["LD_LIBRARY_PATH", "LD_PRELOAD"].into_iter().filter(|name| std::env::var_os(name).is_some()) {
        command.envs(std::env::join_paths(not_ferrys(variable)).map(|list| (variable, list)));
    }
    command
}
