//! `ferry devices`: the devices that there are, and which of them can run a program.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ferry_device::{Backend, Cause, Device, DeviceError};
use ferry_gpu::machine;
use ferry_model::{Image, Requires, Vendor};
use ferry_setup::{Settings, Traits};

use crate::handover::{self, best_image, explain};
use crate::images;
use crate::program::{self, Linkage};

const KERNEL_PREFIX: &str = "__omp_offloading_";
const LEFT_OUT: &str = "OMP_AVAILABLE_DEVICES leaves it out";

struct Found {
    device: Arc<dyn Device>,
    vendor: Option<Vendor>,
    /// The index of the image that it would run. With no images it is zero.
    image: usize,
}

/// The devices as a program sees them.
#[derive(Default)]
struct Survey {
    /// In the order of their numbers.
    used: Vec<Found>,
    unused: Vec<(Arc<dyn Device>, String)>,
    /// The back ends that have no devices.
    failed: Vec<(Option<Vendor>, DeviceError)>,
}

impl Survey {
    /// A program with no `images` of its own may load any.
    fn of(settings: &Settings, backends: Vec<Box<dyn Backend>>, images: &[Image<'_>], requires: Requires) -> Self {
        let (mut survey, mut usable) = (Self::default(), Vec::new());
        for backend in backends {
            let vendor = backend.vendor();
            for device in backend.devices().map_err(|error| survey.failed.push((vendor, error))).into_iter().flatten() {
                match best_image(&*device, images, requires) {
                    Ok(image) => usable.push(Some(Found { device, vendor, image })),
                    Err(reasons) => {
                        survey.unused.push((device, Vec::from_iter(reasons.iter().map(explain)).join("; ")))
                    }
                }
            }
        }
        let traits = usable.iter().flatten().map(|it| Traits { vendor: it.vendor, uid: &it.device.info().uid });
        let all = || Vec::from_iter(0..usable.len());
        let picked = settings.available.as_ref().map_or_else(all, |selector| selector.select(&Vec::from_iter(traits)));
        survey.used = picked.into_iter().filter_map(|index| usable[index].take()).collect();
        survey.unused.extend(usable.into_iter().flatten().map(|found| (found.device, LEFT_OUT.into())));
        survey
    }

    fn write_unused(&self, text: &mut String) -> Result<()> {
        for (device, why) in &self.unused {
            writeln!(text, "not used: {} ({}): {why}", device.info().uid, device.info().name)?;
        }
        for (vendor, error) in &self.failed {
            let why = explain(error);
            let Some(vendor) = vendor.filter(|_| error.cause() != Cause::Absent) else {
                writeln!(text, "unavailable: {why}")?;
                continue;
            };
            let files = machine::gpus(vendor);
            if files.is_empty() {
                writeln!(text, "no back end: {vendor} GPUs: {why}")?;
            }
            files
                .iter()
                .try_for_each(|file| writeln!(text, "no back end: {vendor} GPU at {}: {why}", file.display()))?;
        }
        Ok(())
    }
}

pub fn describe(program: Option<&Path>) -> Result<String> {
    let (settings, mut text) = (Settings::from_environment(), String::new());
    match program {
        None => list(&mut text, &settings)?,
        Some(name) if name.is_file() => compare(&mut text, settings, name)?,
        Some(name) => compare(&mut text, settings, &program::locate(name)?)?,
    }
    Ok(text)
}

/// How many devices `program` has of the kind that is numbered first.
pub fn count_first_kind(settings: &Settings, program: &Path) -> Result<usize> {
    let bytes = std::fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let images = images::in_file(&*bytes).unwrap_or_default();
    let mut backends = settings.backends();
    backends.retain(|backend| images.is_empty() || images.iter().any(|image| backend.claims(image)));
    let used = Survey::of(settings, backends, &images, images::requires(&*bytes)).used;
    Ok(used.iter().take_while(|found| found.vendor == used[0].vendor).count())
}

fn list(text: &mut String, settings: &Settings) -> Result<()> {
    let survey = Survey::of(settings, settings.backends(), &[], Requires::empty());
    for Found { device, .. } in &survey.used {
        let info = device.info();
        write!(text, "{}: {}, {:.1} GiB", info.uid, info.name, info.memory as f64 / f64::from(1 << 30))?;
        device.details().iter().try_for_each(|(label, value)| write!(text, ", {label} {value}"))?;
        text.push('\n');
    }
    survey.write_unused(text)
}

/// Devices are numbered as the program will see them: only those that can run it count.
fn compare(text: &mut String, mut settings: Settings, path: &Path) -> Result<()> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut images = images::in_file(&*bytes).with_context(|| format!("{} is not a program", path.display()))?;
    for (index, image) in images.iter().enumerate() {
        let compiler = ferry_abi::compiler_versions(image.bytes)
            .first()
            .map_or_else(String::new, |version| format!(", by clang {version}"));
        writeln!(text, "image {index}: {}, {} bytes{compiler}", image.format, image.bytes.len())?;
        kernels(image).iter().try_for_each(|kernel| writeln!(text, "  {}", kernel_text(kernel)))?;
    }
    if images.is_empty() {
        if !Linkage::of(path).is_some_and(|linkage| linkage.has_gcc_constructs) {
            let help = "build it with -fopenmp-targets or --offload-arch, or look at the library that offloads";
            return Ok(writeln!(text, "{} has no device images; {help}", path.display())?);
        }
        images.push(Image::new(&bytes));
        writeln!(text, "image 0: the file itself, since GCC's regions run from a copy of it")?;
    }
    let program = handover::Program::new(path);
    program.describe_to(&mut settings);
    let mut survey = Survey::of(&settings, settings.backends(), &images, program.requires());
    for (number, Found { device, image, .. }) in survey.used.iter().enumerate() {
        write!(text, "device {number}: {} ({}) runs image {image}", device.info().uid, device.info().name)?;
        let mut back_end = device.details().into_iter().filter(|(label, _)| *label == "back end");
        back_end.try_for_each(|(label, value)| write!(text, ", {label} {value}"))?;
        text.push('\n');
    }
    let matters = |it| images.iter().any(|image| image.vendor() == Some(it)) || !machine::gpus(it).is_empty();
    survey.failed.retain(|(vendor, _)| vendor.is_none_or(matters));
    survey.write_unused(text)?;
    if program.probe(&settings)?.is_some() {
        text.push_str("`ferry run` would leave the program to LLVM's runtime\n");
    }
    Ok(())
}

fn kernels(image: &Image<'_>) -> Vec<String> {
    let mut names = image.functions().unwrap_or_default();
    names.retain(|name| name.starts_with(KERNEL_PREFIX));
    names
}

fn kernel_text(name: &str) -> String {
    match ferry_symbols::kernel_origin(name) {
        Some((function, line)) => format!("kernel in {function}, line {line}: {name}"),
        None => format!("kernel {name}"),
    }
}
