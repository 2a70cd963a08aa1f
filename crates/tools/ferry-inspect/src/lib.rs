//! The runtime's messages on standard error: warnings, and the log that `LIBOMPTARGET_INFO` asks for.

#![forbid(unsafe_code)]

mod info;
mod log;

use std::io::Write;

pub use info::Info;
pub use log::{Log, table_text};

/// Writes a message to standard error in one piece, so that threads do not mix theirs.
pub fn print(text: std::fmt::Arguments<'_>) {
    // With standard error closed there is nowhere left to complain.
    let _ = std::io::stderr().write_all(format!("ferry: {text}\n").as_bytes());
}
