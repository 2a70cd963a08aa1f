//! What kind of kernel a function is. Its handle is its address, with the kind in the two top bits.

#![forbid(unsafe_code)]

use std::ffi::c_void;

use ferry_abi::HostAddr;
use ferry_device::Kernel;

const KIND_SHIFT: u32 = 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It calls nothing, so it cannot tell which thread it is on, and to launch it is only to call it.
    SelfContained = 0,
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
    /// `code` is empty if the image does not say how long the function is.
    pub fn of(code: &[u8], environment: Option<&KernelEnvironment>) -> Self {
        match environment {
            Some(environment) if environment.mode & GENERIC_MODE != 0 => Self::SerialTeams,
            Some(_) => Self::PerTeam,
            None if !code.is_empty() && is_self_contained(code) => Self::SelfContained,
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
            0 => Kind::SelfContained,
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

/// Whether x86-64 `code` can be left only by returning. Every byte is taken for the start of an instruction, so the
/// answer errs towards no. It is mostly yes for the short kernels that would feel the cost of a region.
fn is_self_contained(code: &[u8]) -> bool {
    (0..code.len()).all(|at| {
        let stays =
            |len: usize, offset: i32| (at + len).checked_add_signed(offset as isize).is_some_and(|to| to < code.len());
        match code[at..] {
            [0xe8 | 0xe9, a, b, c, d, ..] => stays(5, i32::from_le_bytes([a, b, c, d])),
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => stays(6, i32::from_le_bytes([a, b, c, d])),
            [0x70..=0x7f | 0xe0..=0xe3 | 0xeb, offset, ..] => stays(2, offset.cast_signed().into()),
            [0xff, operand, ..] => !(2..=5).contains(&(operand >> 3 & 7)),
            _ => true,
        }
    })
}

#[test]
fn every_way_out_of_a_kernel_is_seen() {
    let (increment, count_down) = ([0x48, 0xff, 0x06, 0xc3], [0xff, 0xcf, 0x75, 0xfc, 0xc3]);
    assert!(is_self_contained(&increment) && is_self_contained(&count_down));
    let ways_out: [&[u8]; 7] = [
        &[0xe8, 0x00, 0x01, 0x00, 0x00],
        &[0xe9, 0xf0, 0xfe, 0xff, 0xff],
        &[0x0f, 0x85, 0x00, 0x01, 0x00, 0x00],
        &[0xeb, 0x20],
        &[0x74, 0x80],
        &[0xff, 0xd0],
        &[0xff, 0x25, 0x00, 0x10, 0x00, 0x00],
    ];
    assert!(ways_out.iter().all(|way| !is_self_contained(&[&increment, *way].concat())));
}
