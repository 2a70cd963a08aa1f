//! What the parts of the checker say to each other.
//!
//! ```text
//! libomptarget's probe --Call--> agent in the program --Message--> the ferry command
//!                                  | orders   ^ alarms, both opaque to the probe
//!                                agent in a device
//! ```
//!
//! All parts come from one build, which the command carries, so nothing here is stored or versioned.

#![deny(unsafe_code)]

mod call;
mod mailbox;
mod report;
mod site;
mod span;

pub use call::{
    Ask, Call, DeviceCall, End, Global, HostCall, Launch, Lifetime, LoadedImage, Names, Pointer, Reply, Ruling, Step,
};
pub use mailbox::Mailbox;
pub use report::{Frame, Kind, Member, Message, Note, Region, Report};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use site::{Directive, Place, Position, Site};
pub use span::{PAGE, Span};

/// Holds the address of the command's [`Mailbox`]. Its presence turns the checker on.
pub const MAILBOX_VARIABLE: &str = "FERRY_INTERNAL_CHECK_MAILBOX";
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
