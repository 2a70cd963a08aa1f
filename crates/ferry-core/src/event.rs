//! What the core tells observers. With none listening, a construct pays one predictable branch.

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferry_device::{Device, DeviceAddr, DeviceNum, Op, Queue, Rect};
use ferry_model::{Construct, ConstructKind, Geometry, HostAddr, HostRange, Image, Item, Location};

use crate::error::Error;
use crate::plan::Motion;
use crate::table::MappingView;

/// What an observer can ask of a device's data environment.
pub trait DeviceView {
    fn number(&self) -> DeviceNum;

    fn device(&self) -> &dyn Device;

    /// The whole table, in order of host address.
    fn mappings(&self) -> Vec<MappingView>;
}

/// One end of an explicit copy.
#[derive(Clone, Copy)]
pub enum Address {
    Host(HostAddr),
    Device(DeviceNum, DeviceAddr),
}

/// A device memory routine. A copy is told for its destination's device, unless that is the host.
#[derive(Clone, Copy)]
pub enum Routine {
    Allocate { len: usize },
    Free(DeviceAddr),
    Copy { to: Address, from: Address, len: usize },
    CopyShaped { to: Address, from: Address, len: usize },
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
    End(ConstructKind, &'a dyn DeviceView),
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
    Call(Routine),
    Return(Routine, Outcome),
    /// The program has asked for the address of a mapped byte, and may now use it behind the runtime's back.
    Revealed(DeviceAddr),
    /// A queue is about to do this work. Only for [`Interest::Work`] and above.
    Starting(&'a Work<'a>),
    /// The work is complete: downloaded bytes are on the host. It is told for failed work too.
    Finished(&'a Work<'a>, Timing),
    /// A thread starts to load an image. Several may race to load the same one.
    Loading(&'a dyn DeviceView),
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
    /// It may change, if [`Observers::refresh`] follows. Queues that exist by then go on as they were.
    fn interest(&self) -> Interest {
        Interest::Constructs
    }

    /// Called with no lock held, on the thread that runs the construct at `location`.
    fn observe(&self, device: DeviceNum, location: Location, event: Event<'_>);
}

/// The observers of a runtime, and the switch that says whether they want more than warnings.
#[derive(Default)]
pub struct Observers {
    observers: Vec<Arc<dyn Observer>>,
    listening: AtomicBool,
}

impl Observers {
    pub fn new(observers: Vec<Arc<dyn Observer>>) -> Self {
        let all = Self { observers, listening: AtomicBool::new(false) };
        all.refresh();
        all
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
    pub(crate) fn emit(&self, device: DeviceNum, location: Location, event: Event<'_>) {
        self.observers.iter().for_each(|observer| observer.observe(device, location, event));
    }
}

#[derive(Clone, Copy)]
pub enum Job<'a> {
    Transfer(&'a [Op]),
    Rect(&'a Rect),
    Kernel(&'a Geometry),
}

pub struct Work<'a> {
    pub job: Job<'a>,
    /// Counts the queues of one device, from zero.
    pub queue: u32,
    pub(crate) inner: &'a RefCell<Box<dyn Queue>>,
}

impl Work<'_> {
    /// Reads the memory of this queue's device, without any event.
    ///
    /// # Safety
    /// The range must lie in storage that the running construct or routine uses.
    pub unsafe fn read(&self, from: DeviceAddr, to: &mut [u8]) -> ferry_device::Result<()> {
        let mut queue = self.inner.borrow_mut();
        let download = Op::Download { to: HostAddr::of(to.as_mut_ptr()), from, len: to.len() };
        // SAFETY: the running work keeps the range alive, and `to` outlives the wait.
        unsafe { queue.transfer(&[download]) }.and(queue.finish())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub began: Instant,
    pub ended: Instant,
    /// By the device's own clock, if it has one.
    pub measured: Option<Duration>,
    /// The teams that a kernel got.
    pub teams: u32,
}

impl Timing {
    pub fn on_host(&self) -> Duration {
        self.ended - self.began
    }

    pub fn on_device(&self) -> Duration {
        self.measured.map_or(self.on_host(), |measured| measured.min(self.on_host()))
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
