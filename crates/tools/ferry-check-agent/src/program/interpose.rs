//! Stands in front of the allocator, to know each block's extent and end, and of `pthread_create`.
//!
//! These run in every process that a checked script starts, in any state: before constructors, inside the dynamic
//! loader, between the handlers of a fork. So they call nothing that could come back here, and leave `errno` and
//! `dlerror` as the hidden function does.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use ferry_check_wire::{PAGE, Span};

use super::{engine, process};
use crate::heap;
use crate::host::HAS_THREADS;
use crate::platform::memory::{self, address_of, pointer};
use crate::platform::thread::KeptErrno;

/// Exports each function. In a process that has a sanitizer, the checker is idle, and a call jumps straight to that one's:
/// it judges a block by its caller.
macro_rules! export {
    ($($name:ident)*) => {$(
        const _: () = {
            #[unsafe(export_name = stringify!($name))]
            #[unsafe(naked)]
            unsafe extern "C" fn entry() {
                std::arch::naked_asm!(
                    concat!(".weak __interceptor_", stringify!($name)),
                    concat!("mov r11, [rip + __interceptor_", stringify!($name), "@GOTPCREL]"),
                    "test r11, r11",
                    "jz {}",
                    "jmp r11",
                    sym $name,
                )
            }
        };
    )*};
}

export!(malloc calloc realloc free aligned_alloc memalign valloc posix_memalign pthread_create);

/// What the checker adds to a thread's stack, for the runtime's longer way to a device.
const MORE_STACK: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Hidden {
    Malloc,
    Calloc,
    Realloc,
    Free,
    AlignedAlloc,
    Memalign,
    Valloc,
    PosixMemalign,
    PthreadCreate,
}

const NAMES: [&CStr; 9] = [
    c"malloc",
    c"calloc",
    c"realloc",
    c"free",
    c"aligned_alloc",
    c"memalign",
    c"valloc",
    c"posix_memalign",
    c"pthread_create",
];

impl Hidden {
    /// Calls the definition that ours hides.
    ///
    /// All are looked up in the first call of any. That is before a second thread exists, and before `dlerror` has a
    /// message to lose, since either would have allocated. `dlsym` copes with an allocator that fails meanwhile.
    ///
    /// # Safety
    /// As for the function. Its arguments and its result must be words, and it ignores those that it does not take.
    unsafe fn call(self, [first, second, third, fourth]: [usize; 4]) -> Option<usize> {
        const LOOKING: u8 = 1;
        const FOUND: u8 = 2;
        static STATE: AtomicU8 = AtomicU8::new(0);
        static FUNCTIONS: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; _];
        // SAFETY: the names are C strings.
        let find = |name: &CStr| address_of(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) });
        if STATE.load(Acquire) != FOUND && STATE.compare_exchange(0, LOOKING, Relaxed, Relaxed).is_ok() {
            let _errno = KeptErrno::new();
            NAMES.iter().zip(&FUNCTIONS).for_each(|(name, function)| function.store(find(name), Relaxed));
            STATE.store(FOUND, Release);
        }
        let function = FUNCTIONS[self as usize].load(Relaxed);
        type Function = Option<unsafe extern "C" fn(usize, usize, usize, usize) -> usize>;
        // SAFETY: the address is that of the named function, or null.
        unsafe { Some(std::mem::transmute::<*const (), Function>(pointer(function))?(first, second, third, fourth)) }
    }

    /// For a function that returns a new block of `len` bytes.
    unsafe fn allocate(self, first: usize, second: usize, len: usize) -> usize {
        // SAFETY: the program's own call.
        heap::record_allocation(unsafe { self.call([first, second, 0, 0]) }.unwrap_or(0), len, false)
    }
}

/// A block on pages of its own, if it is one that the program may map. No other data then gets in the way of guards.
fn isolated(len: usize, caller: usize) -> Option<usize> {
    let pages = heap::should_isolate(len, caller).then(|| len.next_multiple_of(PAGE))?;
    // SAFETY: the alignment is a power of two.
    let block = unsafe { Hidden::Memalign.call([PAGE, pages, 0, 0]) }.filter(|&block| block != 0)?;
    Some(heap::record_allocation(block, len, true))
}

#[unsafe(naked)]
unsafe extern "C" fn malloc(len: usize) -> usize {
    unsafe extern "C" fn with_caller(len: usize, caller: usize) -> usize {
        // SAFETY: the program's own call.
        let block = isolated(len, caller).unwrap_or_else(|| unsafe { Hidden::Malloc.allocate(len, 0, len) });
        heap::record_origin(block, len, caller);
        block
    }
    std::arch::naked_asm!(".cfi_startproc", "mov rsi, [rsp]", "jmp {}", ".cfi_endproc", sym with_caller)
}

