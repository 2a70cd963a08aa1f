//! OpenACC's data routines. The `_async` forms have one more argument, and are the same functions.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use ferry_core::Fault;
use ferry_device::DeviceAddr;
use ferry_model::{ConstructKind, HostAddr, HostRange, Item, MapFlags, Role};
use ferry_process::copies::{self, End};
use ferry_process::{FAILURE, memory, policy};
use ferry_sys::unpoisoned;

use super::openacc::{current_device, form};
use crate::{construct, program};

/// The current device, as OpenMP's routines name it.
fn device_number() -> c_int {
    program::refresh();
    current_device().map_or(-1, |device| device.number().0 as c_int)
}

/// # Safety
/// The item must be memory of the program's.
unsafe fn run(kind: ConstructKind, item: Item) {
    if let Some(device) = current_device() {
        let mut clauses = construct::empty(form(kind, false));
        clauses.push(item);
        // SAFETY: it is.
        unsafe { construct::run_items(device, clauses) }
    }
}

/// Returns the device address, where the routine maps.
///
/// # Safety
/// The range must be memory of the program's.
unsafe fn act_on(kind: ConstructKind, flags: MapFlags, host: HostAddr, len: usize) -> DeviceAddr {
    if !host.is_null() && len != 0 {
        let role = if (len as isize) < 0 { Role::Negative } else { Role::Storage };
        // SAFETY: it is.
        unsafe { run(kind, Item { role, len, ..Item::new(HostRange::new(host, len), flags) }) };
    }
    if kind == ConstructKind::Enter { acc_deviceptr(host) } else { DeviceAddr::NULL }
}

/// The start of gfortran's array descriptor. A stride and two bounds follow for each dimension.
#[repr(C)]
pub struct Descriptor {
    data: HostAddr,
    offset: isize,
    element: usize,
    version: c_int,
    rank: u8,
    span: isize,
}

/// # Safety
/// `array` must be the descriptor of a contiguous array.
unsafe fn len_of(array: *const Descriptor) -> usize {
    // SAFETY: it has as many dimensions as its rank says.
    unsafe {
        let dimensions = std::slice::from_raw_parts(array.add(1).cast::<[isize; 3]>(), (*array).rank.into());
        dimensions.iter().fold((*array).element, |len, [_, lower, upper]| len * (upper - lower + 1).max(0) as usize)
    }
}

/// Defines a routine's form for C, and Fortran's for two kinds of length and for a whole array.
macro_rules! on_ranges {
    ($($c:ident, $short:ident, $long:ident, $array:ident -> $result:ty = |$host:ident, $len:ident| $body:expr;)*) => {$(
        pub unsafe extern "C" fn $c($host: HostAddr, $len: usize) -> $result {
            #[allow(unused_unsafe)]
            // SAFETY: the program's own arguments.
            unsafe { $body }
        }

        pub unsafe extern "C" fn $short(host: HostAddr, len: &i32) -> $result {
            // SAFETY: the program's own arguments.
            unsafe { $c(host, *len as usize) }
        }

        pub unsafe extern "C" fn $long(host: HostAddr, len: &usize) -> $result {
            // SAFETY: the program's own arguments.
            unsafe { $c(host, *len) }
        }

        pub unsafe extern "C" fn $array(array: *const Descriptor) -> $result {
            // SAFETY: the program's own arguments.
            unsafe { $c((*array).data, len_of(array)) }
        }
    )*};
}

on_ranges! {
    acc_copyin, acc_copyin_32_h_, acc_copyin_64_h_, acc_copyin_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Enter, MapFlags::TO, host, len);
    acc_create, acc_create_32_h_, acc_create_64_h_, acc_create_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Enter, MapFlags::empty(), host, len);
    acc_copyout, acc_copyout_32_h_, acc_copyout_64_h_, acc_copyout_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Exit, MapFlags::FROM, host, len);
    acc_copyout_finalize, acc_copyout_finalize_32_h_, acc_copyout_finalize_64_h_, acc_copyout_finalize_array_h_
        -> DeviceAddr = |host, len| act_on(ConstructKind::Exit, MapFlags::FROM | MapFlags::DELETE, host, len);
    acc_delete, acc_delete_32_h_, acc_delete_64_h_, acc_delete_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Exit, MapFlags::empty(), host, len);
    acc_delete_finalize, acc_delete_finalize_32_h_, acc_delete_finalize_64_h_, acc_delete_finalize_array_h_
        -> DeviceAddr = |host, len| act_on(ConstructKind::Exit, MapFlags::DELETE, host, len);
    acc_update_device, acc_update_device_32_h_, acc_update_device_64_h_, acc_update_device_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Update, MapFlags::TO | MapFlags::PRESENT, host, len);
    acc_update_self, acc_update_self_32_h_, acc_update_self_64_h_, acc_update_self_array_h_ -> DeviceAddr =
        |host, len| act_on(ConstructKind::Update, MapFlags::FROM | MapFlags::PRESENT, host, len);
    acc_is_present, acc_is_present_32_h_, acc_is_present_64_h_, acc_is_present_array_h_ -> c_int =
        |host, len| is_present(HostRange::new(host, len)).into();
}

