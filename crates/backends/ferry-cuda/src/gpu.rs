//! One GPU: its facts, its context and its memory. The device, its modules and its queues all share this.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use ferry_device::{DeviceAddr, DeviceError, Result};
use ferry_gpu::GpuOptions;
use ferry_model::HostAddr;
use ferry_sys::unpoisoned;

use crate::driver::{self, Context, DeviceAttribute, Driver, Limit, Stream, output};
use crate::failure::{DEINITIALIZED, DriverResult, NOT_INITIALIZED};
use crate::pins::Pins;

/// What the driver promises of every allocation.
pub const ALIGNMENT: usize = 256;

pub struct Gpu {
    pub driver: &'static Driver,
    pub handle: c_int,
    pub options: GpuOptions,
    pub pins: Arc<Pins>,
    /// The pipes that no large copy is using.
    pub pipes: Mutex<Vec<Pipe>>,
    context: OnceLock<Context>,
    /// By the address that was handed out.
    allocations: RwLock<BTreeMap<DeviceAddr, Allocation>>,
}

/// What one thread copies with: two pinned buffers, and a stream for each.
pub struct Pipe {
    pub buffers: HostAddr,
    pub streams: Vec<Stream>,
}

struct Allocation {
    end: DeviceAddr,
    /// The address that the driver gave, before it was aligned.
    given: DeviceAddr,
}

impl Gpu {
    pub fn new(driver: &'static Driver, ordinal: c_int, options: GpuOptions, pins: Arc<Pins>) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let handle = output(|handle| unsafe { driver.cuDeviceGet(handle, ordinal) })?;
        let (pipes, context, allocations) = Default::default();
        Ok(Self { driver, handle, options, pins, pipes, context, allocations })
    }

    pub fn attribute(&self, attribute: DeviceAttribute) -> Result<u32> {
        // SAFETY: the pointer is valid.
        Ok(output(|value| unsafe { self.driver.cuDeviceGetAttribute(value, attribute, self.handle) })? as u32)
    }

    /// Makes the GPU's context the calling thread's. The program may have chosen another since the last time.
    #[inline]
    pub fn enter(&self) -> Result<Context> {
        let Some(&context) = self.context.get() else { return self.start() };
        // SAFETY: the context is retained for ever.
        unsafe { self.driver.cuCtxSetCurrent(context) }?;
        Ok(context)
    }

    pub fn is_started(&self) -> bool {
        self.context.get().is_some()
    }

    pub fn is_gone(&self) -> bool {
        // SAFETY: the context is retained for ever.
        let refusal = self.context.get().and_then(|&context| unsafe { self.driver.cuCtxSetCurrent(context) }.err());
        refusal.is_some_and(|failure| [NOT_INITIALIZED, DEINITIALIZED].contains(&failure.code))
    }

    /// Threads may race to this: they all get the same context, and set the same limits.
    #[cold]
    fn start(&self) -> Result<Context> {
        // SAFETY: the pointer is valid.
        let context = output(|context| unsafe { self.driver.cuDevicePrimaryCtxRetain(context, self.handle) })?;
        // SAFETY: the context has just been retained.
        unsafe { self.driver.cuCtxSetCurrent(context) }?;
        for (name, limit, bytes) in [
            ("LIBOMPTARGET_STACK_SIZE", Limit::Stack, self.options.stack_bytes),
            ("LIBOMPTARGET_HEAP_SIZE", Limit::Heap, self.options.heap_bytes),
        ] {
            let Some(bytes) = bytes else { continue };
            // SAFETY: the driver checks the value.
            unsafe { self.driver.cuCtxSetLimit(limit, bytes) }.or_else(|failure| match self.is_started() {
                // Another thread has won, and the heap cannot change once a kernel has run.
                true => Ok(()),
                false => Err(DeviceError::with_help(format!("{name}={bytes} is refused: {failure}"), "lower it")),
            })?;
        }
        Ok(*self.context.get_or_init(|| context))
    }

    /// The context must be current, as for all that follows.
    pub fn stream(&self) -> DriverResult<Stream> {
        // SAFETY: the pointer is valid.
        output(|stream| unsafe { self.driver.cuStreamCreate(stream, driver::STREAM_NON_BLOCKING) })
    }

    pub fn allocate(&self, len: usize, align: usize) -> Result<DeviceAddr> {
        // SAFETY: the pointer is valid.
        let take = |len: usize| Ok(output(|address| unsafe { self.driver.cuMemAlloc_v2(address, len.max(1)) })?);
        // SAFETY: nothing has used the block.
        let free = |given| Ok(unsafe { self.driver.cuMemFree_v2(given) }?);
        let given = ferry_gpu::with_room_to_align(len, align, take, free)?;
        let address = DeviceAddr(given.0.next_multiple_of(align as u64));
        unpoisoned(self.allocations.write()).insert(address, Allocation { end: address + len, given });
        Ok(address)
    }

    /// # Safety
    /// Nothing may use the block any more.
    pub unsafe fn release(&self, address: DeviceAddr) {
        let removed = unpoisoned(self.allocations.write()).remove(&address);
        // SAFETY: the driver gave this block, and nothing uses it. It fails only when the context is lost.
        let _ = removed.map(|Allocation { given, .. }| unsafe { self.driver.cuMemFree_v2(given) });
    }

    /// The block of ferry's that holds `address`. One driver copy may not leave its block.
    pub fn block_of(&self, address: DeviceAddr) -> Option<Range<DeviceAddr>> {
        let allocations = unpoisoned(self.allocations.read());
        let (&begin, &Allocation { end, .. }) = allocations.range(..=address).next_back()?;
        (address < end).then_some(begin..end)
    }
}
