//! In steady state a construct allocates nothing on the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferry_core::ConstructKind::{Enter, Exit, Target, Update};
use ferry_device::testing::MemoryDevice;
use ferry_device::{Device, DeviceAddr, DeviceInfo, Kernel, Launch, Module, Op, Queue, Rect, Result, Setup};
use ferry_model::MapFlags;
use ferry_model::{Dimension, HostAddr, Image, Strided};

use crate::directive::{Directive, Worker, environment};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the system's allocator is asked what this one was.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator is asked what this one was.
        unsafe { System.dealloc(block, layout) }
    }
}

/// A device that does nothing, so that every allocation is the core's own. Its allocations count too.
struct Idle(DeviceInfo, AtomicU64);

impl Device for Idle {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn fit(&self, _: &Image<'_>) -> Result<u32> {
        unreachable!("no image is registered")
    }

    fn stage(&self, _: &Image<'_>, _: Setup) -> Result<Arc<dyn Module>> {
        unreachable!("no image is registered")
    }

    fn allocate(&self, _: usize, _: usize) -> Result<DeviceAddr> {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        Ok(DeviceAddr(self.1.fetch_add(1, Relaxed) << 32))
    }

    unsafe fn release(&self, _: DeviceAddr, _: usize, _: usize) {}

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(IdleQueue))
    }

    fn connect(&self, _: &dyn Device) -> bool {
        false
    }
}

struct IdleQueue;

impl Queue for IdleQueue {
    unsafe fn transfer(&mut self, _: &[Op]) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_rect(&mut self, _: &Rect) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(&mut self, _: Launch<'_>) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

#[test]
fn repeated_constructs_allocate_nothing() {
    let memory = vec![Cell::new(0_usize); 1 << 18];
    let at = |word: usize| HostAddr::of(memory.as_ptr()) + word * 8;
    memory[1].set(at(100).0);
    memory[2].set(at(200).0);
    let (both, argument) = (MapFlags::TO | MapFlags::FROM, MapFlags::ARGUMENT);
    let deep = Directive::default()
        .section(at(0), 32, both | argument)
        .pointee(at(1), at(100), 64, both | MapFlags::MEMBER)
        .section(at(200), 64, both)
        .attach(at(2), at(200), MapFlags::empty())
        .section(at(300), 64, MapFlags::PRIVATE | MapFlags::TO | argument)
        .section(at(400), 0, argument);
    let many = (0..300).fold(Directive::default(), |many, index| many.section(at(1000 + 4 * index), 24, both));
    let large = Directive::default().section(at(1 << 16), 1 << 20, both | MapFlags::ALWAYS);
    let update = Directive::default().section(at(0), 32, MapFlags::FROM).section(at(1 << 16), 1 << 20, MapFlags::TO);
    let update = update.strided(MapFlags::TO, Strided::new(at(100), 8, [Dimension { count: 4, stride: 16 }]).unwrap());
    let maps = [Directive::default(), deep, many, large];

    for synchronous in [true, false] {
        let info = MemoryDevice::new(1 << 30, synchronous).info().clone();
        let mut worker = Worker::new(&environment(Idle(info, AtomicU64::new(1)), None), Kernel::default());
        let mut allocations_in_a_round = || {
            let before = ALLOCATIONS.get();
            for kind in [Target, Enter, Target, Update, Exit] {
                for directive in if kind == Update { std::slice::from_ref(&update) } else { &maps } {
                    // SAFETY: every item lies in `memory`.
                    unsafe { worker.run(kind, directive) }.unwrap();
                }
            }
            worker.environment.free(worker.environment.allocate(100).unwrap()).unwrap();
            ALLOCATIONS.get() - before
        };
        let rounds: [usize; 8] = std::array::from_fn(|_| allocations_in_a_round());
        assert!(rounds[0] != 0 && rounds[3..] == [0; 5], "{rounds:?}");
    }
}
