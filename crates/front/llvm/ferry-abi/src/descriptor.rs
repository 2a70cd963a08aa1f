//! Decodes what an executable or a shared library registers: its images, its offload entries and its dialect.

use std::ffi::{CStr, CString, c_char};
use std::mem::offset_of;

use ferry_model::{Convention, DecodeError, Entry, EntryKind, HostAddr, Library, Requires};
use ferry_sys::files::MappedFiles;

use crate::container;
use crate::dialect::{Dialect, NEWEST_LLVM, compiler_versions};
use crate::error::{malformed, newer};
use crate::flags::EntryFlags;
use crate::layout::{BinaryDescriptor, ClassicEntry, VersionedEntry};
use crate::notation::NOTATION;

#[derive(Debug)]
pub struct Registration<'a> {
    pub library: Library<'a>,
    pub dialect: Dialect,
}

/// Decodes the word of `__tgt_register_requires`, or of an entry that stands for that call.
pub fn requires(word: u64) -> Requires {
    let known = [(0x1, Requires::NONE), (0x8, Requires::UNIFIED_SHARED_MEMORY)];
    known.into_iter().filter(|(bit, _)| word & bit != 0).map(|(_, requires)| requires).collect()
}

/// The sections that hold a file's offload entries, up to clang 19 and since 20.
pub const ENTRY_SECTIONS: [&str; 2] = ["omp_offloading_entries", "llvm_offload_entries"];

/// What the entries in a file's `section` require. Their pointers are not relocated there, so only flags are read.
pub fn requires_in(section: &str, table: &[u8]) -> Requires {
    let (size, flags, data) = match section == ENTRY_SECTIONS[0] {
        true => (size_of::<ClassicEntry>(), offset_of!(ClassicEntry, flags), offset_of!(ClassicEntry, data)),
        false => (size_of::<VersionedEntry>(), offset_of!(VersionedEntry, flags), offset_of!(VersionedEntry, data)),
    };
    let word =
        |entry: &[u8], offset: usize| entry[offset..].first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes));
    let entries = table.chunks_exact(size).filter(|entry| word(entry, flags) == EntryFlags::REQUIRES.bits());
    entries.map(|entry| requires(word(entry, data).into())).collect()
}

impl Registration<'_> {
    /// # Safety
    /// `descriptor` must be what a compiler passes to `__tgt_register_lib`, and its images must outlive the result.
    pub unsafe fn decode(descriptor: &BinaryDescriptor) -> Result<Self, DecodeError> {
        let (mut images, mut wrapped) = (Vec::new(), false);
        for index in 0..usize::try_from(descriptor.image_count).map_err(|_| malformed("image list"))? {
            // SAFETY: the descriptor has as many images as it says, each between its two bounds.
            let bytes = unsafe {
                let image = &*descriptor.images.add(index);
                between(image.begin, image.end).ok_or_else(|| malformed("image list"))?
            };
            wrapped |= container::is_container(bytes);
            images.push(container::image(bytes)?);
        }
        let versions: Vec<_> = images.iter().flat_map(|image| compiler_versions(image.bytes)).collect();
        // Clang 16 to 18 send the same version of the arguments, and only 18's kernels take a launch environment.
        let takes_environment = versions.first().map_or(!wrapped, |&version| version >= 18);
        let mut library = Library {
            images,
            entries: Vec::new(),
            requires: Requires::empty(),
            convention: if takes_environment { Convention::EnvironmentFirst } else { Convention::Plain },
            notation: &NOTATION,
            alias: Some(classic_flang_alias),
        };
        // SAFETY: the compiler's table of entries lies between these bounds.
        let versioned = unsafe {
            let table = between(descriptor.entries_begin, descriptor.entries_end);
            read_entries(&mut library, table.ok_or_else(|| malformed("entry table"))?)?
        };
        let dialect = dialect(&library, versions, versioned)?;
        Ok(Self { library, dialect })
    }
}

/// `versions` are those of the images.
fn dialect(library: &Library<'_>, mut versions: Vec<u32>, has_versioned_entries: bool) -> Result<Dialect, DecodeError> {
    let mut kernels = library.entries.iter().filter(|entry| entry.kind == EntryKind::Kernel).peekable();
    let is_outlined = |entry: &Entry| entry.name.to_bytes().starts_with(ferry_symbols::KERNEL_PREFIX.as_bytes());
    // Kernels with names of their own come from Classic Flang or `ferry lower`, whatever has compiled their images.
    let is_foreign = kernels.peek().is_some() && !kernels.any(is_outlined);
    if is_foreign || !has_versioned_entries && !library.entries.is_empty() {
        return Ok(Dialect::UpTo22);
    }
    if let ([], Some(image)) = (&versions[..], library.images.first()) {
        let file = MappedFiles::read().at(image.bytes.as_ptr().addr()).and_then(|path| std::fs::File::open(path).ok());
        versions = file.map_or_else(Vec::new, |file| compiler_versions(&object::ReadCache::new(file)));
        // A newer compiler may have built only objects that do not offload. If one does, its launches are refused.
        if versions.iter().any(|&version| version <= NEWEST_LLVM) && versions.iter().any(|&it| it > NEWEST_LLVM) {
            return Ok(Dialect::Unknown);
        }
    }
    Dialect::of_versions(&versions)
}

