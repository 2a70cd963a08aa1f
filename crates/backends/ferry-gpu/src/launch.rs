//! A launch's shape and its environment: the block through which teams find their reduction buffer and their memory.
//!
//! | Device runtime | Words |
//! |---|---|
//! | Up to LLVM 22 | Two counters; the reduction buffer |
//! | Since LLVM 23 | The reduction buffer; the teams' fallback memory; one counter and the dynamic bytes; the fallback |
//!
//! The last team of a reduction zeroes the counters again. So the block is written only when it changes, and serves
//! every kernel of one queue.

use ferry_device::{Cause, DeviceAddr, DeviceError, Launch, Op, Result};
use ferry_model::{Convention, Fallback, Geometry};

use crate::geometry::{GeometryOptions, Mode, Shape};
use crate::kernel::{GpuKernel, Reduction};

/// Of the buffers in the block.
const ALIGNMENT: usize = 256;
/// What a kernel is given in place of a launch environment that it will not read.
const NO_ENVIRONMENT: u64 = u64::MAX;

/// What a launch environment needs of its queue.
pub trait QueueMemory {
    fn allocate(&mut self, len: usize, align: usize) -> Result<DeviceAddr>;

    /// Waits for the queue, and then frees the block.
    ///
    /// # Safety
    /// The block must come from `allocate`, and only this queue may have used it.
    unsafe fn release(&mut self, block: DeviceAddr) -> Result<()>;

    /// # Safety
    /// As for [`Queue::transfer`](ferry_device::Queue::transfer).
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()>;
}

/// A launch takes memory too: for its environment, and in the driver for the stacks of its threads.
#[cold]
pub fn launch_failure(error: DeviceError) -> DeviceError {
    if error != DeviceError::OutOfMemory {
        return error;
    }
    let help = "map less at a time, or give the kernel smaller private arrays and reductions";
    DeviceError::with_help("the device has no memory left for its launch", help).caused_by(Cause::NoRoomToLaunch)
}

/// What the driver is to be asked for.
pub struct Prepared {
    pub shape: Shape,
    pub shared_bytes: u32,
}

/// Where the teams of one launch get their dynamic memory.
#[derive(Clone, Copy)]
struct TeamMemory {
    /// What the driver is asked for.
    shared_bytes: u32,
    /// What each team is told that it has.
    bytes: u32,
    /// `Abort` stands for none.
    fallback: Fallback,
}

impl TeamMemory {
    #[inline]
    fn of(kernel: &GpuKernel, geometry: &Geometry, least_bytes: u32) -> Self {
        let bytes = geometry.dynamic_bytes.max(least_bytes);
        let falls_back = matches!(kernel.reduction, Reduction::PerTeam(_)) && bytes > kernel.bounds.limits.shared_bytes;
        match geometry.fallback {
            fallback @ Fallback::Null if falls_back => Self { shared_bytes: 0, bytes: 0, fallback },
            fallback @ Fallback::DefaultMemory if falls_back => Self { shared_bytes: 0, bytes, fallback },
            _ => Self { shared_bytes: bytes, bytes, fallback: Fallback::Abort },
        }
    }
}

/// Each queue has one.
pub struct LaunchEnvironment {
    options: GeometryOptions,
    /// The least dynamic shared memory of every kernel.
    least_shared_bytes: u32,
    /// The block, and how many bytes of buffers follow its first [`ALIGNMENT`].
    block: Option<(DeviceAddr, usize)>,
    written: Option<[u64; 4]>,
}

impl LaunchEnvironment {
    pub fn new(options: GeometryOptions, least_shared_bytes: u32) -> Self {
        Self { options, least_shared_bytes, block: None, written: None }
    }

