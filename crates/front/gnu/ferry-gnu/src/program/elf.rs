//! What is read from the file of an executable or a library. Addresses are the file's own.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use libc::Elf64_Phdr;
use object::read::elf::ElfFile64;
use object::{
    LittleEndian, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, SymbolKind,
};

// The x86-64 ABI's relocations that put a symbol's address into a word.
const R_64: u32 = 1;
const R_GLOB_DAT: u32 = 6;
const R_JUMP_SLOT: u32 = 7;

pub struct Elf<'a> {
    pub bytes: &'a [u8],
    file: ElfFile64<'a, LittleEndian>,
}

/// A word that the loader sets to a symbol's address, plus `addend`.
pub struct Reference<'a> {
    pub slot: usize,
    pub name: &'a [u8],
    pub addend: usize,
}

#[derive(Clone)]
pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub range: Range<usize>,
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { bytes, file: ElfFile64::parse(bytes).ok()? })
    }

    /// Each with its place in the file.
    pub fn headers(&self) -> impl Iterator<Item = (usize, Elf64_Phdr)> {
        self.file.elf_program_headers().iter().map(|header| {
            let pointer = std::ptr::from_ref(header);
            // SAFETY: both types are the ELF specification's program header.
            (pointer.addr() - self.bytes.as_ptr().addr(), unsafe { pointer.cast::<Elf64_Phdr>().read_unaligned() })
        })
    }

    pub fn segments(&self, is_wanted: impl Fn(&Elf64_Phdr) -> bool) -> impl Iterator<Item = Range<usize>> {
        let headers = self.headers().map(|(_, header)| header).filter(move |header| is_wanted(header));
        headers.map(|it| it.p_vaddr as usize..(it.p_vaddr + it.p_memsz) as usize)
    }

    /// Whether it can only be loaded at the address that it was linked for.
    pub fn is_fixed(&self) -> bool {
        self.bytes[16] == libc::ET_EXEC as u8
    }

    pub fn section(&self, name: &str) -> Option<Range<usize>> {
        let section = self.file.section_by_name(name)?;
        Some(section.address() as usize..(section.address() + section.size()) as usize)
    }

    /// The bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: usize) -> Option<&'a [u8]> {
        let holds = |it: &Elf64_Phdr| (it.p_vaddr..it.p_vaddr + it.p_filesz).contains(&(address as u64));
        let segment = self.headers().map(|it| it.1).find(|it| it.p_type == libc::PT_LOAD && holds(it))?;
        let start = segment.p_offset as usize;
        self.bytes.get(start + address - segment.p_vaddr as usize..start + segment.p_filesz as usize)
    }

    pub fn imports(&self) -> impl Iterator<Item = &'a [u8]> {
        self.file.dynamic_symbols().filter(|it| it.is_undefined()).filter_map(|it| it.name_bytes().ok())
    }

    pub fn exports(&self) -> impl Iterator<Item = Symbol<'a>> {
        self.file.dynamic_symbols().filter_map(definition)
    }

    /// Its functions and variables, by address.
    pub fn symbols(&self) -> Vec<Symbol<'a>> {
        let mut symbols = Vec::from_iter(self.file.symbols().chain(self.file.dynamic_symbols()).filter_map(definition));
        symbols.sort_by_key(|symbol| (symbol.range.start, std::cmp::Reverse(symbol.range.end)));
        symbols.dedup_by_key(|symbol| symbol.range.start);
        symbols
    }

    pub fn references(&self) -> Vec<Reference<'a>> {
        let table = self.file.dynamic_symbol_table();
        let reference = |(slot, relocation): (u64, object::Relocation)| {
            let (RelocationFlags::Elf { r_type }, RelocationTarget::Symbol(index)) =
                (relocation.flags(), relocation.target())
            else {
                return None;
            };
            let name = table.as_ref()?.symbol_by_index(index).ok()?.name_bytes().ok()?;
            let reference = Reference { slot: slot as usize, name, addend: relocation.addend() as usize };
            [R_64, R_GLOB_DAT, R_JUMP_SLOT].contains(&r_type.0).then_some(reference)
        };
        self.file.dynamic_relocations().into_iter().flatten().filter_map(reference).collect()
    }

    /// Tells this file from the program's others. Its first page has its layout and its build ID.
    pub fn identity(&self) -> u32 {
        let mut hasher = DefaultHasher::new();
        (self.bytes.len(), &self.bytes[..self.bytes.len().min(4096)]).hash(&mut hasher);
        hasher.finish() as u32
    }

    /// The name by which a device is asked for what lies at `address`. A symbol may be missing, or not be the only one.
    pub fn name(&self, symbol: Option<&Symbol<'_>>, address: usize) -> CString {
        let symbol = String::from_utf8_lossy(symbol.map_or(b"", |symbol| symbol.name));
        let symbol = symbol.split('@').next().unwrap_or_default();
        CString::new(format!("{symbol}@{:x}+{address:x}", self.identity())).unwrap_or_default()
    }
}

/// The identity and the address in a [name](Elf::name).
pub fn parse_name(name: &CStr) -> Option<(u32, usize)> {
    let (identity, address) = name.to_str().ok()?.rsplit_once('@')?.1.split_once('+')?;
    Some((u32::from_str_radix(identity, 16).ok()?, usize::from_str_radix(address, 16).ok()?))
}

fn definition<'a>(symbol: impl ObjectSymbol<'a>) -> Option<Symbol<'a>> {
    let is_defined = symbol.is_definition() && matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Data);
    let range = symbol.address() as usize..(symbol.address() + symbol.size()) as usize;
    Some(Symbol { name: symbol.name_bytes().ok()?, range }).filter(|it| is_defined && !it.range.is_empty())
}

/// The symbol that holds `address`, among some that are in order.
pub fn symbol_at<'s, 'a>(symbols: &'s [Symbol<'a>], address: usize) -> Option<&'s Symbol<'a>> {
    symbols[..symbols.partition_point(|it| it.range.start <= address)].last().filter(|it| it.range.contains(&address))
}
