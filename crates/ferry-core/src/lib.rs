//! The present table, the map rules, the image registry and launches. There are no globals here.
//!
//! A [`Runtime`] knows the registered libraries and numbers the devices. Each device has an [`Environment`], which
//! holds its table and its pool. A thread runs constructs on an environment through a [`Lane`] of its own.
//!
//! `construct` runs a construct, `plan` decides it against the `table`, and `recipe` keeps that decision for a directive
//! that repeats. To follow a `target` construct to its kernel, read `construct/target.rs` from the top.
//!
//! Locks are taken in this order: registry, table, pool. None is held while a kernel runs, while a large copy
//! runs, while an observer is told, or across a call into the dynamic loader.

mod construct;
mod directive;
mod environment;
mod error;
mod event;
mod fork;
mod plan;
mod recipe;
mod registry;
mod routines;
mod runtime;
mod sync;
mod table;
mod watched;

pub use construct::{Region, Split};
pub use directive::{Construct, ConstructKind, Directive};
pub use environment::{Environment, Lane, Options, Refcount};
pub use error::{Clause, Error, Fault, Result, Subject};
pub use event::{Audience, Event, Interest, Motion, Observer, Outcome, Routine};
pub use fork::Frozen;
pub use registry::{KernelEntry, LibraryKey};
pub use routines::{Endpoint, Shape, copy, copy_shaped};
pub use runtime::Runtime;
pub use table::{Counts, Lifetime, MappingView};
pub use watched::{Job, Timing, Work};
