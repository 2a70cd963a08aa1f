//! The `omp_*` routines whose answer or effect belongs to the region, and not to the thread that launched it.

use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use ferry_device::DeviceNum;

use super::{Initial, Team, libomp, replacements, with_context};

pub fn replacement(name: &[u8], number: DeviceNum) -> Option<usize> {
    if name == b"omp_get_device_num" {
        return Some(device_numbers as *const () as usize + number.index() * DEVICE_NUMBER_LEN);
    }
    let adjusted = replacements! { name;
        b"omp_is_initial_device" => is_initial_device,
        b"omp_get_level" => get_level,
        b"omp_get_active_level" => get_active_level,
        b"omp_in_parallel" => in_parallel,
        b"omp_get_ancestor_thread_num" => get_ancestor_thread_num,
        b"omp_get_team_size" => get_team_size,
        b"omp_get_team_num" => get_team_num,
        b"omp_get_num_teams" => get_num_teams,
        b"omp_get_thread_limit" => get_thread_limit,
        b"omp_get_max_threads" => get_max_threads,
        b"omp_get_proc_bind" => get_proc_bind,
        b"omp_get_max_active_levels" => get_max_active_levels,
        b"omp_set_max_active_levels" => set_max_active_levels,
        b"omp_get_nested" => get_nested,
        b"omp_set_nested" => set_nested,
        b"omp_get_max_teams" => get_max_teams,
        b"omp_set_num_teams" => set_num_teams,
        b"omp_get_teams_thread_limit" => get_teams_thread_limit,
        b"omp_set_teams_thread_limit" => set_teams_thread_limit,
    };
    adjusted.or_else(|| passed_on(name))
}

const DEVICE_NUMBER_LEN: usize = 6;

/// One `omp_get_device_num` for each device, back to back. Each image has its own, so no thread needs telling.
#[unsafe(naked)]
extern "C" fn device_numbers() -> c_int {
    std::arch::naked_asm!(
        ".set .Lferry_device, 0",
        ".rept {devices}",
        "mov eax, offset .Lferry_device",
        "ret",
        ".set .Lferry_device, .Lferry_device + 1",
        ".endr",
        devices = const DeviceNum::LIMIT,
    )
}

/// Routines that libomp gets right once the region's team is open.
macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(
            #[allow(unused_unsafe)]
            unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the image's own call, passed on.
                with_context(|_| unsafe { libomp!($name($($argument),*)) })
            }
        )*

        fn passed_on(name: &[u8]) -> Option<usize> {
            let routines = [$((stringify!($name), $name as *const () as usize)),*];
            routines.into_iter().find(|(known, _)| known.as_bytes() == name).map(|(_, address)| address)
        }
    };
}

pass_on! {
    omp_get_thread_num() -> c_int;
    omp_get_num_threads() -> c_int;
    omp_set_num_threads(threads: c_int);
    omp_get_dynamic() -> c_int;
    omp_set_dynamic(dynamic: c_int);
    omp_get_schedule(kind: *mut c_int, chunk: *mut c_int);
    omp_set_schedule(kind: c_int, chunk: c_int);
    omp_in_final() -> c_int;
    omp_in_explicit_task() -> c_int;
    omp_set_default_device(device: c_int);
    omp_set_default_allocator(allocator: usize);
    omp_capture_affinity(buffer: *mut c_char, len: usize, format: *const c_char) -> usize;
}

extern "C" fn is_initial_device() -> c_int {
    0
}

pub(super) extern "C" fn get_level() -> c_int {
    with_context(|context| libomp!(omp_get_level()) - context.team.get().level)
}

extern "C" fn get_active_level() -> c_int {
    with_context(|context| libomp!(omp_get_active_level()) - context.team.get().active_level)
}

extern "C" fn in_parallel() -> c_int {
    (get_active_level() > 0).into()
}

/// Asks libomp about an ancestor. At level zero, the answer is `initial`.
fn of_ancestor(level: c_int, initial: c_int, ask: impl FnOnce(c_int) -> c_int) -> c_int {
    match level {
        ..0 => -1,
        0 => initial,
        _ => with_context(|context| ask(level.saturating_add(context.team.get().level))),
    }
}

extern "C" fn get_ancestor_thread_num(level: c_int) -> c_int {
    of_ancestor(level, 0, |level| libomp!(omp_get_ancestor_thread_num(level)))
}

extern "C" fn get_team_size(level: c_int) -> c_int {
    of_ancestor(level, 1, |level| libomp!(omp_get_team_size(level)))
}

extern "C" fn get_team_num() -> c_int {
    with_context(|context| context.team.get().number)
}

extern "C" fn get_num_teams() -> c_int {
    with_context(|context| context.team.get().count)
}

/// libomp's answer, held to one of the team's limits.
fn at_most(limit: impl FnOnce(Team<'_>) -> c_int, ask: impl FnOnce() -> c_int) -> c_int {
    with_context(|context| match limit(context.team.get()) {
        0 => ask(),
        limit => ask().min(limit),
    })
}

extern "C" fn get_thread_limit() -> c_int {
    at_most(|team| team.thread_limit, || libomp!(omp_get_thread_limit()))
}

extern "C" fn get_max_threads() -> c_int {
    at_most(|team| team.max_threads, || libomp!(omp_get_max_threads()))
}

extern "C" fn get_proc_bind() -> c_int {
    match libomp!(omp_get_proc_bind()) {
        // Binding is off, whatever the variable lists.
        0 => 0,
        binding => Initial::get().binding_by_level.inherited().unwrap_or(binding),
    }
}

extern "C" fn get_max_active_levels() -> c_int {
    with_context(|context| match libomp!(omp_get_max_active_levels()) {
        c_int::MAX => c_int::MAX,
        levels => levels - context.team.get().active_level,
    })
}

extern "C" fn set_max_active_levels(levels: c_int) {
    if levels >= 0 {
        with_context(|context| {
            libomp!(omp_set_max_active_levels(levels.saturating_add(context.team.get().active_level)))
        });
    }
}

extern "C" fn get_nested() -> c_int {
    (get_max_active_levels() > 1).into()
}

extern "C" fn set_nested(nested: c_int) {
    set_max_active_levels(if nested == 0 { 1 } else { c_int::MAX });
}

extern "C" fn get_max_teams() -> c_int {
    with_context(|context| context.team.get().controls.max_teams())
}

extern "C" fn set_num_teams(teams: c_int) {
    with_context(|context| context.team.get().controls.teams.store(teams.max(0), Relaxed));
}

extern "C" fn get_teams_thread_limit() -> c_int {
    with_context(|context| context.team.get().controls.teams_thread_limit())
}

extern "C" fn set_teams_thread_limit(limit: c_int) {
    with_context(|context| context.team.get().controls.teams_thread_limit.store(limit.max(0), Relaxed));
}

#[test]
fn each_device_has_its_own_number() {
    for number in [0, 1, 200, DeviceNum::LIMIT as u32 - 1] {
        let address = replacement(b"omp_get_device_num", DeviceNum(number)).unwrap();
        // SAFETY: the address is one of the functions in `device_numbers`.
        assert_eq!(unsafe { std::mem::transmute::<usize, extern "C" fn() -> c_int>(address) }(), number as c_int);
    }
}
