//! What clang and Flang emit for OpenMP offloading, decoded into the values of `ferry-model`.
//!
//! Every difference between their versions ends here. [`layout`] holds the C structures as they lie in a program. A
//! library's [`Dialect`] is resolved when it registers, and settles what its calls leave open.

mod call;
mod clauses;
pub mod container;
mod descriptor;
mod dialect;
mod error;
mod flags;
mod fortran;
mod item;
pub mod layout;
pub mod notation;
mod section;
mod strided;

pub use call::Call;
pub use clauses::Clauses;
pub use descriptor::{ENTRY_SECTIONS, Registration, requires, requires_in};
pub use dialect::{Dialect, Dialects, NEWEST_LLVM, compiler_versions};
pub use error::NEWER_HELP;
pub use flags::{EntryFlags, MapType};
pub use item::Expansion;

/// The names under which programs ask the loader for the offload runtime.
pub const SONAMES: &[&str] = &[
    "libomptarget.so",
    "libomptarget.so.12",
    "libomptarget.so.13",
    "libomptarget.so.14",
    "libomptarget.so.15",
    "libomptarget.so.16",
    "libomptarget.so.17",
    "libomptarget.so.18",
    "libomptarget.so.18.1",
    "libomptarget.so.19.1",
    "libomptarget.so.20.1",
    "libomptarget.so.21.1",
    "libomptarget.so.22.1",
    "libomptarget.so.23.1",
];

/// The soname that ferry's library is linked with. The command writes the real one over it, which may be any of
/// [`SONAMES`].
pub const SONAME_PLACEHOLDER: &str = "libomptarget.so.placeholder";
