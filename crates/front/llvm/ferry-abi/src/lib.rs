//! What compilers emit for OpenMP offloading, decoded once into typed values.
//!
//! Every difference between compiler versions ends here. [`layout`] holds the C structures as they lie in a
//! program; the other modules turn them into values that the rest of ferry can use without knowing who built it.

mod address;
mod call;
mod clauses;
mod flags;
mod flang;
mod image;
mod item;
mod items;
pub mod layout;
mod library;
mod mapper;
mod signature;
mod source;
mod strided;

pub use address::{HostAddr, HostRange};
pub use call::{Call, Convention, Geometry};
pub use clauses::Clauses;
pub use flags::{EntryFlags, MapType, Requires};
pub use image::{Image, ImageFormat};
pub use item::{Direction, Item, Role};
pub use items::Items;
pub use library::{Entry, EntryKind, Library};
pub use mapper::Expansion;
pub use signature::Signature;
pub use source::{Location, Name, Position, Retainer, kernel_origin};
pub use strided::{Dimension, MAX_DIMENSIONS, Strided};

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
];

/// The soname that ferry's library is linked with. The command writes the real one over it, which may be any of
/// [`SONAMES`].
pub const SONAME_PLACEHOLDER: &str = "libomptarget.so.placeholder";

/// Something that a program passed and that cannot be decoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AbiError {
    #[error("the program uses {what} version {found}, and this ferry knows versions up to {newest}")]
    Newer { what: &'static str, found: u32, newest: u32 },
    #[error("the program's {0} is malformed")]
    Malformed(&'static str),
}
