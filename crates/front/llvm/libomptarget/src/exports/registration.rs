//! What an executable or a library calls when it is loaded and unloaded.

use ferry_abi::layout::BinaryDescriptor;
use ferry_abi::{HostAddr, Library, Requires};
use ferry_core::LibraryKey;

use crate::process::runtime;
use crate::{loader, policy};

/// The descriptor itself may lie on its caller's stack, but its first image is in the library.
unsafe fn key(descriptor: &BinaryDescriptor) -> LibraryKey {
    LibraryKey(HostAddr::of(match descriptor.image_count {
        // SAFETY: the descriptor has as many images as it says.
        1.. => unsafe { (*descriptor.images).begin },
        _ => descriptor.entries_begin,
    }))
}

pub unsafe extern "C" fn __tgt_register_lib(descriptor: Option<&'static BinaryDescriptor>) {
    let Some(descriptor) = descriptor else { return };
    ferry_libomp::forget_missing();
    ferry_kmp::redirect_program(ferry_ompt::connect);
    crate::process::arm_profiler();
    // SAFETY: the images stay mapped until the library unregisters them.
    let (key, library) = unsafe { (key(descriptor), Library::decode(descriptor)) };
    library
        .map_err(Into::into)
        .and_then(|library| runtime().register(key, library))
        .unwrap_or_else(|error| policy::fatal(error));
}

pub unsafe extern "C" fn __tgt_unregister_lib(descriptor: Option<&BinaryDescriptor>) {
    let Some(descriptor) = descriptor else { return };
    // SAFETY: the descriptor is one that was registered.
    let key = unsafe { key(descriptor) };
    policy::routine("running device destructors", (), || match loader::departing_library(key.0) {
        Some(extent) => runtime().unload(key, extent),
        None => runtime().stop(key),
    });
}

pub extern "C" fn __tgt_register_requires(flags: i64) {
    runtime().require(Requires::from_bits_retain(flags as u64)).unwrap_or_else(|error| policy::fatal(error));
}

/// Starts every device now, instead of on its first use.
pub extern "C" fn __tgt_init_all_rtls() {
    for number in 0..policy::device_count() {
        policy::routine("__tgt_init_all_rtls", (), || policy::device(number as i32).map(drop));
    }
}

pub extern "C" fn __tgt_rtl_init() {
    runtime();
}

/// The runtime lasts as long as the process, so there is nothing to undo.
pub extern "C" fn __tgt_rtl_deinit() {}
