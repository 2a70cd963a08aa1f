//! A CPU device's queue, which does everything at once, on the calling thread.

use std::sync::Arc;

use ferry_abi::Geometry;
use ferry_device::{DeviceAddr, DeviceError, Launch, Op, Place, Queue, Rect, Result};

use crate::kernel::{Handle, Kind};
use crate::region::partner;
use crate::{call, copy, region};

pub struct CpuQueue {
    pub copy_threads: Option<usize>,
    pub controls: Arc<region::Controls>,
}

#[inline]
pub fn pointer(address: DeviceAddr) -> *mut u8 {
    address.to_host().as_ptr()
}

#[inline]
fn pointer_to(place: Place) -> *mut u8 {
    match place {
        Place::Host(address) => address.as_ptr(),
        Place::Device(address) => pointer(address),
    }
}

impl Queue for CpuQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        // SAFETY: the caller promised valid ranges, and this device's addresses are the process's own.
        unsafe {
            // A lone scalar costs less than setting up the loop.
            match *batch {
                [Op::Upload { to, from, len }] if copy::scalar(pointer(to), from.as_ptr(), len) => Ok(()),
                [Op::Download { to, from, len }] if copy::scalar(to.as_ptr(), pointer(from), len) => Ok(()),
                _ => self.transfer_each(batch),
            }
        }
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        for plane in 0..rect.planes {
            let (to, from) = (pointer_to(rect.to.row(plane, 0)), pointer_to(rect.from.row(plane, 0)));
            for row in 0..rect.rows {
                // SAFETY: as in `transfer`.
                unsafe {
                    let (to, from) = (to.add(row * rect.to.row_pitch), from.add(row * rect.from.row_pitch));
                    copy::bytes(to, from, rect.width, self.copy_threads);
                }
            }
        }
        Ok(())
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: `Queue::launch` is given the kernel's own arguments.
        unsafe {
            if launch.nowait {
                return self.launch_on_partner(launch);
            }
            self.run_region(launch);
        }
        Ok(())
    }

    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        if geometry.teams[0] == 0 { self.controls.max_teams().max(1) as u32 } else { geometry.teams[0] }
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl CpuQueue {
    #[inline(always)]
    unsafe fn run_region(&self, launch: Launch<'_>) {
        let handle = Handle(launch.kernel);
        // SAFETY: the caller promised the right arguments.
        unsafe {
            match handle.kind() {
                Kind::PerTeam | Kind::SerialTeams => region::per_team::run(&self.controls, launch),
                _ => {
                    region::run(&self.controls, launch.nowait, || call::with_words(handle.function(), launch.arguments))
                }
            }
        }
    }

    #[inline(never)]
    unsafe fn launch_on_partner(&mut self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the caller promised the right arguments, and a queue may change threads.
        let handed_over = unsafe { partner::run(|| self.run_region(Launch { arguments: launch.arguments, ..launch })) };
        handed_over.map_err(|error| DeviceError::new(format!("cannot start a thread for the region: {error}")))
    }

    #[inline(never)]
    unsafe fn transfer_each(&self, batch: &[Op]) -> Result<()> {
        let threads = self.copy_threads;
        for &op in batch {
            // SAFETY: the caller promised valid ranges, and this device's addresses are the process's own.
            unsafe {
                match op {
                    Op::Upload { to, from, len } => copy::bytes(pointer(to), from.as_ptr(), len, threads),
                    Op::Download { to, from, len } => copy::bytes(to.as_ptr(), pointer(from), len, threads),
                    Op::Move { to, from, len } => copy::bytes(pointer(to), pointer(from), len, threads),
                    Op::Store { to, word } => pointer(to).cast::<u64>().write_unaligned(word),
                    Op::Fill { to, byte, len } => pointer(to).write_bytes(byte, len),
                    Op::Holds { .. } | Op::Undefined { .. } => {}
                }
            }
        }
        Ok(())
    }
}
