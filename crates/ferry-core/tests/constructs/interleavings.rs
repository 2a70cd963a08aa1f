//! Several threads on one table, in the orders that the shuttle model checker tries.
//!
//! Nothing is pooled, so the device panics on any access to a mapping that has ended.

use std::time::Duration;

use ferry_core::ConstructKind::{self, Enter, Exit, Target, Update};
use ferry_device::DeviceAddr;
use ferry_device::testing::{KernelFn, MemoryDevice};
use ferry_model::HostAddr;
use ferry_model::MapFlags;
use shuttle::rand::RngCore;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner, thread};

use crate::directive::{Directive, Worker, environment};

const THREADS: usize = 3;
const SCHEDULES: usize = 100;
const WORD: usize = size_of::<u64>();
const ARGUMENT: MapFlags = MapFlags::ARGUMENT;

/// What one thread is given: a struct of two words that points to an array of `len` bytes.
struct Actor {
    number: usize,
    holder: HostAddr,
    array: HostAddr,
    len: usize,
    worker: Worker,
}

impl Actor {
    fn run(&mut self, kind: ConstructKind, directive: Directive) {
        // SAFETY: directives name only the struct and the array, which outlive the threads.
        unsafe { self.worker.run(kind, &directive) }.unwrap();
    }

    fn whole(&self, flags: MapFlags) -> Directive {
        Directive::default().section(self.array, self.len, flags)
    }

    /// The struct and its array, which attaches itself on even threads and has an item for that on odd ones.
    fn deep(&self, flags: MapFlags) -> Directive {
        let (holder, slot) =
            (Directive::default().section(self.holder, 2 * WORD, flags | ARGUMENT), self.holder + WORD);
        match self.number % 2 {
            0 => holder.pointee(slot, self.array, self.len, flags | MapFlags::MEMBER),
            _ => holder.section(self.array, self.len, flags).attach(slot, self.array, MapFlags::empty()),
        }
    }
}

const HOLDER: u64 = 42;
const ELEMENT: u64 = 7;

/// Runs `act` on each thread, and `verify` on the array once all have ended and the table is empty again. Small copies
/// on a synchronous device run under the table's lock, and all others outside it.
fn check(kernel: KernelFn, act: fn(&mut Actor), verify: fn(&[u64])) {
    check_on(&[(true, 4), (true, 5000), (false, 4)], Some(0), kernel, act, verify);
}

fn check_on(
    devices: &[(bool, usize)],
    pooled: Option<usize>,
    kernel: KernelFn,
    act: fn(&mut Actor),
    verify: fn(&[u64]),
) {
    for &(synchronous, words) in devices {
        let scenario = move || {
            let mut array = vec![ELEMENT; words];
            let first = HostAddr::of(array.as_mut_ptr());
            let mut holder = [HOLDER, first.0 as u64];
            let mut device = MemoryDevice::new(1 << 20, synchronous);
            device.pause = linger;
            let (environment, at) = (environment(device.clone(), pooled), HostAddr::of(holder.as_mut_ptr()));
            let threads: [_; THREADS] = std::array::from_fn(|number| {
                let mut worker = Worker::new(&environment, MemoryDevice::kernel(kernel));
                worker.nowait = number == 1;
                let mut actor = Actor { number, holder: at, array: first, len: words * WORD, worker };
                thread::spawn(move || {
                    act(&mut actor);
                    actor.worker
                })
            });
            threads.map(|thread| thread.join().unwrap()).into_iter().for_each(Worker::retire);
            assert_eq!((environment.mappings().len(), device.held()), (0, 0));
            assert_eq!(holder, [HOLDER, first.0 as u64]);
            verify(&array);
        };
        let mut config = Config::new();
        (config.stack_size, config.silence_warnings, config.max_steps) = (1 << 20, true, MaxSteps::FailAfter(100_000));
        Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config.clone()).run(scenario);
        Runner::new(PctScheduler::new_from_seed(1, 4, SCHEDULES), config).run(scenario);
    }
}

/// A copy takes a while: long enough, at times, for another thread to run a whole construct.
fn linger() {
    for _ in 0..[1, 1, 60][shuttle::rand::thread_rng().next_u32() as usize % 3] {
        thread::sleep(Duration::ZERO);
    }
}

fn load(device: &MemoryDevice, address: u64) -> u64 {
    thread::yield_now();
    u64::from_le_bytes(device.read(DeviceAddr(address), WORD).try_into().unwrap())
}

fn follow_pointer(device: &MemoryDevice, arguments: &[u64]) {
    assert_eq!(load(device, arguments[0]), HOLDER);
    assert_eq!(load(device, load(device, arguments[0] + WORD as u64)), ELEMENT);
}

/// Adds to the element that the second argument names.
fn add_one(device: &MemoryDevice, arguments: &[u64]) {
    let own = arguments[0] + arguments[1] * WORD as u64;
    device.write(DeviceAddr(own), &(load(device, own) + 1).to_le_bytes());
}

fn unchanged(array: &[u64]) {
    assert!(array.iter().all(|&element| element == ELEMENT));
}

