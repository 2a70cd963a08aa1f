//! The symbols and DWARF of one executable, library or device image.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_check_wire::{Position, Span};
pub use ferry_symbols::dwarf::Reader;
use gimli::{AttributeValue, Dwarf, Reader as _, UnitRef};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

/// How far from an instruction that has no line of its own one is sought.
const NEARBY: u64 = 96;
/// Real types are not nested this deep.
const DEEPEST: usize = 32;

pub type Entry = gimli::DebuggingInformationEntry<Reader>;

/// Addresses are those of the file.
pub struct DebugInfo {
    pub context: addr2line::Context<Reader>,
    dwarf: Arc<Dwarf<Reader>>,
    /// Where the first segment starts.
    pub start: usize,
    variables: Vec<Span>,
}

/// A line of a function, which may have been inlined.
#[derive(Debug, Clone)]
pub struct Line {
    pub position: Position,
    pub function: Option<String>,
}

impl DebugInfo {
    pub fn read(path: &Path) -> Option<Self> {
        let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
        let elf = ElfFile64::<object::LittleEndian, _>::parse(&bytes).ok()?;
        let dwarf = Arc::new(ferry_symbols::dwarf::load(&elf)?);
        let symbols = elf.symbols().chain(elf.dynamic_symbols());
        let variables = symbols.filter(|symbol| symbol.kind() == SymbolKind::Data && symbol.is_definition());
        Some(Self {
            variables: variables.map(|symbol| Span::new(symbol.address() as usize, symbol.size() as usize)).collect(),
            start: Span::page_of(elf.segments().map(|segment| segment.address()).min()? as usize).begin,
            context: addr2line::Context::from_arc_dwarf(Arc::clone(&dwarf)).ok()?,
            dwarf,
        })
    }

    pub fn variable_at(&self, address: usize) -> Option<Span> {
        self.variables.iter().copied().filter(|variable| variable.holds(address)).max_by_key(|variable| variable.len())
    }

    /// The folders that the compiler ran in.
    pub fn build_folders(&self) -> Vec<PathBuf> {
        let mut headers = self.dwarf.units();
        let units = std::iter::from_fn(|| headers.next().ok()?).filter_map(|header| self.dwarf.unit(header).ok());
        units.filter_map(|unit| Some(unit.comp_dir?.to_string_lossy().ok()?.into_owned().into())).collect()
    }

    /// Innermost first. An instruction that the optimiser has made from several lines borrows that of a neighbour.
    pub fn lines(&self, code: usize) -> Vec<Line> {
        let code = code as u64;
        let line_at = |code: u64| self.context.find_location(code).ok()??.line;
        let has_line = |&code: &u64| line_at(code).is_some_and(|line| line != 0);
        let neighbours = (code..code + NEARBY).chain((code.saturating_sub(NEARBY)..code).rev());
        let is_described = matches!(self.context.find_location(code), Ok(Some(_)));
        let Some(code) = neighbours.take_while(|_| is_described).find(has_line) else { return Vec::new() };
        let Ok(mut frames) = self.context.find_frames(code).skip_all_loads() else { return Vec::new() };
        let line = |frame: addr2line::Frame<'_, Reader>| {
            let location = frame.location?;
            let line = location.line.filter(|&line| line != 0)?;
            let position = Position { file: location.file?.into(), line, column: location.column.unwrap_or(0) };
            Some(Line { position, function: frame.function.and_then(|name| Some(name.raw_name().ok()?.into_owned())) })
        };
        std::iter::from_fn(|| frames.next().ok()?).filter_map(line).collect()
    }
}

pub fn follow(unit: UnitRef<'_, Reader>, entry: &Entry, attribute: gimli::DwAt) -> Option<Entry> {
    let AttributeValue::UnitRef(offset) = entry.attr_value(attribute)? else { return None };
    unit.entry(offset).ok()
}

pub fn number(entry: &Entry, attribute: gimli::DwAt) -> Option<usize> {
    entry.attr(attribute)?.udata_value().map(|value| value as usize)
}

/// `None` for a type whose size is not fixed.
pub fn size(unit: UnitRef<'_, Reader>, kind: &Entry) -> Option<usize> {
    let (mut kind, mut count) = (kind.clone(), 1_usize);
    for _ in 0..DEEPEST {
        match kind.tag() {
            _ if kind.attr_value(gimli::DW_AT_data_location).is_some() => return None,
            gimli::DW_TAG_array_type => {
                let mut tree = unit.entries_tree(Some(kind.offset())).ok()?;
                let mut dimensions = tree.root().ok()?.children();
                while let Some(dimension) = dimensions.next().ok()? {
                    count = count.checked_mul(number(dimension.entry(), gimli::DW_AT_count)?)?;
                }
            }
            gimli::DW_TAG_pointer_type => return count.checked_mul(size_of::<usize>()),
            gimli::DW_TAG_typedef | gimli::DW_TAG_const_type | gimli::DW_TAG_volatile_type => {}
            _ => return count.checked_mul(number(&kind, gimli::DW_AT_byte_size)?),
        }
        kind = follow(unit, &kind, gimli::DW_AT_type)?;
    }
    None
}

pub fn name(unit: UnitRef<'_, Reader>, entry: &Entry) -> Option<String> {
    Some(unit.attr_string(entry.attr_value(gimli::DW_AT_name)?).ok()?.to_string_lossy().ok()?.into_owned())
}
