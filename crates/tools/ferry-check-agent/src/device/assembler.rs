//! Encodes the few instructions that instrumentation is made of.

#![forbid(unsafe_code)]

use iced_x86::Instruction;

/// Registers, by their numbers in instructions.
pub const RAX: u8 = 0;
const RSP: u8 = 4;

const FS: u8 = 0x64;
const GS: u8 = 0x65;

/// Opcodes whose operands are a register and memory.
pub const LOAD: u8 = 0x8b;
pub const STORE: u8 = 0x89;
pub const ADD: u8 = 0x03;
pub const OR: u8 = 0x0b;
pub const SUBTRACT: u8 = 0x2b;
pub const COMPARE: u8 = 0x3b;
pub const TEST: u8 = 0x85;
const LEA: u8 = 0x8d;

/// The second bytes of conditional jumps.
pub const BELOW: u8 = 0x82;
pub const NOT_BELOW: u8 = 0x83;
pub const ZERO: u8 = 0x84;
pub const NOT_ZERO: u8 = 0x85;

#[derive(Clone, Copy, Default)]
pub struct Memory {
    segment: Option<u8>,
    base: Option<u8>,
    /// With its scale.
    index: Option<(u8, u32)>,
    displacement: usize,
    /// Whether the displacement is a whole address, near the code.
    is_near: bool,
}

impl Memory {
    /// `None` if it has a segment, a vector of indices or a short address, or if it is too far for a displacement.
    pub fn operand_of(instruction: &Instruction) -> Option<Self> {
        let number = |register: iced_x86::Register| match register {
            iced_x86::Register::None | iced_x86::Register::RIP => Some(None),
            _ => register.is_gpr64().then(|| Some(register.number() as u8)),
        };
        let memory = Self {
            segment: None,
            base: number(instruction.memory_base())?,
            index: number(instruction.memory_index())?.map(|index| (index, instruction.memory_index_scale())),
            displacement: instruction.memory_displacement64() as usize,
            is_near: instruction.is_ip_rel_memory_operand(),
        };
        let has_segment = matches!(instruction.memory_segment(), iced_x86::Register::FS | iced_x86::Register::GS);
        let fits = memory.is_near || (memory.displacement as isize).unsigned_abs() < (i32::MAX - 64) as usize;
        (fits && !has_segment).then_some(memory)
    }

    pub fn near(address: usize) -> Self {
        Self { displacement: address, is_near: true, ..Self::default() }
    }

    pub fn at(base: u8) -> Self {
        Self { base: Some(base), ..Self::default() }
    }

    /// A variable of the running thread.
    pub fn thread_local(offset: usize) -> Self {
        Self { segment: Some(FS), displacement: offset, ..Self::default() }
    }

    /// The marks of the bytes from `offset` on.
    pub fn marks(self, offset: usize) -> Self {
        Self { segment: Some(GS), displacement: self.displacement.wrapping_add(offset), ..self }
    }

    pub fn is_on_stack(self) -> bool {
        self.base == Some(RSP)
    }

    /// A register that is no part of the address, and that compilers use late.
    pub fn spare_register(self) -> u8 {
        let is_used = |number| self.base == Some(number) || self.index.is_some_and(|(index, _)| index == number);
        [11, 10].into_iter().find(|&number| !is_used(number)).unwrap_or(9)
    }
}

/// A jump whose target is still to be given.
pub struct Pending(usize);

pub struct Assembler {
    /// Where the code will lie.
    origin: usize,
    pub bytes: Vec<u8>,
}

impl Assembler {
    pub fn new(origin: usize) -> Self {
        Self { origin, bytes: Vec::new() }
    }

