//! The rules, as the program's process holds them: it owns device memory, makes the copies, watches the host's data,
//! and writes the findings of both sides. Each file adds to [`Host`], and uses only those before it:
//!
//! [`state`], [`watch`], [`reads`], [`lifetimes`], [`transfer`], [`globals`], [`alarms`], [`calls`].

mod advice;
mod alarms;
mod bits;
mod blocks;
mod budget;
mod calls;
mod globals;
mod guards;
mod lifetimes;
mod losses;
mod mappings;
mod memory;
mod reads;
mod state;
mod transfer;
mod variables;
mod watch;
mod wording;

pub use guards::{Guard, Guards, HAS_THREADS, protect, windows_leak};
pub use reads::Verdict;
pub use state::{Host, Tools};
