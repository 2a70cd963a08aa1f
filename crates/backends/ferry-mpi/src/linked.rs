//! Requests outlive these calls, which the `mpi` crate's safe ones cannot, so its raw bindings are used for them. Every
//! function here has the contract of the MPI call that it makes.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mpi::Threading;
use mpi::ffi::{self, MPI_Request, RSMPI_COMM_WORLD as WORLD, RSMPI_UINT8_T as BYTE};
use mpi::traits::Communicator;

use crate::{Address, Calls, ErrorText, Request, hydra};

#[unsafe(no_mangle)]
static FERRY_MPI_CALLS: Calls = Calls { start, send, receive, test, cancel, finish, describe };

const _: () = assert!(size_of::<MPI_Request>() <= size_of::<Request>());
const _: () = assert!(ffi::MPI_MAX_ERROR_STRING as usize <= size_of::<ErrorText>());

/// Whether MPI's own have. Rank 0 finishes after them, since the program's destructors may still offload.
static EXIT_HANDLERS_HAVE_RUN: AtomicBool = AtomicBool::new(false);

fn raw(request: &mut Request) -> *mut MPI_Request {
    std::ptr::from_mut(request).cast()
}

unsafe extern "C" fn start() -> c_int {
    extern "C" fn note_exit() {
        EXIT_HANDLERS_HAVE_RUN.store(true, Relaxed);
    }
    // SAFETY: the handler stays valid, because the library is never unloaded.
    unsafe { libc::atexit(note_exit) };
    // Any thread may offload, and threads take turns with MPI.
    let wanted = Threading::Serialized;
    let Some((universe, threading)) = mpi::initialize_with_threading(wanted) else { return 0 };
    let size = universe.world().size();
    // Dropping it would finalise MPI.
    std::mem::forget(universe);
    // SAFETY: MPI is initialised.
    unsafe { ffi::MPI_Comm_set_errhandler(WORLD, ffi::RSMPI_ERRORS_RETURN) };
    if threading >= wanted { size } else { 0 }
}

unsafe extern "C" fn send(bytes: *const u8, len: c_int, to: Address, request: &mut Request) -> c_int {
    // SAFETY: the bytes stay valid and unchanged until the request is done.
    unsafe { ffi::MPI_Isend(bytes.cast(), len, BYTE, to.rank, to.tag, WORLD, raw(request)) }
}

unsafe extern "C" fn receive(room: *mut u8, len: c_int, from: Address, request: &mut Request) -> c_int {
    // SAFETY: the room stays valid and untouched until the request is done.
    unsafe { ffi::MPI_Irecv(room.cast(), len, BYTE, from.rank, from.tag, WORLD, raw(request)) }
}

unsafe extern "C" fn test(mut request: Request, done: &mut c_int, len: Option<&mut c_int>) -> c_int {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the request is under way. One that is done has filled the status.
    unsafe {
        match (ffi::MPI_Test(raw(&mut request), done, status.as_mut_ptr()), len) {
            (0, Some(len)) if *done != 0 => ffi::MPI_Get_count(status.as_ptr(), BYTE, len),
            (code, _) => code,
        }
    }
}

unsafe extern "C" fn cancel(mut request: Request) {
    // SAFETY: the request is under way.
    unsafe {
        ffi::MPI_Cancel(raw(&mut request));
        ffi::MPI_Request_free(raw(&mut request));
    }
}

unsafe extern "C" fn finish() {
    // SAFETY: MPI has been started, and no call follows this one.
    unsafe { ffi::MPI_Finalize() };
    if EXIT_HANDLERS_HAVE_RUN.load(Relaxed) {
        hydra::finalize();
    }
}

unsafe extern "C" fn describe(code: c_int, text: &mut ErrorText) {
    // SAFETY: the text has room for the longest description.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut 0) };
}
