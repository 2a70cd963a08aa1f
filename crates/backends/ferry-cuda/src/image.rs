//! What is read from an image without the driver: the GPUs that it runs on, its kernels, and its references.

#![forbid(unsafe_code)]

use std::ffi::{CStr, CString};

use ferry_device::{DeviceError, Result};
use ferry_model::{Image, ImageFormat};
use memchr::memmem;
use object::LittleEndian;
use object::elf::{FileHeader64, SHF_ALLOC, SHT_SYMTAB};
use object::read::elf::{FileHeader, SectionHeader};

use crate::failure::Version;

/// The ELF ABI version that CUDA 13 writes, in which the SM has moved up by a byte.
const CUBIN_ABI_13: u8 = 8;
/// Any cubin beats any PTX, which the driver would have to compile.
const CUBIN_RANK: u32 = 10_000;
/// Marks the symbol of a kernel.
const STO_CUDA_ENTRY: u8 = 0x10;

type Header = FileHeader64<LittleEndian>;

/// How well `image` suits the GPU `name`, whose compute capability is `sm`.
pub fn fit(image: &Image<'_>, name: &str, sm: u32, driver: Version) -> Result<u32> {
    let refuse = |why: String| {
        let help = format!("build it with --offload-arch=sm_{sm}");
        Err(DeviceError::with_help(format!("{name} is sm_{sm}, and the program has {why}"), help))
    };
    let malformed = || DeviceError::new(format!("an image of {} is damaged", image.format));
    match image.format {
        ImageFormat::CUBIN => {
            let header = Header::parse(image.bytes).map_err(|_| malformed())?;
            let is_new = header.e_ident.abi_version >= CUBIN_ABI_13;
            let [old_sm, new_sm, ..] = header.e_flags(LittleEndian).0.to_le_bytes();
            let built = u32::from(if is_new { new_sm } else { old_sm });
            if built / 10 != sm / 10 || built > sm {
                return refuse(format!("an image for sm_{built}"));
            }
            // CUDA 12.8 already writes the new form, but only for sm_100 and up.
            if is_new && built < 100 && driver < Version(13_000) {
                let what = format!("the NVIDIA driver is too old: it supports CUDA {driver}, and the image needs 13");
                return Err(DeviceError::with_help(what, "update the NVIDIA driver, or build with CUDA 12"));
            }
            Ok(CUBIN_RANK + built)
        }
        ImageFormat::Ptx => {
            let (built, suffix) = ptx_target(image.bytes).ok_or_else(malformed)?;
            let runs = match suffix {
                "a" => built == sm,
                "f" => built <= sm && built / 10 == sm / 10,
                _ => built <= sm,
            };
            if runs { Ok(built) } else { refuse(format!("PTX for sm_{built}{suffix}")) }
        }
        format => Err(DeviceError::new(format!("{name} cannot run {format}"))),
    }
}

/// The number and the suffix of `.target sm_90a`.
fn ptx_target(text: &[u8]) -> Option<(u32, &str)> {
    const TARGET: &[u8] = b".target sm_";
    let rest = &text[memmem::find(text, TARGET)? + TARGET.len()..];
    let target = str::from_utf8(rest.split(|byte| !byte.is_ascii_alphanumeric()).next()?).ok()?;
    let (digits, suffix) = target.split_at(target.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, suffix))
}

/// The names of the kernels. For PTX there may be others among them.
pub fn kernels(image: &[u8]) -> Result<Vec<CString>> {
    let names = match Image::new(image) {
        image @ Image { format: ImageFormat::Ptx, .. } => {
            image.functions().into_iter().flatten().map(String::into_bytes).collect()
        }
        _ => cubin_kernels(image).map_err(|error| DeviceError::new(format!("the cubin is damaged: {error}")))?,
    };
    Ok(names.into_iter().filter_map(|name| CString::new(name).ok()).collect())
}

