//! What an executable or a library calls when it is loaded and unloaded.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ferry_abi::Registration;
use ferry_abi::layout::BinaryDescriptor;
use ferry_core::LibraryKey;
use ferry_model::{HostAddr, Library};

use crate::DIALECTS;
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
    // SAFETY: the images stay mapped until the library unregisters them.
    let (key, registration) = unsafe { (key(descriptor), Registration::decode(descriptor)) };
    let Registration { library, dialect } = registration.unwrap_or_else(|error| policy::refuse(error, key.0));
    offer_handover(&library);
    ferry_libomp::forget_missing();
    ferry_process::prepare_sanitizer(|| Some(ferry_libomp::shared_library()?.code));
    ferry_process::task_observer().into_iter().for_each(ferry_kmp::observe_tasks);
    ferry_kmp::redirect_program(ferry_ompt::connect);
    crate::process::arm_profiler();
    if crate::process::wants_callers() {
        _ = ferry_kmp::TASK_WRAPPER.set(ferry_process::caller::with_callers);
    }
    if let Some((extent, _)) = ferry_sys::objects::at(key.0.0) {
        DIALECTS.add(key.0, extent, dialect);
    }
    runtime().register(key, library).unwrap_or_else(|error| policy::fatal(error));
    crate::process::choose_default_device();
}

/// The first GPU image that registers before `main` is the last moment at which the program can start again unnoticed.
fn offer_handover(library: &Library<'_>) {
    static OFFERED: AtomicBool = AtomicBool::new(false);
    let has_gpu_image = library.images.iter().any(|image| image.vendor().is_some());
    if has_gpu_image && !OFFERED.swap(true, Relaxed) && !ferry_sys::stack::called_from_dlopen() {
        ferry_process::restart_if_gpu_is_lost();
    }
}

pub unsafe extern "C" fn __tgt_unregister_lib(descriptor: Option<&BinaryDescriptor>) {
    let Some(descriptor) = descriptor else { return };
    // SAFETY: the descriptor is one that was registered.
    let key = unsafe { key(descriptor) };
    policy::routine("running device destructors", (), || match loader::departing_library(key.0) {
        Some(extent) => {
            DIALECTS.remove(key.0);
            runtime().unload(key, extent)
        }
        None => runtime().stop(key),
    });
}

pub extern "C" fn __tgt_register_requires(flags: i64) {
    runtime().require(ferry_abi::requires(flags as u64)).unwrap_or_else(|error| policy::fatal(error));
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
