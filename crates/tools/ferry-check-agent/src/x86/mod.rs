//! What x86-64 instructions do with memory.

pub mod decode;
pub mod instruction;
pub mod usage;
