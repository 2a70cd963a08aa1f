//! Which bytes an instruction reads and writes.

use ferry_check_wire::{PAGE, Span};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register, UsedMemory};
use libc::{REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RSI};

use super::instruction::{Code, reads, writes};
use super::usage::{self, Usage};
use crate::marks::VECTOR;
use crate::platform::context::Context;
use crate::platform::{memory, thread, unwind};

/// The most bytes that a string function looks at in one go.
const WIDEST_ROUND: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct Access {
    pub span: Span,
    pub reads: bool,
    pub writes: bool,
}

pub struct Fault {
    code: Code,
    instruction: Instruction,
    pub accesses: Vec<Access>,
    /// For `rep movs` and `rep stos`: the repetitions that the accesses stand for.
    repetitions: Option<usize>,
}

pub struct Disassembler {
    factory: InstructionInfoFactory,
    system_code: Vec<Span>,
    comparisons: [Span; 2],
}

impl Disassembler {
    pub fn new(system_code: Vec<Span>) -> Self {
        unsafe extern "C" {
            fn bcmp();
        }
        // The decoder builds its tables on first use.
        Code::IN_PLACE.instruction_at(reads as *const () as usize);
        let comparisons = [libc::memcmp as *const (), bcmp as *const ()].map(unwind::function_extent);
        Self { factory: InstructionInfoFactory::new(), system_code, comparisons }
    }

    /// Decodes the instruction that is about to run, with all its repetitions.
    pub fn whole(&mut self, code: Code, context: &Context, address: usize) -> Fault {
        let instruction = code.instruction_at(context.code());
        let repetitions = is_repeated(&instruction, context).then(|| context.get(REG_RCX));
        self.decode(code, instruction, repetitions, context, address)
    }

    /// Decodes the instruction that has faulted at `address`, as far as it stays on its current pages.
    pub fn fault(&mut self, context: &Context, address: usize) -> Fault {
        let instruction = Code::IN_PLACE.instruction_at(context.code());
        self.decode(Code::IN_PLACE, instruction, repetitions(&instruction, context), context, address)
    }

    fn decode(
        &mut self,
        code: Code,
        instruction: Instruction,
        repetitions: Option<usize>,
        context: &Context,
        address: usize,
    ) -> Fault {
        let operands = self.factory.info(&instruction).used_memory();
        let accesses = |operand| accesses(&instruction, operand, repetitions.unwrap_or(1), context, address);
        let mut fault =
            Fault { code, instruction, accesses: operands.iter().flat_map(accesses).collect(), repetitions };
        fault.accesses.sort_by_key(|access| !access.reads);
        if self.system_code.iter().any(|code| code.holds(context.code())) {
            self.discount_overreading(&mut fault, context);
        }
        // Whatever was decoded, the page that has faulted must be dealt with.
        fault.accesses.push(Access { span: Span::new(address, 1), reads: false, writes: false });
        fault
    }

    /// String functions load whole vectors around the bytes that they were asked about.
    fn discount_overreading(&mut self, fault: &mut Fault, context: &Context) {
        let is_vector = fault.repetitions.is_none() && fault.instruction.memory_size().size() >= VECTOR;
        if !is_vector || self.usage(fault, context) == Usage::Copied {
            return;
        }
        let compares = self.comparisons.iter().any(|code| code.holds(context.code()));
        for access in fault.accesses.iter_mut().filter(|access| !access.writes) {
            let is_argument = [REG_RDI, REG_RSI].iter().any(|&register| context.get(register) == access.span.begin);
            // Near the end of a page they align their pointer downwards first.
            let may_be_early = access.span.begin.is_multiple_of(16) && access.span.begin % PAGE >= PAGE - WIDEST_ROUND;
            match (compares, is_argument && (compares || !may_be_early)) {
                (true, true) => access.span = access.span.clipped(Span::new(access.span.begin, context.get(REG_RDX))),
                (true, false) => {}
                (false, true) => access.span = Span::new(access.span.begin, 1),
                (false, false) => access.reads = false,
            }
        }
    }

    pub fn usage(&mut self, fault: &Fault, context: &Context) -> Usage {
        let contents = |register: Register| {
            let bytes = (0..register.size()).map(|byte| context.vector_byte(register.number(), byte));
            register.is_vector_register().then(|| bytes.collect())
        };
        usage::of_load(fault.code, &fault.instruction, &mut self.factory, &contents)
    }
}

/// Whether it is a `rep movs` or a `rep stos` that goes upwards.
fn is_repeated(instruction: &Instruction, context: &Context) -> bool {
    let fills = matches!(instruction.mnemonic(), Mnemonic::Stosb | Mnemonic::Stosw | Mnemonic::Stosd | Mnemonic::Stosq);
    let copies = instruction.op1_kind() == OpKind::MemorySegRSI && instruction.op0_kind() == OpKind::MemoryESRDI;
    instruction.has_rep_prefix() && (fills || copies) && !context.copies_downwards()
}

