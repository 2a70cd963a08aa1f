//! One thread of a kernel.

#![forbid(unsafe_code)]

use std::time::Duration;

use super::grid::{Block, Machine};
use super::{
    Action, Address, CODE, DYNAMIC_SHARED, LOCAL, Program, Register, SHARED, Slot, Special, Value, WARP, WINDOW,
    WarpOperation,
};
use crate::error::{ILLEGAL_ADDRESS, INVALID_PC, LAUNCH_FAILED, MISALIGNED_ADDRESS, Result, misuse};
use crate::memory::POISON;

/// The jumps after which a thread lets the others run, in case it is waiting for one of them.
const TURN: u32 = 10_000;

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum State {
    #[default]
    Ready,
    AtBarrier {
        number: u32,
        threads: Option<u32>,
    },
    InWarp(Meeting),
    Asleep(Duration),
    Done,
}

/// What a lane brings to an operation of its warp.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Meeting {
    pub to: Option<Register>,
    pub operation: WarpOperation,
    pub value: u64,
    pub lane: usize,
    /// The lanes that it waits for.
    pub members: u32,
    /// The function, and the instruction in it.
    pub place: (usize, usize),
}

#[derive(Default, Clone, Copy)]
struct Frame {
    function: usize,
    next: usize,
    /// Where the function's registers and its memory begin.
    registers: usize,
    memory: usize,
}

#[derive(Default)]
pub struct Thread {
    pub state: State,
    position: [u32; 3],
    frame: Frame,
    /// Each with the place that it wants its result in.
    callers: Vec<(Frame, Option<Slot>)>,
    registers: Vec<u64>,
    memory: Vec<u8>,
}

impl Thread {
    pub fn start(&mut self, program: &Program, kernel: usize, position: [u32; 3], arguments: &[Vec<u8>]) {
        (self.state, self.position) = (State::Ready, position);
        self.callers.clear();
        self.registers.clear();
        self.memory.clear();
        self.enter(program, kernel);
        for (slot, bytes) in program.functions[kernel].parameters.iter().zip(arguments) {
            self.memory[slot.offset..][..slot.len].copy_from_slice(bytes);
        }
    }

    fn enter(&mut self, program: &Program, function: usize) {
        self.frame = Frame { function, next: 0, registers: self.registers.len(), memory: self.memory.len() };
        self.registers.resize(self.frame.registers + program.functions[function].registers, 0);
        self.memory.resize(self.frame.memory + program.functions[function].frame_bytes, POISON);
    }

    pub fn set(&mut self, register: Register, value: u64) {
        self.registers[self.frame.registers + register] = value;
    }

    fn pass(&mut self, (from, source): (Frame, Slot), (to, target): (Frame, Slot)) {
        let first = from.memory + source.offset;
        self.memory.copy_within(first..first + source.len.min(target.len), to.memory + target.offset);
    }
}

/// A thread with all that it can reach.
pub struct Step<'a, 'b> {
    pub thread: &'a mut Thread,
    pub program: &'a Program,
    pub block: &'a mut Block,
    pub machine: &'a mut Machine<'b>,
}

