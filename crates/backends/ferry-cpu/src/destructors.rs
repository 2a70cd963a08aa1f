//! Holds an image's static destructors back until the image is finalised.
//!
//! An image is loaded on first use, after the host's static objects were built. Left to the C library, its objects
//! would be destroyed before the host's, whose destructors may still run kernels.

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

use ferry_model::HostAddr;

struct Destructor {
    run: unsafe extern "C" fn(HostAddr),
    object: HostAddr,
    image: HostAddr,
}

static PENDING: Mutex<Vec<Destructor>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn __cxa_finalize(image: *mut c_void);
}

pub fn replacement(name: &[u8]) -> Option<usize> {
    match name {
        b"__cxa_atexit" => Some(postpone as *const () as usize),
        b"__cxa_finalize" => Some(finalize as *const () as usize),
        _ => None,
    }
}

extern "C" fn postpone(run: unsafe extern "C" fn(HostAddr), object: HostAddr, image: HostAddr) -> c_int {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner).push(Destructor { run, object, image });
    0
}

unsafe extern "C" fn finalize(image: HostAddr) {
    let latest = || {
        let mut pending = PENDING.lock().unwrap_or_else(PoisonError::into_inner);
        pending.iter().rposition(|destructor| destructor.image == image).map(|index| pending.remove(index))
    };
    // SAFETY: these are the calls that the image asked the C library to make at this point.
    unsafe {
        while let Some(destructor) = latest() {
            (destructor.run)(destructor.object);
        }
        __cxa_finalize(image.as_ptr());
    }
}