    pub fn here(&self) -> usize {
        self.origin + self.bytes.len()
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn align(&mut self, boundary: usize) {
        self.bytes.resize(self.here().next_multiple_of(boundary) - self.origin, 0xcc);
    }

    /// A word of data. Returns its address.
    pub fn word(&mut self, value: usize) -> usize {
        self.align(size_of::<usize>());
        self.raw(&value.to_le_bytes());
        self.here() - size_of::<usize>()
    }

    pub fn set_word(&mut self, address: usize, value: usize) {
        self.bytes[address - self.origin..][..size_of::<usize>()].copy_from_slice(&value.to_le_bytes());
    }

    /// `width` is that of the operands in bytes, and `register` may be an extension of the opcode.
    fn encode(&mut self, width: usize, opcode: u8, register: u8, memory: Memory, immediate: &[u8]) {
        let (index, scale) = memory.index.unwrap_or((RSP, 1));
        self.bytes.extend(memory.segment.into_iter().chain((width == 2).then_some(0x66)));
        let high_bits = register >> 3 << 2 | index >> 3 << 1 | memory.base.unwrap_or(0) >> 3;
        self.raw(&[0x40 | u8::from(width == 8) << 3 | high_bits, opcode]);
        let (register, scaled) = ((register & 7) << 3, (scale.ilog2() as u8) << 6 | (index & 7) << 3);
        let mut displacement = memory.displacement;
        match memory.base {
            Some(base) if i8::try_from(displacement as isize).is_ok() => {
                self.raw(&[0x44 | register, scaled | base & 7, displacement as u8]);
                return self.raw(immediate);
            }
            Some(base) => self.raw(&[0x84 | register, scaled | base & 7]),
            None if memory.is_near => {
                self.raw(&[0x05 | register]);
                displacement = displacement.wrapping_sub(self.here() + 4 + immediate.len());
            }
            None => self.raw(&[0x04 | register, scaled | 5]),
        }
        self.raw(&(displacement as u32).to_le_bytes());
        self.raw(immediate);
    }

    /// One of the opcodes above, on 64 bits.
    pub fn op(&mut self, opcode: u8, register: u8, memory: Memory) {
        self.encode(8, opcode, register, memory, &[]);
    }

    /// `bits` has one, two or four bytes.
    pub fn test_bits(&mut self, memory: Memory, bits: &[u8]) {
        self.encode(bits.len(), if bits.len() == 1 { 0xf6 } else { 0xf7 }, 0, memory, bits);
    }

    /// `value` has one, two or four bytes.
    pub fn store_bytes(&mut self, memory: Memory, value: &[u8]) {
        self.encode(value.len(), if value.len() == 1 { 0xc6 } else { 0xc7 }, 0, memory, value);
    }

    pub fn load_constant(&mut self, register: u8, value: usize) {
        self.raw(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.raw(&value.to_le_bytes());
    }

    pub fn multiply_by_eight(&mut self, register: u8) {
        self.op(LEA, register, Memory { index: Some((register, 8)), ..Memory::default() });
    }

    pub fn store_register(&mut self, memory: Memory, register: iced_x86::Register) {
        self.op(STORE, register.number() as u8, memory);
    }

    /// It leaves the flags alone.
    pub fn move_stack(&mut self, distance: isize) {
        self.op(LEA, RSP, Memory { displacement: distance as usize, ..Memory::at(RSP) });
    }

    pub fn push(&mut self, value: u32) {
        self.raw(&[0x68]);
        self.raw(&value.to_le_bytes());
    }

    pub fn call_through(&mut self, memory: Memory) {
        self.encode(4, 0xff, 2, memory, &[]);
    }

    pub fn jump_through(&mut self, memory: Memory) {
        self.encode(4, 0xff, 4, memory, &[]);
    }

    pub fn relative(&mut self, opcode: &[u8]) -> Pending {
        self.raw(opcode);
        self.raw(&[0; 4]);
        Pending(self.bytes.len())
    }

    pub fn jump(&mut self) -> Pending {
        self.relative(&[0xe9])
    }

    pub fn jump_if(&mut self, condition: u8) -> Pending {
        self.relative(&[0x0f, condition])
    }

    pub fn aim(&mut self, Pending(end): Pending, target: usize) {
        let distance = target.wrapping_sub(self.origin + end) as u32;
        self.bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }

    pub fn jump_to(&mut self, target: usize) {
        let jump = self.jump();
        self.aim(jump, target);
    }

    /// Puts the flags into `ax`, which is far cheaper than `pushf` and `popf`.
    pub fn flags_to_rax(&mut self) {
        self.raw(&[0x9f, 0x0f, 0x90, 0xc0]);
    }

    pub fn flags_from_rax(&mut self) {
        self.raw(&[0x04, 0x7f, 0x9e]);
    }
}

#[test]
fn an_operand_is_encoded_as_it_was_decoded() {
    let decode = |bytes: &[u8], at| iced_x86::Decoder::with_ip(64, bytes, at, 0).decode();
    let address = |it: &Instruction| (it.memory_base(), it.memory_index(), it.memory_index_scale());
    let loads: [&[u8]; 5] = [
        &[0x8b, 0x07],
        &[0x43, 0x8b, 0x44, 0xe5, 0xf8],
        &[0x41, 0x8b, 0x84, 0x24, 0, 1, 0, 0],
        &[0x8b, 0x04, 0x8d, 8, 0, 0, 0],
        &[0x8b, 0x05, 0, 2, 0, 0],
    ];
    for load in loads.map(|bytes| decode(bytes, 0x1000)) {
        let mut code = Assembler::new(0x9000);
        code.test_bits(Memory::operand_of(&load).unwrap().marks(4), &[1, 2]);
        let test = decode(&code.bytes, 0x9000);
        assert_eq!(
            (test.len(), test.memory_segment(), test.immediate16()),
            (code.bytes.len(), iced_x86::Register::GS, 0x201)
        );
        assert_eq!(address(&test), address(&load));
        assert_eq!(test.memory_displacement64(), load.memory_displacement64().wrapping_add(4));
    }
}
