//! One device's copy of the executable or of a library, with global variables of its own.
//!
//! The loader takes the file for a library without constructors. It binds the copy to the host's objects, so afterwards
//! each reference to a symbol that some copy on the device defines is pointed there.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, Once, OnceLock};

use ferry_cpu::ImageFile;
use ferry_device::{DeviceAddr, DeviceError, DeviceNum, Kernel, Module, Result, Symbol};
use ferry_model::HostAddr;
use ferry_sys::sanitizer::Sanitizer;
use ferry_sys::unpoisoned;
use foldhash::HashMap;

use super::{ON_TEAMS, imports, teams};
use crate::program::elf::{Elf, parse_name};

// The ELF specification's numbers for entries of the dynamic section.
const DT_SYMTAB: u64 = 6;
const DT_DEBUG: u64 = 21;
const DT_FLAGS_1: u64 = 0x6fff_fffb;
const DF_1_NODELETE: u64 = 1 << 3;
const DF_1_PIE: u64 = 1 << 27;
/// The constructors and destructors, which have run for the host and must not run twice, and the soname.
const DROPPED: [u64; 9] = [12, 13, 25, 26, 27, 28, 32, 33, 14];
/// The starts of the names of the constructors and destructors with the priority that GCC keeps for sanitizers.
const ASAN_FUNCTIONS: [&[u8]; 2] = [b"_sub_I_00099_", b"_sub_D_00099_"];
const SYMBOL_LEN: usize = 24;
const STB_WEAK: u8 = 2;

/// What binds a copy to the others. Addresses are the file's.
struct Symbols {
    device: DeviceNum,
    is_executable: bool,
    exports: HashMap<Box<[u8]>, usize>,
    /// A slot, the symbol that it refers to, and an addend.
    references: Vec<(usize, Box<[u8]>, usize)>,
    /// Whether its regions could run on [`teams`], and whether they do.
    suits_teams: bool,
    is_on_teams: OnceLock<bool>,
}

/// The copies that are loaded, with their biases.
static LOADED: Mutex<Vec<(Arc<Symbols>, usize)>> = Mutex::new(Vec::new());

struct Copy {
    /// Stays open, so that debuggers and the checker can read it through its path.
    _file: ImageFile,
    path: CString,
    identity: u32,
    is_fixed: bool,
    /// The address of its dynamic section, by which a tool can find a copy that exports nothing.
    dynamic: usize,
    symbols: Arc<Symbols>,
    /// The functions that tell AddressSanitizer of its variables, and those that undo that.
    margins: [Vec<usize>; 2],
    has_margins: Once,
    handle: AtomicPtr<c_void>,
}

pub fn stage(image: &[u8], device: DeviceNum, folder: Option<&Path>) -> Result<Arc<dyn Module>> {
    let elf = Elf::parse(image).ok_or_else(|| DeviceError::new("the program is not a valid ELF file"))?;
    let edits = edits(&elf);
    let edits = Vec::from_iter(edits.iter().map(|(offset, bytes)| (*offset as u64, &bytes[..])));
    let (_file, path) = ImageFile::new(image, &edits, device, folder)?;
    let writable = Vec::from_iter(elf.segments(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W != 0));
    let references = elf.references().into_iter().filter(|it| writable.iter().any(|range| range.contains(&it.slot)));
    let symbols = Arc::new(Symbols {
        device,
        suits_teams: elf.imports().all(teams::allows),
        is_on_teams: OnceLock::new(),
        is_executable: elf.headers().any(|(_, header)| header.p_type == libc::PT_INTERP),
        exports: elf.exports().map(|symbol| (symbol.name.into(), symbol.range.start)).collect(),
        references: references.map(|it| (it.slot, it.name.into(), it.addend)).collect(),
    });
    let (identity, is_fixed) = (elf.identity(), elf.is_fixed());
    let dynamic = elf.section(".dynamic").unwrap_or_default().start;
    let functions = if Sanitizer::active() == Some(Sanitizer::Address) { elf.symbols() } else { Vec::new() };
    let margins = ASAN_FUNCTIONS.map(|start| {
        functions.iter().filter(|it| it.name.starts_with(start)).map(|function| function.range.start).collect()
    });
    let (has_margins, handle) = (Once::new(), AtomicPtr::default());
    Ok(Arc::new(Copy { _file, path, identity, is_fixed, dynamic, symbols, margins, has_margins, handle }))
}

