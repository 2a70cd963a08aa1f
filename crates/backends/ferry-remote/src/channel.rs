//! What the protocol needs from a transport.

#![forbid(unsafe_code)]

use ferry_device::Result;

use crate::wire::{Route, malformed};

/// The most channels to one device, and so the most threads whose requests it works on at once.
pub const MAX_CHANNELS: usize = 128;

/// A reliable, ordered connection between one client thread and one server thread. Every call waits until it is done,
/// and fails if the other side has gone.
pub trait Channel: Send {
    /// A frame is never empty.
    fn send(&mut self, frame: &[u8]) -> Result<()>;

    /// Replaces the contents of `frame`.
    fn receive(&mut self, frame: &mut Vec<u8>) -> Result<()>;

    /// Both sides know the length. Either may cut the bytes into several calls at multiples of
    /// [`PIECE`](crate::wire::PIECE).
    fn send_bulk(&mut self, bytes: &[u8]) -> Result<()>;

    fn receive_bulk(&mut self, bytes: &mut [u8]) -> Result<()>;

    /// For a client: how other servers reach this one, if they can.
    fn route(&self) -> Option<Route> {
        None
    }

    /// For a server: a channel for bulk data to or from another.
    fn to_peer(&self, _peer: Route) -> Result<Box<dyn Channel>> {
        Err(malformed("this device has no peers"))
    }
}

/// A client's way to one device.
pub trait Link: Send + Sync {
    /// The server, as messages call it.
    fn name(&self) -> &str;

    /// Opens another channel. It is called by one thread at a time, and must not enter the dynamic loader.
    fn open(&self) -> Result<Box<dyn Channel>>;

    /// Whether a round trip takes well under a microsecond.
    fn is_quick(&self) -> bool {
        false
    }
}
