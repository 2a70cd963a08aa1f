//! What can go wrong, with the variable, the range, the device and the source position as far as they are known.

#![forbid(unsafe_code)]

mod fault;
mod subject;

use std::fmt;

pub use fault::Fault;
use ferry_device::DeviceNum;
use ferry_model::{Location, Position};
pub use subject::{Clause, Subject};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`Fault`] and where it happened. It is one word, so that a `Result` is cheap on the way up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Box<Report>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Report {
    fault: Fault,
    device: Option<DeviceNum>,
    position: Option<Position>,
}

impl Error {
    pub fn fault(&self) -> &Fault {
        &self.0.fault
    }

    pub fn device(&self) -> Option<DeviceNum> {
        self.0.device
    }

    pub fn position(&self) -> Option<&Position> {
        self.0.position.as_ref()
    }

    #[cold]
    pub fn on(mut self, device: DeviceNum) -> Self {
        self.0.device.get_or_insert(device);
        self
    }

    #[cold]
    pub fn at(self, location: Location) -> Self {
        let of_subject = self.0.fault.subjects().first().and_then(|subject| subject.position.clone());
        self.at_position(of_subject.or_else(|| location.position()))
    }

    #[cold]
    pub fn at_position(mut self, position: Option<Position>) -> Self {
        self.0.position = self.0.position.take().or(position);
        self
    }
}

impl<F: Into<Fault>> From<F> for Error {
    #[cold]
    fn from(fault: F) -> Self {
        Self(Box::new(Report { fault: fault.into(), device: None, position: None }))
    }
}

/// One line; with `{:#}`, a diagnostic of several lines that shows every range.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { fault, device, position } = &*self.0;
        let mut place: Vec<_> =
            position.iter().map(|position| format!("{position} in {}", position.function)).collect();
        place.extend(device.map(|device| format!("device {device}")));
        let place = (!place.is_empty()).then(|| place.join(", "));
        write!(f, "{fault}")?;
        if !f.alternate() {
            place.iter().try_for_each(|place| write!(f, " ({place})"))?;
            return fault.help().iter().try_for_each(|help| write!(f, "; {help}"));
        }
        place.iter().try_for_each(|place| write!(f, "\n  --> {place}"))?;
        for subject in fault.subjects() {
            write!(f, "\n  note: {subject} is {}", subject.range)?;
            subject.position.iter().try_for_each(|position| write!(f, ", from {position}"))?;
        }
        fault.help().iter().try_for_each(|help| write!(f, "\n  help: {help}"))?;
        if position.is_none() && fault.subjects().iter().any(|subject| subject.name.is_none()) {
            f.write_str("\n  help: build with -g or -gline-tables-only to see names and lines")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}
