//! The entry points of libomp, the host's threading runtime, that ferry calls.
//!
//! ferry links no LLVM library and must work with every libomp, or with none. Each function here returns the entry
//! point of that name, if the process has it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_abi::layout::Ident;

/// An outlined parallel body: two pointers to thread numbers, then one word for each captured variable.
pub type Microtask = *const c_void;
pub type TaskEntry = unsafe extern "C" fn(c_int, *mut Task) -> c_int;
pub type Loc = *const Ident;

/// The start of libomp's `kmp_task_t`. Compiled code keeps a task's private variables after it.
#[repr(C)]
pub struct Task {
    pub shared: *mut c_void,
    pub entry: TaskEntry,
    part: usize,
    pub destructors: Option<TaskEntry>,
    priority: usize,
}

impl Task {
    pub fn new(shared: *mut c_void, entry: TaskEntry) -> Self {
        Self { shared, entry, part: 0, destructors: None, priority: 0 }
    }
}

/// libomp's `kmp_depend_info_t`. An `omp_depend_t` points to a run of these, and the one before holds their count.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dependence {
    pub address: usize,
    pub len: usize,
    pub flags: u8,
}

impl Dependence {
    pub const IN: u8 = 0x1;
    pub const INOUT: u8 = 0x3;
    pub const INOUTSET: u8 = 0x8;
    pub const ALL_MEMORY: u8 = 0x80;
}

struct SharedIdent(Ident);

// SAFETY: it is never written, and points to a static string.
unsafe impl Sync for SharedIdent {}

/// The location that ferry gives for calls of its own.
pub fn here() -> Loc {
    static HERE: SharedIdent = SharedIdent(Ident {
        reserved: 0,
        flags: 2,
        reserved_too: 0,
        text_len: 0,
        text: c";ferry;ferry;0;0;;".as_ptr(),
    });
    &HERE.0
}

const UNKNOWN: usize = 0;
const MISSING: usize = 1;

macro_rules! entry_points {
    ($($name:ident: $type:ty;)*) => {
        #[allow(non_snake_case)]
        struct Addresses { $($name: AtomicUsize,)* }

        static ADDRESSES: Addresses = Addresses { $($name: AtomicUsize::new(UNKNOWN),)* };

        $(
            #[inline]
            pub fn $name() -> Option<$type> {
                let address = match ADDRESSES.$name.load(Relaxed) {
                    UNKNOWN => look_up(&ADDRESSES.$name, concat!(stringify!($name), "\0")),
                    address => address,
                };
                // SAFETY: libomp defines this name with this type, and stays loaded.
                (address != MISSING).then(|| unsafe { std::mem::transmute::<usize, $type>(address) })
            }
        )*

        /// After this, no call of an entry point's function enters the dynamic loader.
        pub fn look_up_all() {
            let library = library();
            $(look_up_in(library, &ADDRESSES.$name, concat!(stringify!($name), "\0"));)*
        }

        /// Makes missing entry points be sought again, because a library has come that may have brought libomp.
        pub fn forget_missing() {
            $(let _ = ADDRESSES.$name.compare_exchange(MISSING, UNKNOWN, Relaxed, Relaxed);)*
        }
    };
}

type Ask = extern "C" fn() -> c_int;

