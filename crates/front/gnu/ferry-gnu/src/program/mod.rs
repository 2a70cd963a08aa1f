//! The executable and the libraries that have offload code. Nothing registers them, so the loader's list is watched.

pub mod elf;
mod reach;

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{RwLock, RwLockReadGuard};

use elf::{Elf, Symbol, symbol_at};
use ferry_core::LibraryKey;
use ferry_model::{Convention, Entry, EntryKind, HostAddr, HostRange, Image, Item, Library, MapFlags, Requires, Role};
use ferry_process::{policy, process};
use ferry_setup::DeviceKind;
use ferry_sys::files::MappedFiles;
use ferry_sys::sanitizer::Sanitizer;
use ferry_sys::{objects, unpoisoned};

use crate::{device, source};

/// GCC lists the `declare target` variables here, if it was configured with any offload target.
const VARIABLE_TABLE: &str = ".gnu.offload_vars";
const FUNCTION_TABLE: &str = ".gnu.offload_funcs";
/// In the size of a `link` variable.
const LINK: usize = 1 << 63;

/// An executable or a library.
struct Object {
    extent: HostRange,
    /// From an address in the file to one in memory.
    bias: usize,
    elf: Elf<'static>,
    path: String,
    symbols: Vec<Symbol<'static>>,
}

impl Object {
    fn in_memory(&self, range: std::ops::Range<usize>) -> HostRange {
        HostRange::new(HostAddr(self.bias) + range.start, range.len())
    }

    fn has_tables(&self) -> bool {
        self.elf.section(VARIABLE_TABLE).or(self.elf.section(FUNCTION_TABLE)).is_some()
    }

    fn has_offload_code(&self) -> bool {
        self.has_tables()
            || self.elf.imports().any(|name| name.starts_with(b"GOMP_target") || name.starts_with(b"GOACC_"))
    }

    fn name_of(&self, address: HostAddr) -> CString {
        let address = address.0.wrapping_sub(self.bias);
        self.elf.name(symbol_at(&self.symbols, address), address)
    }

    fn listed_variables(&self) -> impl Iterator<Item = Variable> {
        let table = self.in_memory(self.elf.section(VARIABLE_TABLE).unwrap_or_default());
        (0..table.len() / 16).map(move |index| {
            // SAFETY: the section is loaded, and is a list of addresses and sizes.
            let [address, size] = unsafe { (table.begin + 16 * index).as_ptr::<[usize; 2]>().read_unaligned() };
            Variable { range: HostRange::new(HostAddr(address), size & !LINK), is_linked: size & LINK != 0 }
        })
    }
}

/// A variable that device code uses directly, and so in the device's copy of its file.
#[derive(Clone, Copy)]
pub struct Variable {
    range: HostRange,
    /// Whether its map clauses copy it: see [`crate::linked`].
    is_linked: bool,
}

pub struct Program {
    /// Those that devices have a copy of.
    copied: Vec<Object>,
    /// The extents of all that have been looked at.
    seen: Vec<HostRange>,
    /// These three are in order.
    constants: Vec<HostRange>,
    variables: Vec<Variable>,
    without_tables: Vec<HostRange>,
}

static PROGRAM: RwLock<Program> = RwLock::new(Program {
    copied: Vec::new(),
    seen: Vec::new(),
    constants: Vec::new(),
    variables: Vec::new(),
    without_tables: Vec::new(),
});
/// The loader's count of loads and unloads, when [`PROGRAM`] was last brought up to date.
static CHANGES: AtomicU64 = AtomicU64::new(0);
pub static HAS_GPU_IMAGE: AtomicBool = AtomicBool::new(false);

pub fn current() -> RwLockReadGuard<'static, Program> {
    unpoisoned(PROGRAM.read())
}

/// Must precede each use of the runtime. It starts that, and registers what has been loaded since the last time.
#[inline]
pub fn refresh() {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, changes: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the argument that it was given.
        unsafe { *changes.cast::<u64>() = (*info).dlpi_adds.wrapping_add((*info).dlpi_subs.wrapping_mul(1 << 32)) };
        1
    }
    let mut changes = 0_u64;
    // SAFETY: the callback's argument is the word that it expects.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut changes).cast()) };
    if CHANGES.load(Acquire) != changes {
        crate::races::wrap_host_calls();
        rescan(changes);
    }
}

