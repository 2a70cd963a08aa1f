//! What the agent needs from x86-64 Linux. Nothing here knows of mappings.

pub mod allocator;
pub mod context;
pub mod gate;
pub mod keys;
pub mod memory;
pub mod signal;
pub mod spin;
pub mod stack;
pub mod thread;
pub mod unwind;