#[unsafe(naked)]
unsafe extern "C" fn calloc(count: usize, size: usize) -> usize {
    unsafe extern "C" fn with_caller(count: usize, size: usize, caller: usize) -> usize {
        let len = count.saturating_mul(size);
        // SAFETY: a new block has `len` bytes; and otherwise it is the program's own call.
        unsafe {
            let block = isolated(len, caller).inspect(|&block| pointer::<u8>(block).write_bytes(0, len));
            let block = block.unwrap_or_else(|| Hidden::Calloc.allocate(count, size, len));
            heap::record_origin(block, len, caller);
            block
        }
    }
    std::arch::naked_asm!(".cfi_startproc", "mov rdx, [rsp]", "jmp {}", ".cfi_endproc", sym with_caller)
}

unsafe extern "C" fn aligned_alloc(align: usize, len: usize) -> usize {
    // SAFETY: the program's own call.
    unsafe { Hidden::AlignedAlloc.allocate(align, len, len) }
}

unsafe extern "C" fn memalign(align: usize, len: usize) -> usize {
    // SAFETY: the program's own call.
    unsafe { Hidden::Memalign.allocate(align, len, len) }
}

unsafe extern "C" fn valloc(len: usize) -> usize {
    // SAFETY: the program's own call.
    unsafe { Hidden::Valloc.allocate(len, 0, len) }
}

unsafe extern "C" fn posix_memalign(block: *mut usize, align: usize, len: usize) -> c_int {
    // SAFETY: the program's own call, which has written the address if it has succeeded.
    unsafe {
        let status =
            Hidden::PosixMemalign.call([address_of(block), align, len, 0]).map_or(libc::ENOMEM, |it| it as c_int);
        if status == 0 {
            heap::record_allocation(*block, len, false);
        }
        status
    }
}

/// Returns the block's length, if it is known.
fn record_free(block: usize) -> Option<usize> {
    let (len, was_mapped) = heap::record_free(block)?;
    if was_mapped {
        process::freeing(Span::new(block, len));
    }
    Some(len)
}

unsafe extern "C" fn realloc(block: usize, len: usize) -> usize {
    let old_len = record_free(block);
    // SAFETY: the program's own call.
    let new = unsafe { Hidden::Realloc.allocate(block, len, len) };
    if let Some(old_len) = old_len.filter(|_| new == 0 && len != 0) {
        heap::record_allocation(block, old_len, false);
    }
    new
}

unsafe extern "C" fn free(block: usize) {
    if block != 0 {
        record_free(block);
        // SAFETY: the program's own call.
        unsafe { Hidden::Free.call([block, 0, 0, 0]) };
    }
}

/// A thread's routine and its argument.
#[repr(C)]
struct Start(usize, usize);

extern "C" fn begin_thread(start: Box<Start>) -> Start {
    if engine::is_active() {
        engine::adopt();
    }
    *start
}

/// Runs the routine two pages down the stack, away from the thread's control block, which is never guarded. It is
/// written out so that an unwinding thread meets no Rust frame.
#[unsafe(naked)]
unsafe extern "C" fn run_thread(request: *mut c_void) -> *mut c_void {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "sub rsp, 8200",
        ".cfi_adjust_cfa_offset 8200",
        "call {}",
        "mov rdi, rdx",
        "call rax",
        "add rsp, 8200",
        ".cfi_adjust_cfa_offset -8200",
        "ret",
        ".cfi_endproc",
        sym begin_thread,
    )
}

/// A copy of the settings with more stack, unless the stack is the program's own. It is not to be destroyed.
unsafe fn with_more_stack(settings: &libc::pthread_attr_t) -> libc::pthread_attr_t {
    let (mut copy, mut base, mut len) = (*settings, std::ptr::null_mut(), 0);
    // SAFETY: the program has initialised the settings, and the size is a plain field of them.
    unsafe {
        libc::pthread_attr_getstack(&copy, &mut base, &mut len);
        // The C library keeps the top of the stack, which is null unless the program has given one.
        if len != 0 && base.addr().wrapping_add(len) == 0 {
            libc::pthread_attr_setstacksize(&mut copy, len.saturating_add(MORE_STACK));
        }
    }
    copy
}

unsafe extern "C" fn pthread_create(
    id: usize,
    settings: *const libc::pthread_attr_t,
    routine: usize,
    argument: usize,
) -> c_int {
    HAS_THREADS.fetch_or(!["libomptarget", "libferry_gnu"].iter().any(|it| memory::is_in_file(routine, it)), Relaxed);
    let start = Box::into_raw(Box::new(Start(routine, argument)));
    // SAFETY: the program's own call, with a routine in front of its own that takes `start` over.
    unsafe {
        let settings = settings.as_ref().map(|settings| with_more_stack(settings));
        let settings = settings.as_ref().map_or(0, |settings| address_of(settings));
        let status = Hidden::PthreadCreate.call([id, settings, run_thread as *const () as usize, address_of(start)]);
        let status = status.map_or(libc::EAGAIN, |status| status as c_int);
        if status != 0 {
            drop(Box::from_raw(start));
        }
        status
    }
}
