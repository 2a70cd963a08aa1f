//! The debug information of an executable, a library or a device image.

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, OnceLock};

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

/// One unit's variables with a fixed address, each with its module.
pub(crate) struct Globals {
    pub unit: gimli::UnitHeader<Reader>,
    pub entries: Vec<(gimli::UnitOffset, Option<String>)>,
}

/// The source lines of one file's code, and its [variables](crate::variables).
pub struct Lines {
    pub(crate) context: addr2line::Context<Reader>,
    pub(crate) dwarf: Arc<Dwarf<Reader>>,
    pub(crate) globals: OnceLock<Vec<Globals>>,
    /// The address that the file's first byte was linked for. It is zero unless the file cannot be moved.
    pub(crate) start: u64,
}

impl Lines {
    pub fn read(path: &Path) -> Option<Self> {
        let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
        let elf = ElfFile64::<object::LittleEndian, _>::parse(&bytes).ok()?;
        let start = elf.segments().next().and_then(|first| first.address().checked_sub(first.file_range().0))?;
        let dwarf = Arc::new(load(&elf)?);
        let context = addr2line::Context::from_arc_dwarf(Arc::clone(&dwarf)).ok()?;
        Some(Self { context, dwarf, globals: OnceLock::new(), start })
    }

    /// The file and the line of the call that returns to `offset` from the file's start in memory.
    pub fn of_call(&self, offset: usize) -> Option<(String, u32)> {
        let place = self.context.find_location(self.call_at(offset)?).ok()??;
        Some((place.file?.to_owned(), place.line?))
    }

    /// The address in the file of that call, or of the neighbour whose line it borrows.
    pub(crate) fn call_at(&self, offset: usize) -> Option<u64> {
        with_line(&self.context, (self.start + offset as u64).checked_sub(1)?)
    }
}

/// `code` itself, or else the nearest that has a line: an instruction that was made from several lines has none.
pub fn with_line(context: &addr2line::Context<Reader>, code: u64) -> Option<u64> {
    const NEARBY: u64 = 96;
    context.find_location(code).ok()??;
    let has_line =
        |&code: &u64| matches!(context.find_location(code), Ok(Some(it)) if it.line.is_some_and(|line| line != 0));
    (code..code + NEARBY).chain((code.saturating_sub(NEARBY)..code).rev()).find(has_line)
}
