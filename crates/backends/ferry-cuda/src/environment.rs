//! The launch environment: the block through which a kernel's teams find their reduction buffer and their memory.
//!
//! | Device runtime | Words |
//! |---|---|
//! | Up to LLVM 22 | Two counters; the reduction buffer |
//! | Since LLVM 23 | The reduction buffer; the teams' fallback memory; one counter and the dynamic bytes; the fallback |
//!
//! The last team of a reduction zeroes the counters again. So the block is written only when it changes, and serves
//! every kernel of one stream.

use ferry_device::{DeviceAddr, DeviceError, Op, Result};
use ferry_model::{Fallback, Geometry};

use crate::driver::Stream;
use crate::gpu::{ALIGNMENT, Gpu};
use crate::kernel::{CudaKernel, Reduction};
use crate::transfer::Copier;

/// What a kernel is given in place of a launch environment that it will not read.
const NO_ENVIRONMENT: u64 = u64::MAX;

/// Where the teams of one launch get their dynamic memory.
#[derive(Clone, Copy)]
pub struct TeamMemory {
    /// What the driver is asked for.
    pub shared_bytes: u32,
    /// What each team is told that it has.
    bytes: u32,
    /// `Abort` stands for none.
    fallback: Fallback,
}

impl TeamMemory {
    #[inline]
    pub fn of(gpu: &Gpu, kernel: &CudaKernel, geometry: &Geometry) -> Self {
        let bytes = geometry.dynamic_bytes.max(gpu.options.shared_bytes);
        let falls_back = matches!(kernel.reduction, Reduction::PerTeam(_)) && bytes > kernel.default_shared_limit;
        match geometry.fallback {
            fallback @ Fallback::Null if falls_back => Self { shared_bytes: 0, bytes: 0, fallback },
            fallback @ Fallback::DefaultMemory if falls_back => Self { shared_bytes: 0, bytes, fallback },
            _ => Self { shared_bytes: bytes, bytes, fallback: Fallback::Abort },
        }
    }
}

#[derive(Default)]
pub struct LaunchEnvironment {
    /// The block, and how many bytes of buffers follow its first [`ALIGNMENT`].
    block: Option<(DeviceAddr, usize)>,
    written: Option<[u64; 4]>,
}

impl LaunchEnvironment {
    /// The word that a kernel with this many `teams` takes for its environment. The context must be current.
    #[inline]
    pub fn prepare(
        &mut self,
        (gpu, stream, copier): (&Gpu, Stream, &mut Copier),
        kernel: &CudaKernel,
        teams: usize,
        memory: TeamMemory,
    ) -> Result<u64> {
        let (block, words) = match kernel.reduction {
            Reduction::Fixed(0) => return Ok(NO_ENVIRONMENT),
            Reduction::PerTeam(0) if memory.bytes == 0 && memory.fallback == Fallback::Abort => {
                return Ok(NO_ENVIRONMENT);
            }
            Reduction::Fixed(bytes) => {
                let block = self.reserve(gpu, stream, bytes)?;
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
                let block = self.reserve(gpu, stream, reduction + fallback)?;
                let fallback = if fallback == 0 { DeviceAddr::NULL } else { block + ALIGNMENT + reduction };
                (block, [(block + ALIGNMENT).0, fallback.0, u64::from(memory.bytes) << 32, kind])
            }
        };
        if self.written != Some(words) {
            self.written = None;
            let stores: [_; 4] = std::array::from_fn(|index| Op::Store { to: block + 8 * index, word: words[index] });
            // SAFETY: the words lie in the block, and the stream orders them behind the kernels that read the old ones.
            unsafe { copier.transfer(&stores) }?;
            self.written = Some(words);
        }
        Ok(block.0)
    }

    fn reserve(&mut self, gpu: &Gpu, stream: Stream, bytes: usize) -> Result<DeviceAddr> {
        if let Some((block, _)) = self.block.filter(|&(_, len)| len >= bytes) {
            return Ok(block);
        }
        if self.block.is_some() {
            // SAFETY: only this stream has used the block, and it is waited for first.
            unsafe { gpu.driver.cuStreamSynchronize(stream).map(|()| self.release(gpu)) }?;
        }
        let len = if bytes < 1 << 20 { bytes.next_power_of_two() } else { bytes };
        Ok(self.block.insert((gpu.allocate(ALIGNMENT + len, ALIGNMENT)?, len)).0)
    }

    /// # Safety
    /// The stream must be idle.
    pub unsafe fn release(&mut self, gpu: &Gpu) {
        self.written = None;
        // SAFETY: only the stream's kernels use the block, and none is running.
        self.block.take().into_iter().for_each(|(block, _)| unsafe { gpu.release(block) });
    }
}
