//! A queue that shows each copy to the sanitizer before it runs.

use ferry_device::{Launch, Op, Place, Queue, Rect, Result};
use ferry_model::{Geometry, HostAddr};
use ferry_sys::sanitizer::Sanitizer;

use crate::races::copies;
use crate::{construct, overruns};

pub struct SanitizedQueue {
    pub cpu: Box<dyn Queue>,
    pub sanitizer: Sanitizer,
    pub caller: fn() -> HostAddr,
}

/// One side of a copy.
#[derive(Clone, Copy)]
pub struct Side {
    pub first: Place,
    pub len: usize,
    pub writes: bool,
}

impl Side {
    pub fn address(self) -> usize {
        match self.first {
            Place::Host(address) => address.0,
            Place::Device(address) => address.to_host().0,
        }
    }
}

fn sides(to: Place, from: Place, len: usize) -> [Option<Side>; 2] {
    [Some(Side { first: from, len, writes: false }), Some(Side { first: to, len, writes: true })]
}

impl SanitizedQueue {
    fn announce(&self, batch: impl Iterator<Item = [Option<Side>; 2]>) {
        match self.sanitizer {
            Sanitizer::Address => batch.flatten().flatten().for_each(overruns::check_bounds),
            Sanitizer::Thread => copies::called_from((self.caller)(), || batch.for_each(copies::record)),
        }
    }
}

impl Queue for SanitizedQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        self.announce(batch.iter().map(|&op| match op {
            Op::Upload { to, from, len } => sides(Place::Device(to), Place::Host(from), len),
            Op::Download { to, from, len } => sides(Place::Host(to), Place::Device(from), len),
            Op::Move { to, from, len } => sides(Place::Device(to), Place::Device(from), len),
            Op::Fill { to, len, .. } => [None, Some(Side { first: Place::Device(to), len, writes: true })],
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
        construct::outside(|| unsafe { self.cpu.launch(launch) })
    }

    fn finish(&mut self) -> Result<()> {
        self.cpu.finish()
    }

    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        self.cpu.granted_teams(geometry)
    }
}
