//! `omp_target_memcpy` and `omp_target_memset`.

use ferry_abi::HostAddr;
use ferry_device::{DeviceAddr, Op, Place};

use crate::{Environment, Result, Routine};

/// The most that is held on the host when two devices cannot reach each other.
const BOUNCE_BYTES: usize = 4 << 20;

impl Environment {
    /// # Safety
    /// The range must be device memory that the program may write.
    pub unsafe fn fill(&self, to: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        self.routine(Routine::Fill { to, len }, || {
            // SAFETY: the caller's promise.
            self.with_queue(|queue| unsafe { queue.transfer(&[Op::Fill { to, byte, len }]) })
        })
    }
}

/// One end of an explicit copy.
#[derive(Clone, Copy)]
pub enum Endpoint<'a> {
    Host(HostAddr),
    Device(&'a Environment, DeviceAddr),
}

impl Endpoint<'_> {
    pub(super) fn place(self) -> Place {
        match self {
            Self::Host(address) => Place::Host(address),
            Self::Device(_, address) => Place::Device(address),
        }
    }

    pub(super) fn moved_to(self, place: Place) -> Self {
        match (self, place) {
            (Self::Device(environment, _), Place::Device(address)) => Self::Device(environment, address),
            (_, Place::Host(address)) => Self::Host(address),
            (Self::Host(_), Place::Device(_)) => unreachable!("an endpoint stays on its side"),
        }
    }
}

/// The device that can make a copy on its own, if there is one.
pub(super) fn mover<'a>(to: Endpoint<'a>, from: Endpoint<'a>) -> Option<&'a Environment> {
    match (to, from) {
        (Endpoint::Device(to, _), Endpoint::Device(from, _)) => {
            from.await_splits();
            to.device.connect(from.device()).then_some(to)
        }
        (Endpoint::Device(only, _), _) | (_, Endpoint::Device(only, _)) => Some(only),
        _ => None,
    }
}

/// Runs a copy between its events, unless it stays on the host.
#[inline(always)]
pub(super) fn as_routine(
    to: Endpoint<'_>,
    from: Endpoint<'_>,
    routine: Routine<'_>,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    match (to, from) {
        (Endpoint::Device(environment, _), _) | (_, Endpoint::Device(environment, _)) => {
            environment.routine(routine, body)
        }
        _ => body(),
    }
}

/// # Safety
/// Both ranges must be valid.
pub unsafe fn copy(to: Endpoint<'_>, from: Endpoint<'_>, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    as_routine(to, from, Routine::Copy { to, from, len }, || unsafe { copy_run(to, from, len) })
}

pub(super) unsafe fn copy_run(to: Endpoint<'_>, from: Endpoint<'_>, len: usize) -> Result<()> {
    if let (Endpoint::Host(to), Endpoint::Host(from)) = (to, from) {
        // SAFETY: the caller's promise.
        unsafe { to.as_ptr::<u8>().copy_from(from.as_ptr(), len) };
        return Ok(());
    }
    if let Some(mover) = mover(to, from) {
        // SAFETY: the caller's promise.
        return mover.with_queue(|queue| unsafe { queue.transfer(Op::copy(to.place(), from.place(), len).as_slice()) });
    }
    if let (Endpoint::Device(target, to), Endpoint::Device(source, from)) = (to, from) {
        target.await_splits();
        // SAFETY: the caller's promise.
        if unsafe { target.device.fetch(to, source.device(), from, len) }.map_err(|error| target.fail(error))? {
            return Ok(());
        }
    }
    let mut bounce = vec![0_u8; len.min(BOUNCE_BYTES)];
    let host = Endpoint::Host(HostAddr::of(bounce.as_mut_ptr()));
    for done in (0..len).step_by(BOUNCE_BYTES) {
        let part = BOUNCE_BYTES.min(len - done);
        // SAFETY: the caller's promise, and the buffer holds a part.
        unsafe {
            copy_run(host, from.moved_to(from.place() + done), part)?;
            copy_run(to.moved_to(to.place() + done), host, part)?;
        }
    }
    Ok(())
}
