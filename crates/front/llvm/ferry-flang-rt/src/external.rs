//! The `omp_*` routines as a program calls them that declares them `external` instead of using `omp_lib`. libomp's own
//! would answer for the launching thread; these go through the names that ferry rebinds.

use core::ffi::c_int;

macro_rules! externals {
    ($($name:ident($($argument:ident),*) $(-> $result:ty)?;)*) => {$(
        const _: () = {
            unsafe extern "C" {
                safe fn $name($($argument: c_int),*) $(-> $result)?;
            }

            #[unsafe(export_name = concat!(stringify!($name), "_"))]
            extern "C" fn external($($argument: &c_int),*) $(-> $result)? {
                $name($(*$argument),*)
            }
        };
    )*};
}

externals! {
    omp_is_initial_device() -> c_int;
    omp_get_device_num() -> c_int;
    omp_get_team_num() -> c_int;
    omp_get_num_teams() -> c_int;
    omp_get_max_teams() -> c_int;
    omp_get_teams_thread_limit() -> c_int;
    omp_get_thread_num() -> c_int;
    omp_get_num_threads() -> c_int;
    omp_get_max_threads() -> c_int;
    omp_get_thread_limit() -> c_int;
    omp_in_parallel() -> c_int;
    omp_in_final() -> c_int;
    omp_get_level() -> c_int;
    omp_get_active_level() -> c_int;
    omp_get_max_active_levels() -> c_int;
    omp_get_dynamic() -> c_int;
    omp_get_nested() -> c_int;
    omp_get_ancestor_thread_num(level) -> c_int;
    omp_get_team_size(level) -> c_int;
    omp_set_num_teams(teams);
    omp_set_teams_thread_limit(limit);
    omp_set_num_threads(threads);
    omp_set_max_active_levels(levels);
    omp_set_dynamic(dynamic);
    omp_set_nested(nested);
}
