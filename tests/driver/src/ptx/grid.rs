//! A launch. Blocks run one after another, and the threads of a block take turns, always in the same order.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::thread::{Meeting, State, Step, Thread};
use super::{Program, WARP, WarpOperation};
use crate::Gpu;
use crate::error::{LAUNCH_TIMEOUT, Result, Stop};
use crate::memory::{Memory, POISON};

/// Words that are taken for addresses, which differ from run to run.
const ADDRESSES: std::ops::Range<u64> = 1 << 40..1 << 47;

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
}

impl Shape {
    pub fn threads(&self) -> u64 {
        volume(self.block)
    }
}

fn volume(sides: [u32; 3]) -> u64 {
    sides.iter().fold(1, |volume: u64, &side| volume.saturating_mul(side.into()))
}

fn position(index: u64, sides: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = sides.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|it| it as u32)
}

/// What `lane` gets from an operation of its warp. `None` while a member that has not ended is missing.
fn outcome(own: Meeting, lane: usize, warp: &[State; WARP]) -> Option<u64> {
    let peer = |lane: usize| match warp.get(lane) {
        Some(&State::InWarp(other)) if (other.operation, other.members) == (own.operation, own.members) => Some(other),
        _ => None,
    };
    let mask =
        |has: &dyn Fn(Meeting) -> bool| (0..WARP).filter(|&it| peer(it).is_some_and(has)).map(|it| 1 << it).sum();
    if (0..WARP).any(|lane| own.members >> lane & 1 == 1 && warp[lane] != State::Done && peer(lane).is_none()) {
        return None;
    }
    Some(match own.operation {
        WarpOperation::ShuffleDown if warp.iter().any(|it| matches!(it, State::Asleep(_))) => return None,
        WarpOperation::ShuffleDown => peer(lane + own.lane).unwrap_or(own).value,
        WarpOperation::ShuffleFrom => peer(own.lane).unwrap_or(own).value,
        WarpOperation::Ballot => mask(&|other| other.value & 1 == 1),
        WarpOperation::ActiveMask => mask(&|other| other.place == own.place),
        WarpOperation::Sync => 0,
    })
}

/// The GPU that a kernel runs on, and all memory.
pub struct Machine<'a> {
    pub number: usize,
    pub gpu: &'a mut Gpu,
    pub memory: &'a mut Memory,
}

/// The values that a kernel has moved to or from global memory, in order. All addresses count as the same value.
#[derive(Default)]
pub struct Digest {
    bytes: usize,
    hash: u64,
}

impl Digest {
    pub fn add(&mut self, value: u64, len: usize) {
        let value = if ADDRESSES.contains(&value) { ADDRESSES.start } else { value };
        self.hash = (self.hash ^ value).wrapping_add(len as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        self.bytes += len;
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:016x}", self.bytes, self.hash)
    }
}

/// What the threads of the running block share.
pub struct Block {
    pub shape: Shape,
    pub position: [u32; 3],
    pub shared: Vec<u8>,
    pub dynamic_shared: Vec<u8>,
    pub read: Digest,
    pub written: Digest,
}

pub struct Grid {
    program: Arc<Program>,
    kernel: usize,
    arguments: Vec<Vec<u8>>,
    /// The parameters and the constant variables, as the kernel found them.
    inputs: String,
    blocks_begun: u64,
    block: Block,
    threads: Vec<Thread>,
}

impl Grid {
    pub fn new(program: Arc<Program>, kernel: usize, shape: Shape, arguments: Vec<Vec<u8>>) -> Self {
        let (shared, dynamic_shared) = (vec![0; program.shared_bytes], vec![0; shape.dynamic_shared]);
        let (read, written, inputs, threads) = Default::default();
        let block = Block { shape, position: [0; 3], shared, dynamic_shared, read, written };
        Self { program, kernel, arguments, inputs, blocks_begun: 0, block, threads }
    }

    /// After a pause it goes on from where it was.
    pub fn run(&mut self, machine: &mut Machine<'_>) -> Result<()> {
        if self.blocks_begun == 0 {
            self.inputs = self.describe_inputs(machine);
        }
        loop {
            for thread in self.threads.iter_mut().filter(|thread| thread.state == State::Ready) {
                Step { thread, program: &self.program, block: &mut self.block, machine }.run()?;
            }
            if self.threads.iter().all(|thread| thread.state == State::Done) {
                if self.blocks_begun == volume(self.block.shape.grid) {
                    return Ok(());
                }
                self.begin_block();
            } else if !self.threads.iter().any(|it| it.state == State::Ready) && !self.meet() && !self.open_barrier() {
                return Err(self.wake().map_or(LAUNCH_TIMEOUT, Stop::Pause));
            }
        }
    }

