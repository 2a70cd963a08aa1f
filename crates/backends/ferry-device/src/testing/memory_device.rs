//! The smallest whole back end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use ferry_model::Image;

use crate::{Device, DeviceAddr, DeviceError, DeviceInfo, Kernel, Launch, Module, Op, Queue, Rect, Result, Setup};

/// What a [`MemoryDevice`] runs in place of a kernel. It receives the launch's arguments.
pub type KernelFn = fn(&MemoryDevice, &[u64]);

const POISON: u8 = 0xdb;

/// A strict device for tests. Its addresses are not the host's, any access outside an allocation panics, and new
/// memory is poisoned. An asynchronous one does nothing until it is waited for.
#[derive(Clone)]
pub struct MemoryDevice {
    info: DeviceInfo,
    shared: Arc<Shared>,
    /// Runs before each step of a queue, so that a model checker can let another thread in.
    pub pause: fn(),
}

struct Shared {
    blocks: Mutex<BTreeMap<DeviceAddr, Vec<u8>>>,
    next: AtomicUsize,
    calls_until_failure: AtomicUsize,
}

impl MemoryDevice {
    pub fn new(memory: usize, synchronous: bool) -> Self {
        let info = DeviceInfo {
            name: "memory".into(),
            uid: "memory".into(),
            memory,
            alignment: 16,
            synchronous,
            pack_limit: 256,
            reaches_host: false,
            zero_copy: false,
            watches_mappings: false,
        };
        let shared = Shared { blocks: Mutex::default(), next: (1 << 60).into(), calls_until_failure: 0.into() };
        Self { info, shared: Arc::new(shared), pause: || {} }
    }

    pub fn kernel(body: KernelFn) -> Kernel {
        Kernel(body as usize as u64)
    }

    /// Makes the `nth` fallible call from now fail, counting from one. Zero makes none fail. Says whether the
    /// failure that was asked for before was still to come.
    pub fn fail_call(&self, nth: usize) -> bool {
        self.shared.calls_until_failure.swap(nth, Relaxed) != 0
    }

    /// The bytes that are allocated.
    pub fn held(&self) -> usize {
        self.blocks().values().map(Vec::len).sum()
    }

    /// The bytes of address space that allocations have ever taken.
    pub fn handed_out(&self) -> usize {
        self.shared.next.load(Relaxed) - (1 << 60)
    }

    pub fn with_bytes<T>(&self, at: DeviceAddr, len: usize, access: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut blocks = self.blocks();
        let (&base, block) = blocks.range_mut(..=at).next_back().expect("an allocated address");
        access(&mut block[at.since(base)..][..len])
    }

    pub fn read(&self, at: DeviceAddr, len: usize) -> Vec<u8> {
        self.with_bytes(at, len, |bytes| bytes.to_vec())
    }

    pub fn write(&self, at: DeviceAddr, data: &[u8]) {
        self.with_bytes(at, data.len(), |bytes| bytes.copy_from_slice(data));
    }

    fn blocks(&self) -> MutexGuard<'_, BTreeMap<DeviceAddr, Vec<u8>>> {
        self.shared.blocks.lock().expect("no access has panicked")
    }

    fn call(&self) -> Result<()> {
        match self.shared.calls_until_failure.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
            Ok(1) => Err(DeviceError::new("injected failure")),
            _ => Ok(()),
        }
    }

    unsafe fn run(&self, op: Op) {
        match op {
            // SAFETY: a step's host range is valid until its queue has finished.
            Op::Upload { to, from, len } => self.write(to, unsafe { std::slice::from_raw_parts(from.as_ptr(), len) }),
            // SAFETY: as above.
            Op::Download { to, from, len } => unsafe {
                to.as_ptr::<u8>().copy_from(self.read(from, len).as_ptr(), len)
            },
            Op::Store { to, word } => self.write(to, &word.to_le_bytes()),
            Op::Move { to, from, len } => self.write(to, &self.read(from, len)),
            Op::Fill { to, byte, len } => self.with_bytes(to, len, |bytes| bytes.fill(byte)),
            Op::Holds { at, word } => self.write(at, &word.to_le_bytes()),
            Op::Undefined { at, len } => self.with_bytes(at, len, |bytes| bytes.fill(POISON)),
        }
    }
}