#[test]
fn a_kernel_sees_its_mappings_complete() {
    check(follow_pointer, |actor| actor.run(Target, actor.deep(MapFlags::TO | MapFlags::FROM)), unchanged);
}

#[test]
fn copies_spare_a_pointer_that_is_being_attached() {
    let act = |actor: &mut Actor| {
        let holder = Directive::default().section(actor.holder, 2 * WORD, MapFlags::TO);
        actor.run(Enter, holder.clone());
        match actor.number {
            0 => actor.run(Target, actor.deep(MapFlags::TO)),
            1 => actor.run(Update, holder),
            _ => actor.run(Update, Directive::default().section(actor.holder, 2 * WORD, MapFlags::FROM)),
        }
        actor.run(Exit, Directive::default().section(actor.holder, 2 * WORD, MapFlags::FROM));
    };
    check(follow_pointer, act, unchanged);
}

#[test]
fn no_result_is_lost_whoever_copies_back() {
    let act = |actor: &mut Actor| {
        let both = MapFlags::TO | MapFlags::FROM;
        let target = actor.whole(both | ARGUMENT).literal(actor.number);
        actor.run(Target, target.clone());
        actor.run(Enter, actor.whole(MapFlags::TO));
        actor.run(Target, target);
        actor.run(Exit, actor.whole(MapFlags::FROM));
    };
    check(add_one, act, |array| assert_eq!(array[..THREADS], [ELEMENT + 2; THREADS]));
}

#[test]
fn no_result_is_lost_when_a_cached_plan_is_disturbed() {
    const LOOP: u64 = 6;
    let act = |actor: &mut Actor| {
        let both = MapFlags::TO | MapFlags::FROM;
        let target = actor.whole(both | ARGUMENT).literal(actor.number);
        // Started late, a thread finds another running a cached plan, on new data or on the resident data of the last.
        (0..actor.number * 4).for_each(|_| linger());
        if actor.number == THREADS - 1 {
            actor.run(Enter, actor.whole(MapFlags::TO));
        }
        (0..LOOP).for_each(|_| actor.run(Target, target.clone()));
        if actor.number == THREADS - 1 {
            actor.run(Exit, actor.whole(MapFlags::FROM));
        }
    };
    check_on(&[(true, 4)], None, add_one, act, |array| assert_eq!(array[..THREADS], [ELEMENT + LOOP; THREADS]));
}

#[test]
fn no_cached_plan_is_run_into_a_mapping_that_its_region_is_ending() {
    const LOOP: u64 = 12;
    // The first thread's region lasts while another caches a plan for its array, which is too large to be copied
    // back under the lock.
    let kernel = |device: &MemoryDevice, arguments: &[u64]| {
        (0..if arguments[1] == 0 { 200 } else { 0 }).for_each(|_| thread::sleep(Duration::ZERO));
        add_one(device, arguments);
    };
    let act = |actor: &mut Actor| {
        let both = MapFlags::TO | MapFlags::FROM;
        let target = actor.whole(both | ARGUMENT).literal(actor.number);
        for _ in 0..[1, LOOP, 0][actor.number] {
            (0..actor.number * 20).for_each(|_| thread::sleep(Duration::ZERO));
            actor.run(Target, target.clone());
        }
    };
    check_on(&[(true, 5000)], None, kernel, act, |array| assert_eq!(array[..2], [ELEMENT + 1, ELEMENT + LOOP]));
}

#[test]
fn a_mapping_is_not_deleted_under_a_copy() {
    let act = |actor: &mut Actor| {
        actor.run(Enter, actor.whole(MapFlags::TO | MapFlags::ALWAYS));
        let ending = if actor.number == 0 { MapFlags::DELETE } else { MapFlags::ALWAYS };
        actor.run(Exit, actor.whole(MapFlags::FROM | ending));
        actor.run(Update, actor.whole(MapFlags::FROM));
    };
    check(|_, _| {}, act, unchanged);
}

#[test]
fn a_mapping_does_not_end_under_an_update() {
    let act = |actor: &mut Actor| {
        if actor.number == 0 {
            actor.run(Enter, actor.whole(MapFlags::TO));
            thread::yield_now();
            actor.run(Exit, actor.whole(MapFlags::empty()));
        } else {
            actor.run(Update, actor.whole(MapFlags::FROM));
        }
    };
    check(|_, _| {}, act, unchanged);
}

#[test]
fn a_held_mapping_survives_delete() {
    let kernel = |device: &MemoryDevice, arguments: &[u64]| assert_eq!(load(device, arguments[0]), ELEMENT);
    let act = |actor: &mut Actor| match actor.number {
        0 => {
            actor.run(Enter, actor.whole(MapFlags::TO));
            actor.run(Exit, actor.whole(MapFlags::DELETE));
        }
        _ => actor.run(Target, actor.whole(MapFlags::TO | MapFlags::FROM | MapFlags::HOLD | ARGUMENT)),
    };
    check(kernel, act, unchanged);
}
