//! Stops the search for races on an array, soon after its first.
//!
//! The sanitizer replays a fiber's history for every word that races, only to find that it has reported those lines
//! already. A race over a whole array would take hours. It cannot be told so during a report, hence the thread.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use ferry_sys::sanitizer;
use ferry_sys::threads::spawn_in_background;

/// A short program ends within this time, and so has all its races reported.
const GRACE: Duration = Duration::from_secs(1);

static MUTER: OnceLock<mpsc::Sender<(Instant, Range<usize>)>> = OnceLock::new();

pub fn start() {
    MUTER.get_or_init(|| {
        let (sender, arrays) = mpsc::channel::<(Instant, Range<usize>)>();
        // Without the thread, racy programs are only slower.
        _ = spawn_in_background("ferry-muter", move || {
            for (since, array) in arrays {
                std::thread::sleep(GRACE.saturating_sub(since.elapsed()));
                sanitizer!(AnnotateBenignRaceSized(
                    c"ferry".as_ptr(),
                    0,
                    array.start,
                    array.len(),
                    c"reported".as_ptr()
                ));
            }
        });
        sender
    });
}

pub fn soon(array: Range<usize>) {
    MUTER.get().inspect(|muter| _ = muter.send((Instant::now(), array)));
}
