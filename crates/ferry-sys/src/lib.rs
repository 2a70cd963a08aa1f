//! What ferry asks of Linux, the C library and the dynamic loader, where more than one crate asks it.

pub mod call;
pub mod exit;
pub mod files;
pub mod float;
pub mod limits;
pub mod membarrier;
pub mod objects;
pub mod pages;
pub mod sanitizer;
pub mod segment;
pub mod stack;
pub mod threads;

/// A panic aborts the process, so a poisoned lock is only ever seen by a test that has already failed.
pub fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// What the program has printed so far comes before ferry's message, and is not lost in an abort.
pub fn flush_stdout() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: this is the C library's own stream.
    unsafe { libc::fflush(stdout) };
}