/// How much of a `rep movs` or `rep stos` stays on its current pages.
fn repetitions(instruction: &Instruction, context: &Context) -> Option<usize> {
    if !is_repeated(instruction, context) {
        return None;
    }
    let fills = instruction.op1_kind() != OpKind::MemorySegRSI;
    let (to, from) = (context.get(REG_RDI), context.get(REG_RSI));
    let room =
        if fills { PAGE - to % PAGE } else { (PAGE - to % PAGE).min(PAGE - from % PAGE).min(to.wrapping_sub(from)) };
    Some(context.get(REG_RCX).min(room / instruction.memory_size().size())).filter(|&count| count > 1)
}

fn accesses(
    instruction: &Instruction,
    operand: &UsedMemory,
    count: usize,
    context: &Context,
    faulted: usize,
) -> Vec<Access> {
    let value = |register: Register, _, _| match register {
        Register::FS => Some(thread::control_block() as u64),
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr() => Some(context.general(register.full_register().number()) as u64),
        _ => None,
    };
    let size = if instruction.is_string_instruction() { instruction.memory_size() } else { operand.memory_size() };
    let (reads, writes) = (reads(operand.access()), writes(operand.access()));
    // Of a gather or a scatter, only the element that has faulted is known.
    let begin = operand.virtual_address(0, value).map_or(faulted, |address| address as usize);
    let access = Access { span: Span::new(begin, size.size().saturating_mul(count)), reads, writes };
    match instruction.mnemonic() {
        // This is how a sequentially consistent store is made.
        Mnemonic::Xchg => vec![Access { reads: false, ..access }],
        Mnemonic::Vmaskmovps | Mnemonic::Vmaskmovpd | Mnemonic::Vpmaskmovd | Mnemonic::Vpmaskmovq => {
            let mask = |byte| context.vector_byte(instruction.op1_register().number(), byte) >> 7;
            let width = size.element_size();
            let lanes = (0..size.element_count()).map(|lane| u64::from(mask((lane + 1) * width - 1)) << lane).sum();
            access.masked(lanes, width)
        }
        _ if instruction.has_op_mask() && size.element_count() > 1 => {
            let lanes = context.mask_register(instruction.op_mask().number()) & u64::MAX >> (64 - size.element_count());
            access.masked(lanes, size.element_size())
        }
        _ => vec![access],
    }
}

impl Access {
    /// One access for each run of enabled lanes. A read with holes is not reported.
    fn masked(self, lanes: u64, width: usize) -> Vec<Self> {
        let (firsts, lasts) = (lanes & !(lanes << 1), lanes & !(lanes >> 1));
        let numbers = |bits: u64| (0..u64::BITS as usize).filter(move |lane| bits >> lane & 1 == 1);
        let reads = self.reads && firsts.count_ones() == 1;
        let span =
            |(first, last): (usize, usize)| Span::new(self.span.begin + first * width, (last + 1 - first) * width);
        numbers(firsts).zip(numbers(lasts)).map(|run| Self { span: span(run), reads, ..self }).collect()
    }
}

impl Fault {
    /// Each page that is touched, and whether it is written.
    pub fn pages(&self) -> Vec<(Span, bool)> {
        let touched = self.accesses.iter().flat_map(|access| access.span.pages().map(|page| (page, access.writes)));
        let mut pages: Vec<_> = touched.collect();
        pages.sort_by_key(|&(page, writes)| (page, !writes));
        pages.dedup_by_key(|(page, _)| *page);
        pages
    }

    /// Does the repetitions of a string instruction, which would otherwise be a step each. Says whether it did.
    pub fn repeat(&self, context: &mut Context) -> bool {
        let (to, from) = (context.get(REG_RDI), context.get(REG_RSI));
        let Some(count) = self.repetitions.filter(|_| memory::is_writable(to)) else { return false };
        let width = self.instruction.memory_size().size();
        let target = Span::new(to, count * width);
        if self.instruction.op1_kind() == OpKind::MemorySegRSI {
            // SAFETY: this is what the program asked for, and a source that cannot be read would have faulted first.
            unsafe { memory::pointer::<u8>(to).copy_from(memory::pointer(from), target.len()) };
            context.set(REG_RSI, from + target.len());
        } else {
            let value = context.get(REG_RAX).to_le_bytes();
            // SAFETY: this is what the program asked for.
            unsafe { memory::bytes_mut(target) }.chunks_mut(width).for_each(|it| it.copy_from_slice(&value[..width]));
        }
        context.set(REG_RDI, target.end);
        context.set(REG_RCX, context.get(REG_RCX) - count);
        true
    }
}

#[test]
fn a_masked_store_leaves_its_holes_alone() {
    let store = Access { span: Span::new(100, 64), reads: false, writes: true };
    let runs = |lanes, width| store.masked(lanes, width).iter().map(|run| run.span).collect::<Vec<_>>();
    assert_eq!(runs(0b1011, 8), [Span::new(100, 16), Span::new(124, 8)]);
    assert_eq!(runs(u64::MAX, 1), [store.span]);
    assert_eq!(runs(0, 8), []);
}
