//! Copies a function, with a check in front of each instruction that uses memory.
//!
//! ```text
//!          test dword gs:[rdi], INVALID | OUTSIDE       stub:  unless the site is muted,
//!          jnz stub                                            call the hook with the program's registers
//! passed:  mov dword gs:[rdi], <this writer>                   jmp passed
//!          add [rdi], eax
//! ```
//!
//! The copy has the stack layout of the original, and calls the originals of other functions.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use ferry_check_wire::Span;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register, RflagsBits,
};

use super::assembler::{
    ADD, Assembler, BELOW, COMPARE, LOAD, Memory, NOT_BELOW, NOT_ZERO, OR, Pending, RAX, STORE, SUBTRACT, TEST, ZERO,
};
use crate::marks::{INVALID, OUTSIDE, UNKNOWN_WRITER, VECTOR};
use crate::x86::instruction::{reads, writes};

/// What a function may use below the stack pointer.
pub const RED_ZONE: usize = 128;
/// A frame of this size could step over the guard at the end of its stack.
const LARGE_FRAME: u64 = 256 << 10;
/// How many instructions are searched for a use of the flags.
const LOOKAHEAD: usize = 48;
const WIDEST_ACCESS: usize = 64;

/// Why the hook is called.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// The function has not been copied yet.
    FirstCall,
    /// The thread has not run a copy before.
    NewThread,
    LargeFrame(usize),
    /// With its writer if the code leaves the marking to the hook.
    Access(Option<[u8; 4]>),
}

/// A place in the copy that may call the hook.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub reason: Reason,
    pub original: usize,
    /// The word that holds the round until which the site is muted. For a first call, it holds where calls go.
    pub word: usize,
}

/// Where an instruction has got to.
#[derive(Debug, Clone, Copy)]
pub struct Placement {
    pub original: usize,
    /// The part of its check that uses the marks. Going on at the end of this leaves them out.
    pub check: Span,
}

/// What the generated code refers to.
#[derive(Clone, Copy)]
pub struct Environment {
    /// A word near the code that holds the hook's address.
    pub hook: usize,
    /// Words near the code, with the bits that forbid a read in each byte.
    pub unreadable: usize,
    /// The address of the count of rounds.
    pub round: usize,
    /// Offsets of thread-local variables.
    pub spills: usize,
    pub is_adopted: usize,
    pub caller: usize,
}

impl Environment {
    fn spill(&self, index: usize) -> Memory {
        Memory::thread_local(self.spills.wrapping_add(index * size_of::<usize>()))
    }

    /// Calls the hook for a new site. No register or flag changes.
    pub fn call_hook(&self, code: &mut Assembler, sites: &mut Vec<Site>, site: Site) {
        code.move_stack(-(RED_ZONE as isize));
        code.push(sites.len() as u32);
        code.call_through(Memory::near(self.hook));
        code.move_stack((RED_ZONE + size_of::<usize>()) as isize);
        sites.push(site);
    }
}

/// What a check must put back before the program goes on.
#[derive(Clone, Copy, Default)]
struct Saved {
    register: Option<u8>,
    flags: bool,
}

/// The part of a check that is seldom run. It is placed behind the function.
struct Stub {
    jumps: Vec<Pending>,
    saved: Saved,
    reason: Reason,
    original: usize,
    passed: usize,
}

pub struct Translator<'a> {
    pub environment: Environment,
    pub code: Assembler,
    pub sites: &'a mut Vec<Site>,
    /// By the start of an instruction's check.
    pub placements: &'a mut BTreeMap<usize, Placement>,
    /// Gives an instruction the marks that it is to leave.
    pub new_writer: &'a dyn Fn(usize) -> [u8; 4],
}

