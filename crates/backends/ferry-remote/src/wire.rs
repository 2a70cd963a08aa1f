//! The protocol. A request is one frame of [`Step`]s, and is answered by one [`Reply::Done`].
//!
//! ```text
//! client: [Upload, UploadBulk, Launch, DownloadBulk, Download]  bytes
//! server:                                                              [Bulk]  bytes  [Done]
//! ```
//!
//! Small data lies in the frames, and large data travels bare between them. The client sends all of its part before it
//! reads any of the server's, so no bulk upload follows a step that makes the server speak. After a step has failed,
//! the server skips the others but still takes their bytes, which keeps the two sides in step.

#![forbid(unsafe_code)]

use std::fmt::Display;

use ferry_device::{Cause, DeviceError, Failure, Result};
use ferry_model::{Convention, Fallback, Geometry};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// What the two sides compare, as plain text, before anything is decoded. A new encoding needs a new number.
static VERSION: &str = concat!("ferry ", env!("CARGO_PKG_VERSION"), ", protocol 2");

/// The most bytes of one copy that lie in a frame.
pub const INLINE: usize = 16 << 10;
/// Bulk data is sent and staged in pieces of this size, so no length overflows an MPI count.
pub const PIECE: usize = 4 << 20;
/// A client that has gathered this much, in either direction, sends it before it gathers more.
pub const FULL: usize = 16 << 20;
pub const MAX_FRAME: usize = 2 * FULL;