impl Device for MemoryDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn fit(&self, _: &Image<'_>) -> Result<u32> {
        Err(DeviceError::new("a memory device runs no images"))
    }

    fn stage(&self, _: &Image<'_>, _: Setup) -> Result<Arc<dyn Module>> {
        Err(DeviceError::new("a memory device runs no images"))
    }

    fn allocate(&self, len: usize, _align: usize) -> Result<DeviceAddr> {
        self.call()?;
        if len > self.info.memory - self.held() {
            return Err(DeviceError::OutOfMemory);
        }
        let address = DeviceAddr(self.shared.next.fetch_add(len.next_multiple_of(4096), Relaxed) as u64);
        self.blocks().insert(address, vec![POISON; len]);
        Ok(address)
    }

    unsafe fn release(&self, address: DeviceAddr, len: usize, _align: usize) {
        assert_eq!(self.blocks().remove(&address).map(|block| block.len()), Some(len));
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        self.call()?;
        Ok(Box::new(MemoryQueue { device: self.clone(), pending: Vec::new(), recorded: 0 }))
    }

    fn connect(&self, source: &dyn Device) -> bool {
        (source as &dyn std::any::Any).downcast_ref::<Self>().is_some_and(|it| Arc::ptr_eq(&it.shared, &self.shared))
    }
}

enum Work {
    Op(Op),
    Launch(Kernel, Vec<u64>),
}

struct MemoryQueue {
    device: MemoryDevice,
    pending: Vec<Work>,
    recorded: usize,
}

impl MemoryQueue {
    fn submit(&mut self, work: impl Iterator<Item = Work>) -> Result<()> {
        self.device.call()?;
        self.pending.extend(work);
        if self.device.info.synchronous {
            self.drain(self.pending.len());
        }
        Ok(())
    }

    fn drain(&mut self, count: usize) {
        for work in self.pending.drain(..count) {
            (self.device.pause)();
            match work {
                // SAFETY: the ranges stay valid until `finish`.
                Work::Op(op) => unsafe { self.device.run(op) },
                Work::Launch(kernel, arguments) => {
                    // SAFETY: every kernel of this device comes from `MemoryDevice::kernel`.
                    let body = unsafe { std::mem::transmute::<usize, KernelFn>(kernel.0 as usize) };
                    body(&self.device, &arguments);
                }
            }
        }
        self.recorded = 0;
    }
}

impl Queue for MemoryQueue {
    unsafe fn transfer(&mut self, batch: &[Op]) -> Result<()> {
        let (hints, steps): (Vec<_>, Vec<_>) = batch.iter().partition(|op| matches!(op, Op::Undefined { .. }));
        self.submit(hints.into_iter().chain(steps).map(Work::Op))
    }

    unsafe fn copy_rect(&mut self, rect: &Rect) -> Result<()> {
        self.submit(rect.runs().filter_map(|(to, from)| Op::copy(to, from, rect.width)).map(Work::Op))
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        self.submit(std::iter::once(Work::Launch(launch.kernel, launch.arguments.to_vec())))
    }

    fn record(&mut self) -> Result<crate::Event> {
        self.device.call()?;
        self.recorded = self.pending.len();
        Ok(crate::Event::default())
    }

    fn wait(&mut self, _: crate::Event) -> Result<()> {
        self.drain(self.recorded);
        self.device.call()
    }

    fn finish(&mut self) -> Result<()> {
        self.drain(self.pending.len());
        if self.device.info.synchronous { Ok(()) } else { self.device.call() }
    }
}
