//! `omp_target_memcpy_rect`: a box of any rank becomes rectangles of three dimensions.

use ferry_abi::MAX_DIMENSIONS;
use ferry_device::{Place, Rect, Side};

use super::copy::{as_routine, copy_run, mover};
use crate::{Endpoint, Fault, Result, Routine};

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

/// The shape has between one and [`MAX_DIMENSIONS`] dimensions.
///
/// # Safety
/// Both arrays must be valid.
pub unsafe fn copy_shaped(to: Endpoint<'_>, from: Endpoint<'_>, shape: &Shape<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    as_routine(to, from, Routine::CopyShaped { to, from, shape }, || unsafe { copy_box(to, from, shape) })
}

unsafe fn copy_box(to: Endpoint<'_>, from: Endpoint<'_>, shape: &Shape<'_>) -> Result<()> {
    let (to_offset, to_strides) = shape.strides("destination", shape.to_offsets, shape.to_dimensions)?;
    let (from_offset, from_strides) = shape.strides("source", shape.from_offsets, shape.from_dimensions)?;
    if shape.element == 0 || shape.volume.contains(&0) {
        return Ok(());
    }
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
    // SAFETY: the caller's promise, and the box lies inside both arrays.
    unsafe {
        match mover(to, from) {
            Some(mover) => mover.with_queue(|queue| rects.try_for_each(|rect| queue.copy_rect(&rect))),
            None => rects.try_for_each(|rect| {
                rect.runs().try_for_each(|(there, here)| copy_run(to.moved_to(there), from.moved_to(here), rect.width))
            }),
        }
    }
}
