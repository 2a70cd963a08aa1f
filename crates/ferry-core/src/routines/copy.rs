//! `omp_target_memcpy`, `omp_target_memcpy_rect` and `omp_target_memset`.

use ferry_device::{DeviceAddr, Op, Place, Rect, Side};
use ferry_model::{HostAddr, MAX_DIMENSIONS};

use crate::environment::Environment;
use crate::error::{Fault, Result};
use crate::event::{Address, Routine};

/// The most that is held on the host when two devices cannot reach each other.
const BOUNCE_BYTES: usize = 4 << 20;

/// One end of an explicit copy.
#[derive(Clone, Copy)]
pub enum Endpoint<'a> {
    Host(HostAddr),
    Device(&'a Environment, DeviceAddr),
}

impl Endpoint<'_> {
    fn place(self) -> Place {
        match self {
            Self::Host(address) => Place::Host(address),
            Self::Device(_, address) => Place::Device(address),
        }
    }

    fn address(self) -> Address {
        match self {
            Self::Host(address) => Address::Host(address),
            Self::Device(environment, address) => Address::Device(environment.number, address),
        }
    }

    fn moved_to(self, place: Place) -> Self {
        match (self, place) {
            (Self::Device(environment, _), Place::Device(address)) => Self::Device(environment, address),
            (_, Place::Host(address)) => Self::Host(address),
            (Self::Host(_), Place::Device(_)) => unreachable!("an endpoint stays on its side"),
        }
    }
}

/// The device that can make a copy on its own, if there is one.
fn mover<'a>(to: Endpoint<'a>, from: Endpoint<'a>) -> Option<&'a Environment> {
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
fn as_routine(to: Endpoint<'_>, from: Endpoint<'_>, routine: Routine, body: impl FnOnce() -> Result<()>) -> Result<()> {
    match (to, from) {
        (Endpoint::Device(environment, _), _) | (_, Endpoint::Device(environment, _)) => {
            environment.routine(routine, body)
        }
        _ => body(),
    }
}

/// # Safety
/// The range must be memory that the program may write.
pub unsafe fn fill(to: Endpoint<'_>, byte: u8, len: usize) -> Result<()> {
    // SAFETY: the range is writable, on the side that its endpoint names.
    unsafe {
        match to {
            Endpoint::Host(to) => to.as_ptr::<u8>().write_bytes(byte, len),
            Endpoint::Device(environment, to) => environment.routine(Routine::Fill { to, len }, || {
                environment.with_queue(|queue| queue.transfer(&[Op::Fill { to, byte, len }]))
            })?,
        }
    }
    Ok(())
}

/// # Safety
/// Both ranges must be valid.
pub unsafe fn copy(to: Endpoint<'_>, from: Endpoint<'_>, len: usize) -> Result<()> {
    let routine = Routine::Copy { to: to.address(), from: from.address(), len };
    // SAFETY: both ranges are valid.
    as_routine(to, from, routine, || unsafe { copy_run(to, from, len) })
}

/// # Safety
/// Both ranges must be valid.
unsafe fn copy_run(to: Endpoint<'_>, from: Endpoint<'_>, len: usize) -> Result<()> {
    // SAFETY: each copy stays inside the two ranges and the bounce buffer, and is waited for.
    unsafe {
        match (to, from) {
            (Endpoint::Host(to), Endpoint::Host(from)) => to.as_ptr::<u8>().copy_from(from.as_ptr(), len),
            _ if let Some(mover) = mover(to, from) => {
                mover.with_queue(|queue| queue.transfer(Op::copy(to.place(), from.place(), len).as_slice()))?;
            }
            _ => {
                if let (Endpoint::Device(target, to), Endpoint::Device(source, from)) = (to, from) {
                    target.await_splits();
                    if target.device.fetch(to, source.device(), from, len).map_err(|error| target.fail(error))? {
                        return Ok(());
                    }
                }
                let mut bounce = vec![0_u8; len.min(BOUNCE_BYTES)];
                let host = Endpoint::Host(HostAddr::of(bounce.as_mut_ptr()));
                for done in (0..len).step_by(BOUNCE_BYTES) {
                    let part = BOUNCE_BYTES.min(len - done);
                    copy_run(host, from.moved_to(from.place() + done), part)?;
                    copy_run(to.moved_to(to.place() + done), host, part)?;
                }
            }
        }
    }
    Ok(())
}

/// A box of elements in two arrays. All slices have one entry a dimension, outermost first.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub element: usize,
    pub volume: &'a [usize],
    pub to_offsets: &'a [usize],
    pub from_offsets: &'a [usize],
    pub to_dimensions: &'a [usize],
    pub from_dimensions: &'a [usize],
}