#[cold]
fn rescan(changes: u64) {
    let mut loaded = Vec::new();
    objects::for_each(|object| {
        let extent = object.extent();
        loaded.push((HostRange::new(HostAddr(extent.start), extent.len()), object.is_executable()));
    });
    let files = MappedFiles::read();
    let is_loaded = |extent: HostRange| loaded.iter().any(|it| it.0 == extent);
    // Another library may have taken the place of one that was closed.
    let is_gone = |it: &mut Object| {
        let path = files.at(it.extent.begin.0).map(Path::to_string_lossy).unwrap_or_default();
        !is_loaded(it.extent) || path.trim_end_matches(" (deleted)") != it.path.trim_end_matches(" (deleted)")
    };
    let gone: Vec<_> = {
        let mut program = unpoisoned(PROGRAM.write());
        let gone = Vec::from_iter(program.copied.extract_if(.., is_gone).map(|object| object.extent));
        program.seen.retain(|&extent| is_loaded(extent) && !gone.contains(&extent));
        let Program { seen, constants, variables, without_tables, .. } = &mut *program;
        let stays = |range: &HostRange| seen.iter().any(|extent| extent.covers(*range));
        variables.retain(|variable| stays(&variable.range));
        constants.retain(stays);
        without_tables.retain(stays);
        gone
    };
    // This enters the dynamic loader, so no lock is held.
    for extent in gone {
        source::forget();
        policy::routine("unloading a library", (), || process::runtime().unload(LibraryKey(extent.begin), extent));
    }

    let mut program = unpoisoned(PROGRAM.write());
    loaded.retain(|(extent, _)| !program.seen.contains(extent));
    program.seen.extend(loaded.iter().map(|(extent, _)| extent));
    let new = loaded.iter().filter_map(|&(extent, is_executable)| open(extent, is_executable, &files));
    program.add(new.collect());
    CHANGES.store(changes, Release);
}

