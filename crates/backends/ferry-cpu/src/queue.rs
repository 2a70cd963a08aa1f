//! A CPU device's queue, which does everything at once, on the calling thread.

use std::sync::Arc;

use ferry_device::{DeviceAddr, Launch, Op, Place, Queue, Rect, Result};
use ferry_model::{Convention, Geometry, HostAddr};

use crate::kernel::{self, Handle};
use crate::{Shared, copy};

pub struct CpuQueue {
    pub copy_threads: Option<usize>,
    pub device: Arc<Shared>,
    /// The addresses of a kernel's arguments.
    pub pointers: Vec<u64>,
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
        // SAFETY: a batch's ranges are valid, and this device's addresses are the process's own.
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
        if let Some(loader) = crate::LOADER.get() {
            // SAFETY: the kernel is one of the loader's modules', and `Queue::launch` is given its own arguments.
            unsafe { loader.launch(&self.device.icvs, launch) };
            return Ok(());
        }
        let handle = Handle(launch.kernel);
        let array;
        let arguments = if launch.convention == Convention::PointerArray && !handle.is_per_team() {
            self.pointers.clear();
            self.pointers.extend(launch.arguments.iter().map(|word| HostAddr::of(word).0 as u64));
            array = [HostAddr::of(self.pointers.as_ptr()).0 as u64];
            &array[..]
        } else {
            launch.arguments
        };
        let Shared { icvs, duplicates, .. } = &*self.device;
        let has_duplicates = duplicates.exist();
        if has_duplicates {
            duplicates.reconcile(handle.function());
        }
        // SAFETY: `Queue::launch` is given the kernel's own arguments, and these are in its convention.
        unsafe { handle.run(icvs, launch.geometry, arguments) };
        if has_duplicates {
            duplicates.reconcile(handle.function());
        }
        Ok(())
    }

    fn granted_teams(&self, geometry: &Geometry) -> u32 {
        kernel::teams(&self.device.icvs, geometry)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl CpuQueue {
    #[inline(never)]
    unsafe fn transfer_each(&self, batch: &[Op]) -> Result<()> {
        let threads = self.copy_threads;
        for &op in batch {
            // SAFETY: a batch's ranges are valid, and this device's addresses are the process's own.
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
