//! Device images.

use object::{Object, ObjectSymbol, SymbolKind};

/// What an image holds, judged by its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImageFormat {
    Elf { machine: u16 },
    Ptx,
    Bitcode,
    Unknown,
}

impl ImageFormat {
    pub const X86_64: Self = Self::Elf { machine: 62 };
    pub const CUBIN: Self = Self::Elf { machine: 190 };
    pub const AMD_GPU: Self = Self::Elf { machine: 224 };

    fn of(bytes: &[u8]) -> Self {
        let head = &bytes[..bytes.len().min(4096)];
        match head {
            [0x7f, b'E', b'L', b'F', ..] => {
                let machine = head.get(18..).and_then(<[u8]>::first_chunk);
                machine.map_or(Self::Unknown, |&machine| Self::Elf { machine: u16::from_le_bytes(machine) })
            }
            [b'B', b'C', 0xc0, 0xde, ..] => Self::Bitcode,
            _ if head.windows(11).any(|window| window == b".target sm_") => Self::Ptx,
            _ => Self::Unknown,
        }
    }
}

impl std::fmt::Display for ImageFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::X86_64 => f.write_str("x86-64 code"),
            Self::CUBIN => f.write_str("NVIDIA cubin"),
            Self::AMD_GPU => f.write_str("AMD GPU code"),
            Self::Elf { machine } => write!(f, "code for ELF machine {machine}"),
            Self::Ptx => f.write_str("NVIDIA PTX"),
            Self::Bitcode => f.write_str("LLVM bitcode"),
            Self::Unknown => f.write_str("an unknown format"),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Image<'a> {
    pub bytes: &'a [u8],
    pub format: ImageFormat,
}

impl<'a> Image<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, format: ImageFormat::of(bytes) }
    }

    /// The functions that the image exports, in order of name. `None` if its format does not tell.
    pub fn functions(&self) -> Option<Vec<String>> {
        let mut names: Vec<String> = if self.format == ImageFormat::Ptx {
            let text = String::from_utf8_lossy(self.bytes);
            let name = |rest: &str| Some(rest.trim_start().split(['(', '{', ' ', '\t', '\r', '\n']).next()?.to_owned());
            text.split(".entry").skip(1).filter_map(name).collect()
        } else {
            let file = object::File::parse(self.bytes).ok()?;
            // A cubin is not loaded through a dynamic symbol table.
            let symbols = if self.format == ImageFormat::CUBIN { file.symbols() } else { file.dynamic_symbols() };
            let functions = symbols.filter(|it| it.kind() == SymbolKind::Text && it.is_global() && !it.is_undefined());
            functions.filter_map(|symbol| Some(symbol.name().ok()?.to_owned())).collect()
        };
        names.sort();
        names.dedup();
        Some(names)
    }
}
