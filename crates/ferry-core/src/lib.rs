//! The present table, the map rules, the image registry and launches. It knows no compiler, and has no globals.
//!
//! A [`Runtime`] knows the registered libraries and numbers the devices. Each device has an [`Environment`], which
//! holds its table and its pool. A thread runs constructs on an environment through a [`DeviceBinding`] of its own.
//!
//! A `plan` is what has been decided for one construct, a `transaction` applies it to the `table`, and the `cache` keeps
//! it for a directive that repeats. To follow a `target` construct to its kernel, read `binding.rs` from the top.
//!
//! Locks are taken in this order: zero copy, registry, table, pool. Only the first is held while a kernel runs, while
//! a large copy runs, while an observer is called, or across a call into the dynamic loader.

mod binding;
mod cache;
mod environment;
mod error;
mod event;
mod fork;
mod plan;
mod registry;
mod routines;
mod runtime;
mod selector;
mod split;
mod sync;
mod table;
mod transaction;
mod watched;
mod zero_copy;

pub use binding::DeviceBinding;
pub use environment::{Environment, Options};
pub use error::{Clause, Error, Fault, Result, Subject};
pub use event::{Address, DeviceView, Event, Interest, Job, Observer, Observers, Outcome, Routine, Timing, Work};
pub use ferry_model::{Construct, ConstructKind};
pub use fork::Frozen;
pub use plan::{Motion, Refcount};
pub use registry::{KernelEntry, LibraryKey};
pub use routines::copy::{Endpoint, Shape, copy, copy_shaped, fill};
pub use runtime::Runtime;
pub use selector::{Selector, Traits};
pub use split::Split;
pub use table::{Counts, Lifetime, MappingView};
pub use transaction::Region;
