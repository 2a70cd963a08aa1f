//! Sends findings to the command. Each message has a connection of its own, so there is no descriptor for the
//! program to close or inherit.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ferry_check_wire::{Extent, ExtentQuery, Kind, Message, Place, Position, Report, SOCKET_VARIABLE, decode, encode};

use crate::platform::unwind;

/// Where the interrupted code is.
pub fn here() -> Place {
    in_kernel(None)
}

pub fn in_kernel(directive: Option<Position>) -> Place {
    Place::Code { process: std::process::id(), stack: unwind::call_stack(), directive }
}

/// What makes a finding the same as an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub kind: Kind,
    pub subject: u64,
    pub code: usize,
}

pub struct Reporter {
    socket: PathBuf,
    /// For each finding: its number, and the last occasion on which it was counted.
    known: BTreeMap<Identity, (usize, u64)>,
    limits: Vec<&'static str>,
    round: u64,
}

impl Reporter {
    pub fn new() -> Self {
        let socket = std::env::var_os(SOCKET_VARIABLE).unwrap_or_default().into();
        Self { socket, known: BTreeMap::new(), limits: Vec::new(), round: 0 }
    }

    pub fn next_round(&mut self) {
        self.round += 1;
    }

    /// For a faulty access. It counts once in a round, however many elements its loop runs over.
    pub fn access(&mut self, identity: Identity, report: impl FnOnce() -> Report) {
        if self.known.get(&identity).is_none_or(|&(_, round)| round != self.round) {
            self.count(identity, self.round, report);
        }
    }

    /// For a faulty directive or call. It counts each time.
    pub fn action(&mut self, report: Report) {
        let subject = crate::blocks::fingerprint(&Vec::from_iter(report.notes.iter().map(|note| &note.place)));
        let code = crate::blocks::fingerprint(&report.variable) as usize;
        let identity = Identity { kind: report.kind, subject, code };
        self.count(identity, self.known.get(&identity).map_or(0, |&(_, last)| last + 1), || report);
    }

    fn count(&mut self, identity: Identity, occasion: u64, report: impl FnOnce() -> Report) {
        let next = self.known.len();
        let (id, last) = self.known.entry(identity).or_insert((next, 0));
        *last = occasion;
        let message = match *id {
            id if id == next => Message::Report { id, occasion, report: report() },
            id => Message::Again { id, occasion },
        };
        _ = self.send(&message);
    }

    pub fn checking(&self) {
        _ = self.send(&Message::Checking);
    }

    /// Says, once, that something goes unchecked.
    pub fn limit(&mut self, text: &'static str) {
        if !self.limits.contains(&text) {
            self.limits.push(text);
            _ = self.send(&Message::Limit(text.into()));
        }
    }

    pub fn extent(&self, query: ExtentQuery) -> Extent {
        decode(&self.send(&Message::Extent(query)).ok()?)?
    }

    /// It fails only when the command has gone, and then there is nobody to tell.
    fn send(&self, message: &Message) -> io::Result<Vec<u8>> {
        let (mut stream, mut answer) = (UnixStream::connect(&self.socket)?, Vec::new());
        let bytes = encode(&(std::process::id(), message));
        // SAFETY: the bytes are valid. A blocking send takes all of them, since no signal can arrive here.
        unsafe { libc::send(stream.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), libc::MSG_NOSIGNAL) };
        stream.shutdown(Shutdown::Write)?;
        if !matches!(message, Message::Again { .. }) {
            stream.read_to_end(&mut answer)?;
        }
        Ok(answer)
    }
}