/// `None` for what has no file of its own, as a device's copy has not.
fn open(extent: HostRange, is_executable: bool, files: &MappedFiles) -> Option<Object> {
    let path = files.at(extent.begin.0).filter(|path| !path.to_string_lossy().starts_with("/memfd:"))?;
    let file = File::open(path).or_else(|error| if is_executable { File::open("/proc/self/exe") } else { Err(error) });
    let (file, null) = (file.ok()?, std::ptr::null_mut());
    let len = file.metadata().ok()?.len() as usize;
    // SAFETY: the mapping is private and read-only, and stays for as long as the object.
    let bytes = unsafe {
        let start = libc::mmap(null, len, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        (start != libc::MAP_FAILED).then(|| std::slice::from_raw_parts(start.cast::<u8>(), len))?
    };
    let elf = Elf::parse(bytes)?;
    let bias = extent.begin.0.wrapping_sub(elf.segments(|it| it.p_type == libc::PT_LOAD).next()?.start);
    Some(Object { extent, bias, elf, path: path.to_string_lossy().into_owned(), symbols: Vec::new() })
}

impl Program {
    fn add(&mut self, mut objects: Vec<Object>) {
        for object in &objects {
            let is_constant = |it: &libc::Elf64_Phdr| {
                it.p_type == libc::PT_GNU_RELRO || it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0
            };
            self.constants.extend(object.elf.segments(is_constant).map(|range| object.in_memory(range)));
        }
        self.constants.sort_by_key(|range| range.begin);

        let mut variables = Vec::from_iter(objects.iter().flat_map(Object::listed_variables));
        variables.extend(reach::variables(&mut objects).unwrap_or_else(|path| {
            policy::abort(format_args!(
                "cannot tell the declare target variables of {path}: it is stripped, and its compiler has not listed them\
                 \n  help: do not strip it"
            ))
        }));
        variables.retain(|variable| !variable.range.is_empty() && self.variable_at(variable.range.begin).is_none());
        variables.sort_by_key(|variable| (variable.range.begin, variable.is_linked));
        variables.dedup_by_key(|variable| variable.range.begin);

        // The executable has the storage of those of a library's variables that it names.
        let holds_any = |object: &Object| variables.iter().any(|it| object.extent.covers(it.range));
        for unused in objects.extract_if(.., |object| !object.has_offload_code() && !holds_any(object)) {
            let (start, len) = (unused.elf.bytes.as_ptr(), unused.elf.bytes.len());
            drop(unused);
            // SAFETY: `open` has made this mapping, and nothing refers to it any more.
            unsafe { libc::munmap(start.cast_mut().cast(), len) };
        }
        start(objects.iter().any(|object| object.elf.is_fixed()));
        for mut object in objects {
            object.symbols = object.elf.symbols();
            let entry = |it: &Variable| {
                let (kind, address) = (EntryKind::Variable { size: it.range.len() }, it.range.begin);
                Entry { kind, name: object.name_of(address), address }
            };
            let entries = variables.iter().filter(|it| object.extent.covers(it.range)).map(entry).collect();
            register(LibraryKey(object.extent.begin), object.elf.bytes, entries);
            self.without_tables.extend((!object.has_tables()).then_some(object.extent));
            self.copied.push(object);
        }
        self.without_tables.sort_by_key(|range| range.begin);
        self.variables.append(&mut variables);
        self.variables.sort_by_key(|variable| variable.range.begin);
        if self.copied.is_empty() {
            // A program may ask for devices, and use their memory, with no construct at all.
            register(LibraryKey(HostAddr::NULL), device::EMPTY_IMAGE, Vec::new());
        }
    }

    /// The name by which a device finds its version of a region's function.
    pub fn name_of(&self, function: HostAddr) -> Option<CString> {
        Some(self.copied.iter().find(|object| object.extent.holds(function))?.name_of(function))
    }

    pub fn variable_at(&self, address: HostAddr) -> Option<&Variable> {
        holding(&self.variables, |variable| variable.range, address)
    }

    /// The declared variables that can change. Those that GCC's table calls `link` are mapped like any other.
    pub fn declared(&self) -> impl Iterator<Item = HostRange> {
        let is_declared = |it: &&Variable| !it.is_linked || self.may_be_declared(it.range.begin);
        let ranges = self.variables.iter().filter(is_declared).map(|variable| variable.range);
        ranges.filter(|range| holding(&self.constants, |it| *it, range.begin).is_none())
    }

    /// What a variable has in its file.
    pub fn initial_value(&self, range: HostRange) -> Vec<u8> {
        let object = self.copied.iter().find(|object| object.extent.covers(range));
        let stored = object.and_then(|it| it.elf.bytes_at(range.begin.0.wrapping_sub(it.bias))).unwrap_or_default();
        stored.iter().copied().chain(std::iter::repeat(0)).take(range.len()).collect()
    }

    pub fn is_linked(&self, address: HostAddr) -> bool {
        self.variable_at(address).is_some_and(|variable| variable.is_linked)
    }

    pub fn may_be_declared(&self, address: HostAddr) -> bool {
        holding(&self.without_tables, |range| *range, address).is_some()
    }

    /// GCC maps constants and vtables as it does variables. A copy into either side's read-only storage would fault.
    pub fn spare_constants(&self, item: &mut Item) {
        if item.role == Role::Storage && holding(&self.constants, |range| *range, item.begin).is_some() {
            item.flags.remove(MapFlags::FROM);
            if self.variable_at(item.begin).is_some() {
                item.flags.remove(MapFlags::TO);
            }
        }
    }
}

fn holding<T>(sorted: &[T], range: impl Fn(&T) -> HostRange, address: HostAddr) -> Option<&T> {
    sorted[..sorted.partition_point(|it| range(it).begin <= address)].last().filter(|it| range(it).holds(address))
}

/// An executable that `is_fixed` has room for a second copy only in another process.
fn start(is_fixed: bool) {
    ferry_cpu::set_loader(&device::Loader);
    process::start_with(|settings| {
        // A sanitizer sees only its own process.
        if is_fixed && Sanitizer::active().is_none() && settings.device.is_none_or(|kind| kind == DeviceKind::Cpu) {
            settings.device = Some(DeviceKind::Isolated);
        }
    });
    process::arm_profiler();
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if HAS_GPU_IMAGE.load(Relaxed) && !HAS_WARNED.swap(true, Relaxed) {
        ferry_inspect::print(format_args!(
            "warning: ferry cannot run GCC's GPU code, so the regions run on CPU devices\
             \n  help: to use the GPU, run the program without ferry; -foffload=disable leaves that code out"
        ));
    }
}

fn register(key: LibraryKey, image: &'static [u8], entries: Vec<Entry>) {
    let (images, requires, convention) = (vec![Image::new(image)], Requires::empty(), Convention::Plain);
    let library = Library { images, entries, requires, convention, notation: &source::SYMBOLS, alias: None };
    process::runtime().register(key, library).unwrap_or_else(|error| policy::fatal(error));
}
