//! What the core tells observers. With none listening, a construct pays one predictable branch.

#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferry_abi::{Geometry, HostAddr, HostRange, Image, Item, Location};
use ferry_device::{DeviceAddr, DeviceNum};

use crate::{Construct, ConstructKind, Endpoint, Environment, Error, MappingView, Shape, Timing, Work};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Motion {
    ToDevice,
    FromDevice,
}

/// A device memory routine. A copy is told for its destination's device, unless that is the host.
#[derive(Clone, Copy)]
pub enum Routine<'a> {
    Allocate { len: usize },
    Free(DeviceAddr),
    Copy { to: Endpoint<'a>, from: Endpoint<'a>, len: usize },
    CopyShaped { to: Endpoint<'a>, from: Endpoint<'a>, shape: &'a Shape<'a> },
    Fill { to: DeviceAddr, len: usize },
    Associate { host: HostRange, device: DeviceAddr },
    Disassociate(HostAddr),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Failed,
    Done,
    Allocated(DeviceAddr),
}

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Begin(ConstructKind, &'a Construct<'a>),
    /// The construct has ended, and the environment shows its result.
    End(ConstructKind, &'a Environment),
    Created(MappingView),
    /// An item found this mapping. The counts are those after the construct's change.
    Found(MappingView),
    Removed(MappingView),
    /// The item has no device copy, and keeps its host address or is ignored.
    Absent(&'a Item),
    /// `len` counts the bytes of the item, attached pointers included.
    Copy {
        motion: Motion,
        item: &'a Item,
        host: HostAddr,
        device: DeviceAddr,
        len: usize,
    },
    Attached {
        slot: HostAddr,
        value: DeviceAddr,
    },
    Launch {
        kernel: &'a str,
        geometry: &'a Geometry,
    },
    /// The routine has not acted yet.
    Call(Routine<'a>),
    Return(Routine<'a>, Outcome),
    /// The program has asked for the address of a mapped byte, and may now use it behind the runtime's back.
    Revealed(DeviceAddr),
    /// A queue is about to do this work. Only for [`Interest::Work`] and above.
    Starting(&'a Work<'a>),
    /// The work is complete: downloaded bytes are on the host. It is told for failed work too.
    Finished(&'a Work<'a>, Timing),
    /// A thread starts to load an image. Several may race to load the same one.
    Loading(&'a Environment),
    /// A `declare target` variable of the image that is being loaded.
    Declared {
        name: &'a CStr,
        host: HostRange,
        device: DeviceAddr,
    },
    /// The image is ready, and its constructors have run.
    Loaded(&'a Image<'a>),
    /// The image's destructors have run, for `dlclose` or `exit`. Its library's names and locations may now go.
    Unloaded(&'a Image<'a>),
    /// `omp_target_free` has refused an address: the device's own with the host's number, or one that is not its own.
    BadFree(DeviceAddr),
    /// Something is wrong and the program goes on. Observers get these even when they are not listening.
    Warning(&'a Error),
}

/// How much an observer needs. Each is told all that the most demanding one gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    Warnings,
    /// Constructs, routines and images.
    Constructs,
    /// Also the work of queues, which is then waited for piece by piece, so that it can be timed.
    Work,
    /// As `Work`, and even small copies are pieces of their own.
    Steps,
}

pub trait Observer: Send + Sync {
    /// It may change, if [`Audience::refresh`] follows. Queues that exist by then go on as they were.
    fn interest(&self) -> Interest {
        Interest::Constructs
    }

    /// Called with no lock held, on the thread that runs the construct at `location`.
    fn observe(&self, device: DeviceNum, location: Location, event: Event<'_>);
}

/// The observers of a runtime, and the switch that says whether they want more than warnings.
#[derive(Default)]
pub struct Audience {
    observers: Vec<Arc<dyn Observer>>,
    listening: AtomicBool,
}

impl Audience {
    pub fn new(observers: Vec<Arc<dyn Observer>>) -> Self {
        let audience = Self { observers, listening: AtomicBool::new(false) };
        audience.refresh();
        audience
    }

    pub fn refresh(&self) {
        self.listening.store(self.interest() > Interest::Warnings, Relaxed);
    }

    pub(crate) fn interest(&self) -> Interest {
        self.observers.iter().map(|observer| observer.interest()).max().unwrap_or(Interest::Warnings)
    }

    #[inline]
    pub fn is_listening(&self) -> bool {
        self.listening.load(Relaxed)
    }

    #[cold]
    pub(crate) fn tell(&self, device: DeviceNum, location: Location, event: Event<'_>) {
        self.observers.iter().for_each(|observer| observer.observe(device, location, event));
    }
}

impl Environment {
    /// Tells of something that happens outside any construct.
    #[inline]
    pub fn announce(&self, event: Event<'_>) {
        if self.audience.is_listening() {
            self.audience.tell(self.number, Location::default(), event);
        }
    }

    /// Runs `body` between the events of a routine.
    #[inline(always)]
    pub(crate) fn routine<T: Copy + Into<Outcome>>(
        &self,
        routine: Routine<'_>,
        body: impl FnOnce() -> crate::Result<T>,
    ) -> crate::Result<T> {
        if self.audience.is_listening() { self.observed_routine(routine, body) } else { body() }
    }

    #[cold]
    #[inline(never)]
    fn observed_routine<T: Copy + Into<Outcome>>(
        &self,
        routine: Routine<'_>,
        body: impl FnOnce() -> crate::Result<T>,
    ) -> crate::Result<T> {
        self.announce(Event::Call(routine));
        let result = body();
        self.announce(Event::Return(routine, result.as_ref().map_or(Outcome::Failed, |&value| value.into())));
        result
    }
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::Done
    }
}

impl From<DeviceAddr> for Outcome {
    fn from(address: DeviceAddr) -> Self {
        Self::Allocated(address)
    }
}
