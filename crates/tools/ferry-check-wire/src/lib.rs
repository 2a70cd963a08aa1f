//! What the parts of the checker say to each other.
//!
//! ```text
//! libomptarget's probe --Call--> agent in the program --Message--> the ferry command
//!                                  | orders, opaque to the probe       ^
//!                                agent in a device ------Message-------+
//! ```
//!
//! All parts come from one build, which the command carries, so nothing here is stored or versioned.

#![deny(unsafe_code)]

mod call;
mod report;
mod segment;
mod span;

pub use call::{Call, End, Global, Launch, Lifetime, Pointer, Reply, Step};
pub use report::{Extent, ExtentQuery, Frame, Kind, Message, Note, Place, Position, Report, Site};
pub use segment::Segment;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use span::{PAGE, Span};

/// Holds the path of the command's socket. Its presence turns the checker on.
pub const SOCKET_VARIABLE: &str = "FERRY_INTERNAL_CHECK_SOCKET";
/// Holds the path of the agent.
pub const AGENT_VARIABLE: &str = "FERRY_INTERNAL_CHECK_AGENT";
pub const AGENT_FILE: &str = "libferry_check_agent.so";
/// The exit status after an error was found.
pub const FOUND_ERRORS: u8 = 23;

/// Takes an encoded [`Reply`], with the context that was passed to the [`Entry`].
pub type Sink = unsafe extern "C" fn(context: *mut (), reply: *const u8, len: usize);
/// The agent's `ferry_check_call`. It takes an encoded [`Call`].
pub type Entry = unsafe extern "C" fn(call: *const u8, len: usize, sink: Sink, context: *mut ());

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("messages hold plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
