//! An interpreter for the PTX that LLVM emits.
//!
//! Every address is generic. Shared memory, a thread's own memory and code each have a window that no host or device
//! address lies in, so `cvta` changes nothing. Parameters lie in the thread's own memory, beside its local variables.

mod arithmetic;
mod body;
mod grid;
mod link;
mod services;
mod thread;
mod tokens;

pub use grid::{Grid, Machine, Shape};

const WARP: usize = 32;
const WINDOW: u64 = 1 << 56;
const SHARED: u64 = WINDOW;
const DYNAMIC_SHARED: u64 = 2 * WINDOW;
const LOCAL: u64 = 3 * WINDOW;
const CODE: u64 = 4 * WINDOW;

pub struct Program {
    pub functions: Vec<Function>,
    variables: Vec<Variable>,
    pub shared_bytes: usize,
}

pub struct Variable {
    name: String,
    pub address: u64,
    pub len: usize,
    is_constant: bool,
}

#[derive(Default)]
pub struct Function {
    name: String,
    is_kernel: bool,
    pub max_threads: Option<u32>,
    pub parameters: Vec<Slot>,
    result: Option<Slot>,
    registers: usize,
    frame_bytes: usize,
    code: Vec<Instruction>,
}

/// Bytes of a function's frame.
#[derive(Clone, Copy)]
pub struct Slot {
    pub offset: usize,
    pub len: usize,
}

/// A register holds 64 bits, of which those above an instruction's type mean nothing.
type Register = usize;

#[derive(Clone, Copy)]
enum Value {
    Register(Register),
    Constant(u64),
    /// The address of this offset in the running function's frame.
    Frame(usize),
    Special(Special),
}

#[derive(Clone, Copy)]
enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Lane,
    DynamicSharedBytes,
}

#[derive(Clone, Copy)]
struct Address {
    base: Value,
    offset: u64,
}

type Formula = Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>;

struct Instruction {
    /// A predicate, and the value for which the instruction runs.
    guard: Option<(Register, bool)>,
    action: Action,
}

enum Action {
    Compute {
        to: Register,
        formula: Formula,
        inputs: [Value; 3],
    },
    Load {
        to: Register,
        from: Address,
        kind: arithmetic::Type,
    },
    Store {
        to: Address,
        value: Value,
        len: usize,
    },
    /// The formula takes the old value and the two inputs.
    Atomic {
        to: Register,
        at: Address,
        formula: Formula,
        inputs: [Value; 2],
        len: usize,
    },
    Jump(usize),
    Call {
        function: Value,
        arguments: Vec<Slot>,
        result: Option<Slot>,
    },
    Return,
    Exit,
    Trap,
    Barrier {
        number: Value,
        threads: Option<Value>,
    },
    /// The inputs are a value, a lane or a distance, and the lanes that take part.
    InWarp {
        to: Option<Register>,
        operation: WarpOperation,
        inputs: [Value; 3],
    },
    Sleep(Value),
    Service {
        to: Register,
        service: services::Service,
        inputs: [Value; 2],
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WarpOperation {
    ShuffleDown,
    ShuffleFrom,
    Ballot,
    Sync,
    ActiveMask,
}

impl Program {
    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().find(|variable| variable.name == name)
    }

    pub fn kernel(&self, name: &str) -> Option<usize> {
        self.functions.iter().position(|function| function.is_kernel && function.name == name)
    }

    pub fn release(&self, memory: &mut crate::memory::Memory) {
        self.variables.iter().for_each(|variable| _ = memory.release(variable.address, |_| true));
    }
}
