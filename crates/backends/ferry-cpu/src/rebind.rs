//! Edits a copy of an image's dynamic symbol table before it is loaded.
//!
//! An import that ferry replaces becomes an absolute, hidden symbol, and the image's own definitions become hidden
//! too. The loader binds hidden symbols without a search, so the image reaches ferry's functions and its own
//! variables from its first constructor on, whatever else the process exports.

#![forbid(unsafe_code)]

use object::elf::{self, FileHeader64, SHN_ABS, SHT_DYNSYM, STV_HIDDEN, Sym64};
use object::read::elf::{FileHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian, U16, U64};

/// A symbol that the image defines, relative to its load address.
#[derive(Clone, Copy)]
pub struct Definition {
    pub offset: usize,
    pub size: usize,
    pub is_writable: bool,
}

/// A word of the image that the loader fills with the address of an import.
pub struct Reference {
    pub name: Box<[u8]>,
    pub offset: usize,
    pub addend: isize,
}

pub struct Rebound {
    /// Where in the file the symbol table lies, and its new bytes.
    pub table_offset: u64,
    pub table: Vec<u8>,
    pub definitions: foldhash::HashMap<Box<[u8]>, Definition>,
    pub unbound: Vec<Reference>,
}

/// `replacement` is given each import's name, and the names of all of them.
pub fn rebind(image: &[u8], mut replacement: impl FnMut(&[u8], &[&[u8]]) -> Option<usize>) -> object::Result<Rebound> {
    let sections = FileHeader64::<LittleEndian>::parse(image)?.sections(LittleEndian, image)?;
    let symbols = sections.symbols(LittleEndian, image, SHT_DYNSYM)?;
    let undefined = symbols.iter().filter(|symbol| symbol.is_undefined(LittleEndian));
    let imports = undefined.map(|symbol| symbols.symbol_name(LittleEndian, symbol)).collect::<Result<Vec<_>, _>>()?;
    let mut definitions = foldhash::HashMap::default();
    let mut table: Vec<Sym64<LittleEndian>> = symbols.symbols().to_vec();
    for symbol in table.iter_mut().skip(1) {
        let name = symbols.symbol_name(LittleEndian, symbol)?;
        if !symbol.is_undefined(LittleEndian) {
            let (offset, size) = (symbol.st_value(LittleEndian) as usize, symbol.st_size(LittleEndian) as usize);
            let section = sections.section(object::SectionIndex(symbol.st_shndx(LittleEndian).0.into()));
            let is_writable = section.is_ok_and(|section| {
                let is_sealed = sections.section_name(LittleEndian, section).is_ok_and(|it| it.ends_with(b".rel.ro"));
                section.sh_flags(LittleEndian).contains(elf::SHF_WRITE) && !is_sealed
            });
            definitions.insert(name.into(), Definition { offset, size, is_writable });
        } else if let Some(address) = replacement(name, &imports) {
            symbol.st_shndx = U16::new(LittleEndian, SHN_ABS);
            symbol.st_value = U64::new(LittleEndian, address as u64);
        } else {
            continue;
        }
        symbol.st_other = STV_HIDDEN.into();
    }
    // Clang hides a `declare target` function. GNU ld lists those after a file without a name, and lld leaves them marked.
    let (all, mut follows_files) = (sections.symbols(LittleEndian, image, elf::SHT_SYMTAB)?, false);
    for symbol in all.iter().filter(|symbol| symbol.st_bind() == elf::STB_LOCAL) {
        if symbol.st_type() == elf::STT_FILE {
            follows_files = all.symbol_name(LittleEndian, symbol)?.is_empty();
        } else if symbol.st_type() == elf::STT_FUNC && (follows_files || symbol.st_visibility() == STV_HIDDEN) {
            let function = Definition { offset: symbol.st_value(LittleEndian) as usize, size: 0, is_writable: false };
            definitions.entry(all.symbol_name(LittleEndian, symbol)?.into()).or_insert(function);
        }
    }
    let mut unbound = Vec::new();
    for section in sections.iter() {
        for relocation in section.rela(LittleEndian, image)?.map_or(&[][..], |(relocations, _)| relocations) {
            let kind = relocation.r_type(LittleEndian, false);
            let (offset, addend) =
                (relocation.r_offset(LittleEndian) as usize, relocation.r_addend(LittleEndian) as isize);
            let symbol = table.get(relocation.r_sym(LittleEndian, false) as usize);
            if let Some(import) = symbol.filter(|it| it.is_undefined(LittleEndian) && offset.is_multiple_of(8))
                && [elf::R_X86_64_64, elf::R_X86_64_GLOB_DAT, elf::R_X86_64_JUMP_SLOT].contains(&kind)
            {
                unbound.push(Reference { name: symbols.symbol_name(LittleEndian, import)?.into(), offset, addend });
            }
        }
    }
    let table_offset = sections.section(symbols.section())?.sh_offset(LittleEndian);
    Ok(Rebound { table_offset, table: object::bytes_of_slice(&table).to_vec(), definitions, unbound })
}