fn cubin_kernels(cubin: &[u8]) -> object::Result<Vec<Vec<u8>>> {
    let symbols = Header::parse(cubin)?.sections(LittleEndian, cubin)?.symbols(LittleEndian, cubin, SHT_SYMTAB)?;
    let kernels = symbols.iter().filter(|symbol| symbol.st_other.0 & STO_CUDA_ENTRY != 0);
    kernels.map(|symbol| symbols.symbol_name(LittleEndian, symbol).map(Vec::from)).collect()
}

/// Whether the code or the data of an image refers to the variable `name`. Debug information does not count.
pub fn refers_to(image: &[u8], name: &CStr) -> bool {
    if image.starts_with(b"\x7fELF") {
        return has_relocation(image, name).unwrap_or(true);
    }
    // In PTX the first mention is the definition, and only debug information has sections.
    let code = &image[..memmem::find(image, b".section").unwrap_or(image.len())];
    memmem::find_iter(code, name.to_bytes()).nth(1).is_some()
}

fn has_relocation(cubin: &[u8], name: &CStr) -> object::Result<bool> {
    let sections = Header::parse(cubin)?.sections(LittleEndian, cubin)?;
    let symbols = sections.symbols(LittleEndian, cubin, SHT_SYMTAB)?;
    let named = symbols.iter().position(|symbol| symbols.symbol_name(LittleEndian, symbol) == Ok(name.to_bytes()));
    let is_named = |symbol: u32| Some(symbol as usize) == named;
    for section in sections.iter() {
        let plain = section.rel(LittleEndian, cubin)?.map_or(&[][..], |(entries, _)| entries);
        let with_addends = section.rela(LittleEndian, cubin)?.map_or(&[][..], |(entries, _)| entries);
        if (plain.iter().any(|entry| is_named(entry.r_sym(LittleEndian)))
            || with_addends.iter().any(|entry| is_named(entry.r_sym(LittleEndian, false))))
            && sections.section(section.info_link(LittleEndian))?.sh_flags(LittleEndian).contains(SHF_ALLOC)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cubin(abi: u8, flags: u32) -> Vec<u8> {
        let mut header = vec![0; 64];
        header[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        (header[8], header[18]) = (abi, 190);
        header[48..52].copy_from_slice(&flags.to_le_bytes());
        header
    }

    fn rank(bytes: &[u8], sm: u32, driver: i32) -> Result<u32> {
        fit(&Image::new(bytes), "GPU", sm, Version(driver))
    }

    #[test]
    fn a_cubin_runs_within_its_major_version() {
        // The flags that CUDA 12.6 and 13.0 write for sm_80.
        for image in [cubin(7, 0x0050_0550), cubin(8, 0x0600_5004)] {
            assert_eq!([75, 80, 86, 90].map(|sm| rank(&image, sm, 13_000).is_ok()), [false, true, true, false]);
        }
        let refusal = rank(&cubin(7, 80), 90, 13_000).unwrap_err();
        assert!(refusal.to_string().contains("sm_80") && refusal.help().unwrap().contains("--offload-arch=sm_90"));
        assert!(rank(&cubin(8, 90 << 8), 90, 12_060).unwrap_err().to_string().contains("too old"));
        assert!(rank(&cubin(7, 90)[..40], 90, 13_000).unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn ptx_runs_on_later_gpus_and_ranks_below_a_cubin() {
        assert_eq!([80, 90, 120].map(|sm| rank(b".target sm_90\n", sm, 13_000).is_ok()), [false, true, true]);
        assert_eq!([90, 120].map(|sm| rank(b".target sm_90a\n", sm, 13_000).is_ok()), [true, false]);
        assert_eq!([100, 103, 120].map(|sm| rank(b".target sm_100f, debug", sm, 13_000).is_ok()), [true, true, false]);
        assert!(rank(b".target sm_86\n", 86, 13_000).unwrap() < rank(&cubin(7, 80), 86, 13_000).unwrap());
    }
}
