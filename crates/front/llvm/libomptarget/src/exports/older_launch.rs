//! `target`, as clang 14 and older launch it.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr::null;

use ferry_abi::layout::{Ident, MapArrays, Mapper};
use ferry_abi::{Call, MapType, notation};
use ferry_model::{Convention, Geometry, HostAddr};

use super::launch::launch_decoded;

/// The number of teams of a region that has no `teams` construct.
pub(super) const NO_TEAMS: c_int = -1;

thread_local! {
    /// The trip count comes in a call of its own, just before the launch.
    static TRIP_COUNT: Cell<u64> = const { Cell::new(0) };
}

pub extern "C" fn __kmpc_push_target_tripcount(_device: i64, trip_count: u64) {
    TRIP_COUNT.set(trip_count);
}

pub extern "C" fn __kmpc_push_target_tripcount_mapper(_: *const Ident, _device: i64, trip_count: u64) {
    TRIP_COUNT.set(trip_count);
}

/// Defines the four launch calls, once for plain and once for `nowait` regions.
macro_rules! launch_calls {
    ($nowait:literal: $plain:ident, $teams:ident, $mapper:ident, $teams_mapper:ident) => {
        pub unsafe extern "C" fn $teams_mapper(
            ident: *const Ident,
            device: i64,
            id: HostAddr,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
            names: *const *const c_char,
            mappers: *const Option<Mapper>,
            teams: c_int,
            threads: c_int,
        ) -> c_int {
            let arrays = MapArrays { bases, begins, sizes, types, names, mappers };
            let (count, geometry) = (count.max(0) as usize, Geometry::new(teams, threads, TRIP_COUNT.take()));
            let call = Call { count, arrays, geometry, convention: Some(Convention::Plain), nowait: $nowait };
            // SAFETY: the compiler's own arguments.
            unsafe { launch_decoded(notation::location(ident), device, id, &call) }
        }

        pub unsafe extern "C" fn $mapper(
            ident: *const Ident,
            device: i64,
            id: HostAddr,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
            names: *const *const c_char,
            mappers: *const Option<Mapper>,
        ) -> c_int {
            // SAFETY: the compiler's own arguments.
            unsafe { $teams_mapper(ident, device, id, count, bases, begins, sizes, types, names, mappers, NO_TEAMS, 0) }
        }

        pub unsafe extern "C" fn $teams(
            device: i64,
            id: HostAddr,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
            teams: c_int,
            threads: c_int,
        ) -> c_int {
            // SAFETY: the compiler's own arguments.
            unsafe {
                $teams_mapper(null(), device, id, count, bases, begins, sizes, types, null(), null(), teams, threads)
            }
        }

        pub unsafe extern "C" fn $plain(
            device: i64,
            id: HostAddr,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
        ) -> c_int {
            // SAFETY: the compiler's own arguments.
            unsafe { $teams(device, id, count, bases, begins, sizes, types, NO_TEAMS, 0) }
        }
    };
}

launch_calls!(false: __tgt_target, __tgt_target_teams, __tgt_target_mapper, __tgt_target_teams_mapper);
launch_calls!(true: __tgt_target_nowait, __tgt_target_teams_nowait, __tgt_target_nowait_mapper, __tgt_target_teams_nowait_mapper);
