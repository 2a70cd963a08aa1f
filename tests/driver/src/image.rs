//! Finds the PTX of an image. ptxas keeps it in a cubin that has line tables.

use std::collections::HashSet;
use std::ffi::CStr;
use std::sync::Arc;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};

use crate::Driver;
use crate::error::{INVALID_IMAGE, NO_BINARY_FOR_GPU, Result, misuse};
use crate::ptx::Program;

pub struct Module {
    pub gpu: usize,
    pub program: Arc<Program>,
    /// The symbols of a cubin. The linker may have dropped others that its PTX defines.
    symbols: Option<HashSet<String>>,
}

pub struct Function {
    pub module: usize,
    pub index: usize,
    pub dynamic_shared_limit: usize,
}

impl Module {
    pub fn exports(&self, name: &str) -> bool {
        self.symbols.as_ref().is_none_or(|symbols| symbols.contains(name))
    }
}

/// The caller gives no length: PTX ends in a NUL, and a cubin with its last table of headers.
///
/// # Safety
/// `image` must be one of the two.
pub unsafe fn bytes_of<'a>(image: *const u8) -> &'a [u8] {
    // SAFETY: the pointer is to a whole image, whose header or NUL tells its length.
    unsafe {
        if *image != 0x7f {
            return CStr::from_ptr(image.cast()).to_bytes();
        }
        let header = image.cast::<libc::Elf64_Ehdr>().read_unaligned();
        let tables = [
            (header.e_shoff, header.e_shnum, header.e_shentsize),
            (header.e_phoff, header.e_phnum, header.e_phentsize),
        ];
        let [sections, segments] = tables.map(|(start, count, size)| start as usize + count as usize * size as usize);
        std::slice::from_raw_parts(image, sections.max(segments))
    }
}

impl Driver {
    pub fn load(&mut self, image: &[u8]) -> Result<Module> {
        let gpu = self.current()?;
        let sm = self.gpus[gpu].sm;
        let (texts, symbols) = if image.starts_with(b"\x7fELF") {
            let (texts, symbols) = open_cubin(image, sm, self.settings.version)?;
            (texts, Some(symbols))
        } else {
            let text = String::from_utf8_lossy(image).into_owned();
            let digits = |rest: &str| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u32>().ok();
            if text.split(".target sm_").nth(1).and_then(digits).ok_or(INVALID_IMAGE)? > sm {
                return Err(NO_BINARY_FOR_GPU);
            }
            (vec![text], None)
        };
        Ok(Module { gpu, program: Arc::new(Program::link(&texts, gpu, &mut self.memory)?), symbols })
    }
}

fn open_cubin(image: &[u8], sm: u32, version: i32) -> Result<(Vec<String>, HashSet<String>)> {
    let file = ElfFile64::<LittleEndian>::parse(image).map_err(|_| INVALID_IMAGE)?;
    let is_cuda_13 = image[8] >= 8;
    let built = u32::from(image[if is_cuda_13 { 49 } else { 48 }]);
    if is_cuda_13 && version < 13_000 {
        return Err(INVALID_IMAGE);
    }
    if built / 10 != sm / 10 || built > sm {
        return Err(NO_BINARY_FOR_GPU);
    }
    let sections = file.sections().filter(|it| it.name().is_ok_and(|name| name.starts_with(".nv_debug_ptx_txt")));
    let text = |lines: &[u8]| String::from_utf8_lossy(lines).replace('\0', "\n");
    let texts: Vec<_> = sections.filter_map(|section| section.data().ok().map(text)).collect();
    if texts.is_empty() {
        misuse!("the cubin holds no PTX to run; build it with -O2 -gline-tables-only");
    }
    Ok((texts, file.symbols().filter_map(|symbol| Some(symbol.name().ok()?.into())).collect()))
}
