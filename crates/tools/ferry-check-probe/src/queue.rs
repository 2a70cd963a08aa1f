//! The queue of a checked device. It tells the agent of each copy and kernel.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferry_check_wire::{End, HostCall, Reply, Step};
use ferry_device::{DeviceAddr, Launch, Op, Place, Queue, Rect, Result};
use ferry_model::{Geometry, HostAddr};

use crate::link::Link;
use crate::{agent, construct};

/// The most steps in one call to the agent.
const BATCH: usize = 4096;

/// Does everything at once: copies in the agent, and kernels on the isolated device.
pub struct CheckedQueue {
    pub link: Arc<Link>,
    pub isolated: Box<dyn Queue>,
}

fn step(op: Op) -> Option<Step> {
    let (host, device) = (|at: HostAddr| End::Host(at.0), |at: DeviceAddr| End::Device(at.0 as usize));
    match op {
        Op::Upload { to, from, len } => Some(Step::Copy { to: device(to), from: host(from), len }),
        Op::Download { to, from, len } => Some(Step::Copy { to: host(to), from: device(from), len }),
        Op::Move { to, from, len } => Some(Step::Copy { to: device(to), from: device(from), len }),
        Op::Store { to, word } => Some(Step::Store { to: to.0 as usize, word }),
        Op::Fill { to, byte, len } => Some(Step::Fill { to: to.0 as usize, byte, len }),
        Op::Holds { .. } | Op::Undefined { .. } => None,
    }
}

fn op(step: Step) -> Option<Op> {
    let place = |end| match end {
        End::Host(at) => Place::Host(HostAddr(at)),
        End::Device(at) => Place::Device(DeviceAddr(at as u64)),
    };
    match step {
        Step::Copy { to, from, len } => Op::copy(place(to), place(from), len),
        Step::Store { to, word } => Some(Op::Store { to: DeviceAddr(to as u64), word }),
        Step::Fill { to, byte, len } => Some(Op::Fill { to: DeviceAddr(to as u64), byte, len }),
    }
}

impl CheckedQueue {
    /// # Safety
    /// As for [`Queue::transfer`].
    unsafe fn perform(&mut self, ops: impl Iterator<Item = Op>) -> Result<()> {
        let mut steps = ops.filter_map(step).peekable();
        while steps.peek().is_some() {
            let with_site = |step: Step| (step, construct::with(|it| it.site_of_copy(step.host_bytes()?)).flatten());
            let steps = steps.by_ref().take(BATCH).map(with_site).collect();
            if let Reply::Foreign(foreign) = agent::ask(HostCall::Transfer { device: self.link.index, steps })?
                && !foreign.is_empty()
            {
                // SAFETY: these are steps of the batch, whose ranges are valid.
                unsafe { self.isolated.transfer(&Vec::from_iter(foreign.into_iter().filter_map(op))) }?;
                self.isolated.finish()?;
            }
        }
        Ok(())
    }
}

impl Queue for CheckedQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        // SAFETY: the batch's ranges are valid.
        unsafe { self.perform(batch.iter().copied()) }
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        // SAFETY: each run lies in the rectangle, which is valid.
        unsafe { self.perform(rect.runs().filter_map(|(to, from)| Op::copy(to, from, rect.width))) }
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let (device, ticket) = (self.link.index, TICKETS.fetch_add(1, Relaxed));
        let known = construct::with(|it| Some(ferry_check_wire::Launch { at: it.at.clone(), ..it.launch.take()? }))
            .flatten()
            .unwrap_or_default();
        let told = ferry_check_wire::Launch { ticket, ..known };
        self.link.order(HostCall::Launching { device, launch: told })?;
        // SAFETY: the arguments are the kernel's, and the device has all memory that they name by now.
        unsafe { self.isolated.launch(launch) }.and(self.isolated.finish())?;
        agent::ask(HostCall::Finished { ticket }).map(drop)
    }

    fn expect_idle_wait(&mut self) {
        self.isolated.expect_idle_wait();
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        self.isolated.granted_teams(geometry)
    }
}
