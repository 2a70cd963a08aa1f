//! What kind of kernel a function is. Its handle is its address, with the kind in the two top bits.

#![forbid(unsafe_code)]

use std::ffi::c_void;

use ferry_abi::HostAddr;
use ferry_device::Kernel;

const KIND_SHIFT: u32 = 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It may call libomp, and forks its own teams.
    Region = 1,
    /// It is shaped for a GPU, and is run once for each team.
    PerTeam = 2,
    /// As `PerTeam`, but only each team's initial thread runs the `distribute` loop, so it takes many teams to use
    /// many cores.
    SerialTeams = 3,
}

/// The start of the variable `KERNEL_kernel_environment`, which only kernels that are shaped for a GPU have.
#[repr(C)]
pub struct KernelEnvironment {
    uses_state_machine: u8,
    may_nest: u8,
    mode: u8,
}

const GENERIC_MODE: u8 = 1;

impl Kind {
    pub fn of(environment: Option<&KernelEnvironment>) -> Self {
        match environment {
            Some(environment) if environment.mode & GENERIC_MODE != 0 => Self::SerialTeams,
            Some(_) => Self::PerTeam,
            None => Self::Region,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Handle(pub Kernel);

impl Handle {
    pub fn new(function: HostAddr, kind: Kind) -> Self {
        Self(Kernel(function.0 as u64 | (kind as u64) << KIND_SHIFT))
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        match self.0.0 >> KIND_SHIFT {
            1 => Kind::Region,
            2 => Kind::PerTeam,
            _ => Kind::SerialTeams,
        }
    }

    #[inline(always)]
    pub fn function(self) -> *const c_void {
        HostAddr((self.0.0 & ((1 << KIND_SHIFT) - 1)) as usize).as_ptr()
    }
}
