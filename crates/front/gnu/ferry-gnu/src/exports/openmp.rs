//! OpenMP's constructs and device routines.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::{LazyLock, OnceLock};

use ferry_device::{DeviceAddr, DeviceNum};
use ferry_model::{ConstructKind, HostAddr};
use ferry_process::policy::{self, Target};
use ferry_process::process::runtime;
use ferry_process::{copies, memory};

use crate::clauses::{Entries, Form, Model};
use crate::construct::{self, Launch};
use crate::libgomp::{self, Depend, HOST_FALLBACK, Region};
use crate::{program, races};

/// In a construct, and as GCC 15 has `omp_default_device`.
const DEFAULT_DEVICE: [c_int; 2] = [-1, -5];
const INVALID_DEVICE: c_int = -4;
const EXIT_DATA: c_uint = 1 << 1;
const HOST_UID: &CStr = c"OMP_INITIAL_DEVICE";

fn form(kind: ConstructKind, is_structured: bool) -> Form {
    Form { model: Model::OpenMp, kind, is_structured }
}

fn device(number: c_int) -> Target {
    match number {
        HOST_FALLBACK => None,
        _ if DEFAULT_DEVICE.contains(&number) => construct::device(omp_get_default_device()),
        _ => construct::device(number),
    }
}

pub unsafe extern "C" fn GOMP_target_ext(
    number: c_int,
    region: Region,
    count: usize,
    addresses: *mut HostAddr,
    sizes: *const usize,
    kinds: *const u16,
    flags: c_uint,
    depend: Depend,
    list: *const isize,
) {
    // SAFETY: the compiler's own arguments.
    unsafe {
        let device @ Some(_) = device(number) else {
            return libgomp::target_ext()(HOST_FALLBACK, region, count, addresses, sizes, kinds, flags, depend, list);
        };
        let launch = Launch { function: HostAddr(region as usize), thread_limit: Some(libgomp::thread_limit(list)) };
        let (form, entries) = (form(ConstructKind::Target, true), Entries { count, addresses, sizes, kinds });
        construct::run_as_task(device, form, entries, Some(launch), (flags, depend));
    }
}

pub unsafe extern "C" fn GOMP_target_data_ext(
    number: c_int,
    count: usize,
    addresses: *mut HostAddr,
    sizes: *const usize,
    kinds: *const u16,
) {
    let entries = Entries { count, addresses, sizes, kinds };
    // SAFETY: the compiler's own arguments.
    unsafe { construct::open_data(device(number), form(ConstructKind::Enter, true), entries) }
}

pub extern "C" fn GOMP_target_end_data() {
    construct::close_data();
}

pub unsafe extern "C" fn GOMP_target_update_ext(
    number: c_int,
    count: usize,
    addresses: *mut HostAddr,
    sizes: *const usize,
    kinds: *const u16,
    flags: c_uint,
    depend: Depend,
) {
    let (form, entries) = (form(ConstructKind::Update, false), Entries { count, addresses, sizes, kinds });
    // SAFETY: the compiler's own arguments.
    unsafe { construct::run_as_task(device(number), form, entries, None, (flags, depend)) }
}

pub unsafe extern "C" fn GOMP_target_enter_exit_data(
    number: c_int,
    count: usize,
    addresses: *mut HostAddr,
    sizes: *const usize,
    kinds: *const u16,
    flags: c_uint,
    depend: Depend,
) {
    let kind = if flags & EXIT_DATA == 0 { ConstructKind::Enter } else { ConstructKind::Exit };
    let entries = Entries { count, addresses, sizes, kinds };
    // SAFETY: the compiler's own arguments.
    unsafe { construct::run_as_task(device(number), form(kind, false), entries, None, (flags, depend)) }
}

/// It is also the host's device number.
pub extern "C" fn omp_get_num_devices() -> c_int {
    let own = || {
        program::refresh();
        policy::device_count()
    };
    ferry_remote::served_device_count().unwrap_or_else(own) as c_int
}

/// libgomp knows no device, so when offloading is mandatory it starts with an invalid one.
pub extern "C" fn omp_get_default_device() -> c_int {
    static IS_MANDATORY: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("OMP_TARGET_OFFLOAD").is_ok_and(|it| it.trim().eq_ignore_ascii_case("mandatory"))
    });
    match libgomp::default_device() {
        INVALID_DEVICE if *IS_MANDATORY => 0,
        number => number,
    }
}

/// The routines that are the same for every compiler.
macro_rules! shared {
    ($($module:ident::$name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            program::refresh();
            #[allow(unused_unsafe)]
            // SAFETY: the program's own arguments.
            unsafe { $module::$name($($argument),*) }
        }
    )*};
}

shared! {
    memory::omp_target_alloc(len: usize, device: c_int) -> DeviceAddr;
    memory::omp_target_free(address: DeviceAddr, device: c_int) -> ();
    memory::omp_target_is_present(host: HostAddr, device: c_int) -> c_int;
    memory::omp_get_mapped_ptr(host: HostAddr, device: c_int) -> DeviceAddr;
    memory::omp_target_is_accessible(host: HostAddr, len: usize, device: c_int) -> c_int;
    memory::omp_target_associate_ptr(host: HostAddr, to: DeviceAddr, len: usize, offset: usize, device: c_int) -> c_int;
    memory::omp_target_disassociate_ptr(host: HostAddr, device: c_int) -> c_int;
    copies::omp_target_memset(to: usize, value: c_int, len: usize, device: c_int) -> usize;
    copies::omp_target_memcpy(
        to: usize, from: usize, len: usize, to_offset: usize, from_offset: usize, to_device: c_int, from_device: c_int
    ) -> c_int;
    copies::omp_target_memcpy_rect(
        to: usize, from: usize, element: usize, rank: c_int, volume: *const usize, to_offsets: *const usize,
        from_offsets: *const usize, to_dimensions: *const usize, from_dimensions: *const usize, to_device: c_int,
        from_device: c_int
    ) -> c_int;
}

