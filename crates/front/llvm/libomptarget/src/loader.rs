//! Questions to the dynamic loader about the program's own code.

use std::ffi::{CStr, CString, c_char, c_int};

use ferry_model::{HostAddr, HostRange};
use ferry_sys::{objects, stack};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol, ReadCache, SymbolKind};

/// The addresses of the shared library that holds `address`, if it is really being unloaded. Both `dlclose` and
/// `exit` unregister a library.
pub fn departing_library(address: HostAddr) -> Option<HostRange> {
    let (extent, _) = objects::at(address.0).filter(|&(_, is_executable)| !is_executable && !called_from_exit())?;
    Some(HostRange { begin: HostAddr(extent.start), end: HostAddr(extent.end) })
}

/// No exit handler can be sure to run before the compiler's own, and `exit` may be called on any thread. The stack
/// does tell.
fn called_from_exit() -> bool {
    stack::innermost_caller([c"exit", c"dlclose"]) == Some(c"exit")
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
    let path = if path.is_empty() { "/proc/thread-self/exe" } else { path.to_str().ok()? };
    let bytes = ReadCache::new(std::fs::File::open(path).ok()?);
    let file = ElfFile64::<LittleEndian, _>::parse(&bytes).ok()?;
    let mut functions = file.symbols().chain(file.dynamic_symbols()).filter(|it| it.kind() == SymbolKind::Text);
    CString::new(functions.find(|it| base + it.address() as usize == function)?.name_bytes().ok()?).ok()
}