    /// Returns the longest time that a thread wants to sleep for.
    fn wake(&mut self) -> Option<Duration> {
        let wake = |thread: &mut Thread| {
            let State::Asleep(time) = thread.state else { return None };
            thread.state = State::Ready;
            Some(time)
        };
        self.threads.iter_mut().filter_map(wake).max()
    }

    fn begin_block(&mut self) {
        let shape = self.block.shape;
        self.block.position = position(self.blocks_begun, shape.grid);
        self.blocks_begun += 1;
        self.block.shared.fill(POISON);
        self.block.dynamic_shared.fill(POISON);
        self.threads.resize_with(shape.threads() as usize, Thread::default);
        for (thread, index) in self.threads.iter_mut().zip(0..) {
            thread.start(&self.program, self.kernel, position(index, shape.block), &self.arguments);
        }
    }

    /// No thread can run, so every lane that will join an operation of its warp has done so. False if none can go on.
    fn meet(&mut self) -> bool {
        let mut any = false;
        for warp in self.threads.chunks_mut(WARP) {
            let states: [_; WARP] = std::array::from_fn(|lane| warp.get(lane).map_or(State::Done, |it| it.state));
            for (lane, thread) in warp.iter_mut().enumerate() {
                let State::InWarp(own) = thread.state else { continue };
                let Some(result) = outcome(own, lane, &states) else { continue };
                own.to.into_iter().for_each(|to| thread.set(to, result));
                (thread.state, any) = (State::Ready, true);
            }
        }
        any
    }

    /// A barrier counts whole warps, and not the threads that have ended. False if none can open.
    fn open_barrier(&mut self) -> bool {
        let is_at =
            |thread: &Thread, barrier| matches!(thread.state, State::AtBarrier { number, .. } if number == barrier);
        let is_full = |barrier, threads: Option<u32>| {
            let has_come = |warp: &&[Thread]| warp.iter().all(|it| is_at(it, barrier) || it.state == State::Done);
            let warps = self.threads.chunks(WARP);
            match threads {
                None => warps.clone().all(|warp| has_come(&warp)),
                Some(threads) => {
                    let arrived = warps.filter(has_come).filter(|warp| warp.iter().any(|it| is_at(it, barrier)));
                    arrived.count() * WARP >= threads as usize
                }
            }
        };
        let full = self.threads.iter().find_map(|thread| match thread.state {
            State::AtBarrier { number, threads } if is_full(number, threads) => Some(number),
            _ => None,
        });
        let Some(barrier) = full else { return false };
        self.threads.iter_mut().filter(|thread| is_at(thread, barrier)).for_each(|it| it.state = State::Ready);
        true
    }

    fn describe_inputs(&self, Machine { number, memory, .. }: &mut Machine<'_>) -> String {
        let mut constants = Vec::new();
        for variable in self.program.variables.iter().filter(|variable| variable.is_constant) {
            constants.push(memory.for_kernel(*number, variable.address, variable.len).unwrap_or_default().to_vec());
        }
        let word = |bytes: &[u8]| match bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)) {
            word if memory.is_device_address(word) => "device".into(),
            word if ADDRESSES.contains(&word) => "host".into(),
            word => format!("{word:#x}"),
        };
        let words = |all: &[Vec<u8>]| all.iter().flat_map(|it| it.chunks(8)).map(word).collect::<Vec<_>>().join(",");
        format!("parameters={} constants={}", words(&self.arguments), words(&constants))
    }

    /// A line that is the same whenever a kernel is given the same shape, parameters and bytes.
    pub fn summary(&self) -> String {
        let Block { shape, read, written, .. } = &self.block;
        let [grid, block] = [shape.grid, shape.block].map(|[x, y, z]| format!("{x}x{y}x{z}"));
        let (name, shared, inputs) = (&self.program.functions[self.kernel].name, shape.dynamic_shared, &self.inputs);
        format!("kernel {name} grid={grid} block={block} shared={shared} {inputs} read={read} written={written}")
    }
}
