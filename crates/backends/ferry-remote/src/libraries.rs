//! Gives a CPU image in a server the libraries that it would use in the program.
//!
//! The server has neither the program's search path nor its libraries, and an image may import from one that it does
//! not name. So the client sends their paths, each ended by a zero byte, and the server loads those first.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use object::LittleEndian;
use object::elf::{DT_DEBUG, DT_NEEDED, FileHeader64, SHT_DYNSYM};
use object::read::elf::{Dyn, FileHeader, Sym};

use crate::process::MappedFiles;

/// The public start of the loader's record of a library.
#[repr(C)]
struct LinkMap {
    base: usize,
    path: *const c_char,
    dynamic_section: usize,
}

/// For the client. An image that cannot be read needs none: the server says what is wrong with it.
pub fn needed_by(image: &[u8]) -> Vec<u8> {
    let Dependencies { libraries, imports } = Dependencies::of(image).unwrap_or_default();
    let c_text = |text: &[u8]| CString::new(text).unwrap_or_default();
    let (files, mut paths) = (MappedFiles::read(), Vec::new());
    // SAFETY: with `RTLD_NOLOAD` no code runs, the names are C strings, and each handle is used while it is open.
    unsafe {
        let open = |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let mut handles: Vec<_> = libraries.iter().map(|(_, name)| open(&c_text(name))).collect();
        handles.retain(|handle| !handle.is_null());
        for import in imports.into_iter().map(c_text) {
            let mut provider = std::mem::zeroed();
            if handles.iter().all(|&handle| libc::dlsym(handle, import.as_ptr()).is_null())
                && libc::dladdr(libc::dlsym(libc::RTLD_DEFAULT, import.as_ptr()), &mut provider) != 0
            {
                // The executable cannot be opened by its name, and so is left out.
                handles.extend(Some(open(CStr::from_ptr(provider.dli_fname))).filter(|handle| !handle.is_null()));
            }
        }
        for handle in handles {
            paths.extend(path_of(handle, &files).into_iter().flatten().chain([0]));
            libc::dlclose(handle);
        }
        // The program's own next `dlerror` must not find ours.
        libc::dlerror();
    }
    paths
}

/// # Safety
/// `handle` must be open.
unsafe fn path_of(handle: *mut c_void, files: &MappedFiles) -> Option<Vec<u8>> {
    let mut map = std::ptr::null::<LinkMap>();
    // SAFETY: the handle is open, and the loader's record of it has these fields.
    let (path, address) = unsafe {
        libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
        (CStr::from_ptr((*map).path).to_bytes(), (*map).dynamic_section)
    };
    match path {
        [] => None,
        [b'/', ..] => Some(path.to_vec()),
        _ => files.at(address).map(|path| path.as_os_str().as_bytes().to_vec()),
    }
}

/// For the server. A library that this machine has elsewhere is left for the loader to find by its name.
pub fn provide(paths: &[u8], image: &mut [u8]) {
    let paths = paths.split_inclusive(|&byte| byte == 0).filter_map(|path| CStr::from_bytes_with_nul(path).ok());
    // SAFETY: the program has loaded the same libraries.
    let open = |name: &CStr, flags| !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags) }.is_null();
    let loaded = paths.filter(|path| !path.is_empty() && open(path, libc::RTLD_GLOBAL));
    let loaded: Vec<_> = loaded.filter_map(|path| path.to_bytes().rsplit(|&byte| byte == b'/').next()).collect();

    // The loader does not recognise a library without a soname by its file's name, so the image stops asking for it.
    let is_unrecognised =
        |name: &[u8]| loaded.contains(&name) && !open(&CString::new(name).unwrap_or_default(), libc::RTLD_NOLOAD);
    let libraries = Dependencies::of(image).unwrap_or_default().libraries;
    let entries: Vec<_> = libraries.into_iter().filter(|(_, name)| is_unrecognised(name)).map(|(at, _)| at).collect();
    for at in entries {
        image[at..][..8].copy_from_slice(&DT_DEBUG.0.to_le_bytes());
    }
}

#[derive(Default)]
struct Dependencies<'a> {
    /// The libraries that an image names, each with the offset of its entry.
    libraries: Vec<(usize, &'a [u8])>,
    imports: Vec<&'a [u8]>,
}

impl<'a> Dependencies<'a> {
    fn of(image: &'a [u8]) -> object::Result<Self> {
        let sections = FileHeader64::<LittleEndian>::parse(image)?.sections(LittleEndian, image)?;
        let symbols = sections.symbols(LittleEndian, image, SHT_DYNSYM)?;
        let entries = sections.dynamic(LittleEndian, image)?.map_or(&[][..], |(entries, _)| entries);
        let libraries = entries.iter().filter(|entry| entry.tag(LittleEndian) == DT_NEEDED).map(|entry| {
            let offset = std::ptr::from_ref(entry).addr() - image.as_ptr().addr();
            Ok((offset, entry.string(LittleEndian, symbols.strings())?))
        });
        let imports = symbols.iter().skip(1).filter(|symbol| symbol.is_undefined(LittleEndian));
        let imports = imports.map(|symbol| symbols.symbol_name(LittleEndian, symbol));
        Ok(Self { libraries: libraries.collect::<object::Result<_>>()?, imports: imports.collect::<Result<_, _>>()? })
    }
}
