//! Work that has been queued. It happens as late as the API allows: when something waits for it.

use std::collections::VecDeque;
use std::time::Instant;

use crate::Driver;
use crate::error::{Result, Stop};
use crate::memory::End;
use crate::ptx::{Grid, Machine};

/// One end of a copy of rows.
#[derive(Clone, Copy)]
pub struct Side {
    pub first: End,
    pub row_pitch: usize,
    pub plane_pitch: usize,
}

impl Side {
    /// The bytes from the start of the first row to the end of the last.
    pub fn extent(&self, width: usize, rows: usize, planes: usize) -> usize {
        (planes - 1) * self.plane_pitch + (rows - 1) * self.row_pitch + width
    }
}

pub struct Copy {
    pub to: Side,
    pub from: Side,
    pub width: usize,
    pub rows: usize,
    pub planes: usize,
    /// What `from` points to, if the driver has taken the bytes already.
    pub _staged: Vec<u8>,
}

/// The point in a stream at which this much work is done.
#[derive(Clone, Copy)]
pub struct Mark {
    stream: usize,
    work: u64,
}

pub enum Work {
    Copy(Copy),
    Fill {
        to: u64,
        byte: u8,
        len: usize,
    },
    Kernel(Box<Grid>),
    Wait(Mark),
    /// A host function, which may not call the driver.
    Call(extern "C" fn(usize), usize),
    /// Gives the time to the event, if it still lives.
    Stamp(usize),
}

pub struct Stream {
    pub gpu: usize,
    waiting: VecDeque<Work>,
    done: u64,
}

pub struct Event {
    pub gpu: usize,
    pub timed: bool,
    pub mark: Option<Mark>,
    pub reached: Option<Instant>,
}

impl Stream {
    pub fn new(gpu: usize) -> Self {
        Self { gpu, waiting: VecDeque::new(), done: 0 }
    }
}

impl Driver {
    /// The null handle names the current context's own stream.
    pub fn named_stream(&self, handle: usize) -> Result<usize> {
        Ok(if handle == 0 { self.gpus[self.current()?].default_stream } else { handle })
    }

    pub fn end_of(&mut self, stream: usize) -> Mark {
        let Stream { waiting, done, .. } = self.streams.get(stream);
        Mark { stream, work: *done + waiting.len() as u64 }
    }

    pub fn enqueue(&mut self, stream: usize, work: Work) -> Result<()> {
        let stream = self.named_stream(stream)?;
        let gpu = self.streams.get(stream).gpu;
        self.healthy(gpu)?;
        match work {
            Work::Copy(ref copy) => self.require_current(gpu).map(|()| _ = self.ends(copy))?,
            Work::Fill { to, len, .. } => {
                self.require_current(gpu).map(|()| _ = self.memory.for_copy(End::Device(to), len))?
            }
            _ => {}
        }
        self.streams.get(stream).waiting.push_back(work);
        Ok(())
    }

    pub fn has_reached(&mut self, mark: Mark) -> bool {
        self.streams.find(mark.stream).is_none_or(|stream| stream.done >= mark.work)
    }

    /// Does the work before `mark`. A kernel that sleeps may be waiting for another, so the other streams go on too.
    pub fn wait_for(&mut self, mark: Mark) -> Result<()> {
        let outcome = self.advance(mark);
        if let Err(Stop::Pause(_)) = outcome {
            for other in self.streams.handles().filter(|&other| other != mark.stream) {
                if self.streams.find(other).is_some() {
                    let end = self.end_of(other);
                    // Its failure stays with its context, for whoever waits for it.
                    let _ = self.advance(end);
                }
            }
        }
        outcome
    }

    fn advance(&mut self, mark: Mark) -> Result<()> {
        let Some(gpu) = self.streams.find(mark.stream).map(|stream| stream.gpu) else { return Ok(()) };
        while self.healthy(gpu).map(|_| !self.has_reached(mark))? {
            let mut work = self.streams.get(mark.stream).waiting.pop_front().expect("the mark lies ahead");
            match self.perform(gpu, &mut work) {
                Ok(()) => self.streams.get(mark.stream).done += 1,
                Err(Stop::Error(code)) => self.gpus[gpu].fault = Some(code),
                Err(pause) => {
                    self.streams.get(mark.stream).waiting.push_front(work);
                    return Err(pause);
                }
            }
        }
        Ok(())
    }

    /// They are looked up again when the copy happens, which finds memory that was freed too early.
    fn ends(&mut self, copy: &Copy) -> [*mut u8; 2] {
        [copy.to, copy.from]
            .map(|side| self.memory.for_copy(side.first, side.extent(copy.width, copy.rows, copy.planes)))
    }

    fn perform(&mut self, gpu: usize, work: &mut Work) -> Result<()> {
        match work {
            Work::Copy(copy) => {
                let [to, from] = self.ends(copy);
                for (plane, row) in (0..copy.planes).flat_map(|plane| (0..copy.rows).map(move |row| (plane, row))) {
                    let offset = |side: Side| plane * side.plane_pitch + row * side.row_pitch;
                    // SAFETY: blocks have been checked, and the program vouches for pageable memory, as to a real driver.
                    unsafe { to.add(offset(copy.to)).copy_from(from.add(offset(copy.from)), copy.width) };
                }
            }
            // SAFETY: the block has been checked.
            Work::Fill { to, byte, len } => unsafe {
                self.memory.for_copy(End::Device(*to), *len).write_bytes(*byte, *len)
            },
            Work::Kernel(grid) => {
                grid.run(&mut Machine { number: gpu, gpu: &mut self.gpus[gpu], memory: &mut self.memory })?;
                self.note(&grid.summary());
            }
            Work::Wait(mark) => self.advance(*mark)?,
            Work::Call(function, data) => function(*data),
            Work::Stamp(event) => self.events.find(*event).into_iter().for_each(|it| it.reached = Some(Instant::now())),
        }
        Ok(())
    }
}
