//! Sends findings and questions to the command.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use ferry_check_wire::{Kind, MAILBOX_VARIABLE, Mailbox, Message, Place, Report, decode, encode};
use serde::de::DeserializeOwned;

use crate::platform::unwind;

static MAILBOX: OnceLock<&Mailbox> = OnceLock::new();

pub fn connect() -> std::io::Result<()> {
    let mailbox = Mailbox::open(&std::env::var(MAILBOX_VARIABLE).unwrap_or_default())?;
    MAILBOX.get_or_init(|| mailbox);
    Ok(())
}

/// For a message whose answer is an `Option`. Once the command has gone there is nobody to tell.
pub fn ask<T: DeserializeOwned>(message: &Message) -> Option<T> {
    decode(&MAILBOX.get()?.send(&encode(&(std::process::id(), message)))?)?
}

pub fn tell(message: &Message) {
    ask::<()>(message);
}

pub fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Where the code is that has called or been interrupted by the agent.
pub fn here() -> Place {
    in_program(unwind::call_stack())
}

pub fn in_program(stack: Vec<usize>) -> Place {
    Place::Code { process: std::process::id(), stack, directive: None }
}

/// What makes a finding the same as an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub kind: Kind,
    pub subject: u64,
    pub code: usize,
}

#[derive(Default)]
pub struct Reporter {
    /// For each finding: its number, and the last occasion on which it was counted.
    known: BTreeMap<Identity, (usize, u64)>,
    gaps: Vec<&'static str>,
    round: u64,
}

impl Reporter {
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
        let subject = fingerprint(&Vec::from_iter(report.notes.iter().map(|note| &note.place)));
        let identity = Identity { kind: report.kind, subject, code: fingerprint(&report.variable) as usize };
        self.count(identity, self.known.get(&identity).map_or(0, |&(_, last)| last + 1), || report);
    }

    fn count(&mut self, identity: Identity, occasion: u64, report: impl FnOnce() -> Report) {
        let next = self.known.len();
        let (id, last) = self.known.entry(identity).or_insert((next, 0));
        *last = occasion;
        tell(&match *id {
            id if id == next => Message::Report { id, occasion, report: report() },
            id => Message::Again { id, occasion },
        });
    }

    pub fn has_reported(&self, kind: Kind) -> bool {
        self.known.keys().any(|identity| identity.kind == kind)
    }

    /// Says, once, that a part of the run goes unchecked.
    pub fn unchecked(&mut self, why: &'static str) {
        if !self.gaps.contains(&why) {
            self.gaps.push(why);
            tell(&Message::Unchecked(why.into()));
        }
    }
}
