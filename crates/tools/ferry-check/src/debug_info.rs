//! The symbols and DWARF of one executable, library or device image.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_check_wire::{Position, Span};
pub use ferry_symbols::dwarf::Reader;
use gimli::{Dwarf, Reader as _};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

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
        let Some(code) = ferry_symbols::dwarf::with_line(&self.context, code as u64) else { return Vec::new() };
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
