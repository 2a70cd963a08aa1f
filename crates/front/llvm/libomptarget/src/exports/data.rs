//! `target data`, `target enter data`, `target exit data` and `target update`.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use ferry_abi::layout::{Ident, MapArrays, Mapper};
use ferry_abi::{Clauses, HostAddr, Items, Location, MapType};
use ferry_core::{Directive, Result, Split};

use crate::policy;
use crate::routes::Route;
use crate::worker::{Worker, with_worker};

/// Runs `construct` on the directive's device. On the host there is nothing to do.
#[inline(always)]
fn on_device<T: Default>(
    device: i64,
    location: Location,
    construct: impl FnOnce(&mut Route, &mut Items) -> Result<T>,
) -> T {
    with_worker(
        #[inline(always)]
        |Worker { items, routes }| match routes.of_construct(device, location) {
            Some(route) => construct(route, items).unwrap_or_else(|error| policy::fatal(error)),
            None => T::default(),
        },
    )
}

#[inline(never)]
unsafe fn enter(device: i64, directive: &Directive) {
    // SAFETY: the compiler made the directive for an entry.
    on_device(device, directive.location, |route, items| unsafe {
        route.environment.enter(&mut route.lane, items, directive)
    })
}

#[inline(never)]
unsafe fn exit(device: i64, directive: &Directive) {
    // SAFETY: the compiler made the directive for an exit.
    on_device(device, directive.location, |route, items| unsafe {
        route.environment.exit(&mut route.lane, items, directive)
    })
}

/// Most updates have one item, and a copy of the path that knows so has no loops.
#[inline(always)]
unsafe fn update(device: i64, directive: &Directive) {
    #[inline(always)]
    unsafe fn run(device: i64, directive: Directive) {
        on_device(
            device,
            directive.location,
            #[inline(always)]
            // SAFETY: the compiler made the directive for an update.
            move |route, items| unsafe { route.environment.update(&mut route.lane, items, directive) },
        )
    }

    #[inline(never)]
    unsafe fn run_any(device: i64, directive: &Directive) {
        // SAFETY: the caller's promise.
        unsafe { run(device, *directive) }
    }

    // SAFETY: the caller's promise.
    unsafe {
        match *directive {
            Directive { clauses: Clauses { count: 1, arrays }, nowait: false, location } => {
                run(device, Directive { clauses: Clauses { count: 1, arrays }, nowait: false, location })
            }
            other => run_any(device, &other),
        }
    }
}

/// Defines one data call, with and without names and mappers.
macro_rules! data_calls {
    ($construct:ident, nowait: $nowait:literal, $plain:ident, $mapper:ident) => {
        pub unsafe extern "C" fn $mapper(
            ident: *const Ident,
            device: i64,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
            names: *const *const c_char,
            mappers: *const Option<Mapper>,
        ) {
            let clauses = Clauses::new(count, MapArrays { bases, begins, sizes, types, names, mappers });
            // SAFETY: the compiler's own arguments.
            unsafe { $construct(device, &Directive { clauses, location: Location::new(ident), nowait: $nowait }) }
        }

        pub unsafe extern "C" fn $plain(
            device: i64,
            count: c_int,
            bases: *mut HostAddr,
            begins: *const HostAddr,
            sizes: *const i64,
            types: *const MapType,
        ) {
            // SAFETY: the compiler's own arguments.
            unsafe { $mapper(null(), device, count, bases, begins, sizes, types, null(), null()) }
        }
    };
}

data_calls!(enter, nowait: false, __tgt_target_data_begin, __tgt_target_data_begin_mapper);
data_calls!(enter, nowait: true, __tgt_target_data_begin_nowait, __tgt_target_data_begin_nowait_mapper);
data_calls!(exit, nowait: false, __tgt_target_data_end, __tgt_target_data_end_mapper);
data_calls!(exit, nowait: true, __tgt_target_data_end_nowait, __tgt_target_data_end_nowait_mapper);
data_calls!(update, nowait: false, __tgt_target_data_update, __tgt_target_data_update_mapper);
data_calls!(update, nowait: true, __tgt_target_data_update_nowait, __tgt_target_data_update_nowait_mapper);

/// One word of the caller's stack, which is not initialised before the issue.
type Handle = *mut Option<Box<Split>>;

/// An entry that may return before its copies are done.
pub unsafe extern "C" fn __tgt_target_data_begin_mapper_issue(
    ident: *const Ident,
    device: i64,
    count: c_int,
    bases: *mut HostAddr,
    begins: *const HostAddr,
    sizes: *const i64,
    types: *const MapType,
    names: *const *const c_char,
    mappers: *const Option<Mapper>,
    handle: Handle,
) {
    let clauses = Clauses::new(count, MapArrays { bases, begins, sizes, types, names, mappers });
    // SAFETY: the compiler's own arguments.
    unsafe {
        let directive = &Directive { clauses, location: Location::new(ident), nowait: false };
        if handle.is_null() {
            return enter(device, directive);
        }
        let split = on_device(device, directive.location, |route, items| route.environment.issue(items, directive));
        handle.write(split.map(Box::new));
    }
}

/// Takes `(device, handle)`, as compilers emit it, or `(ident, device, handle)`. Only the second argument tells them
/// apart, as a device number is no address.
pub unsafe extern "C" fn __tgt_target_data_begin_mapper_wait(_: usize, second: Handle, third: Handle) {
    let is_device = i16::try_from(second.addr() as isize).is_ok();
    // SAFETY: the handle is one that an issue has written.
    if let Some(split) = unsafe { if is_device { third } else { second }.as_mut() }.and_then(Option::take) {
        split.wait().unwrap_or_else(|error| policy::fatal(error));
    }
}
