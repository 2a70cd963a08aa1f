//! What one executable or shared library registers: its images and its offload entries.

use std::ffi::{CStr, CString, c_char};

use crate::layout::{BinaryDescriptor, ClassicEntry, VersionedEntry};
use crate::{AbiError, EntryFlags, HostAddr, Image, Requires};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    /// The entry's address is the one that launches pass.
    Kernel,
    /// Up to clang 17: a kernel that runs once after loading.
    Constructor,
    /// Up to clang 17: a kernel that runs once before unloading.
    Destructor,
    /// A `declare target` variable.
    Variable { size: usize },
    /// The pointer through which device code reaches a `link` variable, or any variable under unified shared
    /// memory. `target` is that variable on the host.
    Reference { target: HostAddr },
    /// An `indirect` function. The device symbol is a variable that holds its device address.
    Indirect,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub kind: EntryKind,
    pub name: CString,
    pub address: HostAddr,
}

/// A copy of a binary descriptor. Only the bytes of the images still belong to the program.
#[derive(Debug, Default)]
pub struct Library<'a> {
    pub images: Vec<Image<'a>>,
    pub entries: Vec<Entry>,
    pub requires: Requires,
    /// Whether kernels launched with argument version 2 take a launch environment, as clang 18's do.
    pub environment_first: bool,
}

impl Library<'_> {
    /// # Safety
    /// `descriptor` must be what a compiler passes to `__tgt_register_lib`, and its images must outlive the result.
    pub unsafe fn decode(descriptor: &BinaryDescriptor) -> Result<Self, AbiError> {
        let mut library = Self::default();
        let count = usize::try_from(descriptor.image_count).map_err(|_| AbiError::Malformed("image list"))?;
        for index in 0..count {
            // SAFETY: the caller's promise.
            let bytes = unsafe {
                let image = &*descriptor.images.add(index);
                between(image.begin, image.end)
            };
            library.images.push(Image::parse(bytes.ok_or(AbiError::Malformed("image list"))?)?);
        }
        library.environment_first =
            library.images.first().is_some_and(|image| image.clang_version().map_or(!image.wrapped, |v| v >= 18));
        // SAFETY: the caller's promise.
        unsafe {
            let table = between(descriptor.entries_begin, descriptor.entries_end);
            library.read_entries(table.ok_or(AbiError::Malformed("entry table"))?)?;
        }
        Ok(library)
    }

    unsafe fn read_entries(&mut self, table: &[u8]) -> Result<(), AbiError> {
        // A classic table starts with a zero word too if its first entry is `requires`. That entry has its flag
        // where a versioned one has the low half of its name's address, and a null address before it.
        let word = |offset| table.get(offset..).and_then(<[u8]>::first_chunk).map(|bytes| u64::from_le_bytes(*bytes));
        let classic_requires = word(16) == Some(0) && word(24).map(|w| w as u32) == Some(EntryFlags::REQUIRES.bits());
        let (current, classic) = (size_of::<VersionedEntry>(), size_of::<ClassicEntry>());
        let versioned = word(0) == Some(0) && !(classic_requires && table.len().is_multiple_of(classic));
        if let Some(found) = word(8).map(|w| w as u16).filter(|&found| versioned && found > VersionedEntry::VERSION) {
            let newest = VersionedEntry::VERSION.into();
            return Err(AbiError::Newer { what: "offload entry", found: found.into(), newest });
        }
        let size = if versioned { current } else { classic };
        if !table.len().is_multiple_of(size) {
            return Err(AbiError::Malformed("entry table"));
        }
        for record in table.chunks_exact(size) {
            // SAFETY: the record has the size of the type that is read, and the compiler filled it.
            unsafe {
                if versioned {
                    let entry = record.as_ptr().cast::<VersionedEntry>().read_unaligned();
                    if entry.kind == VersionedEntry::KIND_OPENMP {
                        self.add(entry.address, entry.name, entry.size, entry.flags, entry.data);
                    }
                } else {
                    let entry = record.as_ptr().cast::<ClassicEntry>().read_unaligned();
                    self.add(entry.address, entry.name, entry.size, entry.flags, entry.data.into());
                }
            }
        }
        Ok(())
    }

    unsafe fn add(&mut self, address: HostAddr, name: *const c_char, size: u64, flags: u32, data: u64) {
        let flags = EntryFlags::from_bits_retain(flags);
        if flags.contains(EntryFlags::REQUIRES) {
            self.requires |= Requires::from_bits_retain(data);
            return;
        }
        if address.is_null() || name.is_null() || flags.contains(EntryFlags::INDIRECT_VTABLE) {
            return;
        }
        // SAFETY: an entry's name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_owned();
        let kind = match size as usize {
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
        self.entries.push(Entry { kind, name, address });
    }
}

unsafe fn between<'a>(begin: *const u8, end: *const u8) -> Option<&'a [u8]> {
    match end.addr().checked_sub(begin.addr())? {
        0 => Some(&[]),
        // SAFETY: the caller got both bounds from the linker.
        len => (!begin.is_null()).then(|| unsafe { std::slice::from_raw_parts(begin, len) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(words: &[usize]) -> Result<Library<'static>, AbiError> {
        let table = words.as_ptr_range();
        let descriptor = BinaryDescriptor {
            image_count: 0,
            images: std::ptr::null(),
            entries_begin: table.start.cast(),
            entries_end: table.end.cast(),
        };
        // SAFETY: every name in the tests' tables is a static string.
        unsafe { Library::decode(&descriptor) }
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
        assert!(matches!(decode(&[0, 0x1_0002, 0x1000, name(), 0, 0, 0, 0]), Err(AbiError::Newer { found: 2, .. })));
        assert_eq!(decode(&[0x1000, name(), 0]).unwrap_err(), AbiError::Malformed("entry table"));
    }
}
