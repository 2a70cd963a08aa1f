//! Which compiler has built a library, as far as its calls depend on that and do not say it.
//!
//! Clang and Flang sign what they build in its `.comment` section. A CPU image has one. A GPU image has none, so the
//! library's own file is asked.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwap;
use ferry_model::{DecodeError, HostAddr};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ReadRef};

use crate::error::newer;

/// The newest release of clang and Flang whose calls are known.
pub const NEWEST_LLVM: u32 = 23;

/// How a library writes the records of a strided update.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// Offsets count elements, and the closing record is `(0, 1, element size)`.
    UpTo22,
    /// Offsets count bytes, and the closing record is `(0, element size, 1)`.
    Since23,
    /// The library is not signed, or compilers of both kinds have built it.
    Unknown,
}

impl Dialect {
    /// The dialect of code that has objects by each of `versions`.
    pub(crate) fn of_versions(versions: &[u32]) -> Result<Self, DecodeError> {
        match versions.iter().max() {
            Some(&newest) if newest > NEWEST_LLVM => Err(newer("clang or Flang", newest, NEWEST_LLVM)),
            _ => Ok(Self::common(versions.iter().map(|&it| if it <= 22 { Self::UpTo22 } else { Self::Since23 }))),
        }
    }

    fn common(dialects: impl Iterator<Item = Self>) -> Self {
        dialects.reduce(|one, other| if one == other { one } else { Self::Unknown }).unwrap_or(Self::Unknown)
    }
}

/// The major versions of clang and Flang that have signed an ELF file.
pub fn compiler_versions<'a>(file: impl ReadRef<'a>) -> Vec<u32> {
    let comment = || ElfFile64::<LittleEndian, _>::parse(file).ok()?.section_by_name(".comment")?.data().ok();
    let comment = String::from_utf8_lossy(comment().unwrap_or_default());
    let version = |line: &str| {
        let (_, rest) = line.split_once("clang version ").or_else(|| line.split_once("flang version "))?;
        rest.split('.').next()?.parse().ok()
    };
    comment.split('\0').filter_map(version).collect()
}

#[derive(Clone)]
struct Registered {
    key: HostAddr,
    extent: Range<usize>,
    dialect: Dialect,
}

/// The dialect of each registered library. It has no lock, which `fork` could leave taken.
pub struct Dialects(LazyLock<ArcSwap<Vec<Registered>>>);

impl Dialects {
    #[allow(clippy::new_without_default, reason = "it is for a static")]
    pub const fn new() -> Self {
        Self(LazyLock::new(ArcSwap::default))
    }

    /// Calls that come from the addresses `extent` have `dialect`, until `key` is removed.
    pub fn add(&self, key: HostAddr, extent: Range<usize>, dialect: Dialect) {
        let new = Registered { key, extent, dialect };
        self.0.rcu(|all| Arc::new([&all[..], std::slice::from_ref(&new)].concat()));
    }

    pub fn remove(&self, key: HostAddr) {
        self.0.rcu(|all| Arc::new(all.iter().filter(|it| it.key != key).cloned().collect()));
    }

    /// Whether `address` lies in a registered library, and so is a constant or a static variable.
    pub(crate) fn holds(&self, address: HostAddr) -> bool {
        self.0.load().iter().any(|it| it.extent.contains(&address.0))
    }

    /// The dialect of the library that holds `address`. One file may have registered several.
    pub(crate) fn at(&self, address: HostAddr) -> Dialect {
        Dialect::common(self.0.load().iter().filter(|it| it.extent.contains(&address.0)).map(|it| it.dialect))
    }
}

#[test]
fn versions_give_a_dialect_or_a_refusal() {
    let known = [&[14, 22][..], &[23], &[22, 23], &[]].map(|versions| Dialect::of_versions(versions).unwrap());
    assert_eq!(known, [Dialect::UpTo22, Dialect::Since23, Dialect::Unknown, Dialect::Unknown]);
    assert!(Dialect::of_versions(&[22, 24]).unwrap_err().what.contains("version 24"));
    assert!(crate::error::NEWER_HELP.contains(&NEWEST_LLVM.to_string()));
}
