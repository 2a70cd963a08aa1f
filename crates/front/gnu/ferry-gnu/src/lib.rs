//! `libferry_gnu.so`: gives the OpenMP and OpenACC programs of GCC devices with memory of their own.
//!
//! `ferry run` preloads it, so it takes libgomp's offload calls and leaves libgomp the rest. GCC makes no image for the
//! host's processor, so the [`program`]'s own files are the images, and each [`device`] loads them a second time.
//!
//! An export only translates. Each trusts its pointers as far as GCC or the specification vouches for them; that is the
//! contract of every `unsafe extern` function here. A panic prints one line and aborts.

mod clauses;
mod construct;
mod device;
mod dropped;
mod exports;
mod libgomp;
mod linked;
mod program;
mod races;
mod source;

ferry_process::entry_point!(serve);

unsafe extern "C" fn serve(count: std::ffi::c_int, arguments: *const *const std::ffi::c_char) -> std::ffi::c_int {
    ferry_cpu::set_loader(&device::Loader);
    // SAFETY: these are the arguments that the C library gives `main`.
    unsafe { ferry_process::server::main(count, arguments) }
}

include!(concat!(env!("OUT_DIR"), "/jumps.rs"));