entry_points! {
    __kmpc_get_target_offload: Ask;
    __kmpc_global_thread_num: unsafe extern "C" fn(Loc) -> c_int;
    __kmpc_serialized_parallel: unsafe extern "C" fn(Loc, c_int);
    __kmpc_end_serialized_parallel: unsafe extern "C" fn(Loc, c_int);
    __kmpc_dispatch_deinit: unsafe extern "C" fn(Loc, c_int);
    __kmpc_set_thread_limit: unsafe extern "C" fn(Loc, c_int, c_int);
    __kmpc_fork_teams: unsafe extern "C" fn(Loc, c_int, Microtask, ...);
    __kmpc_omp_task: unsafe extern "C" fn(Loc, c_int, *mut Task) -> c_int;
    __kmpc_fork_call: unsafe extern "C" fn(Loc, c_int, Microtask, ...);
    __kmpc_omp_task_alloc: unsafe extern "C" fn(Loc, c_int, c_int, usize, usize, TaskEntry) -> *mut Task;
    __kmpc_omp_target_task_alloc: unsafe extern "C" fn(Loc, c_int, c_int, usize, usize, TaskEntry, i64) -> *mut Task;
    __kmpc_omp_task_with_deps:
        unsafe extern "C" fn(Loc, c_int, *mut Task, c_int, *mut Dependence, c_int, *mut Dependence) -> c_int;
    __kmpc_omp_taskwait: unsafe extern "C" fn(Loc, c_int) -> c_int;
    __kmpc_omp_wait_deps: unsafe extern "C" fn(Loc, c_int, c_int, *mut Dependence, c_int, *mut Dependence);
    __kmpc_task_allow_completion_event: unsafe extern "C" fn(Loc, c_int, *mut Task) -> usize;
    omp_fulfill_event: unsafe extern "C" fn(usize);
    kmp_get_blocktime: Ask;
    kmp_set_blocktime: extern "C" fn(c_int);
    kmp_get_stacksize_s: extern "C" fn() -> usize;
    omp_get_default_device: Ask;
    omp_set_default_device: extern "C" fn(c_int);
    omp_get_level: Ask;
    omp_get_max_teams: Ask;
    omp_get_max_threads: Ask;
    omp_get_num_procs: Ask;
    omp_in_parallel: Ask;
    omp_get_num_threads: Ask;
    omp_get_teams_thread_limit: Ask;
    omp_get_thread_limit: Ask;
    omp_get_wtime: extern "C" fn() -> f64;
    omp_in_explicit_task: Ask;
    omp_in_final: Ask;
    ompt_libomp_connect: unsafe extern "C" fn(*const c_void);

    omp_set_lock: unsafe extern "C" fn(usize);
    omp_unset_lock: unsafe extern "C" fn(usize);
    omp_test_lock: unsafe extern "C" fn(usize) -> c_int;
    omp_set_nest_lock: unsafe extern "C" fn(usize);
    omp_unset_nest_lock: unsafe extern "C" fn(usize);
    omp_test_nest_lock: unsafe extern "C" fn(usize) -> c_int;

    omp_get_proc_bind: Ask;
    omp_get_num_places: Ask;
    omp_get_place_num: Ask;
    omp_get_place_num_procs: extern "C" fn(c_int) -> c_int;
    omp_get_place_proc_ids: unsafe extern "C" fn(c_int, *mut c_int);
    omp_get_partition_num_places: Ask;
    omp_get_partition_place_nums: unsafe extern "C" fn(*mut c_int);
    ompc_capture_affinity: unsafe extern "C" fn(*mut c_char, usize, *const c_char) -> usize;
    ompc_display_affinity: unsafe extern "C" fn(*const c_char);
    ompc_get_affinity_format: unsafe extern "C" fn(*mut c_char, usize) -> usize;

    // Addresses and handles are plain words here, and so is a result that does not exist.
    omp_get_default_allocator: extern "C" fn() -> usize;
    omp_alloc: unsafe extern "C" fn(usize, usize) -> usize;
    omp_aligned_alloc: unsafe extern "C" fn(usize, usize, usize) -> usize;
    omp_calloc: unsafe extern "C" fn(usize, usize, usize) -> usize;
    omp_aligned_calloc: unsafe extern "C" fn(usize, usize, usize, usize) -> usize;
    omp_realloc: unsafe extern "C" fn(usize, usize, usize, usize) -> usize;
    __kmpc_alloc: unsafe extern "C" fn(c_int, usize, usize) -> usize;
    __kmpc_aligned_alloc: unsafe extern "C" fn(c_int, usize, usize, usize) -> usize;
    __kmpc_free: unsafe extern "C" fn(c_int, usize, usize) -> usize;
    __kmpc_init_allocator: unsafe extern "C" fn(c_int, usize, c_int, usize) -> usize;
    __kmpc_destroy_allocator: unsafe extern "C" fn(c_int, usize) -> usize;
    __kmpc_threadprivate_cached: unsafe extern "C" fn(Loc, c_int, usize, usize, usize) -> usize;
}

#[cold]
fn look_up(slot: &AtomicUsize, name: &str) -> usize {
    look_up_in(library(), slot, name)
}

#[cold]
fn look_up_in(library: Option<*mut c_void>, slot: &AtomicUsize, name: &str) -> usize {
    let address = library.map_or(0, |library| {
        // SAFETY: the handle is live, and the macro ends each name with a zero byte.
        unsafe { libc::dlsym(library, name.as_ptr().cast()) }.expose_provenance()
    });
    let address = address.max(MISSING);
    slot.store(address, Relaxed);
    address
}

/// The libomp that the process has loaded, which from now on cannot be unloaded.
fn library() -> Option<*mut c_void> {
    let reopen = |path: &CStr| {
        // SAFETY: with `RTLD_NOLOAD` nothing new is loaded, so no code runs.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
        (!handle.is_null()).then_some(handle)
    };
    // SAFETY: `dladdr` fills the structure when it succeeds, with a path that lives as long as the library.
    let in_scope = unsafe {
        let (symbol, mut info) = (libc::dlsym(libc::RTLD_DEFAULT, c"__kmpc_fork_call".as_ptr()), std::mem::zeroed());
        (libc::dladdr(symbol, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    };
    match in_scope {
        // A libomp that is linked into the executable has no path to open.
        Some(path) => reopen(path).or(Some(libc::RTLD_DEFAULT)),
        // A preloaded ferry does not see a libomp that came with a local `dlopen`.
        None => [c"libomp.so.5", c"libomp.so", c"libiomp5.so"].into_iter().find_map(reopen),
    }
}

/// A libomp that is a library of its own, and not part of the executable.
pub struct SharedLibrary {
    pub handle: *mut c_void,
    /// An address inside it.
    pub code: usize,
    /// The name under which other objects need it.
    pub file_name: &'static CStr,
}

pub fn shared_library() -> Option<SharedLibrary> {
    let handle = library().filter(|&handle| handle != libc::RTLD_DEFAULT)?;
    let code = __kmpc_fork_call()? as *const c_void;
    // SAFETY: `dladdr` fills the structure when it succeeds, with a path that lives as long as the library.
    let path = unsafe {
        let mut info = std::mem::zeroed();
        (libc::dladdr(code, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    let start = path.to_bytes().iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    Some(SharedLibrary { handle, code: code.addr(), file_name: &path[start..] })
}
