//! Notes that wait for their thread's next request to their device, so that they cost no round trip.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::connection::Connection;

/// Whether any thread has ever held a note.
static HAS_NOTES: AtomicBool = AtomicBool::new(false);

struct Note {
    /// Only compared.
    connection: *const Connection,
    bytes: Vec<u8>,
}

thread_local! {
    /// Never dropped, since a thread may offload as it ends.
    static NOTES: RefCell<ManuallyDrop<Vec<Note>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

pub fn hold(connection: &Arc<Connection>, bytes: &[u8]) {
    HAS_NOTES.store(true, Relaxed);
    NOTES.with_borrow_mut(|notes| notes.push(Note { connection: Arc::as_ptr(connection), bytes: bytes.to_vec() }));
}

/// Passes on this thread's notes for `connection`, which is only compared, and forgets them.
#[inline]
pub fn drain(connection: *const Connection, mut send: impl FnMut(&[u8])) {
    if HAS_NOTES.load(Relaxed) {
        NOTES.with_borrow_mut(|notes| {
            let own = notes.extract_if(.., |note| note.connection == connection);
            own.for_each(|note| send(&note.bytes));
            if notes.is_empty() {
                notes.shrink_to_fit();
            }
        });
    }
}
