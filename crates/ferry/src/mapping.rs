//! Slices with a copy on a device.
//!
//! These stay out of the present table, which is keyed by host address. An entry of a forgotten guard would outlive its
//! slice and capture whatever is allocated there next, and threads that map one shared slice would race on one copy.

use std::fmt;
use std::io::Write;
use std::ops::{Bound, RangeBounds};

use ferry_device::{DeviceAddr, Op};
use ferry_model::HostAddr;

use crate::kernel::sealed::{Sealed, Word};
use crate::{Argument, Device, Error, ErrorKind, Pod};

/// What is copied when a mapping starts and when it ends. A device copy that is not copied in starts as zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Motion {
    /// To the device, at the start.
    To,
    /// From the device, at the end.
    From,
    /// Both.
    ToFrom,
    /// Neither.
    Alloc,
}

impl Device {
    /// Copies `host` to the device, for as long as the guard lives. Nothing is ever copied back.
    ///
    /// # Errors
    /// If the device has too little memory, or the copy fails.
    pub fn map<'a, T: Pod>(&self, host: &'a [T]) -> Result<Mapped<'a, T>, Error> {
        Mapped::new(self, host)
    }

    /// Gives `host` a copy on the device, for as long as the guard lives. `motion` says what is copied at each end.
    ///
    /// ```
    /// # let device = &ferry::devices()?[0];
    /// let mut results = [7_u32; 4];
    /// drop(device.map_mut(&mut results, ferry::Motion::From)?);
    /// assert_eq!(results, [0; 4], "no kernel wrote the device's copy, which started as zeros");
    /// # Ok::<(), ferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`map`](Self::map). The slice is then unchanged.
    pub fn map_mut<'a, T: Pod>(&self, host: &'a mut [T], motion: Motion) -> Result<MappedMut<'a, T>, Error> {
        MappedMut::new(self, host, motion)
    }
}

/// Device memory with one owner. All of its bytes are initialised.
struct Buffer {
    device: Device,
    /// An empty buffer has no block, and an address that is only aligned.
    block: Option<DeviceAddr>,
    address: DeviceAddr,
}

impl Buffer {
    /// A copy of `host` if `motion` says so, or else as many zeros.
    fn new<T: Pod>(device: &Device, host: &[T], motion: Motion) -> Result<Self, Error> {
        let (len, align) = (size_of_val(host), align_of::<T>());
        let block =
            (len > 0).then(|| device.environment.allocate(len + align - 1)).transpose().map_err(Error::device)?;
        let to = DeviceAddr(block.map_or(1, |block| block.0).next_multiple_of(align as u64));
        let buffer = Self { device: device.clone(), block, address: to };
        let step = match motion {
            Motion::To | Motion::ToFrom => Op::Upload { to, from: HostAddr::of(host), len },
            Motion::From | Motion::Alloc => Op::Fill { to, byte: 0, len },
        };
        // SAFETY: the block holds `len` bytes from `to`, and so does the slice.
        unsafe { buffer.transfer(len, step) }?;
        Ok(buffer)
    }

    /// # Safety
    /// `step` must move `len` bytes that lie inside this buffer, to or from bytes that the caller has borrowed.
    unsafe fn transfer(&self, len: usize, step: Op) -> Result<(), Error> {
        // SAFETY: the step stays inside the buffer and the borrowed bytes, and the borrow outlasts the wait.
        if len == 0 { Ok(()) } else { self.device.with_queue(|queue| unsafe { queue.transfer(&[step]) }) }
    }

    /// A guard's `Debug` output leaves out the elements, of which there may be billions.
    fn describe(&self, f: &mut fmt::Formatter<'_>, guard: &str, len: usize) -> fmt::Result {
        f.debug_struct(guard).field("device", &self.device).field("len", &len).finish_non_exhaustive()
    }

    fn word(&self) -> Word<'_> {
        Word { bits: self.address.0, device: Some(&self.device) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Only an address that the pool has not lent can be refused.
        let _ = self.block.map(|block| self.device.environment.free(block));
    }
}

/// A slice that was copied to a device, from [`Device::map`]. Dropping it frees the copy.
///
/// The slice cannot change while it is mapped, so the copy is never out of date:
///
/// ```compile_fail,E0506
/// # let device = &ferry::devices()?[0];
/// let mut values = [1, 2, 3];
/// let mapped = device.map(&values)?;
/// values[0] = 4;
/// drop(mapped);
/// # Ok::<(), ferry::Error>(())
/// ```
#[must_use = "the slice is unmapped when this is dropped"]
pub struct Mapped<'a, T: Pod> {
    host: &'a [T],
    buffer: Buffer,
}

impl<'a, T: Pod> Mapped<'a, T> {
    pub(crate) fn new(device: &Device, host: &'a [T]) -> Result<Self, Error> {
        Ok(Self { host, buffer: Buffer::new(device, host, Motion::To)? })
    }

    /// The slice on the host.
    pub fn host(&self) -> &'a [T] {
        self.host
    }
}