impl Shape<'_> {
    /// # Errors
    /// If the box does not lie inside both arrays.
    pub fn check(&self) -> Result<()> {
        self.strides("destination", self.to_offsets, self.to_dimensions)?;
        self.strides("source", self.from_offsets, self.from_dimensions).map(drop)
    }

    pub fn bytes(&self) -> usize {
        self.volume.iter().fold(self.element, |bytes, &count| bytes.saturating_mul(count))
    }

    /// The byte offset of the box in one of the arrays, and the stride of each dimension, innermost first.
    fn strides(&self, side: &str, offsets: &[usize], dimensions: &[usize]) -> Result<(usize, [usize; MAX_DIMENSIONS])> {
        let (mut offset, mut stride, mut strides) = (0, self.element, [0; MAX_DIMENSIONS]);
        for (index, slot) in (0..self.volume.len()).rev().zip(&mut strides) {
            let (start, count, extent) = (offsets[index], self.volume[index], dimensions[index]);
            let next = stride.checked_mul(extent).filter(|_| start <= extent && count <= extent - start);
            let Some(next) = next else {
                let what = format!(
                    "the rectangle lies outside the {side}: dimension {index} has {extent} elements, \
                     and the copy takes {count} from offset {start}"
                );
                return Err(Fault::Argument { what, help: "offsets, volumes and dimensions all count elements" }.into());
            };
            (offset, *slot, stride) = (offset + start * stride, stride, next);
        }
        Ok((offset, strides))
    }
}

/// A box of any rank is copied as rectangles of three dimensions. The shape has between one and
/// [`MAX_DIMENSIONS`] dimensions.
///
/// # Safety
/// Both arrays must be valid.
pub unsafe fn copy_shaped(to: Endpoint<'_>, from: Endpoint<'_>, shape: &Shape<'_>) -> Result<()> {
    let (to_offset, to_strides) = shape.strides("destination", shape.to_offsets, shape.to_dimensions)?;
    let (from_offset, from_strides) = shape.strides("source", shape.from_offsets, shape.from_dimensions)?;
    let count = |inner: usize| shape.volume.iter().rev().nth(inner).copied().unwrap_or(1);
    let outer = 3..shape.volume.len();
    let mut rects = (0..outer.clone().map(count).product()).map(|number: usize| {
        let side = |first: Place, strides: &[usize]| {
            let (first, _) = outer.clone().fold((first, number), |(first, number), inner| {
                (first + number % count(inner) * strides[inner], number / count(inner))
            });
            Side { first, row_pitch: strides[1], plane_pitch: strides[2] }
        };
        let (to, from) = (side(to.place() + to_offset, &to_strides), side(from.place() + from_offset, &from_strides));
        Rect { to, from, width: count(0) * shape.element, rows: count(1), planes: count(2) }
    });
    let routine = Routine::CopyShaped { to: to.address(), from: from.address(), len: shape.bytes() };
    // SAFETY: both arrays are valid, and `strides` has found the box to lie inside them.
    as_routine(to, from, routine, || unsafe {
        match mover(to, from) {
            _ if shape.bytes() == 0 => Ok(()),
            Some(mover) => mover.with_queue(|queue| rects.try_for_each(|rect| queue.copy_rect(&rect))),
            None => rects.try_for_each(|rect| {
                rect.runs().try_for_each(|(there, here)| copy_run(to.moved_to(there), from.moved_to(here), rect.width))
            }),
        }
    })
}
