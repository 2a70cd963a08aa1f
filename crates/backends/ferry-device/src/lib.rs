//! What ferry needs from a device: memory, copies, images, launches, queues and events.
//!
//! A back end implements [`Backend`], [`Device`], [`Module`] and [`Queue`]. It never sees a map clause, and it
//! does not check its arguments: the core has done that. [`Pool`] sits on top of any of them.

mod address;
pub mod cores;
mod device;
pub mod pool;
mod queue;
mod rect;
#[cfg(feature = "testing")]
pub mod testing;

pub use address::{DeviceAddr, DeviceNum};
pub use device::{Backend, Device, DeviceInfo, HostMemory, Module, Setup, Symbol};
pub use pool::Pool;
pub use queue::{Event, Foreign, Kernel, Launch, Op, Queue};
pub use rect::{Place, Rect, Side};

pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("out of device memory")]
    OutOfMemory,
    #[error("{}", .0.what)]
    Failed(Box<Failure>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub what: String,
    /// What the user can do about it.
    pub help: Option<String>,
    pub cause: Cause,
}

/// What a failure says about the machine, where that decides whether a device is being left unused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The machine has no device of the kind, or the user has hidden them all.
    Absent,
    /// The image is meant for the device, but ferry cannot run it there.
    Unsupported,
    /// A launch has done nothing for lack of memory, and may be tried again.
    NoRoomToLaunch,
    Other,
}

impl DeviceError {
    pub fn new(what: impl Into<String>) -> Self {
        Self::Failed(Box::new(Failure { what: what.into(), help: None, cause: Cause::Other }))
    }

    pub fn with_help(what: impl Into<String>, help: impl Into<String>) -> Self {
        Self::Failed(Box::new(Failure { what: what.into(), help: Some(help.into()), cause: Cause::Other }))
    }

    pub fn caused_by(mut self, cause: Cause) -> Self {
        if let Self::Failed(failure) = &mut self {
            failure.cause = cause;
        }
        self
    }

    pub fn cause(&self) -> Cause {
        match self {
            Self::OutOfMemory => Cause::Other,
            Self::Failed(failure) => failure.cause,
        }
    }

    pub fn help(&self) -> Option<&str> {
        match self {
            Self::OutOfMemory => Some("map less at a time, or release what is no longer needed"),
            Self::Failed(failure) => failure.help.as_deref(),
        }
    }
}
