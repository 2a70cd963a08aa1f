//! The device memory routines, which act outside any construct.

mod allocation;
mod association;
mod copy;
mod shape;

pub use copy::{Endpoint, copy};
pub use shape::{Shape, copy_shaped};
