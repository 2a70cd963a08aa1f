//! Keeps the work of the runtimes, which are not instrumented, from a sanitizer.
//!
//! ThreadSanitizer sees their calls of `memcpy` and `malloc`, but not the atomics that order those, and would report races.
//! Its option `ignore_noninstrumented_modules` needs setting up, and on Linux hides the program's own calls too. So the
//! runtimes' imports are rebound instead.
//!
//! AddressSanitizer would report what libomp leaves allocated when other threads know of it at exit.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ferry_sys::objects;
use ferry_sys::sanitizer::{ignoring_accesses, ignoring_leaks, seeks_races};

/// The starts of the names that go straight to the C library.
const DIRECT: [&str; 12] =
    ["memc", "memm", "mems", "bcmp", "strc", "strl", "strn", "strr", "__mem", "__str", "vsnprintf", "__vsnprintf"];

/// The sanitizer must still serve these, and is only told to look away.
macro_rules! wrapped {
    ($($index:literal $name:literal)*) => {
        const WRAPPED: [(&CStr, Function); [$($index),*].len()] = [$(($name, unwatched::<$index>)),*];
    };
}

wrapped! {
    0 c"malloc" 1 c"free" 2 c"realloc" 3 c"calloc" 4 c"posix_memalign" 5 c"aligned_alloc" 6 c"memalign" 7 c"strdup"
    8 c"mmap" 9 c"mmap64" 10 c"munmap" 11 c"_Znwm" 12 c"_Znam" 13 c"_ZdlPv" 14 c"_ZdaPv" 15 c"_ZdlPvm"
    16 c"pthread_mutex_init" 17 c"pthread_mutex_lock" 18 c"pthread_mutex_trylock" 19 c"pthread_mutex_unlock"
    20 c"pthread_mutex_destroy" 21 c"pthread_cond_init" 22 c"pthread_cond_wait" 23 c"pthread_cond_timedwait"
    24 c"pthread_cond_signal" 25 c"pthread_cond_destroy"
}
const MALLOC: usize = 0;
const FREE: usize = 1;
const REALLOC: usize = 2;

/// None takes more than six words, and each ignores those that it does not take.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

static ORIGINALS: [AtomicUsize; WRAPPED.len()] = [const { AtomicUsize::new(0) }; _];
/// The thread that is inside [`without_freeing`].
static REPORTER: AtomicU64 = AtomicU64::new(0);

fn this_thread() -> u64 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() }
}

unsafe extern "C" fn unwatched<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> usize {
    // SAFETY: a slot is rebound only once its original is known, and these are the arguments of the runtime's own call.
    let call = || unsafe {
        let original = |index: usize| std::mem::transmute::<usize, Function>(ORIGINALS[index].load(Relaxed));
        match INDEX {
            FREE if REPORTER.load(Relaxed) == this_thread() => 0,
            REALLOC if REPORTER.load(Relaxed) == this_thread() => {
                let (old, new) = (std::ptr::with_exposed_provenance_mut(a), original(MALLOC)(b, 0, 0, 0, 0, 0));
                if new != 0 && a != 0 {
                    libc::memcpy(std::ptr::with_exposed_provenance_mut(new), old, b.min(libc::malloc_usable_size(old)));
                }
                new
            }
            _ => original(INDEX)(a, b, c, d, e, f),
        }
    };
    ignoring_accesses(|| ignoring_leaks(call))
}

/// While the sanitizer makes a report, which one thread does at a time, it holds locks that `free` may need. What `body`
/// frees is leaked.
pub fn without_freeing<T>(body: impl FnOnce() -> T) -> T {
    REPORTER.store(this_thread(), Relaxed);
    let result = body();
    REPORTER.store(0, Relaxed);
    result
}

/// Points the calls that the object at `inside` makes to whatever `replacement` names. Says whether any were found.
///
/// # Safety
/// The loader must have relocated the object, and each replacement must do what its name does.
pub unsafe fn rebind(inside: usize, replacement: impl Fn(&CStr) -> Option<usize>) -> bool {
    let mut names = Vec::new();
    let is_it = |object: &objects::LoadedObject<'_>| object.holds(inside);
    objects::for_each(|object| names.extend(object.calls().filter(|_| is_it(object)).map(|it| it.name.to_owned())));
    // The loader must not be called while it shows its objects.
    let targets: Vec<_> = names.into_iter().filter_map(|name| Some((replacement(&name)?, name))).collect();
    let mut is_written = false;
    objects::for_each(|object| {
        if is_it(object) {
            let target = |name: &CStr| targets.iter().find(|target| *target.1 == *name).map(|target| target.0);
            let changes: Vec<_> = object.calls().filter_map(|it| Some((it.slot, target(it.name)?))).collect();
            // SAFETY: the object is relocated, and each target stands in for its slot's function.
            is_written = !changes.is_empty() && unsafe { object.write_slots(&changes) }.is_ok();
        }
    });
    is_written
}

/// Where the loader finds `name` in `scope`.
pub fn look_up(scope: *mut std::ffi::c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the scope is a live handle or the default, and the name is a C string.
    Some(unsafe { libc::dlsym(scope, name.as_ptr()) }.expose_provenance()).filter(|&address| address != 0)
}

/// Hides the memory accesses and the leaks of the runtime library that holds the address `inside`.
pub fn conceal_library(inside: usize) {
    // A runtime that is linked in statically shares its imports with the program.
    if objects::at(inside).is_none_or(|(_, is_executable)| is_executable) {
        return;
    }
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded.
    let c_library = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    for ((name, _), original) in WRAPPED.iter().zip(&ORIGINALS) {
        original.store(look_up(libc::RTLD_DEFAULT, name).unwrap_or(0), Relaxed);
    }
    // ferry's only such mutex is that of `ferry check`'s mailbox. A report waits for it, so its holder must not wait for
    // the sanitizer.
    let is_own = objects::own_code().contains(&inside);
    let replacement = |name: &CStr| match WRAPPED.iter().position(|(known, _)| *known == name) {
        Some(_) if is_own && name.to_bytes().starts_with(b"pthread_mutex") => look_up(c_library, name),
        Some(index) => (ORIGINALS[index].load(Relaxed) != 0).then(|| (WRAPPED[index].1 as *const ()).addr()),
        None if !seeks_races() => None,
        None => DIRECT.iter().any(|it| name.to_bytes().starts_with(it.as_bytes())).then(|| look_up(c_library, name))?,
    };
    // SAFETY: the library's code is running or has been looked up, and each replacement ends in the named function.
    unsafe { rebind(inside, replacement) };
}
