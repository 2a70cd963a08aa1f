//! Reads instructions from memory.

use ferry_check_wire::Span;
use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, OpAccess};

use crate::platform::memory;

const LONGEST_INSTRUCTION: usize = 15;

/// Where the bytes of code are to be read: so much above its addresses.
#[derive(Clone, Copy)]
pub struct Code {
    pub shift: usize,
}

impl Code {
    pub const IN_PLACE: Self = Self { shift: 0 };

    /// `address` must be the start of an instruction that can run.
    pub fn instruction_at(self, address: usize) -> Instruction {
        let decode = |span| {
            // SAFETY: the page of an instruction is mapped, and so is the next one if the instruction reaches into it.
            let mut decoder =
                Decoder::with_ip(64, unsafe { memory::bytes(span) }, address as u64, DecoderOptions::NONE);
            let instruction = decoder.decode();
            (decoder.last_error() != DecoderError::NoMoreBytes).then_some(instruction)
        };
        let longest = Span::new(address.wrapping_add(self.shift), LONGEST_INSTRUCTION);
        decode(longest.clipped(Span::page_of(longest.begin))).or_else(|| decode(longest)).unwrap_or_default()
    }
}

pub fn reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}
