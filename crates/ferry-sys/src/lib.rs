//! What ferry asks of Linux, the C library and the dynamic loader, where more than one crate asks it.

pub mod call;
pub mod objects;
