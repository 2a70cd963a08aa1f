//! Stops the search for races on a variable, soon after its first.
//!
//! The sanitizer replays a fiber's history for every word that races, only to find that it has reported those lines
//! already. A race over a whole array would take hours. It cannot be told so during a report, hence the thread.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use ferry_sys::threads::spawn_in_background;
use ferry_sys::{sanitizer, unpoisoned};

use crate::conceal::look_up;

/// A short program ends within this time, and so has all its races reported.
const GRACE: Duration = Duration::from_secs(1);

static MUTER: OnceLock<mpsc::Sender<(Instant, Range<usize>)>> = OnceLock::new();
/// A report takes this lock, so no other holder may call the sanitizer, not even to allocate or to fork.
static MUTED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

/// Whether some of the `bytes` are muted, or soon will be.
pub fn touches(bytes: Range<usize>) -> bool {
    unpoisoned(MUTED.lock()).iter().any(|muted| muted.start < bytes.end && bytes.start < muted.end)
}

fn mute(bytes: Range<usize>) {
    sanitizer!(AnnotateBenignRaceSized(c"ferry".as_ptr(), 0, bytes.start, bytes.len(), c"muted".as_ptr()));
}

pub fn start() {
    MUTER.get_or_init(|| {
        // Each call of `lgamma` writes this, which a GPU does not have.
        look_up(libc::RTLD_DEFAULT, c"signgam").inspect(|&sign| mute(sign..sign + size_of::<libc::c_int>()));
        let (sender, arrays) = mpsc::channel::<(Instant, Range<usize>)>();
        // Without the thread, racy programs are only slower.
        _ = spawn_in_background("ferry-muter", move || {
            for (since, array) in arrays {
                std::thread::sleep(GRACE.saturating_sub(since.elapsed()));
                mute(array);
            }
        });
        sender
    });
}

pub fn soon(array: Range<usize>) {
    unpoisoned(MUTED.lock()).push(array.clone());
    MUTER.get().inspect(|muter| _ = muter.send((Instant::now(), array)));
}