fn is_present(range: HostRange) -> bool {
    let Some(device) = current_device() else { return !range.begin.is_null() };
    construct::with_binding(device, |binding| binding.mapped_range(range.begin)).is_some_and(|it| it.covers(range))
}

/// # Safety
/// `slot` must be null, or the address of a pointer.
unsafe fn attach(kind: ConstructKind, flags: MapFlags, slot: HostAddr) {
    if !slot.is_null() {
        // SAFETY: it is the address of a pointer.
        unsafe {
            let target = HostRange::new(slot.read_pointer(), size_of::<HostAddr>());
            let item = Item::new(target, flags | MapFlags::ATTACH | MapFlags::COUNTED);
            run(kind, Item { role: Role::Attach, slot, ..item });
        }
    }
}

pub unsafe extern "C" fn acc_attach(slot: HostAddr) {
    // SAFETY: the program's own argument.
    unsafe { attach(ConstructKind::Enter, MapFlags::empty(), slot) }
}

pub unsafe extern "C" fn acc_detach(slot: HostAddr) {
    // SAFETY: the program's own argument.
    unsafe { attach(ConstructKind::Exit, MapFlags::empty(), slot) }
}

pub unsafe extern "C" fn acc_detach_finalize(slot: HostAddr) {
    // SAFETY: the program's own argument.
    unsafe { attach(ConstructKind::Exit, MapFlags::DELETE, slot) }
}

pub extern "C" fn acc_deviceptr(host: HostAddr) -> DeviceAddr {
    memory::omp_get_mapped_ptr(host, device_number())
}

pub extern "C" fn acc_hostptr(address: DeviceAddr) -> HostAddr {
    let Some(device) = current_device() else { return HostAddr(address.0 as usize) };
    let holder = device.mappings().into_iter().find(|mapping| address.since(mapping.device) < mapping.host.len());
    holder.map_or(HostAddr::NULL, |mapping| mapping.host.begin + address.since(mapping.device))
}

/// The length of each block from `acc_malloc`, by its device and its address.
static BLOCKS: Mutex<BTreeMap<(c_int, DeviceAddr), usize>> = Mutex::new(BTreeMap::new());

pub fn allocated_on(device: c_int) -> usize {
    unpoisoned(BLOCKS.lock()).iter().filter(|((owner, _), _)| *owner == device).map(|(_, len)| len).sum()
}

pub extern "C" fn acc_malloc(len: usize) -> DeviceAddr {
    let device = device_number();
    let address = memory::omp_target_alloc(len, device);
    unpoisoned(BLOCKS.lock()).extend((!address.is_null()).then_some(((device, address), len)));
    address
}

pub unsafe extern "C" fn acc_free(address: DeviceAddr) {
    let device = device_number();
    unpoisoned(BLOCKS.lock()).remove(&(device, address));
    // SAFETY: the program's own argument.
    unsafe { memory::omp_target_free(address, device) }
}

/// These routines return no status, so the program must not go on after a failure.
fn or_abort(result: ferry_core::Result<()>) {
    result.unwrap_or_else(|error| policy::fatal(error));
}

pub extern "C" fn acc_map_data(host: HostAddr, storage: DeviceAddr, len: usize) {
    or_abort(policy::require(!host.is_null() && !storage.is_null(), "an argument of acc_map_data"));
    or_abort(match current_device() {
        Some(device) => device.associate(HostRange::new(host, len), storage),
        None if storage == DeviceAddr::from_host(host) => Ok(()),
        None => {
            let what = "acc_map_data cannot give host data other storage on the host".into();
            Err(Fault::Argument { what, help: "choose another type of device" }.into())
        }
    });
}

pub extern "C" fn acc_unmap_data(host: HostAddr) {
    or_abort(current_device().map_or(Ok(()), |device| device.disassociate(host)));
}

/// # Safety
/// Both ranges must be valid.
unsafe fn copy(name: &'static str, to: (usize, c_int), from: (usize, c_int), len: usize) {
    // SAFETY: they are.
    if unsafe { copies::memcpy(name, None, End::new(to.0, 0, to.1), End::new(from.0, 0, from.1), len) } == FAILURE {
        policy::abort(format_args!("{name} has failed"));
    }
}

pub unsafe extern "C" fn acc_memcpy_to_device(to: usize, from: usize, len: usize) {
    // SAFETY: the program's own arguments.
    unsafe { copy("acc_memcpy_to_device", (to, device_number()), (from, -1), len) }
}

pub unsafe extern "C" fn acc_memcpy_from_device(to: usize, from: usize, len: usize) {
    // SAFETY: the program's own arguments.
    unsafe { copy("acc_memcpy_from_device", (to, -1), (from, device_number()), len) }
}

pub unsafe extern "C" fn acc_memcpy_device(to: usize, from: usize, len: usize) {
    // SAFETY: the program's own arguments.
    unsafe { copy("acc_memcpy_device", (to, device_number()), (from, device_number()), len) }
}
