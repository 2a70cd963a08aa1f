//! The command's side of `ferry check`: it takes the agents' reports, finds their places in the source, folds
//! repeats, and prints them.
//!
//! The rules themselves are in `ferry-check-agent`, which runs inside the program.

#![deny(unsafe_code)]

mod collector;
mod debug_info;
mod findings;
mod locals;
mod members;
mod render;
mod sarif;
mod session;
mod sources;
mod supervise;
mod suppressions;
mod symbols;
mod text;

pub use ferry_check_wire::{AGENT_FILE, FOUND_ERRORS};
pub use findings::Findings;
pub use session::Session;
pub use supervise::{end_like, supervise};
pub use suppressions::Suppressions;

/// The exit status of a program that has succeeded, and of which a part went unchecked.
pub const INCOMPLETE: u8 = 24;
