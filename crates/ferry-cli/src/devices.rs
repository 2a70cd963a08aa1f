//! `ferry devices`: the devices that there are, and which of them can run a program.

use std::cmp::Reverse;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ferry_device::{Device, DeviceError};
use ferry_model::Image;
use ferry_setup::Settings;

use crate::{images, program};

const KERNEL_PREFIX: &str = "__omp_offloading_";

pub fn describe(program: Option<&Path>) -> Result<String> {
    let backends = Settings::from_environment().backends();
    let found: Vec<_> = backends.iter().map(|backend| backend.devices()).collect();
    let devices: Vec<_> = found.iter().flatten().flatten().collect();
    let mut text = String::new();
    match program {
        None => list(&mut text, &devices)?,
        Some(name) => {
            let path = if name.is_file() { name.to_owned() } else { program::locate(name)? };
            let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let images = images::in_file(&bytes).with_context(|| format!("{} is not a program", path.display()))?;
            if images.is_empty() {
                let help = "build it with -fopenmp-targets or --offload-arch, or look at the library that offloads";
                return Ok(format!("{} has no device images; {help}\n", path.display()));
            }
            compare(&mut text, &devices, &images)?;
        }
    }
    for error in found.iter().filter_map(|devices| devices.as_ref().err()) {
        writeln!(text, "unavailable: {}", explain(error))?;
    }
    Ok(text)
}

/// How many devices `program` has of the kind that is numbered first. One with no images of its own may load any.
pub fn count_first_kind(settings: &Settings, program: &Path) -> Result<usize> {
    let bytes = std::fs::read(program).with_context(|| format!("cannot read {}", program.display()))?;
    let images = images::in_file(&bytes).unwrap_or_default();
    let accepts = |test: &dyn Fn(&Image<'_>) -> bool| images.is_empty() || images.iter().any(test);
    let backends = settings.backends().into_iter().filter(|backend| accepts(&|image| backend.claims(image)));
    let mut counts = backends.map(|backend| {
        let devices = backend.devices().unwrap_or_default();
        devices.iter().filter(|device| accepts(&|image| device.fit(image).is_ok())).count()
    });
    Ok(counts.find(|&count| count != 0).unwrap_or(0))
}

fn list(text: &mut String, devices: &[&Arc<dyn Device>]) -> Result<()> {
    for device in devices {
        let info = device.info();
        write!(text, "{}: {}, {:.1} GiB", info.uid, info.name, info.memory as f64 / f64::from(1 << 30))?;
        device.details().iter().try_for_each(|(label, value)| write!(text, ", {label} {value}"))?;
        text.push('\n');
    }
    Ok(())
}

/// Devices are numbered as the program will see them: only those that can run it count.
fn compare(text: &mut String, devices: &[&Arc<dyn Device>], images: &[Image<'_>]) -> Result<()> {
    for (index, image) in images.iter().enumerate() {
        let compiler = ferry_abi::compiler_versions(image.bytes)
            .first()
            .map_or_else(String::new, |version| format!(", by clang {version}"));
        writeln!(text, "image {index}: {}, {} bytes{compiler}", image.format, image.bytes.len())?;
        kernels(image).iter().try_for_each(|kernel| writeln!(text, "  {}", kernel_text(kernel)))?;
    }
    let mut number = 0;
    for device in devices {
        let (info, fits) = (device.info(), images.iter().map(|image| device.fit(image)).enumerate());
        match fits.clone().filter_map(|(index, fit)| Some((fit.ok()?, Reverse(index)))).max() {
            Some((_, Reverse(best))) => {
                writeln!(text, "device {number}: {} ({}) runs image {best}", info.uid, info.name)?;
                number += 1;
            }
            None => {
                let reasons: Vec<_> = fits.filter_map(|(_, fit)| fit.err()).map(|error| explain(&error)).collect();
                writeln!(text, "not used: {} ({}): {}", info.uid, info.name, reasons.join("; "))?;
            }
        }
    }
    Ok(())
}

fn explain(error: &DeviceError) -> String {
    error.help().map_or_else(|| error.to_string(), |help| format!("{error}; {help}"))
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
