//! A session's queue, and the buffers that lie between it and the channel.
//!
//! Every host range that the queue gets is in the request or in one of these buffers, none of which changes before
//! [`Transfers::finish`]. The client's caller vouches for the device ranges.

use ferry_device::{DeviceAddr, DeviceError, Op, Place, Queue, Rect, Result, Side};
use ferry_model::HostAddr;

use crate::channel::Channel;
use crate::wire::{FULL, PIECE, Rows, malformed};

pub struct Transfers {
    queue: Box<dyn Queue>,
    direct: bool,
    /// The request's first, after which the device gets no more of its steps.
    pub failure: Option<DeviceError>,
    batch: Vec<Op>,
    downloads: Vec<u8>,
    download_bytes: usize,
    staging: Vec<u8>,
}

fn side(rows: Rows) -> Side {
    Side { first: Place::Device(DeviceAddr(rows.first)), row_pitch: rows.pitch, plane_pitch: 0 }
}

fn packed(first: HostAddr, width: usize) -> Side {
    Side { first: Place::Host(first), row_pitch: width, plane_pitch: 0 }
}

/// The bytes of a device whose addresses are this process's.
fn own_bytes(at: DeviceAddr, len: usize) -> Result<*mut [u8]> {
    match (at.0 as usize).checked_add(len) {
        Some(end) if !at.is_null() && end <= isize::MAX as usize => {
            Ok(std::ptr::slice_from_raw_parts_mut(at.to_host().as_ptr(), len))
        }
        _ => Err(malformed("a copy lies outside the address space")),
    }
}

impl Transfers {
    pub fn new(queue: Box<dyn Queue>, direct: bool) -> Self {
        let (batch, downloads, staging) = Default::default();
        Self { queue, direct, failure: None, batch, downloads, download_bytes: 0, staging }
    }

    #[inline]
    pub fn attempt(&mut self, work: impl FnOnce(&mut dyn Queue) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = work(&mut *self.queue).err();
        }
    }

    #[inline]
    pub fn push(&mut self, op: Op) {
        self.batch.push(op);
    }

    #[inline]
    pub fn submit(&mut self) {
        if !self.batch.is_empty() && self.failure.is_none() {
            // SAFETY: see the top of the file.
            self.failure = unsafe { self.queue.transfer(&self.batch) }.err();
        }
        self.batch.clear();
    }

    #[inline]
    pub fn finish(&mut self) {
        self.submit();
        if let Err(error) = self.queue.finish() {
            self.failure.get_or_insert(error);
        }
    }

    pub fn downloaded(&self) -> &[u8] {
        &self.downloads[..self.download_bytes]
    }

    pub fn forget_downloads(&mut self) {
        self.download_bytes = 0;
    }

    /// The place of the next `len` bytes that go into the reply.
    fn room(&mut self, len: Option<usize>) -> Result<HostAddr> {
        let start = self.download_bytes;
        let end = len.and_then(|len| start.checked_add(len)).filter(|&end| end <= FULL + PIECE);
        let end = end.ok_or_else(|| malformed("the downloads do not fit in a reply"))?;
        if end > self.downloads.len() {
            self.finish();
            self.downloads.resize(end.next_power_of_two(), 0);
        }
        self.download_bytes = end;
        Ok(HostAddr::of(self.downloads.as_mut_ptr()) + start)
    }

    pub fn download(&mut self, from: DeviceAddr, len: usize) -> Result<()> {
        self.room(Some(len)).map(|to| self.push(Op::Download { to, from, len }))
    }

    fn copy_rows(&mut self, to: Side, from: Side, width: usize, rows: usize) {
        self.submit();
        // SAFETY: see the top of the file.
        self.attempt(|queue| unsafe { queue.copy_rect(&Rect { to, from, width, rows, planes: 1 }) });
    }

    pub fn upload_rows(&mut self, to: Rows, width: usize, data: &[u8]) -> Result<()> {
        if data.len().checked_rem(width) != Some(0) {
            return Err(malformed("the data is not a whole number of rows"));
        }
        self.copy_rows(side(to), packed(HostAddr::of(data), width), width, data.len() / width);
        Ok(())
    }

    pub fn download_rows(&mut self, from: Rows, width: usize, count: usize) -> Result<()> {
        if width == 0 {
            return Err(malformed("the rows are empty"));
        }
        self.room(width.checked_mul(count)).map(|to| self.copy_rows(packed(to, width), side(from), width, count))
    }

    pub fn move_rows(&mut self, to: Rows, from: Rows, width: usize, count: usize) {
        self.copy_rows(side(to), side(from), width, count);
    }

    /// Gives `copy` the offset and the length of each piece, when the staging buffer is free for it.
    fn in_pieces(&mut self, len: usize, mut copy: impl FnMut(&mut Self, usize, usize) -> Result<()>) -> Result<()> {
        self.staging.resize(self.staging.len().max(len.min(PIECE)), 0);
        (0..len).step_by(PIECE).try_for_each(|done| copy(self, done, PIECE.min(len - done)))
    }

    /// Takes all the bytes, even after a failure.
    pub fn receive(&mut self, channel: &mut dyn Channel, to: DeviceAddr, len: usize) -> Result<()> {
        self.finish();
        if self.direct && self.failure.is_none() {
            // SAFETY: see the top of the file.
            return channel.receive_bulk(unsafe { &mut *own_bytes(to, len)? });
        }
        self.in_pieces(len, |this, done, len| {
            channel.receive_bulk(&mut this.staging[..len])?;
            this.push(Op::Upload { to: to + done, from: HostAddr::of(this.staging.as_ptr()), len });
            this.finish();
            Ok(())
        })
    }

    /// Sends all the bytes, even after a failure.
    pub fn send(&mut self, channel: &mut dyn Channel, from: DeviceAddr, len: usize) -> Result<()> {
        self.finish();
        if self.direct {
            // SAFETY: see the top of the file.
            return channel.send_bulk(unsafe { &*own_bytes(from, len)? });
        }
        self.in_pieces(len, |this, done, len| {
            let to = HostAddr::of(this.staging.as_mut_ptr());
            this.push(Op::Download { to, from: from + done, len });
            this.finish();
            channel.send_bulk(&this.staging[..len])
        })
    }
}
