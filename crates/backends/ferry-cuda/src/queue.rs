//! A stream, with the memory that its work needs.

use std::ffi::c_uint;
use std::sync::Arc;
use std::time::Duration;

use ferry_device::{DeviceAddr, Event, Foreign, Launch, Op, Queue, Rect, Result, cores};
use ferry_gpu::{LaunchEnvironment, Prepared, QueueMemory, launch_failure};
use ferry_model::{Geometry, HostAddr};

use crate::driver::{self, Stream};
use crate::gpu::Gpu;
use crate::kernel::CudaKernel;
use crate::rpc::InFlight;
use crate::transfer::Copier;

/// `omp_ifr_cuda`, and NVIDIA's number among OpenMP's vendors.
const RUNTIME_ID: isize = 1;
const VENDOR_ID: isize = 11;

/// What an event is for.
#[derive(Clone, Copy)]
enum Purpose {
    Mark,
    Sleep,
    TimerStart,
    TimerEnd,
}

impl Purpose {
    fn event_flags(self) -> c_uint {
        match self {
            Self::Mark => driver::EVENT_DISABLE_TIMING,
            Self::Sleep => driver::EVENT_DISABLE_TIMING | driver::EVENT_BLOCKING_SYNC,
            Self::TimerStart | Self::TimerEnd => driver::EVENT_DEFAULT,
        }
    }
}

pub struct CudaQueue {
    gpu: Arc<Gpu>,
    stream: Stream,
    copier: Copier,
    /// Whether there is work since the last `finish`. The context is set once, for the first of it.
    busy: bool,
    /// Whether the program may have put work of its own on the stream.
    lent: bool,
    /// Whether the next `finish` sleeps.
    idle_wait: bool,
    /// One for each [`Purpose`], made on first use.
    events: [Option<driver::Event>; 4],
    /// The grid of the latest launch.
    grid: [u32; 3],
    environment: LaunchEnvironment,
    parameters: Vec<HostAddr>,
    /// One for each kernel since the last `finish` that may call the host.
    in_flight: Vec<InFlight>,
}

impl CudaQueue {
    pub fn new(gpu: Arc<Gpu>) -> Result<Self> {
        gpu.enter()?;
        let stream = gpu.stream()?;
        Ok(Self {
            copier: Copier::new(Arc::clone(&gpu), stream),
            environment: LaunchEnvironment::new(gpu.options.geometry, gpu.options.shared_bytes),
            gpu,
            stream,
            busy: false,
            lent: false,
            idle_wait: false,
            events: [None; _],
            grid: [0; 3],
            parameters: Vec::new(),
            in_flight: Vec::new(),
        })
    }

    #[inline]
    fn begin(&mut self) -> Result<()> {
        if !self.busy {
            self.gpu.enter()?;
            self.busy = true;
        }
        Ok(())
    }

    fn record_event(&mut self, purpose: Purpose) -> Result<driver::Event> {
        let (driver, slot) = (self.gpu.driver, &mut self.events[purpose as usize]);
        // SAFETY: the pointer is valid, and the queue owns the stream and the event.
        unsafe {
            let event = match *slot {
                Some(event) => event,
                None => *slot.insert(driver::output(|event| driver.cuEventCreate(event, purpose.event_flags()))?),
            };
            driver.cuEventRecord(event, self.stream)?;
            Ok(event)
        }
    }

    fn synchronise(&mut self) -> Result<()> {
        // Spinning would keep the server of the kernel's `printf` off the only core.
        let sleeps = std::mem::take(&mut self.idle_wait) || !self.in_flight.is_empty() && cores::count() == Some(1);
        // SAFETY: the queue owns the stream and the event.
        unsafe {
            match sleeps.then(|| self.record_event(Purpose::Sleep)) {
                Some(Ok(event)) => Ok(self.gpu.driver.cuEventSynchronize(event)?),
                _ => Ok(self.gpu.driver.cuStreamSynchronize(self.stream)?),
            }
        }
    }
}

/// The context must be current.
struct StreamMemory<'a> {
    gpu: &'a Gpu,
    stream: Stream,
    copier: &'a mut Copier,
}

impl QueueMemory for StreamMemory<'_> {
    fn allocate(&mut self, len: usize, align: usize) -> Result<DeviceAddr> {
        self.gpu.allocate(len, align)
    }

    unsafe fn release(&mut self, block: DeviceAddr) -> Result<()> {
        // SAFETY: only this stream has used the block, and it is waited for first.
        Ok(unsafe { self.gpu.driver.cuStreamSynchronize(self.stream).map(|()| self.gpu.release(block)) }?)
    }

    #[inline]
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        // SAFETY: the batch's ranges are valid until `finish`, which completes the copier's work.
        Ok(unsafe { self.copier.transfer(batch) }?)
    }
}

