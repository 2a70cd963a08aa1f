//! The argument block of `__tgt_target_kernel`, in all its versions.

use ferry_model::{Convention, DecodeError, Fallback, Geometry};

use crate::error::{malformed, newer};
use crate::layout::{KernelArgs, KernelArgsV1, MapArrays};

/// One launch.
#[derive(Clone, Copy)]
pub struct Call {
    pub count: usize,
    pub arrays: MapArrays,
    pub geometry: Geometry,
    /// `None` for version 2, where it is the library's.
    pub convention: Option<Convention>,
    pub nowait: bool,
}

impl Call {
    /// # Safety
    /// `block` must be an argument block.
    #[inline(always)]
    pub unsafe fn decode(block: *const KernelArgsV1, teams: i32, threads: i32) -> Result<Self, DecodeError> {
        // SAFETY: a block starts with its version, and versions 1 to 5 with the same fields.
        let head = unsafe {
            match (*block).version {
                1..=KernelArgs::NEWEST => &*block,
                other => return Err(unknown_version(other)),
            }
        };
        const CONVENTIONS: [Option<Convention>; KernelArgs::NEWEST as usize] = [
            Some(Convention::Plain),
            None,
            Some(Convention::EnvironmentFirst),
            Some(Convention::EnvironmentLast),
            Some(Convention::PointerArray),
        ];
        let mut call = Self {
            // From version 4, the last item only holds the place of the launch environment.
            count: head.count.saturating_sub((head.version >= 4).into()) as usize,
            arrays: head.arrays,
            geometry: Geometry::new(teams, threads, head.trip_count),
            convention: CONVENTIONS[head.version as usize - 1],
            nowait: false,
        };
        if head.version >= 2 {
            // SAFETY: versions 2 to 5 share one layout.
            let (block, geometry) = (unsafe { &*block.cast::<KernelArgs>() }, &mut call.geometry);
            geometry.teams[1..].copy_from_slice(&block.teams[1..]);
            geometry.threads[1..].copy_from_slice(&block.threads[1..]);
            geometry.dynamic_bytes = block.dynamic_bytes;
            geometry.fallback = match block.flags >> KernelArgs::FALLBACK_SHIFT & 3 {
                1 => Fallback::Null,
                2 => Fallback::DefaultMemory,
                _ => Fallback::Abort,
            };
            geometry.exact = block.flags & KernelArgs::EXACT != 0;
            call.nowait = block.flags & KernelArgs::NOWAIT != 0;
        }
        Ok(call)
    }
}

#[cold]
fn unknown_version(found: u32) -> DecodeError {
    if found == 0 { malformed("kernel argument block") } else { newer("kernel argument", found, KernelArgs::NEWEST) }
}
