//! Questions to the dynamic loader about the program's own code.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use ferry_abi::{HostAddr, HostRange};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol, ReadCache, SymbolKind};

use crate::stack;

/// The addresses of the shared library that holds `address`, if it is really being unloaded. Both `dlclose` and
/// `exit` unregister a library.
pub fn departing_library(address: HostAddr) -> Option<HostRange> {
    shared_library_at(address).filter(|_| !called_from_exit())
}

/// `None` for the executable, which is the first object and is never unloaded.
fn shared_library_at(address: HostAddr) -> Option<HostRange> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _: usize, extents: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the argument that it was given.
        let (base, headers, extents) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (HostAddr((*info).dlpi_addr as usize), headers, &mut *extents.cast::<Vec<HostRange>>())
        };
        let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let segments = loaded.map(|header| HostRange::new(base + header.p_vaddr as usize, header.p_memsz as usize));
        extents.push(segments.reduce(|first, last| HostRange { end: last.end, ..first }).unwrap_or_default());
        0
    }
    let mut extents = Vec::<HostRange>::new();
    // SAFETY: the callback's argument is the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut extents).cast()) };
    extents.into_iter().skip(1).find(|extent| extent.holds(address))
}

/// No exit handler can be sure to run before the compiler's own, and `exit` may be called on any thread. The stack
/// does tell.
fn called_from_exit() -> bool {
    unsafe extern "C" {
        fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    }
    // SAFETY: the names are C strings.
    let [exit, dlclose] = unsafe {
        // The C library's own functions: an executable or a tool may define others of these names.
        let c_library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        [c"exit", c"dlclose"].map(|name| libc::dlsym(c_library, name.as_ptr()).addr())
    };
    let mut function = 0;
    stack::walk(&mut |frame| {
        // SAFETY: the frame is live.
        function = unsafe { _Unwind_GetRegionStart(frame) };
        [exit, dlclose].contains(&function)
    });
    function == exit
}

/// The loader knows only exported functions, so the name is read from the file.
pub fn symbol_name(function: HostAddr) -> Option<CString> {
    const RTLD_DL_LINKMAP: c_int = 2;
    #[repr(C)]
    struct LinkMap {
        base: HostAddr,
        path: *const c_char,
    }
    // SAFETY: on success the loader points to a link map, which lives as long as the function that is calling us.
    let (base, path) = unsafe {
        let (mut info, mut map) = (std::mem::zeroed(), std::ptr::null::<LinkMap>());
        libc::dladdr1(function.as_ptr(), &mut info, (&raw mut map).cast(), RTLD_DL_LINKMAP);
        map.as_ref().map(|map| (map.base, CStr::from_ptr(map.path)))?
    };
    let path = if path.is_empty() { "/proc/self/exe" } else { path.to_str().ok()? };
    let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
    let file = ElfFile64::<LittleEndian, _>::parse(&bytes).ok()?;
    let mut functions = file.symbols().chain(file.dynamic_symbols()).filter(|it| it.kind() == SymbolKind::Text);
    CString::new(functions.find(|it| base + it.address() as usize == function)?.name_bytes().ok()?).ok()
}
