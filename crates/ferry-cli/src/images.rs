//! Finds the device images in the file of a program or a library, without running it.

use ferry_abi::{ENTRY_SECTIONS, container};
use ferry_model::{Image, Requires};
use object::elf::FileHeader64;
use object::read::elf::{ElfFile64, FileHeader};
use object::{LittleEndian as Le, Object, ObjectSection, ReadRef};

/// Whether clang or Flang has left offload entries in the file. Only its list of sections is read.
pub fn has_entries<'a>(data: impl ReadRef<'a>) -> bool {
    let sections = FileHeader64::<Le>::parse(data).and_then(|header| header.sections(Le, data));
    sections.is_ok_and(|it| ENTRY_SECTIONS.iter().any(|name| it.section_by_name(Le, name.as_bytes()).is_some()))
}

/// What its `requires` directives ask for. Up to clang 18 they are calls, which are not seen here.
pub fn requires<'a>(data: impl ReadRef<'a>) -> Requires {
    let Ok(file) = object::File::parse(data) else { return Requires::empty() };
    let in_section = |name| Some(ferry_abi::requires_in(name, file.section_by_name(name)?.data().ok()?));
    ENTRY_SECTIONS.into_iter().filter_map(in_section).collect()
}

/// Clang 15 and later leave each image in a container. Older ones put the bare file among the constants.
pub fn in_file<'a>(data: impl ReadRef<'a>) -> object::Result<Vec<Image<'a>>> {
    let file = object::File::parse(data)?;
    let section = |name| file.section_by_name(name).and_then(|section| section.data().ok());
    if let Some(containers) = section(".llvm.offloading") {
        return Ok(container::find_all(containers));
    }
    let whole = || data.len().and_then(|len| data.read_bytes_at(0, len)).unwrap_or_default();
    // Without sections the whole file is searched, and its own header is no image.
    let (constants, first) = section(".rodata").map_or_else(|| (whole(), 1), |constants| (constants, 0));
    let wrapped = container::find_all(constants);
    if !wrapped.is_empty() {
        return Ok(wrapped);
    }
    let starts = (first..constants.len()).filter(|&start| constants[start..].starts_with(&object::elf::ELFMAG));
    Ok(starts.filter_map(|start| elf_at(&constants[start..]).map(Image::new)).collect())
}

/// A linked ELF file ends with its section or program headers.
fn elf_at(bytes: &[u8]) -> Option<&[u8]> {
    let header = ElfFile64::<Le>::parse(bytes).ok()?.elf_header();
    let end = |offset: u64, count: u16, size: u16| offset.saturating_add(u64::from(count) * u64::from(size)) as usize;
    let sections = end(header.e_shoff.get(Le), header.e_shnum.get(Le), header.e_shentsize.get(Le));
    bytes.get(..sections.max(end(header.e_phoff.get(Le), header.e_phnum.get(Le), header.e_phentsize.get(Le))))
}
