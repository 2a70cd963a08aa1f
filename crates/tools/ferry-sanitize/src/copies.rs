//! Tells a sanitizer what each copy reads and writes.
//!
//! OpenMP makes the copy at a mapping's start or end one atomic step with the change of its count. Such a copy races with
//! what the host does meanwhile, but not with another of its kind on that device, nor with a kernel that has held a count.

use std::cell::Cell;

use ferry_device::{Launch, Op, Place, Queue, Rect, Result};
use ferry_model::{Geometry, HostAddr};
use ferry_sys::sanitizer;
use ferry_sys::sanitizer::Sanitizer;

use crate::{mappings, storage};

const WORD: usize = size_of::<u64>();

thread_local! {
    /// The first byte of the side of a copy that AddressSanitizer is reporting.
    pub static FAULTY_SIDE: Cell<Option<Place>> = const { Cell::new(None) };
}

pub struct SanitizedQueue {
    pub cpu: Box<dyn Queue>,
    pub device: usize,
    pub sanitizer: Sanitizer,
    pub caller: fn() -> HostAddr,
}

/// One side of a copy.
#[derive(Clone, Copy)]
struct Access {
    first: Place,
    len: usize,
    writes: bool,
}

impl Access {
    fn address(self) -> usize {
        match self.first {
            Place::Host(address) => address.0,
            Place::Device(address) => address.to_host().0,
        }
    }

    fn record(self) {
        // SAFETY: the range is one that is about to be copied.
        unsafe {
            match self.writes {
                true => sanitizer!(__tsan_write_range(self.address(), self.len)),
                false => sanitizer!(__tsan_read_range(self.address(), self.len)),
            }
        }
    }

    /// Relaxed atomic accesses race with plain ones only, and order nothing. There is none for a range.
    fn record_atomically(self) {
        const RELAXED: i32 = 0;
        let (begin, end) = (self.address(), self.address() + self.len);
        let first_word = begin.next_multiple_of(WORD).min(end);
        let words = (first_word..first_word + (end - first_word) / WORD * WORD).step_by(WORD);
        let bytes = (begin..first_word).chain(first_word + words.len() * WORD..end);
        // The sanitizer remembers only the latest accesses, and programs mostly look at an array's two ends.
        // SAFETY: the range is about to be copied, so what is stored in it makes no difference.
        unsafe {
            for word in words.clone().rev().chain(words.rev().take(1)).map(|word| HostAddr(word).as_ptr::<u64>()) {
                match self.writes {
                    true => sanitizer!(__tsan_atomic64_store(word, word.read_volatile(), RELAXED)),
                    false => _ = sanitizer!(__tsan_atomic64_load(word, RELAXED)),
                }
            }
            for byte in bytes.map(|byte| HostAddr(byte).as_ptr::<u8>()) {
                match self.writes {
                    true => sanitizer!(__tsan_atomic8_store(byte, byte.read_volatile(), RELAXED)),
                    false => _ = sanitizer!(__tsan_atomic8_load(byte, RELAXED)),
                }
            }
        }
    }

    fn check_bounds(self) {
        let poisoned = sanitizer!(__asan_region_is_poisoned(self.address(), self.len));
        if poisoned != 0 {
            let rest = self.address() + self.len - poisoned;
            FAULTY_SIDE.set(Some(self.first));
            if self.writes {
                sanitizer!(__asan_storeN(poisoned, rest))
            } else {
                sanitizer!(__asan_loadN(poisoned, rest))
            }
            FAULTY_SIDE.set(None);
        }
    }
}

fn sides(to: Place, from: Place, len: usize) -> [Option<Access>; 2] {
    [Some(Access { first: from, len, writes: false }), Some(Access { first: to, len, writes: true })]
}

impl SanitizedQueue {
    fn announce(&self, copies: impl Iterator<Item = [Option<Access>; 2]>) {
        if self.sanitizer == Sanitizer::Address {
            return copies.flatten().flatten().for_each(Access::check_bounds);
        }
        // The sanitizer's own call stack ends at the function around the directive.
        sanitizer!(__tsan_func_entry((self.caller)().0));
        copies.for_each(|sides| self.record(sides));
        sanitizer!(__tsan_func_exit());
    }

    fn record(&self, sides: [Option<Access>; 2]) {
        let host =
            sides.iter().flatten().find_map(|side| if let Place::Host(it) = side.first { Some(it) } else { None });
        let Some(host) = host.filter(|&host| mappings::is_copied_atomically(host)) else {
            return sides.into_iter().flatten().for_each(Access::record);
        };
        // A later mapping of these bytes has nothing to do with this copy, so it must get other storage.
        let is_last_use = |address| mappings::ends_alone(address) && storage::retire(self.device, host);
        for side in sides.into_iter().flatten() {
            match side.first {
                Place::Host(_) => side.record_atomically(),
                Place::Device(address) if !side.writes && is_last_use(address) => side.record(),
                Place::Device(_) => {}
            }
        }
    }
}

impl Queue for SanitizedQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        self.announce(batch.iter().map(|&op| match op {
            Op::Upload { to, from, len } => sides(Place::Device(to), Place::Host(from), len),
            Op::Download { to, from, len } => sides(Place::Host(to), Place::Device(from), len),
            Op::Move { to, from, len } => sides(Place::Device(to), Place::Device(from), len),
            Op::Fill { to, len, .. } => [None, Some(Access { first: Place::Device(to), len, writes: true })],
            // Attaching a pointer is part of the atomic step too.
            Op::Store { .. } | Op::Holds { .. } | Op::Undefined { .. } => [None; 2],
        }));
        // SAFETY: the same batch.
        unsafe { self.cpu.transfer(batch) }
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        self.announce(rect.runs().map(|(to, from)| sides(to, from, rect.width)));
        // SAFETY: the same ranges.
        unsafe { self.cpu.copy_rect(rect) }
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the same kernel and arguments.
        mappings::outside_construct(|| unsafe { self.cpu.launch(launch) })
    }

    fn finish(&mut self) -> Result<()> {
        self.cpu.finish()
    }

    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        self.cpu.granted_teams(geometry)
    }
}
