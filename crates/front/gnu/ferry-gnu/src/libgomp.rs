//! The entry points of the program's own libgomp that ferry calls.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ferry_model::HostAddr;
use ferry_process::policy;
use ferry_teams::Host;

/// A region's function. It takes an array with a word for each entry of its construct.
pub type Region = unsafe extern "C" fn(*mut HostAddr);
pub type TargetExt =
    unsafe extern "C" fn(c_int, Region, usize, *mut HostAddr, *const usize, *const u16, c_uint, Depend, *const isize);
/// The arguments of a call that is wrapped. None has more, or any that is not a word; each ignores the rest.
pub type Words = [usize; 12];
/// Makes that call to libgomp.
pub type Original<'a> = &'a dyn Fn(Words) -> usize;
/// libgomp's encoding of `depend` clauses, or null.
pub type Depend = *const usize;

pub const FILE: &CStr = c"libgomp.so.1";
/// The device number that stands for the host in a construct.
pub const HOST_FALLBACK: c_int = -2;
pub const NOWAIT: c_uint = 1;
const FIRSTPRIVATE_INT: u16 = 0x0d;
const NO_TEAMS: [isize; 1] = [0];

/// In the list that ends a `target` call, a key is in the second byte, and its value above that or in the next word.
const KEY_MASK: isize = 0xff7f;
const THREAD_LIMIT: isize = 2 << 8;
const VALUE_FOLLOWS: isize = 1 << 7;

pub fn find(name: &CStr) -> Option<usize> {
    // SAFETY: with `RTLD_NOLOAD` no code runs. A null handle searches the whole process, in which `dlsym` does not see this
    // library's symbols.
    let address: *mut c_void = unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        libc::dlsym(libc::dlopen(FILE.as_ptr(), flags), name.as_ptr())
    };
    (!address.is_null()).then(|| address.expose_provenance())
}

/// Threads race to the loader instead of waiting for each other, since one of them may hold its lock.
fn look_up(cell: &AtomicUsize, name: &CStr) -> usize {
    if cell.load(Relaxed) == 0 {
        let missing = || policy::abort(format_args!("cannot find {name:?}: the program has not loaded libgomp.so.1"));
        cell.store(find(name).unwrap_or_else(missing), Relaxed);
    }
    cell.load(Relaxed)
}

pub fn target_ext() -> TargetExt {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: libgomp defines the name with this type, and stays loaded.
    unsafe { std::mem::transmute::<usize, TargetExt>(look_up(&ADDRESS, c"GOMP_target_ext")) }
}

pub fn default_device() -> c_int {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: libgomp defines the name with this type, and stays loaded.
    unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(look_up(&ADDRESS, c"omp_get_default_device"))() }
}

macro_rules! queries {
    ($($function:ident = $name:literal;)*) => {$(
        pub fn $function() -> u32 {
            static ADDRESS: AtomicUsize = AtomicUsize::new(0);
            // SAFETY: libgomp defines the name with this type, and stays loaded.
            unsafe { std::mem::transmute::<usize, extern "C" fn() -> u32>(look_up(&ADDRESS, $name))() }
        }
    )*};
}

queries! {
    thread_number = c"omp_get_thread_num";
    team_size = c"omp_get_num_threads";
    in_final = c"omp_in_final";
}

pub fn set_threads(count: c_int) {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: libgomp defines the name with this type, and stays loaded.
    unsafe { std::mem::transmute::<usize, extern "C" fn(c_int)>(look_up(&ADDRESS, c"omp_set_num_threads"))(count) }
}

/// Calls a routine that takes nothing and returns an integer.
pub fn ask(name: &CStr) -> c_int {
    // SAFETY: the routines that are asked have this type, and libgomp stays loaded.
    unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(look_up(&AtomicUsize::new(0), name))() }
}

fn processors_of(place: c_int) -> Vec<usize> {
    let [count, list] =
        [c"omp_get_place_num_procs", c"omp_get_place_proc_ids"].map(|name| look_up(&AtomicUsize::new(0), name));
    // SAFETY: libgomp defines the names with these types, and the vector has room for the place's processors.
    unsafe {
        let mut processors =
            vec![0; std::mem::transmute::<usize, extern "C" fn(c_int) -> c_int>(count)(place) as usize];
        std::mem::transmute::<usize, extern "C" fn(c_int, *mut c_int)>(list)(place, processors.as_mut_ptr());
        processors.into_iter().map(|processor| processor as usize).collect()
    }
}

