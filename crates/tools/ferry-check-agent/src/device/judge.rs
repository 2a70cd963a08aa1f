//! Decides whether what a check has found is a defect, and tells the program's agent.

use std::sync::atomic::Ordering::Relaxed;

use ferry_check_wire::{Ruling, Span, encode};

use super::shadow;
use super::state::Device;
use crate::marks::{self, INVALID, OUTSIDE, VECTOR};
use crate::platform::memory;
use crate::protocol::{Alarm, Trouble};
use crate::x86::decode::Access;
use crate::x86::usage::Usage;

/// How many excuses an instruction gets before it is first muted, and then between two pauses.
const FIRST_EXCUSES: u64 = 4096;
const LATER_EXCUSES: u64 = 16;

/// What has come of an access.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// The marks were out of date, and the same bytes will pass from now on.
    Settled,
    Excused,
    Reported,
}

impl Device {
    pub fn round(&self) -> u64 {
        self.arena.map_or(0, |arena| arena.round().load(Relaxed))
    }

    /// It does not return if the kernel cannot go on.
    pub fn raise(&self, span: Span, writes: bool, trouble: Trouble) -> Ruling {
        let alarm = encode(&Alarm { process: std::process::id(), stack: self.call_stack(), span, writes, trouble });
        (self.ask)(alarm.as_ptr(), alarm.len())
    }

    /// `usage` tells what is done with the bytes that are read.
    pub fn judge(&mut self, access: Access, usage: impl FnOnce(&mut Self) -> Usage) -> Outcome {
        let Access { span, reads, writes } = access;
        let Some(marks) = shadow::marks(span).filter(|_| reads || writes) else { return Outcome::Excused };
        let trouble = if marks::any(marks, |mark| mark & OUTSIDE != 0) {
            marks.iter().position(|mark| mark & OUTSIDE != 0).map(|offset| Trouble::Stray(span.begin + offset))
        } else if reads && marks::any(marks, |mark| mark & INVALID != 0) {
            span.pages().for_each(settle);
            if !marks::any(marks, |mark| mark & INVALID != 0) {
                return Outcome::Settled;
            }
            misuse(span, marks, usage(self))
        } else {
            None
        };
        match trouble.map(|trouble| self.raise(span, writes && !reads, trouble)) {
            None | Some(Ruling::Excused) => Outcome::Excused,
            Some(_) => Outcome::Reported,
        }
    }

    /// Until which round an instruction need not be judged. A defect counts once in a kernel. An instruction that
    /// keeps loading padding or lanes that it does not use gets pauses, which grow.
    pub fn pause(&mut self, code: usize, outcome: Outcome) -> u64 {
        let rounds = match outcome {
            Outcome::Settled => 0,
            Outcome::Reported => 1,
            Outcome::Excused => {
                let count = self.excuses.entry(code).or_default();
                *count += 1;
                let beyond = count.checked_sub(FIRST_EXCUSES).filter(|beyond| beyond % LATER_EXCUSES == 0);
                beyond.map_or(0, |beyond| 1 + beyond / LATER_EXCUSES / 16)
            }
        };
        self.round() + rounds
    }
}

fn settle(page: Span) {
    if let Some(marks) = shadow::marks(page).filter(|marks| marks::any(marks, |mark| mark & INVALID != 0)) {
        // SAFETY: only device memory that is mapped has such marks.
        marks::settle(unsafe { memory::bytes(page) }, marks);
    }
}

fn misuse(span: Span, marks: &[u8], usage: Usage) -> Option<Trouble> {
    let has = |test: fn(u8) -> bool| move |byte: usize| span.holds(byte) && test(marks[byte - span.begin]);
    let only_copied = usage == Usage::Copied && span.len() >= VECTOR;
    let undefined = usage.undefined_value(span, has(marks::is_undefined));
    let undefined = undefined.map(|byte| Trouble::Undefined { byte, only_copied });
    usage.stale_byte(span, has(marks::is_stale)).map(Trouble::Stale).or(undefined)
}
