//! The `omp_*` routines whose answer or effect belongs to the region, and not to the thread that launched it.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use ferry_libomp::{Loc, here};
use ferry_teams::{Icvs, Schedule, ScheduleKind, Thread};

use crate::libomp;

/// Defines routines from what they do with the calling thread.
macro_rules! routines {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = |$thread:pat_param| $body:expr;)*) => {
        $(extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            Thread::with(|$thread| $body)
        })*

        crate::entries! {
            $($name,)* omp_alloc, omp_aligned_alloc, omp_calloc, omp_aligned_calloc, omp_realloc, __kmpc_alloc,
            __kmpc_aligned_alloc, __kmpc_free, __kmpc_init_allocator, __kmpc_destroy_allocator, __kmpc_threadprivate_cached
        }
    };
}

routines! {
    omp_get_thread_num() -> u32 = |thread| thread.number();
    omp_get_num_threads() -> u32 = |thread| thread.team_size();
    omp_get_max_threads() -> u32 = |thread| thread.max_threads();
    omp_set_num_threads(count: c_int) = |thread| set(thread, |icvs| icvs.threads = Some(count.max(1) as u32));
    omp_get_thread_limit() -> u32 = |thread| thread.thread_limit();
    omp_get_dynamic() -> c_int = |thread| thread.is_dynamic().into();
    omp_set_dynamic(dynamic: c_int) = |thread| set(thread, |icvs| icvs.dynamic = Some(dynamic != 0));

    omp_get_level() -> u32 = |thread| thread.level();
    omp_get_active_level() -> u32 = |thread| thread.active_level();
    omp_in_parallel() -> c_int = |thread| (thread.active_level() > 0).into();
    omp_get_ancestor_thread_num(level: u32) -> c_int = |thread| thread.ancestor(level).map_or(-1, |it| it.number() as c_int);
    omp_get_team_size(level: u32) -> c_int = |thread| thread.ancestor(level).map_or(-1, |it| it.team_size() as c_int);
    omp_get_max_active_levels() -> u32 = |thread| thread.max_active_levels();
    omp_set_max_active_levels(levels: c_int) =
        |thread| set(thread, |icvs| icvs.max_active_levels = levels.try_into().ok().or(icvs.max_active_levels));
    omp_get_nested() -> c_int = |thread| (thread.max_active_levels() > 1).into();
    omp_set_nested(nested: c_int) = |_| omp_set_max_active_levels(if nested == 0 { 1 } else { c_int::MAX });

    omp_get_team_num() -> u32 = |thread| thread.team_number();
    omp_get_num_teams() -> u32 = |thread| thread.team_count();
    omp_get_max_teams() -> u32 = |thread| thread.device().for_teams().0;
    omp_set_num_teams(count: c_int) = |thread| thread.device().teams.store(count.max(0) as u32, Relaxed);
    omp_get_teams_thread_limit() -> u32 = |thread| thread.device().for_teams().1;
    omp_set_teams_thread_limit(limit: c_int) = |thread| thread.device().teams_thread_limit.store(limit.max(0) as u32, Relaxed);

    omp_get_schedule(kind: &mut u32, chunk: &mut u32) = |thread| (*kind, *chunk) = encode(thread.schedule());
    omp_set_schedule(kind: u32, chunk: c_int) = |thread| set(thread, |icvs| icvs.schedule = Some(decode(kind, chunk)));

    omp_in_final() -> c_int = |thread| thread.is_in_final_task().into();
    omp_in_explicit_task() -> c_int = |thread| thread.is_in_explicit_task().into();

    omp_get_default_device() -> c_int =
        |thread| thread.icvs.get().default_device.unwrap_or_else(|| libomp!(omp_get_default_device()));
    omp_set_default_device(device: c_int) = |thread| set(thread, |icvs| icvs.default_device = Some(device));
    omp_get_default_allocator() -> usize = |_| or_default(NULL_ALLOCATOR);
    omp_set_default_allocator(allocator: usize) = |thread| set(thread, |icvs| icvs.default_allocator = allocator);
}

fn set(thread: &Thread<'_>, change: impl FnOnce(&mut Icvs)) {
    let mut icvs = thread.icvs.get();
    change(&mut icvs);
    thread.icvs.set(icvs);
}

/// The kinds in the order of `omp_sched_t`, from its value 1 on.
const KINDS: [ScheduleKind; 4] =
    [ScheduleKind::Static, ScheduleKind::Dynamic, ScheduleKind::Guided, ScheduleKind::Auto];
