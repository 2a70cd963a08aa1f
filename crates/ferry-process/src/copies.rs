//! `omp_target_memcpy` and its kin. An `_async` form checks its arguments at once, and copies in a task.

use std::ffi::c_int;

use ferry_core::{Endpoint, Fault, Result, Shape};
use ferry_device::DeviceAddr;
use ferry_model::{HostAddr, MAX_DIMENSIONS};

use crate::policy::{self, require, routine};
use crate::{FAILURE, SUCCESS};

/// Runs a copy as a task, once the dependences of an `_async` routine are met.
pub type Defer = Box<dyn FnOnce(Box<dyn FnOnce() + Send>)>;

/// One end of a copy, as the program passes it.
#[derive(Clone, Copy)]
pub struct End {
    address: usize,
    offset: usize,
    device: c_int,
}

impl End {
    pub fn new(address: usize, offset: usize, device: c_int) -> Self {
        Self { address, offset, device }
    }

    /// `role` is what a message calls it.
    fn resolve(self, role: &str) -> Result<Endpoint<'static>> {
        require(self.address != 0, role)?;
        Ok(match policy::device(self.device)? {
            Some(environment) => Endpoint::Device(environment, DeviceAddr(self.address as u64) + self.offset),
            None => Endpoint::Host(HostAddr(self.address) + self.offset),
        })
    }
}

fn resolve_both(to: End, from: End) -> Result<[Endpoint<'static>; 2]> {
    Ok([to.resolve("the destination")?, from.resolve("the source")?])
}

/// Runs the job that `prepare` returns: now, or with `defer` as a task.
fn perform<Job>(name: &'static str, defer: Option<Defer>, prepare: impl FnOnce() -> Result<Job>) -> c_int
where
    Job: FnOnce() -> Result<()> + Send + 'static,
{
    routine(name, FAILURE, || {
        let job = prepare()?;
        match defer {
            Some(defer) => defer(Box::new(move || routine(name, (), job))),
            None => job()?,
        }
        Ok(SUCCESS)
    })
}

pub unsafe fn memcpy(name: &'static str, defer: Option<Defer>, to: End, from: End, len: usize) -> c_int {
    perform(name, defer, || {
        // An empty block from `omp_target_alloc` is null, and copying none of it is no mistake.
        let ends = (len != 0).then(|| resolve_both(to, from)).transpose()?;
        // SAFETY: the program vouches for both ranges.
        Ok(move || ends.map_or(Ok(()), |[to, from]| unsafe { ferry_core::copy(to, from, len) }))
    })
}

pub unsafe extern "C" fn omp_target_memcpy(
    to: usize,
    from: usize,
    len: usize,
    to_offset: usize,
    from_offset: usize,
    to_device: c_int,
    from_device: c_int,
) -> c_int {
    let (to, from) = (End::new(to, to_offset, to_device), End::new(from, from_offset, from_device));
    // SAFETY: the program's own arguments.
    unsafe { memcpy("omp_target_memcpy", None, to, from, len) }
}

/// `arrays` are the volume, both offsets and both dimensions. They are copied, since a task outlives the call.
pub unsafe fn memcpy_rect(
    name: &'static str,
    defer: Option<Defer>,
    [to, from]: [End; 2],
    element: usize,
    rank: c_int,
    arrays: [*const usize; 5],
) -> c_int {
    // This is how a program asks for the limit.
    if to.address == 0 && from.address == 0 {
        return MAX_DIMENSIONS as c_int;
    }
    perform(name, defer, || {
        let [to, from] = resolve_both(to, from)?;
        require(!arrays.contains(&std::ptr::null()), "an array of volumes, offsets or dimensions")?;
        let Some(rank) = usize::try_from(rank).ok().filter(|rank| (1..=MAX_DIMENSIONS).contains(rank)) else {
            let what = format!("the number of dimensions is {rank}, and must be from 1 to {MAX_DIMENSIONS}");
            return Err(Fault::Argument { what, help: "join dimensions that are copied whole" }.into());
        };
        // SAFETY: each array has an entry for each dimension.
        let entry = |array: *const usize, index| if index < rank { unsafe { *array.add(index) } } else { 0 };
        let arrays: [[usize; MAX_DIMENSIONS]; 5] = arrays.map(|array| std::array::from_fn(|index| entry(array, index)));
        shape(element, rank, &arrays).check()?;
        // SAFETY: the program vouches for both arrays.
        Ok(move || unsafe { ferry_core::copy_shaped(to, from, &shape(element, rank, &arrays)) })
    })
}

fn shape(element: usize, rank: usize, arrays: &[[usize; MAX_DIMENSIONS]; 5]) -> Shape<'_> {
    let [volume, to_offsets, from_offsets, to_dimensions, from_dimensions] =
        arrays.each_ref().map(|array| &array[..rank]);
    Shape { element, volume, to_offsets, from_offsets, to_dimensions, from_dimensions }
}

pub unsafe extern "C" fn omp_target_memcpy_rect(
    to: usize,
    from: usize,
    element: usize,
    rank: c_int,
    volume: *const usize,
    to_offsets: *const usize,
    from_offsets: *const usize,
    to_dimensions: *const usize,
    from_dimensions: *const usize,
    to_device: c_int,
    from_device: c_int,
) -> c_int {
    let ends = [End::new(to, 0, to_device), End::new(from, 0, from_device)];
    let arrays = [volume, to_offsets, from_offsets, to_dimensions, from_dimensions];
    // SAFETY: the program's own arguments.
    unsafe { memcpy_rect("omp_target_memcpy_rect", None, ends, element, rank, arrays) }
}

/// Returns `to`, or null after an error.
pub unsafe fn memset(
    name: &'static str,
    defer: Option<Defer>,
    to: usize,
    byte: u8,
    len: usize,
    device: c_int,
) -> usize {
    let status = perform(name, defer, || {
        let target = (len != 0).then(|| End::new(to, 0, device).resolve("the pointer")).transpose()?;
        // SAFETY: the program vouches for the range.
        Ok(move || target.map_or(Ok(()), |target| unsafe { ferry_core::fill(target, byte, len) }))
    });
    if status == SUCCESS { to } else { 0 }
}

pub unsafe extern "C" fn omp_target_memset(to: usize, value: c_int, len: usize, device: c_int) -> usize {
    // SAFETY: the program's own arguments.
    unsafe { memset("omp_target_memset", None, to, value as u8, len, device) }
}