/// The changes that make the file loadable a second time, each with its offset.
fn edits(elf: &Elf<'_>) -> Vec<(usize, Vec<u8>)> {
    let mut edits = vec![(16, libc::ET_DYN.to_le_bytes().to_vec())];
    let offset_of = |bytes: &[u8]| bytes.as_ptr().addr() - elf.bytes.as_ptr().addr();
    // The slots stay writable, for binding.
    let sealed = elf.headers().filter(|(_, header)| header.p_type == libc::PT_GNU_RELRO);
    edits.extend(sealed.map(|(offset, _)| (offset, libc::PT_NULL.to_le_bytes().to_vec())));

    let dynamic = elf.segments(|it| it.p_type == libc::PT_DYNAMIC).next().unwrap_or_default();
    let entries = elf.bytes_at(dynamic.start).and_then(|bytes| bytes.get(..dynamic.len())).unwrap_or_default();
    for entry in entries.as_chunks::<8>().0.as_chunks::<2>().0 {
        let ([tag, value], offset) = (entry.map(u64::from_le_bytes), offset_of(&entry[0]));
        match tag {
            DT_FLAGS_1 => edits.push((offset + 8, (value & !(DF_1_PIE | DF_1_NODELETE)).to_le_bytes().to_vec())),
            // In a device's own process, what the executable defines for a library is missing until it is bound.
            DT_SYMTAB => {
                let len = elf.section(".dynsym").map_or(0, |table| table.len());
                let Some(table) = elf.bytes_at(value as usize).and_then(|bytes| bytes.get(..len)) else { continue };
                let mut edited = table.to_vec();
                let symbols = edited.as_chunks_mut::<SYMBOL_LEN>().0.iter_mut().skip(1);
                symbols.filter(|it| it[6..8] == [0, 0]).for_each(|it| it[4] = STB_WEAK << 4 | it[4] & 0xf);
                edits.push((offset_of(table), edited));
            }
            _ if DROPPED.contains(&tag) => edits.push((offset, DT_DEBUG.to_le_bytes().to_vec())),
            _ => {}
        }
    }
    edits
}

/// Binds a new copy to those on its device, and them to it.
fn bind(new: &Arc<Symbols>, bias: usize) -> Result<()> {
    let mut loaded = unpoisoned(LOADED.lock());
    if loaded.iter().any(|(symbols, _)| Arc::ptr_eq(symbols, new)) {
        return Ok(());
    }
    let on_teams = || loaded.iter().filter(|it| it.0.device == new.device && it.0.is_on_teams.get() == Some(&true));
    let is_theirs = |name| !new.exports.contains_key(name) && on_teams().any(|it| it.0.exports.contains_key(name));
    if !new.suits_teams && new.references.iter().any(|(_, name, _)| is_theirs(name)) {
        let what = "a library's regions need libgomp's threads, and use code whose regions already run on ferry's";
        return Err(DeviceError::with_help(
            what,
            "link the program with the library, or open it before the first region",
        ));
    }
    loaded.push((Arc::clone(new), bias));
    let copies = || loaded.iter().filter(|(symbols, _)| symbols.device == new.device);
    for user @ (symbols, bias) in copies() {
        for (slot, name, addend) in &symbols.references {
            // Only the executable overrides a library's own symbol, so two plugins may each have one name.
            let order = copies().filter(|it| it.0.is_executable).chain([user]).chain(copies());
            let found = { order }.find_map(|(owner, bias)| Some((owner, bias.wrapping_add(*owner.exports.get(name)?))));
            let address = match found {
                Some((owner, address)) if Arc::ptr_eq(symbols, new) || Arc::ptr_eq(owner, new) => Some(address),
                None if Arc::ptr_eq(symbols, new) => imports::replacement(name, new.device),
                _ => None,
            };
            if let Some(address) = address {
                // SAFETY: the slot is a word of a writable segment, and the lock keeps its copy loaded.
                unsafe { (HostAddr(*bias) + *slot).as_ptr::<usize>().write_unaligned(address.wrapping_add(*addend)) };
            }
        }
    }
    Ok(())
}