/// Classic Flang puts an underscore after a kernel's name in some places and not in others.
fn classic_flang_alias(name: &CStr) -> Option<CString> {
    let name = name.to_bytes();
    CString::new(name.strip_suffix(b"_").map_or_else(|| [name, b"_"].concat(), Vec::from)).ok()
}

/// Says whether the entries are versioned.
///
/// # Safety
/// The table must be a compiler's.
unsafe fn read_entries(library: &mut Library<'_>, table: &[u8]) -> Result<bool, DecodeError> {
    // A classic table starts with a zero word too if its first entry is `requires`. That entry has its flag
    // where a versioned one has the low half of its name's address, and a null address before it.
    let word = |offset| table.get(offset..).and_then(<[u8]>::first_chunk).map(|bytes| u64::from_le_bytes(*bytes));
    let classic_requires = word(16) == Some(0) && word(24).map(|w| w as u32) == Some(EntryFlags::REQUIRES.bits());
    let (current, classic) = (size_of::<VersionedEntry>(), size_of::<ClassicEntry>());
    let versioned = word(0) == Some(0) && !(classic_requires && table.len().is_multiple_of(classic));
    if let Some(found) = word(8).map(|w| w as u16).filter(|&found| versioned && found > VersionedEntry::VERSION) {
        return Err(newer("offload entry", found.into(), VersionedEntry::VERSION.into()));
    }
    let size = if versioned { current } else { classic };
    if !table.len().is_multiple_of(size) {
        return Err(malformed("entry table"));
    }
    for record in table.chunks_exact(size) {
        // SAFETY: the record has the size of the type that is read, and the compiler filled it.
        unsafe {
            if versioned {
                let entry = record.as_ptr().cast::<VersionedEntry>().read_unaligned();
                if entry.kind == VersionedEntry::KIND_OPENMP {
                    add(library, entry.address, entry.name, entry.size, entry.flags, entry.data);
                }
            } else {
                let entry = record.as_ptr().cast::<ClassicEntry>().read_unaligned();
                add(library, entry.address, entry.name, entry.size, entry.flags, entry.data.into());
            }
        }
    }
    Ok(versioned)
}

unsafe fn add(library: &mut Library<'_>, address: HostAddr, name: *const c_char, size: u64, flags: u32, data: u64) {
    let flags = EntryFlags::from_bits_retain(flags);
    if flags.contains(EntryFlags::REQUIRES) {
        library.requires |= requires(data);
        return;
    }
    if address.is_null() || name.is_null() {
        return;
    }
    // SAFETY: an entry's name is a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_owned();
    let kind = match size as usize {
        size if flags.contains(EntryFlags::INDIRECT_VTABLE) => EntryKind::Vtable { size },
        0 if flags.contains(EntryFlags::CONSTRUCTOR) => EntryKind::Constructor,
        0 if flags.contains(EntryFlags::DESTRUCTOR) => EntryKind::Destructor,
        0 => EntryKind::Kernel,
        _ if flags.contains(EntryFlags::INDIRECT) => EntryKind::Indirect,
        8 if name.to_bytes().ends_with(b"_decl_tgt_ref_ptr") => {
            // SAFETY: such an entry is a pointer variable.
            EntryKind::Reference { target: unsafe { address.read_pointer() } }
        }
        size => EntryKind::Variable { size },
    };
    library.entries.push(Entry { kind, name, address });
}

unsafe fn between<'a>(begin: *const u8, end: *const u8) -> Option<&'a [u8]> {
    match end.addr().checked_sub(begin.addr())? {
        0 => Some(&[]),
        // SAFETY: the linker has set both bounds, around one section.
        len => (!begin.is_null()).then(|| unsafe { std::slice::from_raw_parts(begin, len) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(words: &[usize]) -> Result<Library<'static>, DecodeError> {
        let table = words.as_ptr_range();
        let descriptor = BinaryDescriptor {
            image_count: 0,
            images: std::ptr::null(),
            entries_begin: table.start.cast(),
            entries_end: table.end.cast(),
        };
        // SAFETY: every name in the tests' tables is a static string.
        unsafe { Registration::decode(&descriptor) }.map(|it| it.library)
    }

    fn name() -> usize {
        HostAddr::of(c"x".as_ptr()).0
    }

    #[test]
    fn a_table_that_divides_both_ways_is_told_by_its_contents() {
        let requires = [0, name(), 0, 0x10 | 8 << 32];
        let classic = decode(&[&requires[..], &[0x1000, name(), 4, 0].repeat(6)].concat()).unwrap();
        assert_eq!((classic.entries.len(), classic.requires), (6, Requires::UNIFIED_SHARED_MEMORY));

        let versioned = decode(&[0, 0x1_0001, 0x1000, name(), 0, 0, 0].repeat(4)).unwrap();
        assert_eq!(versioned.entries.iter().map(|entry| entry.kind).collect::<Vec<_>>(), [EntryKind::Kernel; 4]);
    }

    #[test]
    fn entries_of_other_languages_are_skipped() {
        assert_eq!(decode(&[0, 0x2_0001, 0x1000, name(), 0, 0, 0]).unwrap().entries, []);
    }

    #[test]
    fn unknown_tables_are_refused() {
        assert_eq!(decode(&[0, 0x1_0002, 0x1000, name(), 0, 0, 0, 0]).unwrap_err(), newer("offload entry", 2, 1));
        assert_eq!(decode(&[0x1000, name(), 0]).unwrap_err(), malformed("entry table"));
    }
}
