//! The device memory routines, which act outside any construct.

pub mod copy;
mod memory;
