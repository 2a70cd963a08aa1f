//! The debug information of an executable, a library or a device image.

use std::borrow::Cow;
use std::path::Path;

use gimli::{Dwarf, EndianArcSlice, LittleEndian};
use object::read::elf::ElfFile64;
use object::{CompressedData, CompressionFormat, Object, ObjectSection, ObjectSegment, ReadCache};

pub type Reader = EndianArcSlice<LittleEndian>;

/// `-gz` compresses the debug sections.
fn contents(section: CompressedData<'_>) -> Option<Cow<'_, [u8]>> {
    match section.format {
        CompressionFormat::None => Some(section.data.into()),
        CompressionFormat::Zlib => miniz_oxide::inflate::decompress_to_vec_zlib(section.data).ok().map(Cow::Owned),
        _ => None,
    }
}

pub fn load<'a>(file: &impl Object<'a>) -> Option<Dwarf<Reader>> {
    let section = |id: gimli::SectionId| {
        let data = file.section_by_name(id.name()).and_then(|section| contents(section.compressed_data().ok()?));
        Ok::<_, ()>(Reader::new(data.as_deref().unwrap_or_default().into(), LittleEndian))
    };
    Dwarf::load(section).ok()
}

/// The source lines of one file's code.
pub struct Lines {
    context: addr2line::Context<Reader>,
    /// The address that the file's first byte was linked for. It is zero unless the file cannot be moved.
    start: u64,
}

impl Lines {
    pub fn read(path: &Path) -> Option<Self> {
        let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
        let elf = ElfFile64::<object::LittleEndian, _>::parse(&bytes).ok()?;
        let start = elf.segments().next().and_then(|first| first.address().checked_sub(first.file_range().0))?;
        Some(Self { context: addr2line::Context::from_dwarf(load(&elf)?).ok()?, start })
    }

    /// The file and the line of the call that returns to `offset` from the file's start in memory.
    pub fn of_call(&self, offset: usize) -> Option<(String, u32)> {
        let place = self.context.find_location((self.start + offset as u64).checked_sub(1)?).ok()??;
        Some((place.file?.to_owned(), place.line.filter(|&line| line != 0)?))
    }
}