const MONOTONIC: u32 = 1 << 31;

fn encode(schedule: Schedule) -> (u32, u32) {
    let kind = 1 + KINDS.iter().position(|&kind| kind == schedule.kind).unwrap_or(0) as u32;
    (kind | if schedule.monotonic { MONOTONIC } else { 0 }, schedule.chunk)
}

fn decode(kind: u32, chunk: c_int) -> Schedule {
    let named = KINDS.get(((kind & !MONOTONIC) as usize).wrapping_sub(1)).copied().unwrap_or_default();
    Schedule { monotonic: kind & MONOTONIC != 0, ..Schedule::new(named, chunk.max(0) as u64) }
}

pub extern "C" fn is_initial_device() -> c_int {
    0
}

const MAX_DEVICES: u32 = 256;
const DEVICE_NUM_LEN: usize = 6;

/// An image's own `omp_get_device_num`, which is right in its constructors and its own threads too.
pub fn device_num(device: u32) -> *const () {
    #[unsafe(naked)]
    extern "C" fn one_for_each_device() -> c_int {
        std::arch::naked_asm!(
            ".set .Lferry_device, 0",
            ".rept {devices}",
            "mov eax, offset .Lferry_device",
            "ret",
            ".set .Lferry_device, .Lferry_device + 1",
            ".endr",
            devices = const MAX_DEVICES,
        )
    }
    assert!(device < MAX_DEVICES, "there is no device {device}");
    (one_for_each_device as *const ()).wrapping_byte_add(device as usize * DEVICE_NUM_LEN)
}

const NULL_ALLOCATOR: usize = 0;

pub fn or_default(allocator: usize) -> usize {
    match (allocator, Thread::with(|thread| thread.icvs.get().default_allocator)) {
        (NULL_ALLOCATOR, NULL_ALLOCATOR) => libomp!(omp_get_default_allocator()),
        (NULL_ALLOCATOR, chosen) | (chosen, _) => chosen,
    }
}

/// The number that libomp knows the calling thread by.
pub fn libomp_thread() -> c_int {
    // SAFETY: the location is static.
    unsafe { libomp!(__kmpc_global_thread_num(here())) }
}

/// Memory is libomp's to allocate. Only the default allocator and the thread's number are the region's.
macro_rules! pass_on {
    ($($name:ident($($parameter:tt: $type:ty),*) => ($($argument:expr),*);)*) => {$(
        unsafe extern "C" fn $name($($parameter: $type),*) -> usize {
            // SAFETY: the program's own call, with values that libomp would have had in their place.
            unsafe { libomp!($name($($argument),*)) }
        }
    )*};
}

pass_on! {
    omp_alloc(len: usize, allocator: usize) => (len, or_default(allocator));
    omp_aligned_alloc(align: usize, len: usize, allocator: usize) => (align, len, or_default(allocator));
    omp_calloc(count: usize, len: usize, allocator: usize) => (count, len, or_default(allocator));
    omp_aligned_calloc(align: usize, count: usize, len: usize, allocator: usize) => (align, count, len, or_default(allocator));
    omp_realloc(old: usize, len: usize, allocator: usize, freer: usize) =>
        (old, len, if old == 0 { or_default(allocator) } else { allocator }, freer);
    __kmpc_alloc(_: c_int, len: usize, allocator: usize) => (libomp_thread(), len, or_default(allocator));
    __kmpc_aligned_alloc(_: c_int, align: usize, len: usize, allocator: usize) =>
        (libomp_thread(), align, len, or_default(allocator));
    __kmpc_free(_: c_int, block: usize, allocator: usize) => (libomp_thread(), block, allocator);
    __kmpc_init_allocator(_: c_int, space: usize, count: c_int, traits: usize) => (libomp_thread(), space, count, traits);
    __kmpc_destroy_allocator(_: c_int, allocator: usize) => (libomp_thread(), allocator);
    __kmpc_threadprivate_cached(at: Loc, _: c_int, data: usize, len: usize, cache: usize) =>
        (at, libomp_thread(), data, len, cache);
}

#[test]
fn each_device_has_its_own_number() {
    for number in [0, 1, 200, MAX_DEVICES - 1] {
        // SAFETY: the address is that of one of the functions in `one_for_each_device`.
        let function = unsafe { std::mem::transmute::<*const (), extern "C" fn() -> u32>(device_num(number)) };
        assert_eq!(function(), number);
    }
}
