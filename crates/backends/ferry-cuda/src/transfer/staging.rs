//! The pinned memory through which a stream's small copies pass.
//!
//! It is handed out from its start, and is all free again when the stream is idle. The `unsafe` methods need every host
//! range that has been passed since then to be still valid.

use std::ops::Range;
use std::sync::Arc;

use ferry_device::DeviceAddr;
use ferry_model::HostAddr;

use super::merge::{Direction, Merged, Piece};
use super::pipeline::{copy_on_host, copy_on_stream};
use crate::driver::Stream;
use crate::failure::DriverResult;
use crate::gpu::Gpu;

const MIN_LEN: usize = 64 << 10;
const MAX_LEN: usize = 8 << 20;
const CACHE_LINE: usize = 64;

pub struct Staging {
    pub gpu: Arc<Gpu>,
    pub stream: Stream,
    block: HostAddr,
    len: usize,
    used: usize,
    downloads: Vec<PendingDownload>,
}

/// Bytes that will be in the block when the stream is idle.
struct PendingDownload {
    to: HostAddr,
    staged: HostAddr,
    len: usize,
}

impl Staging {
    pub fn new(gpu: Arc<Gpu>, stream: Stream) -> Self {
        Self { gpu, stream, block: HostAddr::NULL, len: 0, used: 0, downloads: Vec::new() }
    }

    /// Copies one of `merged`'s runs, in one call unless it is longer than the block can grow.
    pub unsafe fn copy(&mut self, merged: &Merged, run: &Range<DeviceAddr>, direction: Direction) -> DriverResult<()> {
        for start in (run.start.0..run.end.0).step_by(MAX_LEN).map(DeviceAddr) {
            let part = start..run.end.min(start + MAX_LEN);
            let len = part.end.since(start);
            // SAFETY: the pieces are valid on the host, and each lies in `part`, for which `room` has space.
            unsafe {
                let room = self.take(len)?;
                let place = |piece: &Piece| room + piece.device.since(start);
                match direction {
                    Direction::Up => {
                        merged.uploads_in(&part).for_each(|piece| copy_on_host(place(&piece), piece.host, piece.len));
                        merged.write_words(start, std::slice::from_raw_parts_mut(room.as_ptr(), len));
                    }
                    Direction::Down => {
                        let pending =
                            |piece: Piece| PendingDownload { to: piece.host, staged: place(&piece), len: piece.len };
                        self.downloads.extend(merged.downloads_in(run, &part).map(pending));
                    }
                }
                copy_on_stream(&self.gpu, self.stream, Piece { device: start, host: room, len }, direction)?;
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn take(&mut self, len: usize) -> DriverResult<HostAddr> {
        if self.len - self.used < len {
            // SAFETY: the host ranges of the earlier downloads are still valid.
            unsafe { self.make_room(len) }?;
        }
        let room = self.block + self.used;
        self.used += len.next_multiple_of(CACHE_LINE);
        Ok(room)
    }

    /// Waits for the stream, and grows so that the next construct of this size will not have to.
    #[cold]
    unsafe fn make_room(&mut self, len: usize) -> DriverResult<()> {
        let wanted = (self.used + len).next_power_of_two().clamp(MIN_LEN, MAX_LEN);
        // SAFETY: the block is only reused or freed once the stream is idle.
        unsafe {
            if self.used != 0 {
                self.gpu.driver.cuStreamSynchronize(self.stream)?;
                self.deliver();
            }
            if self.len < wanted {
                self.release();
                (self.block, self.len) = (self.gpu.pins.allocate(wanted)?, wanted);
            }
        }
        Ok(())
    }

    /// Hands the downloads to the program, and starts again. The stream must be idle.
    #[inline]
    pub unsafe fn deliver(&mut self) {
        for &PendingDownload { to, staged, len } in &self.downloads {
            // SAFETY: the download's host range is still valid, and `staged` lies in the block.
            unsafe { copy_on_host(to, staged, len) };
        }
        self.discard();
    }

    /// Starts again after the stream has failed.
    #[inline]
    pub fn discard(&mut self) {
        self.downloads.clear();
        self.used = 0;
    }

    /// Frees the block. The stream must be idle.
    pub unsafe fn release(&mut self) {
        if std::mem::take(&mut self.len) != 0 {
            // SAFETY: the caller has waited for the stream.
            unsafe { self.gpu.pins.release(self.block) };
        }
    }
}
