//! Finds the device images in the file of a program or a library, without running it.

use ferry_abi::container;
use ferry_model::Image;
use object::read::elf::ElfFile64;
use object::{LittleEndian as Le, Object, ObjectSection};

/// Clang 15 and later leave each image in a container. Older ones put the bare file among the constants.
pub fn in_file(bytes: &[u8]) -> object::Result<Vec<Image<'_>>> {
    let file = object::File::parse(bytes)?;
    let section = |name| file.section_by_name(name).and_then(|section| section.data().ok());
    if let Some(containers) = section(".llvm.offloading") {
        return Ok(container::find_all(containers));
    }
    let constants = section(".rodata").unwrap_or(bytes);
    let wrapped = container::find_all(constants);
    if !wrapped.is_empty() {
        return Ok(wrapped);
    }
    // Without sections the whole file is searched, and its own header is no image.
    let first = usize::from(std::ptr::eq(constants, bytes));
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
