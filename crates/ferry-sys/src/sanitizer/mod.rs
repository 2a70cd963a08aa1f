//! The interfaces of ThreadSanitizer and AddressSanitizer, which LLVM and GCC share.
//!
//! Each function here returns the entry point of that name, if the program has brought it. They are weak imports that the
//! loader has resolved, so asking costs one load.

pub mod stacks;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicU8;

macro_rules! weak {
    ($($name:ident: $type:ty;)*) => {$(
        #[allow(non_snake_case)]
        #[inline(always)]
        pub fn $name() -> Option<$type> {
            let address: *const ();
            // SAFETY: the slot holds the address of the function that the sanitizers declare with this type, or null.
            unsafe {
                std::arch::asm!(
                    concat!(".weak ", stringify!($name)),
                    concat!("mov {}, qword ptr [rip + ", stringify!($name), "@GOTPCREL]"),
                    out(reg) address,
                    options(pure, nomem, nostack, preserves_flags),
                );
                std::mem::transmute::<*const (), Option<$type>>(address)
            }
        }
    )*};
}

/// ThreadSanitizer's record of a thread, or of a fiber.
pub type FiberHandle = *mut c_void;
/// A report that ThreadSanitizer is about to print.
pub type ReportHandle = *mut c_void;
type Out<T> = *mut T;

weak! {
    __tsan_create_fiber: extern "C" fn(c_uint) -> FiberHandle;
    __tsan_destroy_fiber: unsafe extern "C" fn(FiberHandle);
    __tsan_get_current_fiber: extern "C" fn() -> FiberHandle;
    __tsan_switch_to_fiber: unsafe extern "C" fn(FiberHandle, c_uint);
    __tsan_set_fiber_name: unsafe extern "C" fn(FiberHandle, *const c_char);
    __tsan_acquire: extern "C" fn(&Clock);
    __tsan_release: extern "C" fn(&Clock);
    __tsan_ignore_thread_begin: extern "C" fn();
    __tsan_ignore_thread_end: extern "C" fn();
    AnnotateIgnoreSyncBegin: extern "C" fn(usize, c_int);
    AnnotateIgnoreSyncEnd: extern "C" fn(usize, c_int);
    AnnotateBenignRaceSized: extern "C" fn(*const c_char, c_int, usize, usize, *const c_char);
    __tsan_func_entry: extern "C" fn(usize);
    __tsan_func_exit: extern "C" fn();
    __tsan_read_range: unsafe extern "C" fn(usize, usize);
    __tsan_write_range: unsafe extern "C" fn(usize, usize);
    __tsan_read_range_pc: unsafe extern "C" fn(usize, usize, usize);
    __tsan_write_range_pc: unsafe extern "C" fn(usize, usize, usize);
    __tsan_atomic8_load: unsafe extern "C" fn(*const u8, c_int) -> u8;
    __tsan_atomic8_store: unsafe extern "C" fn(*mut u8, u8, c_int);
    __tsan_atomic64_load: unsafe extern "C" fn(*const u64, c_int) -> u64;
    __tsan_atomic64_store: unsafe extern "C" fn(*mut u64, u64, c_int);
    __tsan_get_alloc_stack: unsafe extern "C" fn(usize, Out<usize>, usize, Out<c_int>, Out<u64>) -> c_int;
    __tsan_get_report_stack: unsafe extern "C" fn(ReportHandle, usize, Out<usize>, usize);
    __tsan_get_report_data: unsafe extern "C" fn(
        ReportHandle, Out<*const c_char>, Out<c_int>, Out<c_int>, Out<c_int>, Out<c_int>, Out<c_int>, Out<c_int>,
        Out<c_int>, Out<usize>, usize,
    );
    __tsan_get_report_mop: unsafe extern "C" fn(
        ReportHandle, usize, Out<c_int>, Out<usize>, Out<c_int>, Out<c_int>, Out<c_int>, Out<usize>, usize,
    );
    __tsan_get_report_loc: unsafe extern "C" fn(
        ReportHandle, usize, Out<*const c_char>, Out<usize>, Out<usize>, Out<usize>, Out<c_int>, Out<c_int>, Out<c_int>,
        Out<usize>, usize,
    );
    __tsan_get_report_thread: unsafe extern "C" fn(
        ReportHandle, usize, Out<c_int>, Out<u64>, Out<c_int>, Out<*const c_char>, Out<c_int>, Out<usize>, usize,
    );

    __asan_poison_memory_region: unsafe extern "C" fn(usize, usize);
    __asan_get_shadow_mapping: extern "C" fn(&mut usize, &mut usize);
    __asan_region_is_poisoned: extern "C" fn(usize, usize) -> usize;
    __asan_locate_address: unsafe extern "C" fn(usize, Out<u8>, usize, Out<usize>, Out<usize>);
    __asan_loadN: extern "C" fn(usize, usize);
    __asan_storeN: extern "C" fn(usize, usize);
    __asan_set_error_report_callback: extern "C" fn(unsafe extern "C" fn(*const c_char));
    __asan_get_report_address: extern "C" fn() -> usize;
    __asan_get_report_access_type: extern "C" fn() -> c_int;
    __asan_get_report_access_size: extern "C" fn() -> usize;
    __asan_get_report_description: extern "C" fn() -> *const c_char;

    __lsan_disable: extern "C" fn();
    __lsan_enable: extern "C" fn();

    __sanitizer_set_death_callback: extern "C" fn(extern "C" fn());
    __sanitizer_symbolize_global: unsafe extern "C" fn(usize, *const c_char, Out<u8>, usize);
    __sanitizer_get_allocated_begin: unsafe extern "C" fn(usize) -> usize;
    __sanitizer_get_allocated_size: unsafe extern "C" fn(usize) -> usize;
    __sanitizer_install_malloc_and_free_hooks: extern "C" fn(extern "C" fn(usize, usize), unsafe extern "C" fn(usize));
}

