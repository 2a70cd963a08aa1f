//! Device images.

use object::{Object, ObjectSymbol, SymbolKind};

/// A maker of GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Amd, Self::Intel];

    /// The first part of LLVM's triple for its GPUs.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Nvidia => "nvptx64",
            Self::Amd => "amdgcn",
            Self::Intel => "spirv64",
        }
    }
}

impl std::fmt::Display for Vendor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
            Self::Intel => "Intel",
        })
    }
}

/// What an image holds, judged by its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImageFormat {
    Elf { machine: u16 },
    Ptx,
    SpirV,
    Bitcode,
    Unknown,
}

impl ImageFormat {
    pub const X86_64: Self = Self::Elf { machine: 62 };
    pub const CUBIN: Self = Self::Elf { machine: 190 };
    pub const AMD_GPU: Self = Self::Elf { machine: 224 };
    /// SPIR-V in a wrapper.
    pub const INTEL_GPU: Self = Self::Elf { machine: 205 };

    fn of(bytes: &[u8]) -> Self {
        let head = &bytes[..bytes.len().min(4096)];
        match head {
            [0x7f, b'E', b'L', b'F', ..] => {
                let machine = head.get(18..).and_then(<[u8]>::first_chunk);
                machine.map_or(Self::Unknown, |&machine| Self::Elf { machine: u16::from_le_bytes(machine) })
            }
            [b'B', b'C', 0xc0, 0xde, ..] => Self::Bitcode,
            [0x03, 0x02, 0x23, 0x07, ..] => Self::SpirV,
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
            Self::INTEL_GPU => f.write_str("Intel GPU code"),
            Self::Elf { machine } => write!(f, "code for ELF machine {machine}"),
            Self::Ptx => f.write_str("NVIDIA PTX"),
            Self::SpirV => f.write_str("SPIR-V"),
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

    /// Whose GPUs it is for. `None` if it is not for a GPU.
    pub fn vendor(&self) -> Option<Vendor> {
        match self.format {
            ImageFormat::CUBIN | ImageFormat::Ptx => Some(Vendor::Nvidia),
            ImageFormat::AMD_GPU => Some(Vendor::Amd),
            ImageFormat::INTEL_GPU | ImageFormat::SpirV => Some(Vendor::Intel),
            // The triple is plain text in the string table, which comes last.
            ImageFormat::Bitcode => {
                let mut dashes = (0..self.bytes.len()).rev().filter(|&at| self.bytes[at] == b'-');
                let before =
                    |at| Vendor::ALL.into_iter().find(|it| self.bytes[..at].ends_with(it.architecture().as_bytes()));
                dashes.find_map(before)
            }
            ImageFormat::Elf { .. } | ImageFormat::Unknown => None,
        }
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

#[test]
fn an_image_names_its_vendor() {
    let vendor = |bytes: &[u8]| Image::new(bytes).vendor();
    let elf = |machine| [&b"\x7fELF"[..], &[0; 14], &[machine, 0]].concat();
    assert_eq!([190, 224, 205].map(|machine| vendor(&elf(machine))), Vendor::ALL.map(Some));
    assert_eq!(vendor(&elf(62)), None);
    assert_eq!(vendor(b"\x03\x02\x23\x07"), Some(Vendor::Intel));
    assert_eq!(vendor(b"BC\xc0\xdef$Pnvptx64_amdgcn-amd-amdhsald-temp.o"), Some(Vendor::Amd));
    assert_eq!(vendor(b"BC\xc0\xdex86_64-pc-linux-gnu"), None);
}
