//! Loads a driver late, and still lets the program's exit handlers use it.
//!
//! Exit handlers run in the reverse order of their registration. So those with which a driver shuts down would run
//! before the handlers and static destructors that the program had when the driver was loaded. Here they are held back
//! until the loader finalises the driver, which is when they would run had it started before the program.

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Mutex;

use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::objects::{self, DT_NEEDED, DT_STRTAB, DT_SYMTAB};
use crate::{files, unpoisoned};

const DT_INIT_ARRAY: u64 = 25;
const DT_INIT_ARRAYSZ: u64 = 27;
const DT_FLAGS_1: u64 = 0x6fff_fffb;
const DF_1_INITFIRST: u64 = 0x20;

struct Handler {
    function: unsafe extern "C" fn(usize),
    argument: usize,
    /// An address in the library that has registered it.
    owner: usize,
}

static HELD: Mutex<Vec<Handler>> = Mutex::new(Vec::new());

/// As `dlopen`. If the library is not yet loaded, its exit handlers will run after all of the program's.
pub fn open_driver(name: &CStr) -> *mut c_void {
    let open = |name: &CStr| {
        // SAFETY: the name is a C string.
        unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }
    };
    let parent = Parent::write(name).and_then(|file| Ok(open(&files::unique_path(file.as_raw_fd())?)));
    let library = open(name);
    if let Some(parent) = parent.ok().filter(|parent| !parent.is_null()) {
        // SAFETY: the handle is open, and the library has one of its own.
        unsafe { libc::dlclose(parent) };
    }
    library
}

/// Whether exit handlers are being held back for the library that has `address`.
pub fn is_held_back(address: usize) -> bool {
    objects::at(address).is_some_and(|(extent, _)| unpoisoned(HELD.lock()).iter().any(|it| extent.contains(&it.owner)))
}

/// A library without code, which needs the driver. A driver's constructors already register handlers, and the only
/// code that the loader runs before them is the constructor of a library that is marked `-z initfirst`.
#[repr(C)]
struct Parent {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [[u64; 2]; 7],
    constructor: extern "C" fn(),
}

impl Parent {
    /// The file ends in the table of strings, which holds only `needed`.
    fn write(needed: &CStr) -> io::Result<std::fs::File> {
        let (strings, needed) = (size_of::<Self>(), needed.to_bytes_with_nul());
        let segment = |p_type, start: usize, len: usize| Elf64_Phdr {
            p_type,
            p_flags: libc::PF_R | libc::PF_W,
            p_offset: start as u64,
            p_vaddr: start as u64,
            p_paddr: 0,
            p_filesz: len as u64,
            p_memsz: len as u64,
            p_align: 4096,
        };
        let parent = Self {
            header: Elf64_Ehdr {
                e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
                e_type: libc::ET_DYN,
                e_machine: libc::EM_X86_64,
                e_version: libc::EV_CURRENT,
                e_phoff: offset_of!(Self, segments) as u64,
                e_phentsize: size_of::<Elf64_Phdr>() as u16,
                e_phnum: 3,
                // SAFETY: the header is plain numbers.
                ..unsafe { std::mem::zeroed() }
            },
            segments: [
                segment(libc::PT_LOAD, 0, strings + needed.len()),
                segment(libc::PT_DYNAMIC, offset_of!(Self, dynamic), size_of::<[[u64; 2]; 7]>()),
                // Without it, the loader would make every stack executable.
                segment(libc::PT_GNU_STACK, 0, 0),
            ],
            dynamic: [
                [DT_NEEDED, 0],
                [DT_STRTAB, strings as u64],
                [DT_SYMTAB, strings as u64],
                [DT_INIT_ARRAY, offset_of!(Self, constructor) as u64],
                [DT_INIT_ARRAYSZ, size_of::<usize>() as u64],
                [DT_FLAGS_1, DF_1_INITFIRST],
                [0, 0],
            ],
            constructor: redirect_new_libraries,
        };
        let mut file = files::in_memory(c"ferry-driver")?;
        // SAFETY: the structure has no padding.
        file.write_all(unsafe { std::slice::from_raw_parts((&raw const parent).cast(), strings) })?;
        file.write_all(needed).map(|()| file)
    }
}

/// The loader lists what it has loaded for a [`Parent`] after that, and loads nothing else while this runs.
extern "C" fn redirect_new_libraries() {
    let mut parent = None;
    objects::for_each(|object| {
        if object.dynamic(DT_FLAGS_1).eq([DF_1_INITFIRST as usize]) {
            parent = Some(object.extent());
        }
    });
    let mut is_new = false;
    objects::for_each(|object| {
        if is_new {
            let changes = Vec::from_iter(object.imports().filter_map(|import| match import.name.to_bytes() {
                b"__cxa_atexit" => Some((import.slot, hold as *const () as usize)),
                b"__cxa_finalize" => Some((import.slot, finalise as *const () as usize)),
                _ => None,
            }));
            // SAFETY: the loader relocates every library before it runs a constructor, and the two functions together
            // do what the C library's do. If this fails, the handlers keep their usual place.
            let _ = unsafe { object.write_slots(&changes) };
        }
        is_new |= parent == Some(object.extent());
    });
}

extern "C" fn hold(function: unsafe extern "C" fn(usize), argument: usize, owner: usize) -> c_int {
    unpoisoned(HELD.lock()).push(Handler { function, argument, owner });
    0
}

extern "C" fn finalise(owner: usize) {
    unsafe extern "C" {
        fn __cxa_finalize(owner: usize);
    }
    let newest = || {
        let mut held = unpoisoned(HELD.lock());
        held.iter().rposition(|handler| handler.owner == owner).map(|index| held.remove(index))
    };
    // SAFETY: the library has registered these calls for this moment.
    unsafe {
        std::iter::from_fn(newest).for_each(|handler| (handler.function)(handler.argument));
        __cxa_finalize(owner);
    }
}
