//! Gathers a construct's copies and its launch into one request.

use ferry_device::{DeviceAddr, Event, Launch, Op, Place, Queue, Rect, Result};
use ferry_model::{HostAddr, HostRange};

use super::request::{Destination, Request};
use crate::wire::{Bytes, INLINE, PIECE, Rows, Step};

pub struct RemoteQueue {
    request: Request,
    packed: Vec<u8>,
    /// Whether the current batch reaches the device in one piece. Its hints are true only of the whole.
    is_whole: bool,
    /// Whether the last step was one of a batch.
    in_batch: bool,
}

/// # Safety
/// The range must be readable for as long as the result is used.
unsafe fn bytes<'a>(at: HostAddr, len: usize) -> &'a [u8] {
    // SAFETY: the range is valid until the queue has finished, which outlasts the slice.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(at.as_ptr(), len) } }
}

impl RemoteQueue {
    pub fn new(request: Request) -> Self {
        Self { request, packed: Vec::new(), is_whole: true, in_batch: false }
    }

    /// The request that the next step goes into. An upload does not join downloads, which may write what it reads.
    #[inline]
    fn open(&mut self, reads_host: bool) -> Result<&mut Request> {
        if self.request.is_closed() || reads_host && self.request.expects_data() {
            self.finish()?;
            self.is_whole = false;
        }
        self.request.add_notes();
        Ok(&mut self.request)
    }

    #[inline]
    fn push(&mut self, step: &Step<'_>) -> Result<()> {
        self.open(false).map(|request| request.push(step))
    }

    /// # Safety
    /// As for [`Queue::transfer`].
    unsafe fn gather(&mut self, op: Op) -> Result<()> {
        // SAFETY: the step's host range is valid until the queue has finished.
        unsafe {
            match op {
                Op::Upload { to: DeviceAddr(to), from, len } if len <= INLINE => {
                    self.open(true)?.push(&Step::Upload { to, data: Bytes(bytes(from, len)) });
                }
                Op::Upload { to: DeviceAddr(to), from, len } => {
                    self.open(true)?.push_with_bulk(&Step::UploadBulk { to, len }, HostRange::new(from, len));
                    self.is_whole = false;
                }
                Op::Download { to, from: DeviceAddr(from), len } if len <= INLINE => {
                    let to = Destination { first: to, width: len, count: 1, pitch: 0 };
                    self.open(false)?.push_for_rows(&Step::Download { from, len }, to);
                }
                Op::Download { to, from: DeviceAddr(from), len } => {
                    self.open(false)?.push_for_bulk(&Step::DownloadBulk { from, len }, HostRange::new(to, len));
                }
                Op::Store { to, word } => self.push(&Step::Store { to: to.0, word })?,
                Op::Move { to, from, len } => self.push(&Step::Move { to: to.0, from: from.0, len })?,
                Op::Fill { to, byte, len } => self.push(&Step::Fill { to: to.0, byte, len })?,
                Op::Holds { .. } | Op::Undefined { .. } if !self.is_whole || self.request.is_closed() => {}
                Op::Holds { at, word } => self.push(&Step::Holds { at: at.0, word })?,
                Op::Undefined { at, len } => self.push(&Step::Undefined { at: at.0, len })?,
            }
        }
        Ok(())
    }

    /// Copies `count` rows of `rect`, from the given ones on.
    ///
    /// # Safety
    /// As for [`Queue::copy_rect`].
    unsafe fn gather_rows(&mut self, rect: &Rect, to: Place, from: Place, count: usize) -> Result<()> {
        let Rect { width, .. } = *rect;
        let to_rows = |first: DeviceAddr| Rows { first: first.0, pitch: rect.to.row_pitch };
        let from_rows = |first: DeviceAddr| Rows { first: first.0, pitch: rect.from.row_pitch };
        match (to, from) {
            (Place::Device(to), Place::Host(from)) => {
                self.open(true)?;
                self.packed.clear();
                for row in 0..count {
                    // SAFETY: the row lies in the rectangle, whose host side is valid.
                    self.packed.extend_from_slice(unsafe { bytes(from + row * rect.from.row_pitch, width) });
                }
                self.request.push(&Step::UploadRows { to: to_rows(to), width, data: Bytes(&self.packed) });
            }
            (Place::Host(first), Place::Device(from)) => {
                let to = Destination { first, width, count, pitch: rect.to.row_pitch };
                let step = Step::DownloadRows { from: from_rows(from), width, count };
                // SAFETY: the rows' host side is valid until the queue has finished.
                unsafe { self.open(false)?.push_for_rows(&step, to) };
            }
            (Place::Device(to), Place::Device(from)) => {
                self.push(&Step::MoveRows { to: to_rows(to), from: from_rows(from), width, count })?;
            }
            (Place::Host(_), Place::Host(_)) => unreachable!("one side of a rectangle is on a device"),
        }
        Ok(())
    }
}

impl Queue for RemoteQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        if std::mem::replace(&mut self.in_batch, true) {
            self.push(&Step::EndBatch)?;
        }
        self.is_whole = true;
        let ops = |downloads| batch.iter().filter(move |op| matches!(op, Op::Download { .. }) == downloads);
        // SAFETY: the queue's ranges are valid until it has finished.
        let gathered = ops(false).chain(ops(true)).try_for_each(|&op| unsafe { self.gather(op) });
        self.in_batch = !self.request.is_empty();
        gathered
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        if rect.width > INLINE {
            // SAFETY: the queue's ranges are valid until it has finished.
            return rect
                .runs()
                .try_for_each(|(to, from)| unsafe { self.transfer(Op::copy(to, from, rect.width).as_slice()) });
        }
        let Some(most) = PIECE.checked_div(rect.width) else { return Ok(()) };
        for plane in 0..rect.planes {
            for row in (0..rect.rows).step_by(most) {
                let (to, from) = (rect.to.row(plane, row), rect.from.row(plane, row));
                // SAFETY: these are rows of the rectangle, which is valid until the queue has finished.
                unsafe { self.gather_rows(rect, to, from, most.min(rect.rows - row)) }?;
            }
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        let Launch { kernel, arguments, convention, geometry, .. } = launch;
        self.in_batch = false;
        self.push(&Step::Launch {
            kernel: kernel.0,
            arguments: Bytes::of_words(arguments),
            convention,
            geometry: *geometry,
        })
    }

    fn record(&mut self) -> Result<Event> {
        self.push(&Step::Mark).map(|()| Event::default())
    }

    fn wait(&mut self, _latest: Event) -> Result<()> {
        self.request.reach_marks()
    }

    fn finish(&mut self) -> Result<()> {
        self.in_batch = false;
        self.request.complete().map(drop)
    }
}
