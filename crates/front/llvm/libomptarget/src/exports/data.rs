//! `target data`, `target enter data`, `target exit data` and `target update`.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use ferry_abi::layout::{Ident, MapArrays, Mapper};
use ferry_abi::notation::location;
use ferry_abi::{Clauses, MapType};
use ferry_core::{DeviceBinding, Result, Split};
use ferry_model::ConstructKind::{self, Enter, Exit, Update};
use ferry_model::{Directive, HostAddr};

use crate::DIALECTS;
use crate::per_thread::with_bindings;
use crate::policy;

/// Runs `construct` on the directive's device. On the host there is nothing to do.
#[inline(always)]
fn on_device<T: Default>(device: i64, clauses: Clauses, construct: impl FnOnce(&mut DeviceBinding) -> Result<T>) -> T {
    with_bindings(
        #[inline(always)]
        |bindings| match bindings.of_construct(device, clauses.location()) {
            Some(binding) => construct(binding).unwrap_or_else(|error| policy::fatal(error)),
            None => T::default(),
        },
    )
}

#[inline(never)]
fn enter(device: i64, clauses: &Clauses) {
    on_device(device, *clauses, |binding| binding.enter(clauses, |index, address| clauses.answer(index, address.0)));
}

#[inline(never)]
fn exit(device: i64, clauses: &Clauses) {
    on_device(device, *clauses, |binding| binding.exit(clauses));
    clauses.free_answers();
}

#[inline(always)]
fn update(device: i64, clauses: Clauses) {
    on_device(
        device,
        clauses,
        #[inline(always)]
        move |binding| binding.update(clauses),
    );
}

#[inline(never)]
fn update_any(device: i64, clauses: &Clauses) {
    update(device, *clauses);
}

/// # Safety
/// The arguments must be a compiler's, for a construct of this `kind` whose call has not returned.
#[inline(always)]
unsafe fn clauses(kind: ConstructKind, ident: *const Ident, count: c_int, arrays: MapArrays, nowait: bool) -> Clauses {
    // SAFETY: the location and the arrays are a compiler's, for this kind.
    unsafe { Clauses::new(kind, (count.max(0) as usize, arrays), location(ident), nowait, &DIALECTS) }
}

/// Defines one data call, with and without names and mappers.
macro_rules! data_calls {
    ($kind:ident, nowait: $nowait:literal, $plain:ident, $mapper:ident) => {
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
            let arrays = MapArrays { bases, begins, sizes, types, names, mappers };
            // SAFETY: the compiler's own arguments.
            let with_count = |count| unsafe { clauses($kind, ident, count, arrays, $nowait) };
            match $kind {
                Enter => enter(device, &with_count(count)),
                Exit => exit(device, &with_count(count)),
                // Most updates have one item, and a copy of the path that knows so has no loops.
                _ if count == 1 && !$nowait => update(device, with_count(1)),
                _ => update_any(device, &with_count(count)),
            }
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

data_calls!(Enter, nowait: false, __tgt_target_data_begin, __tgt_target_data_begin_mapper);
data_calls!(Enter, nowait: true, __tgt_target_data_begin_nowait, __tgt_target_data_begin_nowait_mapper);
data_calls!(Exit, nowait: false, __tgt_target_data_end, __tgt_target_data_end_mapper);
data_calls!(Exit, nowait: true, __tgt_target_data_end_nowait, __tgt_target_data_end_nowait_mapper);
data_calls!(Update, nowait: false, __tgt_target_data_update, __tgt_target_data_update_mapper);
data_calls!(Update, nowait: true, __tgt_target_data_update_nowait, __tgt_target_data_update_nowait_mapper);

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
    let arrays = MapArrays { bases, begins, sizes, types, names, mappers };
    // SAFETY: the compiler's own arguments.
    unsafe {
        let clauses = clauses(Enter, ident, count, arrays, false);
        if handle.is_null() {
            return enter(device, &clauses);
        }
        let split =
            on_device(device, clauses, |it| it.issue(&clauses, |index, address| clauses.answer(index, address.0)));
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
