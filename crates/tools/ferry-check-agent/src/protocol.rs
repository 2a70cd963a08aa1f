//! What the program's agent and a device's say to each other, and the addresses that they agree on.

#![forbid(unsafe_code)]

use ferry_check_wire::Span;
use serde::{Deserialize, Serialize};

/// Above the mappings of a device's process and of a program with an unlimited stack, and below any executable.
pub const DEVICE_SPACE: Span = Span { begin: 0x4100_0000_0000, end: 0x5100_0000_0000 };
/// For memory that the host and all devices use at the same address.
pub const SHARED_SPACE: Span = Span { begin: 0x4010_0000_0000, end: DEVICE_SPACE.begin };

/// From the program's agent to a device's.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    Attach {
        arena: i32,
    },
    /// The pages of an image are there already, and keep their contents.
    Map {
        pages: Span,
        offset: usize,
        is_image: bool,
    },
    Unmap {
        pages: Span,
        is_image: bool,
    },
}

/// From a device's agent to the program's, which knows the mappings and writes the findings.
#[derive(Debug, Serialize, Deserialize)]
pub struct Alarm {
    pub process: u32,
    /// Innermost first.
    pub stack: Vec<usize>,
    pub span: Span,
    pub writes: bool,
    pub trouble: Trouble,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    /// No object holds this address.
    Stray(usize),
    /// `only_copied` if the bytes may be whole structs, with their padding.
    Undefined {
        byte: usize,
        only_copied: bool,
    },
    Stale(usize),
    /// A call to an address that has no code.
    Call,
    StackOverflow {
        stack_len: usize,
    },
    /// The code cannot be instrumented.
    Unchecked,
}