    /// Chooses the shape of `launch`, and fills in its hidden argument. `queue` must be the same every time.
    #[inline]
    pub fn prepare(
        &mut self,
        queue: &mut impl QueueMemory,
        kernel: &GpuKernel,
        &mut Launch { ref mut arguments, convention, geometry, .. }: &mut Launch<'_>,
    ) -> Result<Prepared> {
        let shape = kernel.bounds.shape(geometry, &self.options).ok_or_else(|| {
            let what = format!("no grid has a thread for each of its {} iterations", geometry.trip_count);
            DeviceError::with_help(what, "build without -fopenmp-assume-teams-oversubscription")
        })?;
        let memory @ TeamMemory { shared_bytes, .. } = TeamMemory::of(kernel, geometry, self.least_shared_bytes);
        if let Some(index) = convention.environment(arguments.len()) {
            // A bare kernel has no device runtime to read one.
            let needs_one =
                kernel.reduction != Reduction::Fixed(0) || shared_bytes != 0 && kernel.bounds.mode != Mode::Bare;
            if convention != Convention::EnvironmentFirst
                && matches!(kernel.reduction, Reduction::Fixed(_))
                && needs_one
            {
                let what = "its launch environment is that of a compiler between two releases";
                return Err(DeviceError::with_help(what, "build with a released clang"));
            }
            arguments[index] = self.write(queue, kernel, shape.teams(), memory)?;
        }
        Ok(Prepared { shape, shared_bytes })
    }

    /// The word that a kernel with this many `teams` takes for its environment.
    #[inline]
    fn write(
        &mut self,
        queue: &mut impl QueueMemory,
        kernel: &GpuKernel,
        teams: usize,
        memory: TeamMemory,
    ) -> Result<u64> {
        let (block, words) = match kernel.reduction {
            Reduction::Fixed(0) => return Ok(NO_ENVIRONMENT),
            Reduction::PerTeam(0) if memory.bytes == 0 && memory.fallback == Fallback::Abort => {
                return Ok(NO_ENVIRONMENT);
            }
            Reduction::Fixed(bytes) => {
                let block = self.reserve(queue, bytes)?;
                (block, [0, (block + ALIGNMENT).0, 0, 0])
            }
            Reduction::PerTeam(bytes) => {
                let (kind, fallback_bytes) = match memory.fallback {
                    Fallback::Abort => (0, 0),
                    Fallback::Null => (1, 0),
                    Fallback::DefaultMemory => (2, memory.bytes as usize),
                };
                let for_teams = |bytes: usize| bytes.checked_mul(teams).filter(|&all| all <= 1 << 48);
                let (Some(reduction), Some(fallback)) = (for_teams(bytes), for_teams(fallback_bytes)) else {
                    return Err(DeviceError::OutOfMemory);
                };
                let reduction = reduction.next_multiple_of(ALIGNMENT);
                let block = self.reserve(queue, reduction + fallback)?;
                let fallback = if fallback == 0 { DeviceAddr::NULL } else { block + ALIGNMENT + reduction };
                (block, [(block + ALIGNMENT).0, fallback.0, u64::from(memory.bytes) << 32, kind])
            }
        };
        if self.written != Some(words) {
            self.written = None;
            let stores: [_; 4] = std::array::from_fn(|index| Op::Store { to: block + 8 * index, word: words[index] });
            // SAFETY: the words lie in the block, and the queue orders them behind the kernels that read the old ones.
            unsafe { queue.transfer(&stores) }?;
            self.written = Some(words);
        }
        Ok(block.0)
    }

    fn reserve(&mut self, queue: &mut impl QueueMemory, bytes: usize) -> Result<DeviceAddr> {
        if let Some((block, _)) = self.block.filter(|&(_, len)| len >= bytes) {
            return Ok(block);
        }
        self.release(queue)?;
        let len = if bytes < 1 << 20 { bytes.next_power_of_two() } else { bytes };
        Ok(self.block.insert((queue.allocate(ALIGNMENT + len, ALIGNMENT)?, len)).0)
    }

    /// Frees the block, once the queue's kernels have ended.
    pub fn release(&mut self, queue: &mut impl QueueMemory) -> Result<()> {
        if let Some((block, _)) = self.block {
            // SAFETY: the queue allocated the block, and only its kernels were given it.
            unsafe { queue.release(block) }?;
            (self.block, self.written) = (None, None);
        }
        Ok(())
    }
}