/// An `omp_depend_t`.
type DependObject = [usize; 2];

/// Makes a copy a task that depends on `count` objects.
///
/// # Safety
/// The objects must be initialised, and last until the result has been called.
unsafe fn after(count: c_int, objects: *const DependObject) -> Option<copies::Defer> {
    program::refresh();
    let count = if objects.is_null() { 0 } else { count.max(0) as usize };
    // A zero, the number of dependences, those of three other kinds, and then the objects.
    let addresses = (0..count).map(|index| objects.wrapping_add(index).expose_provenance());
    let list = Vec::from_iter([0, count, 0, 0, 0].into_iter().chain(addresses));
    let depend = move || if count == 0 { std::ptr::null() } else { list.as_ptr() };
    // SAFETY: the list is in libgomp's encoding, and the copy owns all that it uses.
    Some(Box::new(move |copy| unsafe { races::target_task(libgomp::NOWAIT, depend(), copy) }))
        .filter(|_| count != 0)
        .map(|it| it as _)
}

pub unsafe extern "C" fn omp_target_memcpy_async(
    to: usize,
    from: usize,
    len: usize,
    to_offset: usize,
    from_offset: usize,
    to_device: c_int,
    from_device: c_int,
    count: c_int,
    objects: *const DependObject,
) -> c_int {
    let (to, from) = (copies::End::new(to, to_offset, to_device), copies::End::new(from, from_offset, from_device));
    // SAFETY: the program's own arguments.
    unsafe { copies::memcpy("omp_target_memcpy_async", after(count, objects), to, from, len) }
}

pub unsafe extern "C" fn omp_target_memcpy_rect_async(
    to: usize,
    from: usize,
    element: usize,
    rank: c_int,
    volume: *const usize,
    to_offsets: *const usize,
    from_offsets: *const usize,
    to_dimensions: *const usize,
    from_dimensions: *const usize,
    to_device: c_int,
    from_device: c_int,
    count: c_int,
    objects: *const DependObject,
) -> c_int {
    let ends = [copies::End::new(to, 0, to_device), copies::End::new(from, 0, from_device)];
    let arrays = [volume, to_offsets, from_offsets, to_dimensions, from_dimensions];
    // SAFETY: the program's own arguments.
    unsafe { copies::memcpy_rect("omp_target_memcpy_rect_async", after(count, objects), ends, element, rank, arrays) }
}

pub unsafe extern "C" fn omp_target_memset_async(
    to: usize,
    value: c_int,
    len: usize,
    device: c_int,
    count: c_int,
    objects: *const DependObject,
) -> usize {
    // SAFETY: the program's own arguments.
    unsafe { copies::memset("omp_target_memset_async", after(count, objects), to, value as u8, len, device) }
}

fn uid(number: c_int) -> Option<&'static CStr> {
    static UIDS: [OnceLock<std::ffi::CString>; DeviceNum::LIMIT] = [const { OnceLock::new() }; DeviceNum::LIMIT];
    if number == -1 || number == omp_get_num_devices() {
        return Some(HOST_UID);
    }
    let environment = runtime().environments().nth(number.try_into().ok()?)?;
    let uid = || std::ffi::CString::new(environment.device().info().uid.clone()).unwrap_or_default();
    Some(UIDS[environment.number().index()].get_or_init(uid))
}

fn device_with(wanted: &[u8]) -> c_int {
    let has_it = |&number: &c_int| uid(number).is_some_and(|uid| uid.to_bytes() == wanted);
    (-1..omp_get_num_devices()).find(has_it).unwrap_or(INVALID_DEVICE)
}

pub extern "C" fn omp_get_uid_from_device(number: c_int) -> *const c_char {
    uid(number).map_or(std::ptr::null(), CStr::as_ptr)
}

pub extern "C" fn omp_get_uid_from_device_(text: &mut *const c_char, len: &mut usize, number: c_int) {
    (*text, *len) = (omp_get_uid_from_device(number), uid(number).map_or(0, CStr::count_bytes));
}

pub extern "C" fn omp_get_uid_from_device_8_(text: &mut *const c_char, len: &mut usize, number: i64) {
    omp_get_uid_from_device_(text, len, number.try_into().unwrap_or(INVALID_DEVICE));
}

pub unsafe extern "C" fn omp_get_device_from_uid(uid: *const c_char) -> c_int {
    // SAFETY: the program passes null or a C string.
    if uid.is_null() { INVALID_DEVICE } else { device_with(unsafe { CStr::from_ptr(uid) }.to_bytes()) }
}

pub unsafe extern "C" fn omp_get_device_from_uid_(uid: *const u8, len: usize) -> c_int {
    // SAFETY: gfortran passes a string's length after it.
    device_with(unsafe { std::slice::from_raw_parts(uid, len) })
}
