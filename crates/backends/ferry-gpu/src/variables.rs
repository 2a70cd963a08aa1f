//! The first values of an ELF image's variables, which need no copy from the device.

#![forbid(unsafe_code)]

use std::collections::HashMap;

use object::read::elf::{ElfFile64, SectionHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, elf};

/// An image's variables by name. Addresses in their values are not relocated.
pub struct Variables<'a>(HashMap<&'a [u8], Value<'a>>);

enum Value<'a> {
    Bytes(&'a [u8]),
    Zeros(usize),
}

impl<'a> Variables<'a> {
    /// `None` if the image is not ELF, or is damaged.
    pub fn of(image: &'a [u8]) -> Option<Self> {
        let file = ElfFile64::<LittleEndian>::parse(image).ok()?;
        let named = file.symbols().chain(file.dynamic_symbols()).filter_map(|symbol| {
            let section = file.section_by_index(symbol.section_index()?).ok()?;
            let value = if section.elf_section_header().sh_type(LittleEndian) == elf::SHT_NOBITS {
                Value::Zeros(symbol.size() as usize)
            } else {
                Value::Bytes(section.data_range(symbol.address(), symbol.size()).ok()??)
            };
            Some((symbol.name_bytes().ok()?, value))
        });
        Some(Self(named.collect()))
    }

    /// The value of a small variable.
    pub fn read(&self, name: &[u8]) -> Option<Vec<u8>> {
        Some(match *self.0.get(name)? {
            Value::Bytes(bytes) => bytes.to_vec(),
            Value::Zeros(len) => vec![0; len],
        })
    }
}