/// A slice with a copy on a device, from [`Device::map_mut`]. Dropping it unmaps the slice, as [`unmap`](Self::unmap)
/// does, and prints a warning if that fails.
///
/// The two copies are independent until one is updated from the other:
///
/// ```
/// # let device = &ferry::devices()?[0];
/// let mut values = [1, 2, 3, 4];
/// let mut mapped = device.map_mut(&mut values, ferry::Motion::ToFrom)?;
/// mapped.host_mut().fill(9);
/// mapped.update_device(..1)?;
/// mapped.update_host(3..)?;
/// assert_eq!(mapped.host(), [9, 9, 9, 4]);
/// mapped.unmap()?;
/// assert_eq!(values, [9, 2, 3, 4]);
/// # Ok::<(), ferry::Error>(())
/// ```
#[must_use = "the slice is unmapped when this is dropped"]
pub struct MappedMut<'a, T: Pod> {
    /// It has the buffer's size.
    host: &'a mut [T],
    buffer: Buffer,
    owes_copy: bool,
}

impl<'a, T: Pod> MappedMut<'a, T> {
    pub(crate) fn new(device: &Device, host: &'a mut [T], motion: Motion) -> Result<Self, Error> {
        let buffer = Buffer::new(device, host, motion)?;
        Ok(Self { host, buffer, owes_copy: matches!(motion, Motion::From | Motion::ToFrom) })
    }

    /// The slice on the host.
    pub fn host(&self) -> &[T] {
        self.host
    }

    /// The slice on the host. The device sees a change after [`update_device`](Self::update_device).
    pub fn host_mut(&mut self) -> &mut [T] {
        self.host
    }

    /// Copies a range of elements from the host to the device.
    ///
    /// # Errors
    /// If the range is not inside the slice, or the copy fails.
    pub fn update_device(&mut self, range: impl RangeBounds<usize>) -> Result<(), Error> {
        let (from, to, len) = self.locate(range)?;
        // SAFETY: the range is inside both copies, and nobody else has either.
        unsafe { self.buffer.transfer(len, Op::Upload { to, from, len }) }
    }

    /// Copies a range of elements from the device to the host.
    ///
    /// # Errors
    /// If the range is not inside the slice, or the copy fails.
    pub fn update_host(&mut self, range: impl RangeBounds<usize>) -> Result<(), Error> {
        let (to, from, len) = self.locate(range)?;
        // SAFETY: as in `update_device`, and any initialised bytes are a `T`.
        unsafe { self.buffer.transfer(len, Op::Download { to, from, len }) }
    }

    /// Copies the slice back if its [`Motion`] says so, and frees the device's copy.
    ///
    /// # Errors
    /// If the copy fails. Any part of the slice may then have been copied.
    pub fn unmap(mut self) -> Result<(), Error> {
        self.copy_back()
    }

    fn copy_back(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.owes_copy) { self.update_host(..) } else { Ok(()) }
    }

    /// Where `range` starts on each side, and its bytes.
    fn locate(&mut self, range: impl RangeBounds<usize>) -> Result<(HostAddr, DeviceAddr, usize), Error> {
        let (bounds, count) = ((range.start_bound().cloned(), range.end_bound().cloned()), self.host.len());
        let first = self.host.as_ptr().addr();
        let Some(part) = self.host.get_mut(bounds) else {
            let message = format!("the range {} is not inside a slice of {count} elements", range_text(bounds));
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        let host = HostAddr::of(part.as_mut_ptr());
        Ok((host, self.buffer.address + (host.0 - first), size_of_val(part)))
    }
}

fn range_text(bounds: (Bound<usize>, Bound<usize>)) -> String {
    let start = match bounds.0 {
        Bound::Included(start) => start.to_string(),
        Bound::Excluded(before) => format!("{before}+1"),
        Bound::Unbounded => String::new(),
    };
    match bounds.1 {
        Bound::Included(last) => format!("{start}..={last}"),
        Bound::Excluded(end) => format!("{start}..{end}"),
        Bound::Unbounded => format!("{start}.."),
    }
}

impl<T: Pod> Drop for MappedMut<'_, T> {
    fn drop(&mut self) {
        if let Err(error) = self.copy_back() {
            let _ = writeln!(std::io::stderr(), "ferry: warning: a mapped slice was not copied back: {error}");
        }
    }
}

impl<T: Pod> fmt::Debug for Mapped<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.describe(f, "Mapped", self.host.len())
    }
}

impl<T: Pod> fmt::Debug for MappedMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.describe(f, "MappedMut", self.host.len())
    }
}

impl<T: Pod> Argument for Mapped<'_, T> {}

impl<T: Pod> Sealed for Mapped<'_, T> {
    fn word(&self) -> Word<'_> {
        self.buffer.word()
    }
}

impl<T: Pod> Argument for MappedMut<'_, T> {}

impl<T: Pod> Sealed for MappedMut<'_, T> {
    fn word(&self) -> Word<'_> {
        self.buffer.word()
    }
}
