//! Copies between host and GPU. Small ones are merged and pass through one pinned block; large ones get their own call.

mod merge;
mod pipeline;
mod rect;
mod staging;

use std::ops::Range;
use std::sync::Arc;

use ferry_device::{DeviceAddr, Op, Rect};
use merge::{Direction, Memory, Merged, Piece, Run};
use staging::Staging;

use crate::driver::Stream;
use crate::failure::{DriverResult, Failure, INVALID_VALUE};
use crate::gpu::Gpu;

/// The longest piece that is staged so as to share a call.
pub const STAGE_LIMIT: usize = 1 << 20;
/// Up to this length, staging costs less than asking whether the memory is pinned already.
const ALWAYS_STAGED: usize = 32 << 10;
/// For a strided copy that goes row by row.
const ROWS_PER_BATCH: usize = 4096;

impl Memory for Gpu {
    fn block_of(&self, address: DeviceAddr) -> Option<Range<DeviceAddr>> {
        Gpu::block_of(self, address)
    }

    fn needs_own_call(&self, piece: &Piece) -> bool {
        piece.len > STAGE_LIMIT || piece.len > ALWAYS_STAGED && self.pins.seems_pinned(piece.host)
    }
}

/// The copies of one stream. The context must be current for every method.
pub struct Copier {
    staging: Staging,
    merged: Merged,
}

impl Copier {
    pub fn new(gpu: Arc<Gpu>, stream: Stream) -> Self {
        Self { staging: Staging::new(gpu, stream), merged: Merged::default() }
    }

    /// # Safety
    /// As for [`Queue::transfer`](ferry_device::Queue::transfer).
    pub unsafe fn transfer(&mut self, batch: &[Op]) -> DriverResult<()> {
        let (driver, stream) = (self.staging.gpu.driver, self.staging.stream);
        let (mut uploads, mut downloads) = (false, false);
        // SAFETY: the batch's ranges are valid until the stream has been waited for.
        unsafe {
            for &op in batch {
                match op {
                    Op::Upload { .. } | Op::Store { .. } => uploads = true,
                    Op::Download { .. } => downloads = true,
                    Op::Move { to, from, len: len @ 1.. } => driver.cuMemcpyDtoDAsync_v2(to, from, len, stream)?,
                    Op::Fill { to, byte, len: len @ 1.. } => driver.cuMemsetD8Async(to, byte, len, stream)?,
                    Op::Move { .. } | Op::Fill { .. } | Op::Holds { .. } | Op::Undefined { .. } => {}
                }
            }
            if uploads {
                self.merged.uploads(batch, &*self.staging.gpu);
                self.issue(Direction::Up)?;
            }
            if downloads {
                self.merged.downloads(batch, &*self.staging.gpu);
                self.issue(Direction::Down)?;
            }
        }
        Ok(())
    }

    unsafe fn issue(&mut self, direction: Direction) -> DriverResult<()> {
        let Self { staging, merged } = self;
        // SAFETY: the promise of `transfer`'s caller covers every piece.
        merged.runs.iter().try_for_each(|run| unsafe {
            match *run {
                Run::Staged(ref run) => staging.copy(merged, run, direction),
                Run::Direct(piece) => match pipeline::copy(&staging.gpu, staging.stream, piece, direction) {
                    // The driver refuses host memory of which only a part is pinned.
                    Err(Failure { code: INVALID_VALUE, .. }) => {
                        staging.copy(merged, &(piece.device..piece.end()), direction)
                    }
                    outcome => outcome,
                },
            }
        })
    }

    /// # Safety
    /// As for [`Queue::copy_rect`](ferry_device::Queue::copy_rect).
    pub unsafe fn copy_rect(&mut self, rect: &Rect) -> DriverResult<()> {
        // SAFETY: the rectangle's rows are valid until the stream has been waited for.
        if unsafe { rect::copy(self.staging.gpu.driver, rect, self.staging.stream) }? {
            return Ok(());
        }
        let mut rows = rect.runs().filter_map(|(to, from)| Op::copy(to, from, rect.width)).peekable();
        while rows.peek().is_some() {
            // SAFETY: each step is one of those rows.
            unsafe { self.transfer(&Vec::from_iter(rows.by_ref().take(ROWS_PER_BATCH))) }?;
        }
        Ok(())
    }

    /// Frees the staging memory for the next construct. The downloads reach the program if the stream has `succeeded`.
    ///
    /// # Safety
    /// The stream must be idle, and the downloads' host ranges still valid.
    #[inline]
    pub unsafe fn complete(&mut self, succeeded: bool) {
        // SAFETY: the stream is idle, and the downloads' host ranges are still valid.
        if succeeded { unsafe { self.staging.deliver() } } else { self.staging.discard() }
    }

    /// # Safety
    /// The stream must be idle.
    pub unsafe fn release_memory(&mut self) {
        // SAFETY: the stream is idle, so nothing uses the staging memory.
        unsafe { self.staging.release() }
    }
}
