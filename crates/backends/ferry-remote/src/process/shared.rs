//! Memory that a process shares with the server that it starts.

use std::ffi::c_int;
use std::io::{Error, Result};
use std::process::Command;

use ferry_sys::segment::Segment;

/// Holds the segment's number.
const VARIABLE: &str = "FERRY_INTERNAL_SHARED";

/// # Safety
/// All zeros must be a valid value, and so must anything else that another process may write.
pub unsafe trait Shared: Sync + 'static {}

/// What a server needs to find the memory.
#[derive(Clone, Copy)]
pub struct SharedId(c_int);

impl SharedId {
    pub fn pass_to(self, command: &mut Command) -> &mut Command {
        command.env(VARIABLE, self.0.to_string()).stdin(std::process::Stdio::null())
    }
}

/// The memory stays mapped for as long as the process lives. Only the pages that are touched cost anything.
pub fn create_shared<T: Shared>() -> Result<(&'static T, SharedId)> {
    Segment::create(size_of::<T>()).map(|segment| (view(segment), SharedId(segment.id)))
}

/// Maps what the parent created.
pub fn inherit_shared<T: Shared>() -> Result<&'static T> {
    let id = std::env::var(VARIABLE).ok().and_then(|id| id.parse().ok());
    Segment::attach(id.ok_or_else(|| Error::other("the parent has passed no shared memory"))?, size_of::<T>()).map(view)
}

fn view<T: Shared>(segment: Segment) -> &'static T {
    // SAFETY: the segment is as long as a `T`, aligned to a page and never unmapped. `Shared` allows any contents.
    unsafe { &*std::ptr::with_exposed_provenance(segment.base) }
}