impl Step<'_, '_> {
    /// Runs until the thread has to wait, ends, or has had its turn.
    pub fn run(&mut self) -> Result<()> {
        let (program, mut jumps) = (self.program, 0);
        while self.thread.state == State::Ready && jumps < TURN {
            let instruction = &program.functions[self.thread.frame.function].code[self.thread.frame.next];
            self.thread.frame.next += 1;
            if instruction.guard.is_some_and(|(it, wanted)| (self.value(Value::Register(it)) & 1 == 1) != wanted) {
                continue;
            }
            match instruction.action {
                Action::Compute { to, ref formula, inputs: [a, b, c] } => {
                    let value = formula([self.value(a), self.value(b), self.value(c)]);
                    self.thread.set(to, value);
                }
                Action::Load { to, from, kind } => {
                    let value = self.load(self.address(from), kind.len())?;
                    self.thread.set(to, kind.integer(value) as u64);
                }
                Action::Store { to, value, len } => self.store(self.address(to), len, self.value(value))?,
                Action::Atomic { to, at, ref formula, inputs: [a, b], len } => {
                    let old = self.load(self.address(at), len)?;
                    self.store(self.address(at), len, formula([old, self.value(a), self.value(b)]))?;
                    self.thread.set(to, old);
                }
                Action::Jump(target) => (self.thread.frame.next, jumps) = (target, jumps + 1),
                Action::Call { function, ref arguments, result } => {
                    self.call(self.value(function), arguments, result)?
                }
                Action::Return => self.leave(),
                Action::Exit => self.thread.state = State::Done,
                Action::Trap => return Err(LAUNCH_FAILED),
                Action::Barrier { number, threads } => {
                    let threads = threads.map(|threads| self.value(threads) as u32);
                    self.thread.state = State::AtBarrier { number: self.value(number) as u32, threads };
                }
                Action::InWarp { to, operation, inputs } => {
                    let ([value, lane, members], frame) = (inputs.map(|input| self.value(input)), self.thread.frame);
                    let (lane, members, place) = (lane as usize % WARP, members as u32, (frame.function, frame.next));
                    self.thread.state = State::InWarp(Meeting { to, operation, value, lane, members, place });
                }
                Action::Sleep(time) => {
                    self.thread.state = State::Asleep(Duration::from_nanos((self.value(time) as u32).into()))
                }
                Action::Service { to, service, inputs } => {
                    let value = self.serve(service, inputs.map(|input| self.value(input)))?;
                    self.thread.set(to, value);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn value(&self, value: Value) -> u64 {
        match value {
            Value::Register(register) => self.thread.registers[self.thread.frame.registers + register],
            Value::Constant(constant) => constant,
            Value::Frame(offset) => LOCAL + (self.thread.frame.memory + offset) as u64,
            Value::Special(Special::Thread(axis)) => self.thread.position[axis].into(),
            Value::Special(Special::Threads(axis)) => self.block.shape.block[axis].into(),
            Value::Special(Special::Block(axis)) => self.block.position[axis].into(),
            Value::Special(Special::Blocks(axis)) => self.block.shape.grid[axis].into(),
            Value::Special(Special::Lane) => {
                let ([x, y, z], [width, height, _]) = (self.thread.position, self.block.shape.block);
                u64::from(x + width * (y + height * z)) % WARP as u64
            }
            Value::Special(Special::DynamicSharedBytes) => self.block.shape.dynamic_shared as u64,
        }
    }

    fn address(&self, address: Address) -> u64 {
        self.value(address.base).wrapping_add(address.offset)
    }

    fn bytes(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        if address & (len as u64 - 1) != 0 {
            return Err(MISALIGNED_ADDRESS);
        }
        let range = (address % WINDOW) as usize..(address % WINDOW) as usize + len;
        let found = match address - address % WINDOW {
            SHARED => self.block.shared.get_mut(range),
            DYNAMIC_SHARED => self.block.dynamic_shared.get_mut(range),
            LOCAL => self.thread.memory.get_mut(range),
            _ => self.machine.memory.for_kernel(self.machine.number, address, len),
        };
        found.ok_or(ILLEGAL_ADDRESS)
    }

    pub fn load(&mut self, address: u64, len: usize) -> Result<u64> {
        let value = self.bytes(address, len)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        if address < WINDOW {
            self.block.read.add(value, len);
        }
        Ok(value)
    }

    fn store(&mut self, address: u64, len: usize, value: u64) -> Result<()> {
        self.bytes(address, len)?.copy_from_slice(&value.to_le_bytes()[..len]);
        if address < WINDOW {
            self.block.written.add(value & u64::MAX >> (64 - 8 * len), len);
        }
        Ok(())
    }

    fn call(&mut self, address: u64, arguments: &[Slot], result: Option<Slot>) -> Result<()> {
        let index = address.wrapping_sub(CODE) as usize;
        let function = self.program.functions.get(index).ok_or(INVALID_PC)?;
        if function.parameters.len() != arguments.len() {
            misuse!("a kernel calls {} with {} arguments", function.name, arguments.len());
        }
        let (caller, thread) = (self.thread.frame, &mut *self.thread);
        thread.callers.push((caller, result));
        thread.enter(self.program, index);
        // A real driver works out how much stack a kernel needs, unless it recurses.
        let used = thread.memory.len() + 16 * thread.callers.len();
        if used > self.machine.gpu.stack_limit && thread.callers.iter().any(|(it, _)| it.function == index) {
            return Err(ILLEGAL_ADDRESS);
        }
        for (&argument, &parameter) in arguments.iter().zip(&function.parameters) {
            thread.pass((caller, argument), (thread.frame, parameter));
        }
        Ok(())
    }

    fn leave(&mut self) {
        let (callee, thread) = (self.thread.frame, &mut *self.thread);
        let Some((caller, wanted)) = thread.callers.pop() else { return thread.state = State::Done };
        if let Some((result, wanted)) = self.program.functions[callee.function].result.zip(wanted) {
            thread.pass((callee, result), (caller, wanted));
        }
        thread.frame = caller;
        thread.registers.truncate(callee.registers);
        thread.memory.truncate(callee.memory);
    }
}
