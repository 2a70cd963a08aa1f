//! The launch calls, in all their versions.

use crate::layout::{KernelArgs, KernelArgsV1};
use crate::{AbiError, Clauses};

/// What the program asked of a kernel's teams and threads. Zero means that it left the choice to the runtime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Geometry {
    /// A region without a `teams` construct has one team.
    pub teams: [u32; 3],
    pub threads: [u32; 3],
    pub trip_count: u64,
    /// The bytes of `ompx_dyn_cgroup_mem`.
    pub dynamic_bytes: u32,
}

impl Geometry {
    /// `teams` is -1 without a `teams` construct.
    #[inline]
    pub fn new(teams: i32, threads: i32, trip_count: u64) -> Self {
        let teams = if teams < 0 { 1 } else { teams as u32 };
        Self { teams: [teams, 0, 0], threads: [threads.max(0) as u32, 0, 0], trip_count, dynamic_bytes: 0 }
    }
}

/// Where a kernel expects the pointer to its launch environment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    /// Nowhere: up to clang 15.
    NoEnvironment,
    /// Version 2, which clang 16 to 18 all send. [`Library::environment_first`](crate::Library) tells them apart.
    ByLibrary,
    /// Before the arguments: clang 19 to 22.
    EnvironmentFirst,
    /// In the last argument, which the compiler has added itself.
    EnvironmentLast,
}

impl Convention {
    /// The convention of an argument block of this `version`.
    #[inline(always)]
    pub fn of_version(version: u32) -> Result<Self, AbiError> {
        if version == 3 { Ok(Self::EnvironmentFirst) } else { Self::of_rare_version(version) }
    }

    #[inline(never)]
    fn of_rare_version(version: u32) -> Result<Self, AbiError> {
        match version {
            0 => Err(AbiError::Malformed("kernel argument block")),
            1 => Ok(Self::NoEnvironment),
            2 => Ok(Self::ByLibrary),
            4 => Ok(Self::EnvironmentLast),
            found => Err(AbiError::Newer { what: "kernel argument", found, newest: KernelArgs::NEWEST }),
        }
    }
}

/// One launch.
#[derive(Clone, Copy)]
pub struct Call {
    pub clauses: Clauses,
    pub geometry: Geometry,
    pub convention: Convention,
    pub nowait: bool,
}

impl Call {
    /// Decodes the arguments of `__tgt_target_kernel`.
    ///
    /// # Safety
    /// `block` must point to an argument block of a version that has this `convention`.
    #[inline(always)]
    pub unsafe fn decode(block: *const KernelArgsV1, convention: Convention, teams: i32, threads: i32) -> Self {
        // SAFETY: the caller's promise; every version starts with version 1's fields.
        let head = unsafe { &*block };
        let clauses = Clauses { count: head.count as usize, arrays: head.arrays };
        let mut geometry = Geometry::new(teams, threads, head.trip_count);
        let mut nowait = false;
        if convention != Convention::NoEnvironment {
            // SAFETY: versions 2 to 4 share one layout.
            let block = unsafe { &*block.cast::<KernelArgs>() };
            geometry.teams[1..].copy_from_slice(&block.teams[1..]);
            geometry.threads[1..].copy_from_slice(&block.threads[1..]);
            geometry.dynamic_bytes = block.dynamic_bytes;
            nowait = block.flags & KernelArgs::NOWAIT != 0;
        }
        Self { clauses, geometry, convention, nowait }
    }
}
