//! Writes the variables and tables of an image that has been loaded.

use ferry_device::{DeviceAddr, Op, Queue, Result};
use ferry_model::HostAddr;

/// Copies as much of `value` as fits, and waits for that.
///
/// # Safety
/// The device memory at `to` must hold `len` bytes.
pub unsafe fn upload<T: ?Sized>(queue: &mut dyn Queue, (to, len): (DeviceAddr, usize), value: &T) -> Result<()> {
    let step = Op::Upload { to, from: HostAddr::of(value), len: len.min(size_of_val(value)) };
    // SAFETY: no more is copied than both sides hold, and `value` outlives the wait.
    unsafe { queue.transfer(&[step]) }.and(queue.finish())
}
