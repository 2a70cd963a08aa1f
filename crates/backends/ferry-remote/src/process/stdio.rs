//! Keeps what kernels print in order with the program's own output.
//!
//! A child shares the program's standard output, so each side flushes before it lets the other run. A rank's output
//! would take another way through `mpirun` than the program's, so it is captured and sent with the replies.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::unpoisoned;
use crate::wire::PIECE;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    fn __fpending(stream: *mut libc::FILE) -> usize;
    fn fflush_unlocked(stream: *mut libc::FILE) -> c_int;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: StreamFunctions) -> *mut libc::FILE;
}

#[repr(C)]
struct StreamFunctions {
    read: usize,
    write: unsafe extern "C" fn(*mut c_void, *const u8, usize) -> isize,
    seek: usize,
    close: usize,
}

static CAPTURED: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static HAS_CAPTURED: AtomicBool = AtomicBool::new(false);
static IS_CAPTURING: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn flush() {
    // SAFETY: this is the C library's own stream.
    unsafe {
        if __fpending(stdout) != 0 {
            libc::fflush(stdout);
        }
    }
}

#[inline]
pub fn print(bytes: &[u8]) {
    if !bytes.is_empty() {
        // SAFETY: as in `flush`, and the length is the slice's.
        unsafe { libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stdout) };
    }
}

fn write_directly(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        // SAFETY: the length is the slice's.
        let written = unsafe { libc::write(libc::STDOUT_FILENO, bytes.as_ptr().cast(), bytes.len()) };
        let Ok(written @ 1..) = usize::try_from(written) else { return };
        bytes = &bytes[written..];
    }
}

/// Must be called before any image or library that prints is loaded.
pub fn start_capture() {
    unsafe extern "C" fn write(_: *mut c_void, bytes: *const u8, len: usize) -> isize {
        let mut captured = unpoisoned(CAPTURED.lock());
        // SAFETY: the C library passes its buffer.
        captured.extend_from_slice(unsafe { std::slice::from_raw_parts(bytes, len) });
        HAS_CAPTURED.store(true, Relaxed);
        // More than a reply can hold loses its place in the order, but is not lost.
        if captured.len() > 2 * PIECE || !IS_CAPTURING.load(Relaxed) {
            write_directly(&std::mem::take(&mut *captured));
        }
        len as isize
    }
    IS_CAPTURING.store(true, Relaxed);
    // SAFETY: the GNU C library lets `stdout` be assigned, and nothing is printing yet.
    unsafe {
        let stream =
            fopencookie(std::ptr::null_mut(), c"w".as_ptr(), StreamFunctions { read: 0, write, seek: 0, close: 0 });
        if !stream.is_null() {
            libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0);
            stdout = stream;
        }
    }
}

/// For when no reply will follow.
pub fn stop_capture() {
    IS_CAPTURING.store(false, Relaxed);
    write_directly(&take_output());
}

/// Called before each reply. It is empty unless output is captured.
#[inline]
pub fn take_output() -> Vec<u8> {
    flush();
    if !HAS_CAPTURED.load(Relaxed) {
        return Vec::new();
    }
    let mut captured = unpoisoned(CAPTURED.lock());
    HAS_CAPTURED.store(false, Relaxed);
    std::mem::take(&mut *captured)
}

/// Writes what a dying server has printed. It takes no lock, since the fault may have happened under one.
pub fn flush_without_locks() {
    if let Ok(captured) = CAPTURED.try_lock() {
        write_directly(&captured);
    }
    if !IS_CAPTURING.load(Relaxed) {
        // SAFETY: at worst this races with another thread's `printf`, in a process that is about to end.
        unsafe { fflush_unlocked(stdout) };
    }
}
