//! Large copies of pageable memory.
//!
//! The driver stages them on the calling thread, so one core's `memcpy` bounds them, far below the link. Here several
//! threads each fill one pinned buffer while the GPU drains their other.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferry_device::cores;
use ferry_model::HostAddr;
use ferry_sys::unpoisoned;

use super::merge::{Direction, Piece};
use crate::driver::Stream;
use crate::failure::DriverResult;
use crate::gpu::{Gpu, Pipe};

const CHUNK: usize = 1 << 20;
/// The least work that pays for starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;

/// Copies `piece` in its turn on `stream`.
///
/// # Safety
/// Both of its ranges must be valid until the stream has been waited for.
pub unsafe fn copy(gpu: &Gpu, stream: Stream, piece: Piece, direction: Direction) -> DriverResult<()> {
    let most = piece.len / BYTES_PER_THREAD;
    let threads = if most > 1 { gpu.options.copy_threads.unwrap_or_else(cores::for_copy).min(most) } else { 1 };
    // SAFETY: the piece's ranges are valid until the stream has been waited for.
    let plain = || unsafe { copy_on_stream(gpu, stream, piece, direction) };
    if threads == 1 || gpu.pins.is_pinned(piece.host) {
        return plain();
    }
    // SAFETY: the stream is alive. The pipes have streams of their own, which would overtake its work.
    unsafe { gpu.driver.cuStreamSynchronize(stream) }?;
    let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
    let chunks = || {
        let done = next.fetch_add(CHUNK, Relaxed);
        (done < piece.len).then(|| piece.within(&(piece.device + done..piece.device + (done + CHUNK))))
    };
    cores::share(threads, || {
        let idle = gpu.enter().ok().map(|_| unpoisoned(gpu.pipes.lock()).pop());
        // A thread that gets no pipe leaves its share to the others.
        let Some(pipe) = idle.and_then(|idle| idle.or_else(|| Pipe::new(gpu).ok())) else { return };
        // SAFETY: each chunk lies in the piece, and goes to one thread.
        if let Err(error) = unsafe { pipe.run(gpu, chunks, direction) } {
            *unpoisoned(failure.lock()) = Some(error);
        }
        unpoisoned(gpu.pipes.lock()).push(pipe);
    });
    match unpoisoned(failure.lock()).take() {
        Some(error) => Err(error),
        None if next.load(Relaxed) == 0 => plain(),
        None => Ok(()),
    }
}

impl Pipe {
    fn new(gpu: &Gpu) -> DriverResult<Self> {
        let mut pipe = Self { buffers: gpu.pins.allocate(2 * CHUNK)?, streams: Vec::new() };
        match (0..2).try_for_each(|_| gpu.stream().map(|stream| pipe.streams.push(stream))) {
            Ok(()) => Ok(pipe),
            Err(failure) => {
                pipe.destroy(gpu);
                Err(failure)
            }
        }
    }

    /// Copies chunks until there are none left, and leaves nothing running.
    unsafe fn run(&self, gpu: &Gpu, chunks: impl Fn() -> Option<Piece>, direction: Direction) -> DriverResult<()> {
        let mut under_way = [None::<Piece>; 2];
        let mut result = Ok(());
        for side in [0, 1].into_iter().cycle() {
            let (buffer, stream) = (self.buffers + side * CHUNK, self.streams[side]);
            // SAFETY: the caller's chunks are valid and fit a buffer, which is only touched while its stream is idle.
            unsafe {
                if let Some(chunk) = under_way[side].take() {
                    result = result.and(gpu.driver.cuStreamSynchronize(stream));
                    if direction == Direction::Down && result.is_ok() {
                        copy_on_host(chunk.host, buffer, chunk.len);
                    }
                }
                under_way[side] = result.ok().and_then(|()| chunks());
                if let Some(chunk) = under_way[side] {
                    if direction == Direction::Up {
                        copy_on_host(buffer, chunk.host, chunk.len);
                    }
                    result = copy_on_stream(gpu, stream, Piece { host: buffer, ..chunk }, direction);
                }
            }
            if under_way == [None; 2] {
                break;
            }
        }
        result
    }

    pub fn destroy(self, gpu: &Gpu) {
        // SAFETY: the pipe owns all of these, and `run` has left nothing running.
        unsafe {
            self.streams.into_iter().for_each(|stream| _ = gpu.driver.cuStreamDestroy_v2(stream));
            gpu.pins.release(self.buffers);
        }
    }
}

/// # Safety
/// Both ranges must be valid, and must not overlap.
pub unsafe fn copy_on_host(to: HostAddr, from: HostAddr, len: usize) {
    // SAFETY: both ranges are valid, and one of them is ferry's own.
    unsafe { to.as_ptr::<u8>().copy_from_nonoverlapping(from.as_ptr(), len) }
}

/// # Safety
/// Both ranges must be valid until the stream has been waited for.
pub unsafe fn copy_on_stream(gpu: &Gpu, stream: Stream, piece: Piece, direction: Direction) -> DriverResult<()> {
    // SAFETY: both ranges are valid until the stream has been waited for.
    unsafe {
        match direction {
            Direction::Up => gpu.driver.cuMemcpyHtoDAsync_v2(piece.device, piece.host, piece.len, stream),
            Direction::Down => gpu.driver.cuMemcpyDtoHAsync_v2(piece.host, piece.device, piece.len, stream),
        }
    }
}
