//! Ends the servers when the program ends.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use ferry_device::DeviceError;

use crate::process::stdio;
use crate::unpoisoned;

pub trait Shutdown: Send + Sync {
    /// The program's end will be no surprise.
    fn announce(&self) {}

    /// Has the server run its destructors, and waits for its end.
    fn close(&self);
}

/// Each with the process that started it: a forked one must leave it alone.
static SERVERS: Mutex<Vec<(u32, Arc<dyn Shutdown>)>> = Mutex::new(Vec::new());

thread_local! {
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

pub fn close_at_exit(server: Arc<dyn Shutdown>) {
    unpoisoned(SERVERS.lock()).push((std::process::id(), server));
}

fn for_each_own(action: impl Fn(&dyn Shutdown)) {
    // `fork` may have copied the lock while it was held. A server that is missed still notices the program's end.
    let servers = SERVERS.try_lock().map(|servers| servers.clone()).unwrap_or_default();
    servers.iter().filter(|(owner, _)| *owner == std::process::id()).for_each(|(_, server)| action(&**server));
}

/// For a program that is about to end without its exit handlers, and has said why: its devices need not.
pub fn announce_exit() {
    for_each_own(|server| server.announce());
}

/// For the last moment of `exit`.
pub fn close_all() {
    for_each_own(|server| {
        IS_EXITING.set(true);
        stdio::flush();
        server.close();
    });
}

/// What a request to a closed server comes to. Other threads than the exiting one wait here for the end, since an
/// error would turn the program's status into an abort.
pub fn after_close() -> DeviceError {
    while !IS_EXITING.get() {
        std::thread::park();
    }
    DeviceError::new("the device has been closed, because the program is ending")
}