impl Translator<'_> {
    /// `bytes` are those of the function at `entry`. Returns the copy's entry, unless they are not all instructions.
    pub fn function(&mut self, entry: usize, bytes: &[u8]) -> Option<usize> {
        let mut decoder = Decoder::with_ip(64, bytes, entry as u64, DecoderOptions::NONE);
        let (mut instructions, mut displacements) = (Vec::new(), Vec::new());
        while decoder.can_decode() {
            let instruction = Some(decoder.decode()).filter(|it| !it.is_invalid())?;
            displacements.push(decoder.get_constant_offsets(&instruction).displacement_offset());
            instructions.push(instruction);
        }
        let function = Span::new(entry, bytes.len());
        let has_switch = instructions.iter().any(|it| it.flow_control() == FlowControl::IndirectBranch);
        let table = has_switch.then(|| self.jump_table(function));

        self.code.align(16);
        let (start, mut factory) = (self.code.here(), InstructionInfoFactory::new());
        let mut stubs = vec![self.greet_new_threads(entry)];
        let (mut starts, mut branches) = (BTreeMap::new(), Vec::new());
        for (index, (instruction, displacement)) in instructions.iter().zip(displacements).enumerate() {
            let (original, begin) = (instruction.ip() as usize, self.code.here());
            starts.insert(original, begin);
            let check = self.check(instruction, &mut factory, || needs_flags(&instructions, index), &mut stubs);
            self.placements.insert(begin, Placement { original, check });
            self.name_caller(instruction, function);
            let own = &bytes[original - entry..][..instruction.len()];
            match table.filter(|_| instruction.flow_control() == FlowControl::IndirectBranch) {
                Some(table) if self.jump_by_table(instruction, table) => {}
                _ => branches.extend(self.copy(instruction, own, displacement)),
            }
        }
        self.code.jump_to(function.end);
        for (jump, target) in branches {
            self.code.aim(jump, starts.get(&target).copied().unwrap_or(target));
        }
        if let Some(table) = table {
            starts.iter().for_each(|(original, &copy)| self.code.set_word(table + 8 * (3 + original - entry), copy));
        }
        stubs.into_iter().for_each(|stub| self.stub(stub));
        Some(start)
    }

    /// The function's start and length, the address of what follows, and then where a jump to each byte is to go.
    fn jump_table(&mut self, function: Span) -> usize {
        let table = self.code.word(function.begin);
        [function.len(), table + 24].into_iter().chain(function.range()).for_each(|word| _ = self.code.word(word));
        table
    }

    /// Keeps a `switch` inside the copy.
    fn jump_by_table(&mut self, jump: &Instruction, table: usize) -> bool {
        let (target, saved) = (self.environment.spill(3), Saved { register: Some(RAX), flags: true });
        match Memory::operand_of(jump) {
            _ if jump.op0_kind() == OpKind::Register => self.code.store_register(target, jump.op0_register()),
            Some(operand) => {
                self.code.op(STORE, RAX, self.environment.spill(0));
                self.code.op(LOAD, RAX, operand);
                self.code.op(STORE, RAX, target);
                self.code.op(LOAD, RAX, self.environment.spill(0));
            }
            None => return false,
        }
        self.save(saved);
        self.code.op(LOAD, RAX, target);
        self.code.op(SUBTRACT, RAX, Memory::near(table));
        self.code.op(COMPARE, RAX, Memory::near(table + 8));
        let leaves = self.code.jump_if(NOT_BELOW);
        self.code.multiply_by_eight(RAX);
        self.code.op(ADD, RAX, Memory::near(table + 16));
        self.code.op(LOAD, RAX, Memory::at(RAX));
        self.code.op(STORE, RAX, target);
        self.code.aim(leaves, self.code.here());
        self.restore(saved);
        self.code.jump_through(target);
        true
    }

    /// Returns a jump that is still to be aimed, and its original target.
    fn copy(&mut self, instruction: &Instruction, bytes: &[u8], displacement: usize) -> Option<(Pending, usize)> {
        if instruction.op0_kind() != OpKind::NearBranch64 {
            let mut bytes = bytes.to_vec();
            if instruction.is_ip_rel_memory_operand() {
                let distance =
                    instruction.ip_rel_memory_address().wrapping_sub((self.code.here() + bytes.len()) as u64);
                bytes[displacement..][..4].copy_from_slice(&(distance as u32).to_le_bytes());
            }
            self.code.raw(&bytes);
            return None;
        }
        let jump = match *bytes {
            _ if instruction.is_call_near() => self.code.relative(&[0xe8]),
            _ if instruction.is_jmp_short_or_near() => self.code.jump(),
            [.., opcode, _] if instruction.is_jcc_short() => self.code.jump_if(opcode + 0x10),
            [ref opcode @ .., _, _, _, _] => self.code.relative(opcode),
            // `loop` and `jrcxz` have no long form, so they hop to a jump that is otherwise skipped.
            _ => {
                self.code.raw(&[&bytes[..bytes.len() - 1], &[2, 0xeb, 5]].concat());
                self.code.jump()
            }
        };
        Some((jump, instruction.near_branch_target() as usize))
    }

    fn greet_new_threads(&mut self, entry: usize) -> Stub {
        self.code.test_bits(Memory::thread_local(self.environment.is_adopted), &[1]);
        let jumps = vec![self.code.jump_if(ZERO)];
        Stub { jumps, saved: Saved::default(), reason: Reason::NewThread, original: entry, passed: self.code.here() }
    }

    /// What `memcpy` and its kin write counts as written by the instruction that calls them.
    fn name_caller(&mut self, instruction: &Instruction, function: Span) {
        let leaves = match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => true,
            FlowControl::UnconditionalBranch => !function.holds(instruction.near_branch_target() as usize),
            _ => false,
        };
        if leaves {
            let writer = (self.new_writer)(instruction.ip() as usize);
            self.code.store_bytes(Memory::thread_local(self.environment.caller), &writer);
        }
    }

    /// Returns the part that uses the marks.
    fn check(
        &mut self,
        instruction: &Instruction,
        factory: &mut InstructionInfoFactory,
        needs_flags: impl Fn() -> bool,
        stubs: &mut Vec<Stub>,
    ) -> Span {
        let original = instruction.ip() as usize;
        if let Some(len) = frame_len(instruction).filter(|&len| len >= LARGE_FRAME) {
            let site = Site { reason: Reason::LargeFrame(len as usize), original, word: 0 };
            self.environment.call_hook(&mut self.code, self.sites, site);
        }
        if instruction.is_string_instruction() {
            let (saved, reason) =
                (Saved { register: None, flags: true }, Reason::Access(Some((self.new_writer)(original))));
            self.save(saved);
            stubs.push(Stub { jumps: vec![self.code.jump()], saved, reason, original, passed: self.code.here() });
            self.restore(saved);
        }
        let operand = (0..instruction.op_count()).find(|&operand| instruction.op_kind(operand) == OpKind::Memory);
        let access = operand.map(|operand| factory.info(instruction).op_access(operand));
        let (reads, writes) = (access.is_some_and(reads), access.is_some_and(writes));
        let len = instruction.memory_size().size();
        let memory =
            Memory::operand_of(instruction).filter(|it| !it.is_on_stack() && (1..=WIDEST_ACCESS).contains(&len));
        let Some(memory) = memory.filter(|_| reads || writes) else { return Span::default() };

        let writer = writes.then(|| if len < 4 { UNKNOWN_WRITER } else { (self.new_writer)(original) });
        // Only the hook can tell which lanes are enabled.
        let is_masked = is_masked(instruction);
        let register = (len >= VECTOR && len.is_multiple_of(8)).then(|| memory.spare_register());
        let saved = Saved { register, flags: needs_flags() };
        self.save(saved);
        let begin = self.code.here();
        let jumps = if reads || is_masked { self.test_all(memory, len, register) } else { self.test_ends(memory, len) };
        let reason = Reason::Access(writer.filter(|_| is_masked));
        stubs.push(Stub { jumps, saved, reason, original, passed: self.code.here() });
        if let Some(writer) = writer.filter(|_| !is_masked) {
            self.mark(memory, len, register, writer);
        }
        let check = Span { begin, end: self.code.here() };
        self.restore(saved);
        check
    }

    fn test_all(&mut self, memory: Memory, len: usize, register: Option<u8>) -> Vec<Pending> {
        let Some(register) = register else {
            let test = |(offset, width)| {
                self.code.test_bits(memory.marks(offset), &[INVALID | OUTSIDE; 4][..width]);
                self.code.jump_if(NOT_ZERO)
            };
            return pieces(len).map(test).collect();
        };
        for offset in (0..len).step_by(8) {
            self.code.op(if offset == 0 { LOAD } else { OR }, register, memory.marks(offset));
        }
        self.code.op(TEST, register, Memory::near(self.environment.unreadable));
        vec![self.code.jump_if(NOT_ZERO)]
    }

    /// Objects lie further apart than any access is wide, so a write whose ends are inside is inside.
    fn test_ends(&mut self, memory: Memory, len: usize) -> Vec<Pending> {
        let test = |offset| {
            self.code.test_bits(memory.marks(offset), &[OUTSIDE]);
            self.code.jump_if(NOT_ZERO)
        };
        [0, len - 1].into_iter().take(len).map(test).collect()
    }

    fn mark(&mut self, memory: Memory, len: usize, register: Option<u8>, writer: [u8; 4]) {
        let Some(register) = register else {
            return pieces(len)
                .for_each(|(offset, width)| self.code.store_bytes(memory.marks(offset), &writer[..width]));
        };
        self.code.load_constant(register, u32::from_le_bytes(writer) as usize * 0x1_0000_0001);
        (0..len).step_by(8).for_each(|offset| self.code.op(STORE, register, memory.marks(offset)));
    }

    fn stub(&mut self, Stub { jumps, saved, reason, original, passed }: Stub) {
        let (word, spill) = (self.code.word(0), self.environment.spill(3));
        jumps.into_iter().for_each(|jump| self.code.aim(jump, self.code.here()));
        self.code.op(STORE, RAX, spill);
        self.code.load_constant(RAX, self.environment.round);
        self.code.op(LOAD, RAX, Memory::at(RAX));
        self.code.op(COMPARE, RAX, Memory::near(word));
        self.code.op(LOAD, RAX, spill);
        let muted = self.code.jump_if(BELOW);
        self.code.aim(muted, passed);
        self.restore(saved);
        self.environment.call_hook(&mut self.code, self.sites, Site { reason, original, word });
        self.save(saved);
        self.code.jump_to(passed);
    }

    fn save(&mut self, saved: Saved) {
        if saved.flags {
            self.code.op(STORE, RAX, self.environment.spill(1));
            self.code.flags_to_rax();
            self.code.op(STORE, RAX, self.environment.spill(2));
            self.code.op(LOAD, RAX, self.environment.spill(1));
        }
        saved.register.into_iter().for_each(|register| self.code.op(STORE, register, self.environment.spill(0)));
    }

    fn restore(&mut self, saved: Saved) {
        saved.register.into_iter().for_each(|register| self.code.op(LOAD, register, self.environment.spill(0)));
        if saved.flags {
            self.code.op(LOAD, RAX, self.environment.spill(2));
            self.code.flags_from_rax();
            self.code.op(LOAD, RAX, self.environment.spill(1));
        }
    }
}

