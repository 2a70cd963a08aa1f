//! The executable and the libraries that the dynamic loader has loaded, as they lie in memory.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use libc::{Elf64_Phdr, Elf64_Sym};

// The ELF specification's numbers for entries of the dynamic section, and the x86-64 ABI's for relocations.
pub(crate) const DT_NEEDED: u64 = 1;
const DT_PLTRELSZ: u64 = 2;
pub(crate) const DT_STRTAB: u64 = 5;
pub(crate) const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const STT_OBJECT: u8 = 1;
const GLOB_DAT: u32 = 6;
const JUMP_SLOT: u32 = 7;

const PAGE: usize = 4096;

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: i64,
}

pub struct LoadedObject<'a> {
    base: usize,
    path: &'a CStr,
    headers: &'a [Elf64_Phdr],
    is_executable: bool,
}

/// A symbol of another object, and the entry of the global offset table through which it is reached.
pub struct Import<'a> {
    pub name: &'a CStr,
    pub slot: &'a AtomicUsize,
}

/// Shows each object to `visit`, the executable first. None can be unloaded meanwhile, and `visit` must not call the loader.
pub fn for_each(mut visit: impl FnMut(&LoadedObject<'_>)) {
    type Visitor<'a> = &'a mut dyn FnMut(usize, &CStr, &[Elf64_Phdr]);
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the argument that it was given.
        unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*visitor.cast::<Visitor<'_>>())((*info).dlpi_addr as usize, CStr::from_ptr((*info).dlpi_name), headers);
        }
        0
    }
    let mut is_first = true;
    let mut visitor: Visitor<'_> = &mut |base, path, headers| {
        visit(&LoadedObject { base, path, headers, is_executable: std::mem::take(&mut is_first) })
    };
    // SAFETY: the callback's argument is the visitor that it expects.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visitor).cast()) };
}

/// The code of the object that this crate is linked into.
pub fn own_code() -> Range<usize> {
    unsafe extern "C" {
        /// The linker puts these at the start of the object and at the end of its code.
        static __ehdr_start: u8;
        static _etext: u8;
    }
    (&raw const __ehdr_start).addr()..(&raw const _etext).addr()
}

/// The extent of the object that holds `address`, and whether that is the executable.
pub fn at(address: usize) -> Option<(Range<usize>, bool)> {
    let mut found = None;
    for_each(|object| {
        if object.holds(address) {
            found = Some((object.extent(), object.is_executable));
        }
    });
    found
}

impl<'a> LoadedObject<'a> {
    pub fn is_executable(&self) -> bool {
        self.is_executable
    }