/// Chooses whose threads the copies on a device get, which must be the same for all that call each other.
fn choose_threads(device: DeviceNum) {
    let loaded = unpoisoned(LOADED.lock());
    let copies = || loaded.iter().filter(|(symbols, _)| symbols.device == device);
    let all_suit = copies().all(|(symbols, _)| symbols.suits_teams);
    for (symbols, bias) in copies().filter(|(symbols, _)| symbols.is_on_teams.set(all_suit).is_ok() && all_suit) {
        for (slot, name, _) in &symbols.references {
            if let Some(address) = teams::replacement(name) {
                // SAFETY: the slot is a word of a writable segment, and the lock keeps its copy loaded.
                unsafe { (HostAddr(*bias) + *slot).as_ptr::<usize>().write_unaligned(address) };
            }
        }
    }
}

impl Copy {
    fn bias(&self) -> usize {
        let mut link_map = std::ptr::null::<usize>();
        // SAFETY: a module is opened before it is searched, and a link map starts with the bias.
        unsafe {
            libc::dlinfo(self.handle.load(Acquire), libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
            *link_map
        }
    }

    fn call_each(&self, functions: &[usize]) {
        for function in functions {
            // SAFETY: the copy is bound, and these are its functions without arguments.
            unsafe { ferry_sys::call::with_words((HostAddr(self.bias()) + *function).as_ptr(), &[]) };
        }
    }

    fn find(&self, name: &CStr) -> Option<HostAddr> {
        if name == c"_DYNAMIC" {
            return Some(HostAddr(self.bias()) + self.dynamic);
        }
        let (_, address) = parse_name(name).filter(|&(identity, _)| identity == self.identity)?;
        Some(HostAddr(self.bias()) + address)
    }
}

impl Module for Copy {
    fn open(&self) -> Result<()> {
        // SAFETY: the copy has no constructors. The loader lets one thread load it, and gives the others its handle.
        unsafe {
            let handle = libc::dlopen(self.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL);
            if handle.is_null() {
                let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
                let why = why.trim_start_matches(&*self.path.to_string_lossy()).trim_start_matches(": ");
                return Err(DeviceError::new(format!("cannot load the device's copy of the program: {why}")));
            }
            if self.handle.compare_exchange(std::ptr::null_mut(), handle, AcqRel, Acquire).is_err() {
                libc::dlclose(handle);
            }
        }
        if self.is_fixed && self.bias() != 0 {
            let what = "the executable has a fixed address, so a device cannot load it a second time";
            return Err(DeviceError::with_help(what, "build it with -fPIE -pie"));
        }
        bind(&self.symbols, self.bias())?;
        self.has_margins.call_once(|| self.call_each(&self.margins[0]));
        Ok(())
    }

    fn variable(&self, name: &CStr) -> Result<Option<Symbol>> {
        Ok(self.find(name).map(|address| Symbol { address: DeviceAddr::from_host(address), size: None }))
    }

    fn kernel(&self, name: &CStr) -> Result<Option<Kernel>> {
        // All copies that are registered have been opened by now.
        choose_threads(self.symbols.device);
        let tag = if self.symbols.is_on_teams.get() == Some(&true) { ON_TEAMS } else { 0 };
        Ok(self.find(name).map(|address| Kernel(address.0 as u64 | tag)))
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        if self.has_margins.is_completed() {
            self.call_each(&self.margins[1]);
        }
        unpoisoned(LOADED.lock()).retain(|(symbols, _)| !Arc::ptr_eq(symbols, &self.symbols));
        let handle = *self.handle.get_mut();
        if !handle.is_null() {
            // SAFETY: the handle is this module's own, and the core has forgotten its kernels and variables.
            unsafe { libc::dlclose(handle) };
        }
    }
}

/// The module of [`EMPTY_IMAGE`](super::EMPTY_IMAGE).
pub struct Empty;

impl Module for Empty {
    fn open(&self) -> Result<()> {
        Ok(())
    }

    fn variable(&self, _: &CStr) -> Result<Option<Symbol>> {
        Ok(None)
    }

    fn kernel(&self, _: &CStr) -> Result<Option<Kernel>> {
        Ok(None)
    }
}
