//! The two primitives that the table is built on.

mod gate;
mod primitives;
mod read_mostly;

pub use gate::Gate;
pub use primitives::{MutexGuard, atomic};
pub use read_mostly::{Deferring, ReadGuard, ReadMostly, Reader, WriteGuard};
