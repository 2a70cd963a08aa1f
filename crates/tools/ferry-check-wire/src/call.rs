//! From the probe to the agent in the same process.

use serde::{Deserialize, Serialize};

use crate::{Position, Site, Span};

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// This process is the program.
    Start {
        devices: usize,
    },
    /// This process is a device. `stop` is an `extern "C" fn()` that ends the program after a fatal finding.
    Serve {
        stop: usize,
    },
    /// For a device: what the program's agent has returned as [`Reply::Orders`].
    Apply(Vec<u8>),
    /// The calling thread runs the runtime's own code until `Leave`.
    Enter,
    Leave,
    /// Answered by [`Reply::Address`].
    Allocate {
        device: usize,
        len: usize,
        align: usize,
    },
    Release {
        device: usize,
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
        site: Site,
    },
    /// An item of a construct that the runtime has refused, perhaps because it runs into another's storage.
    Rejected {
        host: Span,
        site: Site,
    },
    /// A construct uses a mapping that was there before it.
    Found {
        device: usize,
        host: usize,
        at: Option<Position>,
    },
    /// Every copy has finished, and the device's bytes are still there.
    Unmapped {
        device: usize,
        host: usize,
        at: Option<Position>,
    },
    /// Answered by [`Reply::Foreign`] or [`Reply::Refused`].
    Transfer {
        device: usize,
        steps: Vec<Step>,
    },
    /// Answered by [`Reply::Orders`], as are the next three.
    Launching {
        device: usize,
        launch: Launch,
    },
    Finishing {
        device: usize,
        ticket: u64,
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
    /// The device has applied `Finishing`.
    Finished,
    /// The device has applied `Declare`.
    Declared {
        device: usize,
        hosts: Vec<usize>,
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
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub enum Reply {
    #[default]
    Done,
    Address(usize),
    Orders(Vec<u8>),
    /// The steps that name memory which the device has allocated itself, and are still to be done.
    Foreign(Vec<Step>),
    OutOfMemory,
    Refused(String),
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
    pub kernel: u64,
    pub at: Option<Position>,
    pub pointers: Vec<Pointer>,
    /// The device addresses of the construct's mappings.
    pub mappings: Vec<usize>,
}
