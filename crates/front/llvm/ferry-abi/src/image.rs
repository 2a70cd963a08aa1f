//! Device images, and the container that clang 15 to 17 leave around them.

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::AbiError;

const WRAPPER_MAGIC: &[u8] = b"\x10\xff\x10\xad";
const NEWEST_WRAPPER: u32 = 2;

/// What an image holds, judged by its bytes: the container's own label is not reliable.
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
                field(head, 18).map_or(Self::Unknown, |machine| Self::Elf { machine: u16::from_le_bytes(machine) })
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
    pub wrapped: bool,
}

impl<'a> Image<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, AbiError> {
        let wrapped = bytes.starts_with(WRAPPER_MAGIC);
        let bytes = if wrapped { unwrap(bytes)? } else { bytes };
        Ok(Self { bytes, format: ImageFormat::of(bytes), wrapped })
    }

    /// The images in a file section that holds wrapped ones back to back.
    pub fn find_all(section: &'a [u8]) -> Vec<Self> {
        let (mut images, mut rest) = (Vec::new(), section);
        while let Some(start) = rest.windows(WRAPPER_MAGIC.len()).position(|window| window == WRAPPER_MAGIC) {
            rest = &rest[start..];
            let image = Self::parse(rest);
            let total = word(rest, 8).filter(|_| image.is_ok()).unwrap_or(0);
            rest = rest.get(total.max(1)..).unwrap_or_default();
            images.extend(image);
        }
        images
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

    /// The major version of the clang that built the image, unless its `.comment` section was stripped.
    pub fn clang_version(&self) -> Option<u32> {
        let file = object::File::parse(self.bytes).ok()?;
        let comment = String::from_utf8_lossy(file.section_by_name(".comment")?.data().ok()?);
        comment.split_once("clang version ")?.1.split('.').next()?.parse().ok()
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    field(bytes, offset).map(usize::from_le_bytes)
}

fn unwrap(container: &[u8]) -> Result<&[u8], AbiError> {
    if let Some(found) = field(container, 4).map(u32::from_le_bytes).filter(|&version| version > NEWEST_WRAPPER) {
        return Err(AbiError::Newer { what: "image container", found, newest: NEWEST_WRAPPER });
    }
    let image = || {
        let entry = container.get(word(container, 16)?..)?;
        container.get(word(entry, 24)?..)?.get(..word(entry, 32)?)
    };
    image().ok_or(AbiError::Malformed("image container"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrapped(version: u32, payload: &[u8]) -> Vec<u8> {
        let words = [72 + payload.len(), 32, 40, 0, 0, 0, 72, payload.len()].map(usize::to_le_bytes);
        [WRAPPER_MAGIC, &version.to_le_bytes(), words.as_flattened(), payload].concat()
    }

    #[test]
    fn a_container_gives_up_its_image() {
        let container = wrapped(1, b".version 8.0\n.target sm_90\n");
        let image = Image::parse(&container).unwrap();
        assert_eq!((image.format, image.wrapped, image.bytes.len()), (ImageFormat::Ptx, true, 27));
        assert_eq!(Image::find_all(&[&container[..], &[0; 5], &container].concat()).len(), 2);
    }

    #[test]
    fn a_newer_container_is_refused() {
        assert!(matches!(Image::parse(&wrapped(3, b"")), Err(AbiError::Newer { found: 3, .. })));
    }

    #[test]
    fn every_truncated_container_is_refused() {
        let container = wrapped(1, b"BC\xc0\xde");
        for len in 4..container.len() {
            assert_eq!(Image::parse(&container[..len]).unwrap_err(), AbiError::Malformed("image container"));
        }
    }
}