/// Cuts `len` bytes into offsets and widths that an immediate operand can have.
fn pieces(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let piece = move |offset: usize| (offset < len).then(|| (offset, 1 << (len - offset).min(4).ilog2()));
    std::iter::successors(piece(0), move |(offset, width)| piece(offset + width))
}

fn is_masked(instruction: &Instruction) -> bool {
    use Mnemonic::{Vmaskmovpd, Vmaskmovps, Vpmaskmovd, Vpmaskmovq};
    instruction.has_op_mask() || matches!(instruction.mnemonic(), Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq)
}

fn frame_len(instruction: &Instruction) -> Option<u64> {
    let makes_frame = instruction.mnemonic() == Mnemonic::Sub && instruction.op0_register() == Register::RSP;
    instruction.try_immediate(1).ok().filter(|&len| makes_frame && len <= u32::MAX.into())
}

/// Whether the flags may be read, from the instruction at `index` on, before they are set again.
fn needs_flags(instructions: &[Instruction], mut index: usize) -> bool {
    use RflagsBits as Flag;
    let mut old = Flag::OF | Flag::SF | Flag::ZF | Flag::AF | Flag::CF | Flag::PF;
    for _ in 0..LOOKAHEAD {
        let Some(next) = instructions.get(index).filter(|next| next.rflags_read() & old == 0) else { return true };
        old &= !next.rflags_modified();
        index = match next.flow_control() {
            _ if old == 0 => return false,
            FlowControl::Call | FlowControl::IndirectCall | FlowControl::Return => return false,
            FlowControl::Next => index + 1,
            FlowControl::UnconditionalBranch => {
                instructions.binary_search_by_key(&next.near_branch_target(), Instruction::ip).unwrap_or(usize::MAX)
            }
            _ => return true,
        };
    }
    true
}

#[test]
fn flags_are_kept_only_where_they_are_read() {
    let needs = |bytes: &[u8]| needs_flags(&Vec::from_iter(Decoder::new(64, bytes, DecoderOptions::NONE)), 0);
    assert!(needs(&[0x8b, 0x07, 0x74, 0x00]), "mov eax, [rdi]; jz");
    assert!(needs(&[0xff, 0x07, 0x11, 0xc0]), "inc dword [rdi]; adc eax, eax");
    assert!(!needs(&[0x03, 0x07, 0x74, 0x00]), "add eax, [rdi]; jz");
    assert!(!needs(&[0x8b, 0x07, 0xeb, 0x02, 0x74, 0x00, 0xc3]), "mov eax, [rdi]; jmp over a jz; ret");
    assert_eq!(Vec::from_iter(pieces(7)), [(0, 4), (4, 2), (6, 1)]);
}
