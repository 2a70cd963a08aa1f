//! The values that front ends, the core and back ends pass to each other. Nothing here knows a compiler.

mod address;
mod directive;
mod image;
mod item;
mod launch;
mod library;
mod source;
mod strided;

pub use address::{HostAddr, HostRange};
pub use directive::{Construct, ConstructKind, DecodeError, Directive, Signature};
pub use image::{Image, ImageFormat, Vendor};
pub use item::{Item, Items, MapFlags, Role};
pub use launch::{Convention, Fallback, Geometry, TaskEvent};
pub use library::{Entry, EntryKind, Library, Requires};
pub use source::{Location, Name, Notation, Position, Retainer};
pub use strided::{Dimension, MAX_DIMENSIONS, Strided};
