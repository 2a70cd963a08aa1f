//! Pages, and bytes that are named by their address.

use std::ffi::{CStr, c_int, c_void};

use ferry_check_wire::Span;

use super::gate;

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// # Safety
/// The span must stay mapped while the result is in use.
pub unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the span stays mapped while the slice lives.
    unsafe { std::slice::from_raw_parts(pointer(span.begin), span.len()) }
}

/// # Safety
/// The span must stay mapped, and be the caller's to write, while the result is in use.
pub unsafe fn bytes_mut<'a>(span: Span) -> &'a mut [u8] {
    // SAFETY: the span stays mapped and writable while the slice lives.
    unsafe { std::slice::from_raw_parts_mut(pointer(span.begin), span.len()) }
}

pub fn pointer<T>(address: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address)
}

pub fn address_of<T>(pointer: *const T) -> usize {
    pointer.expose_provenance()
}

/// `len` bytes of zeroes, which take memory only once they are used.
pub fn map_anonymous(len: usize) -> Option<usize> {
    let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the mapping replaces nothing.
    unsafe { map(Span::new(0, len), kind, -1, 0) }
}

/// Maps readable and writable pages.
///
/// # Safety
/// With `MAP_FIXED`, what is there now must be the caller's to replace.
pub unsafe fn map(pages: Span, kind: c_int, file: c_int, offset: usize) -> Option<usize> {
    let arguments = [pages.begin, pages.len(), READ_WRITE as usize, kind as usize, file as usize, offset];
    // SAFETY: only pages that nothing uses are replaced.
    usize::try_from(unsafe { gate::call(libc::SYS_mmap, &arguments) }).ok()
}

/// # Safety
/// The pages must be the caller's to remove.
pub unsafe fn unmap(pages: Span) {
    // SAFETY: nothing uses the pages any more.
    unsafe { gate::call(libc::SYS_munmap, &[pages.begin, pages.len()]) };
}

/// Whether every page of the span is mapped, with any protection.
pub fn is_mapped(span: Span) -> bool {
    let pages = span.whole_pages();
    // SAFETY: `MS_ASYNC` only checks the range.
    !pages.is_empty()
        && unsafe { gate::call(libc::SYS_msync, &[pages.begin, pages.len(), libc::MS_ASYNC as usize]) } == 0
}

/// Whether this thread could read at `address` right now.
pub fn is_readable(address: usize) -> bool {
    let (word, operation) = (address & !3, (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as usize);
    // SAFETY: the kernel compares the word, and wakes nobody.
    unsafe { gate::call(libc::SYS_futex, &[word, operation, 0, 0, word, 0]) != -libc::EFAULT as isize }
}

/// Whether this thread could write at `address` right now.
pub fn is_writable(address: usize) -> bool {
    let (word, operation) = (address & !3, (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG) as usize);
    let unused = 0_u32;
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0xabc) as usize;
    // SAFETY: the kernel adds zero to the word, atomically.
    unsafe { gate::call(libc::SYS_futex, &[address_of(&raw const unused), operation, 0, 0, word, add_zero]) >= 0 }
}

pub fn physical_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * ferry_check_wire::PAGE }
}

/// Whether `address` lies in a loaded file whose path contains `name`. Unlike `dladdr`, this does not wait for another
/// thread's constructors.
pub fn is_in_file(address: usize, name: &str) -> bool {
    unsafe extern "C" fn visit(file: *mut libc::dl_phdr_info, _: usize, wanted: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded file, and passes on what is given below.
        unsafe {
            let (file, (address, name)) = (&*file, *wanted.cast::<(usize, &str)>());
            let segments = std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into())
                .iter()
                .filter(|it| it.p_type == libc::PT_LOAD);
            let mut spans = segments.map(|it| Span::new((file.dlpi_addr + it.p_vaddr) as usize, it.p_memsz as usize));
            (spans.any(|span| span.holds(address)) && CStr::from_ptr(file.dlpi_name).to_string_lossy().contains(name))
                .into()
        }
    }
    let mut wanted = (address, name);
    // SAFETY: the pair outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut wanted).cast()) != 0 }
}

/// What the agent needs from the process's memory map.
#[derive(Default)]
pub struct MemoryMap {
    /// The code of the C library and of the loader.
    pub system_code: Vec<Span>,
    /// That, and the code of the other libraries that every offload program runs on.
    pub runtime_code: Vec<Span>,
    /// The code that allocates on the program's own behalf: that of the executable, and `operator new`.
    pub own_code: [Span; 2],
    pub executable_stack: bool,
}

impl MemoryMap {
    pub fn read() -> Self {
        let mut map = Self::default();
        for line in std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines() {
            let mut fields = line.split([' ', '-']).map(|field| usize::from_str_radix(field, 16));
            let (Some(Ok(begin)), Some(Ok(end))) = (fields.next(), fields.next()) else { continue };
            let file = line.rsplit('/').next().unwrap_or_default();
            let code_of =
                |names: &[&str]| names.iter().any(|name| file.starts_with(name)).then_some(Span { begin, end });
            let system = code_of(&["libc.so", "libc-", "ld-"]);
            map.system_code.extend(system);
            map.runtime_code
                .extend(system.or_else(|| code_of(&["libomp", "libgomp", "libferry", "libstdc++", "libgcc_s"])));
            if line.contains(" r-xp ") && map.own_code[0].is_empty() {
                map.own_code[0] = Span { begin, end };
            }
            if let Some(code) = code_of(&["libstdc++", "libc++."]).filter(|_| line.contains(" r-xp ")) {
                map.own_code[1] = code;
            }
            map.executable_stack |= line.ends_with("[stack]") && line.contains(" rwx");
        }
        map
    }
}
