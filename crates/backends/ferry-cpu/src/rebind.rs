//! Edits a copy of an image's dynamic symbol table before it is loaded.
//!
//! An import that ferry replaces becomes an absolute, hidden symbol, and the image's own definitions become hidden
//! too. The loader binds hidden symbols without a search, so the image reaches ferry's functions and its own
//! variables from its first constructor on, whatever else the process exports.

#![forbid(unsafe_code)]

use object::elf::{FileHeader64, SHN_ABS, SHT_DYNSYM, STV_HIDDEN, Sym64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian, U16, U64};

/// A symbol that the image defines, relative to its load address.
#[derive(Clone, Copy)]
pub struct Definition {
    pub offset: usize,
    pub size: usize,
}

pub struct Rebound {
    /// Where in the file the symbol table lies, and its new bytes.
    pub table_offset: u64,
    pub table: Vec<u8>,
    pub definitions: foldhash::HashMap<Box<[u8]>, Definition>,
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
            definitions.insert(name.into(), Definition { offset, size });
        } else if let Some(address) = replacement(name, &imports) {
            symbol.st_shndx = U16::new(LittleEndian, SHN_ABS);
            symbol.st_value = U64::new(LittleEndian, address as u64);
        } else {
            continue;
        }
        symbol.st_other = STV_HIDDEN.into();
    }
    let table_offset = sections.section(symbols.section())?.sh_offset(LittleEndian);
    Ok(Rebound { table_offset, table: object::bytes_of_slice(&table).to_vec(), definitions })
}