pub fn version() -> &'static str {
    // Kept whole in the file, where `strings` finds it.
    std::hint::black_box(VERSION)
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
#[rustfmt::skip]
pub enum Step<'a> {
    // The steps of one `Queue::transfer`, up to `EndBatch` or any step that is not one of these.
    Upload { to: u64, data: Bytes<'a> },
    Download { from: u64, len: usize },
    Store { to: u64, word: u64 },
    Move { to: u64, from: u64, len: usize },
    Fill { to: u64, byte: u8, len: usize },
    Holds { at: u64, word: u64 },
    Undefined { at: u64, len: usize },
    EndBatch,

    UploadBulk { to: u64, len: usize },
    DownloadBulk { from: u64, len: usize },
    /// On the host's side, rows lie back to back.
    UploadRows { to: Rows, width: usize, data: Bytes<'a> },
    DownloadRows { from: Rows, width: usize, count: usize },
    MoveRows { to: Rows, from: Rows, width: usize, count: usize },
    /// The two halves of a copy from server to server.
    SendTo { peer: Route, from: u64, len: usize },
    ReceiveFrom { peer: Route, to: u64, len: usize },
    Launch {
        kernel: u64,
        arguments: Bytes<'a>,
        #[serde(with = "ConventionFields")]
        convention: Convention,
        #[serde(with = "GeometryFields")]
        geometry: Geometry,
    },
    /// Asks for a [`Reply::Reached`].
    Mark,
    Note(Bytes<'a>),

    // Each of these is the last step of its request, and gives the `Answer`.
    Allocate { len: usize, align: usize },
    Release { address: u64, len: usize, align: usize },
    Trim,
    /// An image of `len` bytes follows as bulk data.
    Fit { len: usize },
    /// As for `Fit`. `libraries` holds the paths of those that the image needs, each ended by a zero byte.
    Load { len: usize, libraries: Bytes<'a>, number: u32, device_count: usize },
    Variable { module: u64, name: Bytes<'a> },
    Kernel { module: u64, name: Bytes<'a> },
    /// `indirect` holds pairs of words.
    Start { module: u64, indirect: Bytes<'a> },
    Stop { module: u64 },
    Unload { module: u64 },
    Share { module: u64, name: Bytes<'a>, first: u64 },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
pub enum Reply<'a> {
    /// The steps before a `Mark` are done.
    Reached,
    /// The bytes of the next `DownloadBulk` follow.
    Bulk,
    /// `output` is what kernels have printed, and `downloaded` the bytes of the other downloads, back to back.
    Done { output: Bytes<'a>, downloaded: Bytes<'a>, result: Result<Answer, RemoteError> },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    #[default]
    Nothing,
    Number(u64),
    Symbol {
        address: u64,
        size: Option<usize>,
    },
    Note(Vec<u8>),
}

impl Answer {
    pub fn number(self) -> Result<u64> {
        if let Self::Number(number) = self { Ok(number) } else { Err(malformed("the answer is not a number")) }
    }
}

/// What rank 0 asks of a rank that may have several devices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ControlMessage<'a> {
    /// The only one that is answered, with [`Offers`].
    List {
        kind: &'a str,
    },
    Open {
        device: u32,
        channel: u32,
    },
    Close,
}

pub type Offers = Result<Vec<Offer>, RemoteError>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub device: u32,
    pub name: String,
    pub uid: String,
    pub memory: usize,
    pub alignment: usize,
    pub pack_limit: usize,
    pub details: Vec<(String, String)>,
}

/// A [`DeviceError`] as it is sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RemoteError {
    OutOfMemory,
    Failed { what: String, help: Option<String>, is_absent: bool },
}

impl From<DeviceError> for RemoteError {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::OutOfMemory => Self::OutOfMemory,
            DeviceError::Failed(failure) => {
                Self::Failed { what: failure.what, help: failure.help, is_absent: failure.cause == Cause::Absent }
            }
        }
    }
}

impl RemoteError {
    pub fn naming(self, server: &str) -> DeviceError {
        match self {
            Self::OutOfMemory => DeviceError::OutOfMemory,
            Self::Failed { what, help, is_absent } => {
                let cause = if is_absent { Cause::Absent } else { Cause::Other };
                DeviceError::Failed(Box::new(Failure { what: format!("{server}: {what}"), help, cause }))
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    pub first: u64,
    pub pitch: usize,
}

/// How one server reaches a channel of another.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub rank: u32,
    pub channel: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Geometry")]
struct GeometryFields {
    teams: [u32; 3],
    threads: [u32; 3],
    trip_count: u64,
    dynamic_bytes: u32,
    #[serde(with = "FallbackFields")]
    fallback: Fallback,
    exact: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Fallback")]
enum FallbackFields {
    Abort,
    Null,
    DefaultMemory,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Convention")]
enum ConventionFields {
    Plain,
    EnvironmentFirst,
    EnvironmentLast,
    PointerArray,
}

/// Bytes that are encoded as one run, and decoded in place.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn of_words(words: &'a [u64]) -> Self {
        Self(object::bytes_of_slice(words))
    }

    pub fn words(self) -> Result<impl Iterator<Item = u64>> {
        match self.0.as_chunks() {
            (words, []) => Ok(words.iter().map(|&word| u64::from_le_bytes(word))),
            _ => Err(malformed("a list of words ends half-way through one")),
        }
    }
}

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Bytes<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self)
    }
}

#[inline]
pub fn append(frame: &mut Vec<u8>, message: &impl Serialize) {
    postcard::to_io(message, frame).expect("a vector takes any message");
}

/// Decodes the first message of `rest`, and moves past it.
#[inline]
pub fn next<'a, T: Deserialize<'a>>(rest: &mut &'a [u8]) -> Result<T> {
    let message;
    (message, *rest) = postcard::take_from_bytes(rest).map_err(malformed)?;
    Ok(message)
}

/// Decodes a frame that holds one message.
#[inline]
pub fn only<'a, T: Deserialize<'a>>(mut frame: &'a [u8]) -> Result<T> {
    let message = next(&mut frame)?;
    if frame.is_empty() { Ok(message) } else { Err(malformed("bytes follow its end")) }
}

#[cold]
pub fn malformed(why: impl Display) -> DeviceError {
    let help = "look for a write through a stray pointer, on the host or in a kernel";
    DeviceError::with_help(format!("a message between the program and a device is malformed: {why}"), help)
}