    /// As it was opened. That of the executable is empty.
    pub fn path(&self) -> &'a CStr {
        self.path
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        let start = |header: &Elf64_Phdr| self.base.wrapping_add(header.p_vaddr as usize);
        self.headers
            .iter()
            .filter(move |it| it.p_type == kind)
            .map(move |it| start(it)..start(it) + it.p_memsz as usize)
    }

    /// From its first byte in memory to its last.
    pub fn extent(&self) -> Range<usize> {
        self.segments(libc::PT_LOAD).reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    pub fn holds(&self, address: usize) -> bool {
        self.extent().contains(&address)
    }

    pub(crate) fn dynamic(&self, tag: u64) -> impl Iterator<Item = usize> {
        let entries = self.segments(libc::PT_DYNAMIC).next().map_or(&[][..], |Range { start, end }| {
            // SAFETY: the segment is mapped, and is a list of tags and values.
            unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<[u64; 2]>(start), (end - start) / 16)
            }
        });
        entries
            .iter()
            .take_while(|entry| entry[0] != 0)
            .filter(move |entry| entry[0] == tag)
            .map(|entry| entry[1] as usize)
    }

    /// The loader adds the base to these entries, unless the section is read-only.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let value = self.dynamic(tag).next()?;
        Some(std::ptr::with_exposed_provenance(if self.holds(value) { value } else { self.base.wrapping_add(value) }))
    }

    /// The names of the libraries that it was linked with.
    pub fn needed(&self) -> impl Iterator<Item = &'a CStr> {
        let strings = self.table::<c_char>(DT_STRTAB);
        // SAFETY: the value is the offset of a C string in the table.
        self.dynamic(DT_NEEDED).filter_map(move |offset| Some(unsafe { CStr::from_ptr(strings?.add(offset)) }))
    }

    pub fn imports(&self) -> impl Iterator<Item = Import<'a>> {
        self.slots(|symbol| symbol.st_shndx == 0)
    }

    /// As [`imports`](Self::imports), for variables, the object's own included.
    pub fn variables(&self) -> impl Iterator<Item = Import<'a>> {
        self.slots(|symbol| symbol.st_info & 0xf == STT_OBJECT)
    }

    /// As [`imports`](Self::imports), with those of its own functions that another object may replace.
    pub fn calls(&self) -> impl Iterator<Item = Import<'a>> {
        self.slots(|symbol| symbol.st_info & 0xf != STT_OBJECT)
    }

    fn slots(&self, is_wanted: fn(&Elf64_Sym) -> bool) -> impl Iterator<Item = Import<'a>> {
        let relocations = |table, size| {
            let count = self.dynamic(size).next().unwrap_or(0) / size_of::<Relocation>();
            // SAFETY: the dynamic section gives the table's place and size.
            self.table::<Relocation>(table).map_or(&[][..], |first| unsafe { std::slice::from_raw_parts(first, count) })
        };
        // Relative relocations name no symbol, and come first.
        let others = relocations(DT_RELA, DT_RELASZ).iter().skip(self.dynamic(DT_RELACOUNT).next().unwrap_or(0));
        let (tables, base) = (self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB)), self.base);
        let slots =
            others.chain(relocations(DT_JMPREL, DT_PLTRELSZ)).filter(|it| matches!(it.kind, GLOB_DAT | JUMP_SLOT));
        slots.filter_map(move |relocation| {
            let (symbols, strings) = tables?;
            // SAFETY: the loader has followed the same indices, and such a relocation is for one aligned word.
            unsafe {
                let symbol = &*symbols.add(relocation.symbol as usize);
                is_wanted(symbol).then(|| Import {
                    name: CStr::from_ptr(strings.add(symbol.st_name as usize)),
                    slot: &*std::ptr::with_exposed_provenance(base.wrapping_add(relocation.offset)),
                })
            }
        })
    }

    /// Gives slots of this object new values, also where the loader has made them read-only.
    ///
    /// # Safety
    /// The loader must have finished relocating the object, and each value must do what its slot's symbol does.
    pub unsafe fn write_slots(&self, changes: &[(&AtomicUsize, usize)]) -> io::Result<()> {
        // The loader protects only whole pages.
        let sealed = self.segments(libc::PT_GNU_RELRO).next().map(|it| it.start / PAGE * PAGE..it.end / PAGE * PAGE);
        let sealed = sealed.filter(|pages| changes.iter().any(|(slot, _)| pages.contains(&slot.as_ptr().addr())));
        let protect = |access| {
            let Some(pages) = &sealed else { return Ok(()) };
            // SAFETY: the pages are the object's own, and stay readable.
            let failed =
                unsafe { libc::mprotect(std::ptr::with_exposed_provenance_mut(pages.start), pages.len(), access) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        changes.iter().for_each(|&(slot, value)| slot.store(value, Release));
        protect(libc::PROT_READ)
    }
}

#[test]
fn the_executable_comes_first_and_imports_from_the_c_library() {
    let mut seen = Vec::new();
    for_each(|object| {
        let slot = object.imports().find(|import| import.name == c"dl_iterate_phdr").map(|it| it.slot.as_ptr().addr());
        let links_libc = object.needed().any(|name| name == c"libc.so.6");
        seen.push((object.is_executable(), slot.is_some_and(|slot| object.holds(slot)) && links_libc));
    });
    assert_eq!(seen[0], (true, true));
    assert!(seen.len() > 1 && seen[1..].iter().all(|(is_executable, _)| !is_executable));
}
