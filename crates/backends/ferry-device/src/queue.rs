//! The work that a device is given: copies and launches.

use std::ffi::CStr;
use std::time::Duration;

use ferry_model::{Convention, Geometry, HostAddr};

use crate::{DeviceAddr, Place, Rect, Result};

/// One step of a transfer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Upload {
        to: DeviceAddr,
        from: HostAddr,
        len: usize,
    },
    Download {
        to: HostAddr,
        from: DeviceAddr,
        len: usize,
    },
    /// Writes a pointer. It may be misaligned.
    Store {
        to: DeviceAddr,
        word: u64,
    },
    /// `from` is on this device, or on one that [`Device::connect`](crate::Device::connect) accepted.
    Move {
        to: DeviceAddr,
        from: DeviceAddr,
        len: usize,
    },
    Fill {
        to: DeviceAddr,
        byte: u8,
        len: usize,
    },
    /// A hint: the pointer at `at` already is `word`, so a write may run across it with that value.
    Holds {
        at: DeviceAddr,
        word: u64,
    },
    /// A hint: these bytes are new, so a write may run across those that the batch leaves alone.
    Undefined {
        at: DeviceAddr,
        len: usize,
    },
}

impl Op {
    /// The step that copies `len` bytes; `None` if no device is involved.
    pub fn copy(to: Place, from: Place, len: usize) -> Option<Self> {
        match (to, from) {
            (Place::Device(to), Place::Host(from)) => Some(Self::Upload { to, from, len }),
            (Place::Host(to), Place::Device(from)) => Some(Self::Download { to, from, len }),
            (Place::Device(to), Place::Device(from)) => Some(Self::Move { to, from, len }),
            (Place::Host(_), Place::Host(_)) => None,
        }
    }
}

/// A kernel of a module, in terms that only its back end knows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Kernel(pub u64);

pub struct Launch<'a> {
    pub kernel: Kernel,
    /// With a word for the launch environment, if the convention has one. The back end sets it.
    pub arguments: &'a mut [u64],
    pub convention: Convention,
    pub geometry: &'a Geometry,
    /// Whether the construct is deferred, so that the program goes on meanwhile.
    pub nowait: bool,
}

impl Launch<'_> {
    /// For a kernel that takes no arguments, such as an image's constructor.
    pub fn on_one_thread(kernel: Kernel) -> Self {
        const ONE: Geometry = Geometry::new(1, 1, 0);
        Self { kernel, arguments: &mut [], convention: Convention::Plain, geometry: &ONE, nowait: false }
    }
}

/// A point in one queue's work.
#[derive(Debug, Clone, Copy, Default)]
pub struct Event(pub u64);

/// The vendor's own handles behind a queue, for `interop`.
#[derive(Debug, Clone, Copy)]
pub struct Foreign {
    /// An `omp_interop_fr_t`.
    pub runtime_id: isize,
    pub runtime_name: &'static CStr,
    pub vendor_id: isize,
    pub vendor_name: &'static CStr,
    pub device: usize,
    pub context: usize,
    pub stream: usize,
}

/// Work that a device does in order. One thread uses a queue at a time.
///
/// # Safety of the unsafe methods
/// Every host and device range that is passed must be valid until the next [`finish`](Queue::finish) returns, and
/// downloaded bytes are on the host only then. The steps of one batch may run in any order, except that a `Store`
/// wins over an `Upload` that comes before it.
#[allow(clippy::missing_safety_doc)]
pub trait Queue: Send {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()>;

    /// At least one side of `rect` is on a device.
    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()>;

    /// The arguments must be what the kernel expects.
    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()>;

    /// Marks the work that has been queued so far. A queue keeps only its latest mark.
    fn record(&mut self) -> Result<Event> {
        Ok(Event::default())
    }

    /// Waits for the uploads, stores and launches before `event`.
    fn wait(&mut self, _event: Event) -> Result<()> {
        Ok(())
    }

    /// A hint: the program has other work for the cores, so the next `finish` should sleep instead of spinning.
    fn expect_idle_wait(&mut self) {}

    /// Waits for all work. After an error too, nothing is left running.
    fn finish(&mut self) -> Result<()>;

    /// Notes the device's time at this point of the queue, if the device has a clock of its own.
    fn start_timer(&mut self) -> Result<()> {
        Ok(())
    }

    /// As [`finish`](Queue::finish), and returns how long the device has worked since the timer started.
    fn finish_timed(&mut self) -> Result<Option<Duration>> {
        self.finish().map(|()| None)
    }

    /// The number of teams that the latest launch got, which asked for `geometry`.
    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        geometry.teams[0].max(1)
    }

    /// Hands the queue to the program's own use of the vendor's interface. From then on `finish` waits for that too.
    fn foreign(&mut self) -> Option<Foreign> {
        None
    }
}