impl Queue for CudaQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        self.begin()?;
        // SAFETY: the batch's ranges are valid until `finish`, which completes the copier's work.
        Ok(unsafe { self.copier.transfer(batch) }?)
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        self.begin()?;
        // SAFETY: the rectangle's rows are valid until `finish`, which completes the copier's work.
        Ok(unsafe { self.copier.copy_rect(rect) }?)
    }

    unsafe fn launch(&mut self, mut launch: Launch<'_>) -> Result<()> {
        self.begin()?;
        // SAFETY: a handle is the address of a description that its module keeps.
        let kernel = unsafe { &*HostAddr(launch.kernel.0 as usize).as_ptr::<CudaKernel>() };
        let mut memory = StreamMemory { gpu: &self.gpu, stream: self.stream, copier: &mut self.copier };
        let Prepared { shape, shared_bytes } =
            self.environment.prepare(&mut memory, &kernel.described, &mut launch).map_err(launch_failure)?;
        kernel.allow_shared(&self.gpu, shared_bytes)?;
        self.parameters.clear();
        self.parameters.extend(launch.arguments.iter().map(|word| HostAddr::of(word)));
        let ([gx, gy, gz], [bx, by, bz]) = (shape.grid, shape.block);
        self.grid = shape.grid;
        self.in_flight.extend(kernel.server.as_ref().map(|server| server.expect_calls()));
        // An empty vector's pointer dangles, and the driver promises nothing about that.
        let parameters = if self.parameters.is_empty() { std::ptr::null_mut() } else { self.parameters.as_mut_ptr() };
        let (function, extra) = (kernel.function, std::ptr::null_mut());
        // SAFETY: these are the kernel's own arguments, which the driver copies before it returns.
        let launched = unsafe {
            self.gpu.driver.cuLaunchKernel(
                function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                shared_bytes,
                self.stream,
                parameters,
                extra,
            )
        };
        launched.map_err(|failure| launch_failure(failure.into()))
    }

    fn record(&mut self) -> Result<Event> {
        self.begin()?;
        self.record_event(Purpose::Mark).map(|event| Event(event.0 as u64))
    }

    fn wait(&mut self, event: Event) -> Result<()> {
        // SAFETY: `record` gave out an event that lives as long as its queue.
        Ok(unsafe { self.gpu.driver.cuEventSynchronize(driver::Event(event.0 as usize)) }?)
    }

    fn expect_idle_wait(&mut self) {
        self.idle_wait = true;
    }

    fn finish(&mut self) -> Result<()> {
        if self.lent {
            self.begin()?;
        }
        if !std::mem::take(&mut self.busy) {
            return Ok(());
        }
        let finished = self.synchronise();
        self.in_flight.clear();
        // SAFETY: the stream is idle, and whoever queued the downloads promised their ranges until now.
        unsafe { self.copier.complete(finished.is_ok()) };
        finished
    }

    fn start_timer(&mut self) -> Result<()> {
        self.begin()?;
        self.record_event(Purpose::TimerStart).map(drop)
    }

    fn finish_timed(&mut self) -> Result<Option<Duration>> {
        let end = self.begin().and_then(|()| self.record_event(Purpose::TimerEnd));
        self.finish()?;
        let (Some(start), end) = (self.events[Purpose::TimerStart as usize], end?) else { return Ok(None) };
        // SAFETY: the pointer is valid, and the stream has passed both events.
        let milliseconds = driver::output(|time| unsafe { self.gpu.driver.cuEventElapsedTime(time, start, end) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).ok())
    }

    fn granted_teams(&self, _: &Geometry) -> u32 {
        self.grid.into_iter().fold(1, u32::saturating_mul)
    }

    fn foreign(&mut self) -> Option<Foreign> {
        self.lent = true;
        Some(Foreign {
            runtime_id: RUNTIME_ID,
            runtime_name: c"cuda",
            vendor_id: VENDOR_ID,
            vendor_name: c"nvidia",
            device: self.gpu.handle as usize,
            context: self.gpu.enter().ok()?.0,
            stream: self.stream.0,
        })
    }
}

impl Drop for CudaQueue {
    /// Failures mean that the context is lost, and all of this with it.
    fn drop(&mut self) {
        if self.gpu.enter().is_err() {
            return;
        }
        let driver = self.gpu.driver;
        // SAFETY: the queue owns all of these, and its work is waited for first.
        unsafe {
            let _ = driver.cuStreamSynchronize(self.stream);
            let mut memory = StreamMemory { gpu: &self.gpu, stream: self.stream, copier: &mut self.copier };
            let _ = self.environment.release(&mut memory);
            self.copier.release_memory();
            self.events.into_iter().flatten().for_each(|event| _ = driver.cuEventDestroy_v2(event));
            let _ = driver.cuStreamDestroy_v2(self.stream);
        }
    }
}
