//! From the probe to the agent in the same process.

use serde::{Deserialize, Serialize};

use crate::report::Region;
use crate::site::{Position, Site};
use crate::span::Span;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// This process is the program.
    Start {
        devices: usize,
    },
    /// The calling thread runs the runtime's own code until `Leave`.
    Enter,
    Leave,
    /// A region has run on the host, for want of a device.
    RanOnHost,
    /// The calling thread runs the target task with this number from now on, or none.
    Running(Option<u64>),
    Host(HostCall),
    Device(DeviceCall),
}

/// To the agent in the program.
#[derive(Debug, Serialize, Deserialize)]
pub enum HostCall {
    /// Answered by [`Reply::Address`]. Without a device, the memory is that of the host and of every device.
    Allocate {
        device: Option<usize>,
        len: usize,
        align: usize,
    },
    Release {
        device: Option<usize>,
        address: usize,
    },
    /// `omp_target_alloc` returns this part of an allocation.
    TargetAlloc {
        device: usize,
        block: Span,
    },
    /// The program calls `omp_target_free`.
    Freeing {
        device: usize,
        address: usize,
    },
    /// `omp_target_free` has refused the address. If it is one of `device`, the program has named the host.
    BadFree {
        device: usize,
        address: usize,
    },
    /// Nothing has been copied yet.
    Mapped {
        device: usize,
        host: Span,
        address: usize,
        lifetime: Lifetime,
        names: Names,
    },
    /// An item of a construct that the runtime has refused, perhaps because it runs into another's storage.
    Rejected {
        device: usize,
        host: Span,
        site: Site,
    },
    /// A construct uses a mapping that was there before it.
    Found {
        device: usize,
        host: usize,
        at: Option<Position>,
    },
    /// Every copy has finished, and the device's bytes are still there. `ending` is the item that has ended it.
    Unmapped {
        device: usize,
        host: usize,
        ending: Site,
    },
    /// Answered by [`Reply::Foreign`] or [`Reply::Refused`]. A step has a site if its mapping's own is not the one.
    Transfer {
        device: usize,
        steps: Vec<(Step, Option<Site>)>,
    },
    /// Answered by [`Reply::Orders`], as are the next two.
    Launching {
        device: usize,
        launch: Launch,
    },
    /// An image was loaded.
    Declare {
        device: usize,
        globals: Vec<Global>,
    },
    /// The image that holds the variables at these host addresses is about to go.
    Undeclare {
        device: usize,
        hosts: Vec<usize>,
    },
    /// The device has applied `Declare`.
    Declared {
        device: usize,
        hosts: Vec<usize>,
    },
    Finished {
        ticket: u64,
    },
    /// What the agent of a device has to tell. Answered by [`Reply::Ruling`].
    Alarm {
        device: usize,
        alarm: Vec<u8>,
    },
    /// `mapped` is the mapping that holds a part of the item, if there is one.
    UpdateNotMapped {
        item: Site,
        mapped: Option<Site>,
    },
    Aliased {
        first: Site,
        second: Site,
    },
    Region(Region),
    /// The calling thread has made the target task, and goes on. It may not rely on what that has done so far.
    Deferred(u64),
    /// The target task is complete, and its thread has gone on long ago.
    Abandoned(u64),
    /// The calling thread waits for its tasks.
    Waiting,
}

/// To the agent in a device's process.
#[derive(Debug, Serialize, Deserialize)]
pub enum DeviceCall {
    /// `ask` is the address of an [`Ask`].
    Serve {
        ask: usize,
    },
    /// What the program's agent has returned as [`Reply::Orders`].
    Apply(Vec<u8>),
    Load(LoadedImage),
    /// The image whose code starts at this address is about to go.
    Unload(usize),
    /// Pairs host functions with their device versions.
    Indirect(Vec<(usize, usize)>),
}

/// Takes an alarm to the program's agent. A signal handler may call it.
pub type Ask = extern "C" fn(alarm: *const u8, len: usize) -> Ruling;

/// What the program's agent makes of an alarm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u8)]
pub enum Ruling {
    Excused,
    Reported,
    /// The kernel cannot go on.
    Stop,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub enum Reply {
    #[default]
    Done,
    Address(usize),
    /// Empty if there are none.
    Orders(Vec<u8>),
    /// The steps that name memory which the device has allocated itself, and are still to be done.
    Foreign(Vec<Step>),
    Ruling(Ruling),
    OutOfMemory,
    Refused(String),
}

/// A device image, by its addresses in the device's process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LoadedImage {
    pub code: Span,
    /// A function is empty if only the unwind tables know it.
    pub functions: Vec<Span>,
    pub exports: Vec<(String, usize)>,
}

/// How the source names the bytes of a mapping.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Names {
    pub site: Site,
    /// The members that have clauses of their own.
    pub members: Vec<(Span, Site)>,
    /// The variable that holds it all, and the address that offsets in that count from.
    pub holder: Option<(String, usize)>,
    /// Whether no clause names all of it, so that what lies between the members is not mapped.
    pub is_hull: bool,
    /// From the first to the last byte that the program has listed. Flang asks for more around a struct's members.
    pub listed: Span,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// One `target` construct.
    Region,
    Data,
    Global,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Host(usize),
    Device(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Copy {
        to: End,
        from: End,
        len: usize,
    },
    /// Attaches a pointer.
    Store {
        to: usize,
        word: u64,
    },
    Fill {
        to: usize,
        byte: u8,
        len: usize,
    },
}

impl Step {
    pub fn host_bytes(self) -> Option<Span> {
        match self {
            Self::Copy { to: End::Host(host), len, .. } | Self::Copy { from: End::Host(host), len, .. } => {
                Some(Span::new(host, len))
            }
            _ => None,
        }
    }
}

/// A `declare target` variable.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Global {
    pub host: Span,
    pub address: usize,
    pub site: Site,
}

/// A kernel argument that was not translated.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pointer {
    pub name: String,
    /// Whether it is only a word of that variable, which is passed as a whole.
    pub is_member: bool,
    pub value: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    /// Tells this launch from others that run at the same time.
    pub ticket: u64,
    pub at: Option<Position>,
    pub pointers: Vec<Pointer>,
    /// The device addresses of the construct's mappings.
    pub mappings: Vec<usize>,
}