/// Calls an entry point of a sanitizer that the process is known to have.
#[macro_export]
macro_rules! sanitizer {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::sanitizer::$name().expect(concat!("the sanitizer lacks ", stringify!($name)))($($argument),*)
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sanitizer {
    Thread,
    Address,
}

impl Sanitizer {
    /// The one that this process runs under. They exclude each other.
    #[inline(always)]
    pub fn active() -> Option<Self> {
        if seeks_races() { Some(Self::Thread) } else { __asan_loadN().map(|_| Self::Address) }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Thread => "ThreadSanitizer",
            Self::Address => "AddressSanitizer",
        }
    }

    /// What follows `-fsanitize=`.
    pub fn option(self) -> &'static str {
        match self {
            Self::Thread => "thread",
            Self::Address => "address",
        }
    }

    /// The function that the constructor of every instrumented file calls.
    pub fn constructor(self) -> &'static str {
        match self {
            Self::Thread => "__tsan_init",
            Self::Address => "__asan_init",
        }
    }
}

/// Whether ThreadSanitizer watches this process.
#[inline(always)]
pub fn seeks_races() -> bool {
    __tsan_create_fiber().is_some()
}

/// What comes before a [`release`](Self::release) happens before what follows a later [`acquire`](Self::acquire).
///
/// ThreadSanitizer keeps the vector clock under this byte's address until the heap block is freed. So a clock belongs on
/// the heap or in a static, and must not move.
#[derive(Default)]
#[repr(transparent)]
pub struct Clock(AtomicU8);

impl Clock {
    pub const fn new() -> Self {
        Self(AtomicU8::new(0))
    }

    pub fn release(&self) {
        sanitizer!(__tsan_release(self));
    }

    pub fn acquire(&self) {
        sanitizer!(__tsan_acquire(self));
    }
}

/// Hides the caller's memory accesses from ThreadSanitizer, if that watches. What it allocates meanwhile has no past.
pub fn hide_accesses() {
    __tsan_ignore_thread_begin().inspect(|begin| begin());
}

pub fn show_accesses() {
    __tsan_ignore_thread_end().inspect(|end| end());
}

pub fn ignoring_accesses<T>(body: impl FnOnce() -> T) -> T {
    hide_accesses();
    let result = body();
    show_accesses();
    result
}

/// The local or global variable that starts at `address`, if AddressSanitizer knows it. Not for use during a report.
pub fn variable_at(address: usize) -> Option<String> {
    let (mut name, mut start, mut len) = ([0_u8; 128], 0, 0);
    // SAFETY: the routine writes the two words, and a C string of at most that length.
    unsafe { __asan_locate_address()?(address, name.as_mut_ptr(), name.len(), &mut start, &mut len) };
    let name = std::ffi::CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?;
    (start == address && !name.is_empty()).then(|| name.into())
}

/// How the names of fibers start, if the thread with that ID has begun them and is not the main one.
pub fn host_thread_name(id: u64) -> String {
    format!("host thread (tid {id})")
}

/// That of the calling thread. It is empty for the main one.
pub fn own_thread_name() -> String {
    // SAFETY: the call has no preconditions.
    let id = unsafe { libc::gettid() } as u32;
    if id == std::process::id() { String::new() } else { host_thread_name(id.into()) }
}

/// What `body` allocates is never reported as a leak.
pub fn ignoring_leaks<T>(body: impl FnOnce() -> T) -> T {
    __lsan_disable().inspect(|disable| disable());
    let result = body();
    __lsan_enable().inspect(|enable| enable());
    result
}

/// Keeps whatever `body` synchronises with from ordering anything.
pub fn ignoring_order<T>(body: impl FnOnce() -> T) -> T {
    AnnotateIgnoreSyncBegin().inspect(|begin| begin(0, 0));
    let result = body();
    AnnotateIgnoreSyncEnd().inspect(|end| end(0, 0));
    result
}