/// The `thread_limit` clause of a `target` construct, or zero.
///
/// # Safety
/// `list` must be the last argument of `GOMP_target_ext`.
pub unsafe fn thread_limit(mut list: *const isize) -> u32 {
    // SAFETY: the list ends with a zero in the place of a key.
    unsafe {
        while !list.is_null() && *list != 0 {
            let (key, follows) = (*list & KEY_MASK, *list & VALUE_FOLLOWS != 0);
            if key == THREAD_LIMIT {
                return if follows { *list.add(1) } else { *list >> 16 }.clamp(0, c_int::MAX as isize) as u32;
            }
            list = list.add(1 + usize::from(follows));
        }
    }
    0
}

/// Runs `region` on the calling thread, as a new initial thread of libgomp's.
///
/// # Safety
/// `words` must be the region's arguments.
pub unsafe fn run_as_initial_thread(region: Region, words: *mut HostAddr, thread_limit: u32) {
    let limit = [THREAD_LIMIT | VALUE_FOLLOWS, thread_limit as isize, 0];
    let (list, none) = (if thread_limit == 0 { NO_TEAMS.as_ptr() } else { limit.as_ptr() }, std::ptr::null());
    // SAFETY: with no entries, libgomp passes the array on unread.
    unsafe { target_ext()(HOST_FALLBACK, region, 0, words, none, none.cast(), 0, none, list) }
}

/// Runs `job` as a target task, which libgomp orders with the program's other tasks.
///
/// # Safety
/// `depend` must be null, or in libgomp's encoding. What `job` uses must last until the task has run.
pub unsafe fn task<Job: FnOnce()>(flags: c_uint, depend: Depend, job: Job) {
    unsafe extern "C" fn run<Job: FnOnce()>(words: *mut HostAddr) {
        // SAFETY: the one word is the box that `task` has leaked, and a task runs once.
        unsafe { Box::from_raw((*words).as_ptr::<Job>())() }
    }
    // Static, so that a deferred task may keep pointers to them.
    static LISTS: (usize, u16, [isize; 1]) = (0, FIRSTPRIVATE_INT, NO_TEAMS);
    let mut word = HostAddr::of(Box::into_raw(Box::new(job)));
    // SAFETY: the three arrays have the one entry, which `run` takes.
    unsafe {
        target_ext()(
            HOST_FALLBACK,
            run::<Job>,
            1,
            &mut word,
            &LISTS.0,
            &LISTS.1,
            flags & NOWAIT,
            depend,
            LISTS.2.as_ptr(),
        );
    }
}

/// What the engine asks of libgomp.
pub struct Libgomp;

impl Host for Libgomp {
    fn places(&self) -> Vec<Vec<usize>> {
        let count = if ask(c"omp_get_proc_bind") == 0 { 0 } else { ask(c"omp_get_num_places") };
        (0..count).map(processors_of).collect()
    }

    fn place(&self) -> Option<u32> {
        ask(c"omp_get_place_num").try_into().ok()
    }

    fn is_in_parallel(&self) -> bool {
        ask(c"omp_in_parallel") != 0
    }

    /// `OMP_STACKSIZE` counts kibibytes, unless it has a unit.
    fn stack_size(&self) -> usize {
        let text = std::env::var("OMP_STACKSIZE").unwrap_or_default().trim().to_lowercase();
        let shift = text.chars().last().and_then(|unit| "bkmg".find(unit)).map_or(10, |power| 10 * power);
        text.trim_end_matches(char::is_alphabetic)
            .trim()
            .parse()
            .map_or(0, |size: usize| size.saturating_mul(1 << shift))
    }

    /// A program that is served here cannot change them.
    fn teams_icvs(&self) -> (u32, u32) {
        static ICVS: std::sync::LazyLock<[u32; 2]> = std::sync::LazyLock::new(|| {
            ["OMP_NUM_TEAMS", "OMP_TEAMS_THREAD_LIMIT"]
                .map(|name| std::env::var(name).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0))
        });
        (*ICVS).into()
    }
}
