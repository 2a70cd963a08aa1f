//! One of liboffload's queues, with the memory that its work needs.

use std::sync::Arc;

use ferry_device::{DeviceAddr, DeviceError, Event, Launch, Op, Queue, Rect, Result};
use ferry_gpu::{LaunchEnvironment, Prepared, QueueMemory, launch_failure};
use ferry_model::{Geometry, HostAddr};

use crate::api::{self, ArgumentLists, output};
use crate::gpu::Gpu;
use crate::module::LiboffloadKernel;

/// How many stores may be queued before the queue is waited for.
const WORDS: usize = 1024;
/// AMD's driver fills only whole, aligned units of this size.
const FILL_UNIT: usize = 4;

/// liboffload passes on no driver's code that would tell the causes apart.
const FAULT_HELP: &str = "a kernel may have used a pointer that is not mapped, or gone past a section; `ferry check` \
    on a build for CPU devices names the line. If it has overflowed its stack, raise LIBOMPTARGET_STACK_SIZE";

pub struct LiboffloadQueue {
    copier: Copier,
    environment: LaunchEnvironment,
    lists: ArgumentLists,
    /// The teams of the latest launch.
    teams: usize,
}

struct Copier {
    gpu: Arc<Gpu>,
    queue: api::Queue,
    /// Whether there is work since the last wait.
    busy: bool,
    /// The sources of the stores since the last wait. It never grows, so they stay where they are.
    words: Vec<u64>,
}

impl LiboffloadQueue {
    pub fn new(gpu: Arc<Gpu>) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let queue = output(|queue| unsafe { gpu.api.olCreateQueue(gpu.handle, queue) })?;
        Ok(Self {
            environment: LaunchEnvironment::new(gpu.options.geometry, gpu.options.shared_bytes),
            copier: Copier { gpu, queue, busy: false, words: Vec::with_capacity(WORDS) },
            lists: ArgumentLists::default(),
            teams: 0,
        })
    }
}

impl Copier {
    fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.busy) {
            return Ok(());
        }
        // SAFETY: the queue is live.
        let waited = unsafe { self.gpu.api.olSyncQueue(self.queue) };
        self.words.clear();
        waited.map_err(|failure| DeviceError::with_help(DeviceError::from(failure).to_string(), FAULT_HELP))
    }

    /// # Safety
    /// The step's ranges must be valid until the next wait.
    unsafe fn apply(&mut self, step: Op) -> Result<()> {
        let Gpu { api, handle, host, .. } = *self.gpu;
        let (to, from, len) = match step {
            Op::Upload { to, from, len } => ((to.0, handle), (from.0 as u64, host), len),
            Op::Download { to, from, len } => ((to.0 as u64, host), (from.0, handle), len),
            Op::Move { to, from, len } => ((to.0, handle), (from.0, handle), len),
            // SAFETY: the range is the step's own.
            Op::Store { to, word } => return unsafe { self.store(to, word, size_of_val(&word)) },
            // SAFETY: the range is the step's own.
            Op::Fill { to, byte, len } => return unsafe { self.fill(to, byte, len) },
            Op::Holds { .. } | Op::Undefined { .. } => return Ok(()),
        };
        if len == 0 {
            return Ok(());
        }
        self.busy = true;
        // SAFETY: both ranges are valid until the next wait.
        Ok(unsafe { api.olMemcpy(self.queue, to.0, to.1, from.0, from.1, len) }?)
    }

    /// # Safety
    /// `to` must hold `len` bytes, which are at most a word's.
    unsafe fn store(&mut self, to: DeviceAddr, word: u64, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        if self.words.len() == WORDS {
            self.wait()?;
        }
        let from = HostAddr::of(self.words.push_mut(word));
        // SAFETY: the word stays in its place until the next wait.
        unsafe { self.apply(Op::Upload { to, from, len }) }
    }

    /// # Safety
    /// `to` must hold `len` bytes.
    unsafe fn fill(&mut self, to: DeviceAddr, byte: u8, len: usize) -> Result<()> {
        let head = ((to.0 as usize).wrapping_neg() % FILL_UNIT).min(len);
        let (body, word) = ((len - head) / FILL_UNIT * FILL_UNIT, u64::from_ne_bytes([byte; _]));
        // SAFETY: the three parts make up the range, and the pattern is read before the call returns.
        unsafe {
            self.store(to, word, head)?;
            if body != 0 {
                self.busy = true;
                self.gpu.api.olMemFill(self.queue, to + head, 1, &byte, body)?;
            }
            self.store(to + head + body, word, len - head - body)
        }
    }
}

impl QueueMemory for Copier {
    fn allocate(&mut self, len: usize, align: usize) -> Result<DeviceAddr> {
        self.gpu.allocate(len, align)
    }

    unsafe fn release(&mut self, block: DeviceAddr) -> Result<()> {
        // SAFETY: only this queue has used the block, and it is waited for first.
        self.wait().map(|()| unsafe { self.gpu.release(block) })
    }

    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        // SAFETY: the batch's ranges are valid until `finish`.
        batch.iter().try_for_each(|&step| unsafe { self.apply(step) })
    }
}

impl Queue for LiboffloadQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        // SAFETY: the batch's ranges are valid until `finish`.
        unsafe { self.copier.transfer(batch) }
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        let mut rows = rect.runs().filter_map(|(to, from)| Op::copy(to, from, rect.width));
        // SAFETY: the rectangle's rows are valid until `finish`.
        rows.try_for_each(|row| unsafe { self.copier.apply(row) })
    }

    unsafe fn launch(&mut self, mut launch: Launch<'_>) -> Result<()> {
        // SAFETY: a handle is the address of a description that its module keeps.
        let kernel = unsafe { &*HostAddr(launch.kernel.0 as usize).as_ptr::<LiboffloadKernel>() };
        let Prepared { shape, shared_bytes } =
            self.environment.prepare(&mut self.copier, &kernel.described, &mut launch).map_err(launch_failure)?;
        (self.teams, self.copier.busy) = (shape.teams(), true);
        let Copier { gpu, queue, .. } = &self.copier;
        let handles = (*queue, gpu.handle, kernel.symbol);
        // SAFETY: these are the kernel's own arguments.
        unsafe { gpu.api.launch(handles, (shape, shared_bytes), launch.arguments, &mut self.lists) }
            .map_err(|failure| launch_failure(failure.of_allocation()))
    }

    /// It waits for later work too, since each of liboffload's events is an allocation.
    fn wait(&mut self, _event: Event) -> Result<()> {
        self.copier.wait()
    }

    fn finish(&mut self) -> Result<()> {
        self.copier.wait()
    }

    fn granted_teams(&self, _: &Geometry) -> u32 {
        self.teams.try_into().unwrap_or(u32::MAX)
    }
}

impl Drop for LiboffloadQueue {
    /// Failures mean that the GPU is lost, and all of this with it.
    fn drop(&mut self) {
        let _ = self.copier.wait().and_then(|()| self.environment.release(&mut self.copier));
        // SAFETY: the queue is not used again.
        let _ = unsafe { self.copier.gpu.api.olDestroyQueue(self.copier.queue) };
    }
}
