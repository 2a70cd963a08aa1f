//! What ferry asks of Linux, the C library and the dynamic loader, where more than one crate asks it.

pub mod call;
pub mod files;
pub mod membarrier;
pub mod objects;
pub mod pages;
pub mod stack;

/// A panic aborts the process, so a poisoned lock is only ever seen by a test that has already failed.
pub fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}
