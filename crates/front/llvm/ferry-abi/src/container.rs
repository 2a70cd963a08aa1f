//! The container around a device image. Clang 15 to 17 register it, and later versions the image inside.

use ferry_model::{DecodeError, Image};

use crate::error::{malformed, newer};

const MAGIC: &[u8] = b"\x10\xff\x10\xad";
const NEWEST: u32 = 2;

pub(crate) fn is_container(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// The image that `bytes` are, or that they contain. A container's own label of the format is not reliable.
pub fn image(bytes: &[u8]) -> Result<Image<'_>, DecodeError> {
    // Clang 23 gives SPIR-V a second container.
    contents(bytes).map(|inside| Image::new(contents(inside).unwrap_or(inside)))
}

fn contents(bytes: &[u8]) -> Result<&[u8], DecodeError> {
    if !is_container(bytes) {
        return Ok(bytes);
    }
    if let Some(found) = field(bytes, 4).map(u32::from_le_bytes).filter(|&version| version > NEWEST) {
        return Err(newer("image container", found, NEWEST));
    }
    let inside = || {
        let entry = bytes.get(word(bytes, 16)?..)?;
        bytes.get(word(entry, 24)?..)?.get(..word(entry, 32)?)
    };
    inside().ok_or_else(|| malformed("image container"))
}

/// The images in a file section that holds containers back to back.
pub fn find_all(section: &[u8]) -> Vec<Image<'_>> {
    let (mut images, mut rest) = (Vec::new(), section);
    while let Some(start) = rest.windows(MAGIC.len()).position(is_container) {
        rest = &rest[start..];
        let image = image(rest);
        let total = word(rest, 8).filter(|_| image.is_ok()).unwrap_or(0);
        rest = rest.get(total.max(1)..).unwrap_or_default();
        images.extend(image);
    }
    images
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    field(bytes, offset).map(usize::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use ferry_model::ImageFormat;

    use super::*;

    fn wrapped(version: u32, payload: &[u8]) -> Vec<u8> {
        let words = [72 + payload.len(), 32, 40, 0, 0, 0, 72, payload.len()].map(usize::to_le_bytes);
        [MAGIC, &version.to_le_bytes(), words.as_flattened(), payload].concat()
    }

    #[test]
    fn a_container_gives_up_its_image() {
        let container = wrapped(1, b".version 8.0\n.target sm_90\n");
        let image = image(&container).unwrap();
        assert_eq!((image.format, image.bytes.len()), (ImageFormat::Ptx, 27));
        assert_eq!(find_all(&[&container[..], &[0; 5], &container].concat()).len(), 2);
    }

    #[test]
    fn a_newer_container_is_refused() {
        assert_eq!(image(&wrapped(3, b"")).unwrap_err(), newer("image container", 3, 2));
    }

    #[test]
    fn every_truncated_container_is_refused() {
        let container = wrapped(1, b"BC\xc0\xde");
        for len in 4..container.len() {
            assert_eq!(image(&container[..len]).unwrap_err(), malformed("image container"));
        }
    }
}
