//! The crate's one error type, which hides those of the runtime.

use std::fmt;

use ferry_core::Fault;
use ferry_device::DeviceError;

/// Why something failed. It prints as one line that says what happened, and what to do if that is known.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The classes of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No device was found.
    NoDevice,
    /// The device has too little memory.
    OutOfMemory,
    /// The image is malformed, does not suit the device, or lacks the kernel.
    Image,
    /// A range lies outside its slice, or a mapping is on another device than its kernel.
    InvalidArgument,
    /// The device reported a failure.
    Device,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Not a `From`, which would make the runtime's types a part of this crate's interface.
    pub(crate) fn of(kind: ErrorKind, error: impl Into<ferry_core::Error>) -> Self {
        let error = error.into();
        let lacks_memory = matches!(error.fault(), Fault::NoMemory { .. } | Fault::Device(DeviceError::OutOfMemory));
        Self::new(if lacks_memory { ErrorKind::OutOfMemory } else { kind }, error.to_string())
    }

    pub(crate) fn device(error: impl Into<ferry_core::Error>) -> Self {
        Self::of(ErrorKind::Device, error)
    }

    pub(crate) fn image(error: impl Into<ferry_core::Error>) -> Self {
        Self::of(ErrorKind::Image, error)
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
