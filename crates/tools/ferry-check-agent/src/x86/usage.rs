//! What a program does with the bytes that it loads.
//!
//! Compilers load more than the source reads: a struct's padding, the neighbours of a bit field, the gaps of a strided
//! loop, both arms of a `?:`. So a load of stale or undefined bytes is a defect only if they are used, and the
//! instructions behind the load are searched for that use. Where the search loses the value, it counts as used.

#![forbid(unsafe_code)]

use ferry_check_wire::Span;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::instruction::{Code, reads, writes};
use crate::marks::VECTOR;

/// How many instructions are searched.
const LOOKAHEAD: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Computed,
    /// They are only stored elsewhere, perhaps with a struct's padding.
    Copied,
    /// Some bits are replaced and the rest stored back, as in an assignment to a bit field.
    Patched,
    /// A condition that does not depend on them decides whether they are used.
    Conditional,
    /// A part of a vector is picked: certainly the `bytes` whose bits are set, and some lanes of `grain` bytes.
    Picked {
        bytes: u64,
        grain: usize,
    },
}

impl Usage {
    fn certainly_uses(self, span: Span, byte: usize) -> bool {
        !matches!(self, Self::Picked { bytes, .. } if bytes >> ((byte - span.begin) % 64) & 1 == 0)
    }

    /// The first byte of `span` that is used although it `is_stale`.
    pub fn stale_byte(self, span: Span, is_stale: impl Fn(usize) -> bool) -> Option<usize> {
        let is_all_stale = match self {
            Self::Conditional => return None,
            Self::Picked { grain, .. } => span.range().step_by(grain).all(|lane| (lane..lane + grain).any(&is_stale)),
            _ => false,
        };
        span.range().find(|&byte| (is_all_stale || self.certainly_uses(span, byte)) && is_stale(byte))
    }

    /// The first whole value in `span` that is used although it `is_undefined`. Padding is less than a value.
    pub fn undefined_value(self, span: Span, is_undefined: impl Fn(usize) -> bool) -> Option<usize> {
        let width = match self {
            Self::Patched | Self::Conditional => return None,
            _ if span.range().all(&is_undefined) => return Some(span.begin),
            Self::Copied => 8,
            Self::Computed | Self::Picked { .. } => 4,
        };
        let values = (span.begin.next_multiple_of(width)..span.end).step_by(width).map(|begin| Span::new(begin, width));
        let is_used = |value: &Span| span.covers(*value) && self.certainly_uses(span, value.begin);
        values.filter(is_used).find(|value| value.range().all(&is_undefined)).map(|value| value.begin)
    }

    /// For a value with both uses.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Picked { bytes, grain }, Self::Picked { bytes: more, grain: other }) => {
                Self::Picked { bytes: bytes | more, grain: grain.max(other) }
            }
            // Both arms of one choice.
            (Self::Conditional, Self::Conditional) | (Self::Computed, _) | (_, Self::Computed) => Self::Computed,
            (Self::Copied, _) | (_, Self::Conditional) => self,
            _ => other,
        }
    }
}

/// What a register holds of the loaded value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Loaded,
    Derived,
}

/// What one instruction does with the value.
enum Effect {
    /// Its destination register holds the value from now on.
    Passes(Form),
    Ends(Usage),
}

/// The bytes of a vector register at the time of the load, if they are known.
pub type VectorContents<'a> = &'a dyn Fn(Register) -> Option<Vec<u8>>;

struct Search<'a> {
    load: &'a Instruction,
    contents: VectorContents<'a>,
    holders: Vec<(Register, Form)>,
    /// The registers that have been written since the load, each with whether it holds the result of a comparison.
    written: Vec<(Register, bool)>,
    taints_flags: bool,
    /// Something has been computed from the value, and has not yet turned out to be an arm of a choice.
    has_result: bool,
    usage: Option<Usage>,
}

/// Follows the value that `load` reads from memory through the code behind it.
pub fn of_load(
    code: Code,
    load: &Instruction,
    factory: &mut InstructionInfoFactory,
    contents: VectorContents<'_>,
) -> Usage {
    if is_patch(code, load, factory) {
        return Usage::Patched;
    }
    let (holders, written) = (Vec::new(), Vec::new());
    let mut search = Search { load, contents, holders, written, taints_flags: false, has_result: false, usage: None };
    for next in starting_at(code, load) {
        search.visit(&next, factory);
        if search.holders.is_empty() || search.usage == Some(Usage::Computed) {
            break;
        }
    }
    search.usage.filter(|_| !search.has_result).unwrap_or(Usage::Computed)
}

/// The load and what follows it, as long as no branch is taken.
fn starting_at(code: Code, load: &Instruction) -> impl Iterator<Item = Instruction> {
    let goes_on = |it: &Instruction| matches!(it.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch);
    let next =
        move |last: &Instruction| goes_on(last).then(|| code.instruction_at(last.next_ip() as usize)).filter(goes_on);
    // The decoder says that this reads every vector register, since it keeps their lower halves.
    let is_housekeeping = |it: &Instruction| it.mnemonic() == Mnemonic::Vzeroupper;
    std::iter::successors(Some(*load), next).take(1 + LOOKAHEAD).filter(move |it| !is_housekeeping(it))
}

/// Whether some bits are cleared and some set, and the value then goes back where it came from. With a constant, one of
/// the two steps may be all that is left.
fn is_patch(code: Code, load: &Instruction, factory: &mut InstructionInfoFactory) -> bool {
    use Mnemonic::*;
    let (mut holder, mut clears, mut sets) = (Register::None, false, false);
    for next in starting_at(code, load) {
        let mut uses = factory.info(&next).used_registers().iter().filter(|it| it.register().full_register() == holder);
        if next.ip() != load.ip() && !uses.clone().any(|used| reads(used.access())) {
            match uses.next() {
                Some(_overwritten) => return false,
                None => continue,
            }
        }
        match next.mnemonic() {
            And | Or if next.try_immediate(1).is_ok() => (clears, sets) = (true, true),
            Vpternlogd | Vpternlogq => (clears, sets) = (true, true),
            And | Pand | Vpand | Vpandd | Vpandq => clears = true,
            Or | Por | Vpor | Vpord | Vporq => sets = true,
            // Lanes whose new bits are constants take a shorter way, and a blend joins them again.
            Blendps | Blendpd | Pblendw | Vblendps | Vblendpd | Vpblendw | Vpblendd => {}
            _ if is_move(&next) || next.mnemonic() == Movzx => {}
            _ => return false,
        }
        if next.op0_kind() != OpKind::Register {
            return clears && sets && address(&next) == address(load);
        }
        holder = next.op0_register().full_register();
    }
    false
}

impl Search<'_> {
    fn form_in(&self, register: Register) -> Option<Form> {
        self.holders.iter().find(|(holder, _)| *holder == register.full_register()).map(|&(_, form)| form)
    }

    fn is_value(&self, instruction: &Instruction, operand: u32) -> bool {
        match instruction.op_kind(operand) {
            OpKind::Register => self.form_in(instruction.op_register(operand)).is_some(),
            kind => kind == OpKind::Memory && instruction.ip() == self.load.ip(),
        }
    }

    /// `None` if the register is as it was at the load.
    fn holds_comparison(&self, register: Register) -> Option<bool> {
        self.written.iter().rfind(|(written, _)| *written == register.full_register()).map(|&(_, compares)| compares)
    }

    fn visit(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let info = factory.info(instruction);
        let inputs = info.used_registers().iter().filter(|used| reads(used.access()));
        let form = inputs.filter_map(|used| self.form_in(used.register())).max();
        let form = form.or((instruction.ip() == self.load.ip()).then_some(Form::Loaded));
        let has_destination = instruction.op0_kind() == OpKind::Register && writes(info.op0_access());
        let is_address =
            info.used_memory().iter().any(|it| self.form_in(it.base()).or(self.form_in(it.index())).is_some());
        let effect = match is_address || self.taints_flags && instruction.rflags_read() != 0 {
            true => Some(Effect::Ends(Usage::Computed)),
            false => form.map(|form| self.effect(instruction, form, has_destination)),
        };

        let compares = is_comparison(instruction)
            || is_move(instruction) && self.holds_comparison(instruction.op1_register()) == Some(true);
        for used in info.used_registers().iter().filter(|used| writes(used.access())) {
            self.holders.retain(|(holder, _)| *holder != used.register().full_register());
            self.written.push((used.register().full_register(), compares));
        }
        if instruction.rflags_modified() != 0 {
            self.taints_flags = form.is_some();
        }
        match effect {
            Some(Effect::Passes(form)) => {
                self.holders.push((instruction.op0_register().full_register(), form));
                self.has_result |= form != Form::Loaded;
            }
            Some(Effect::Ends(usage)) => {
                self.has_result &= form == Some(Form::Loaded);
                self.usage = Some(self.usage.map_or(usage, |earlier| earlier.and(usage)));
            }
            None => {}
        }
    }

    fn effect(&self, instruction: &Instruction, form: Form, has_destination: bool) -> Effect {
        use Mnemonic::{Movsb, Movsq, Movsw, Movzx, Push};
        let (mnemonic, is_load) = (instruction.mnemonic(), instruction.ip() == self.load.ip());
        if !has_destination {
            let is_store = is_move(instruction) || matches!(mnemonic, Movsb | Movsw | Movsq | Push);
            return Effect::Ends(if is_store && form == Form::Loaded { Usage::Copied } else { Usage::Computed });
        }
        if is_comparison(instruction) {
            return Effect::Ends(Usage::Computed);
        }
        let picks = || picks(instruction).filter(|_| self.load.memory_size().size() >= VECTOR);
        match (self.choice(instruction).or_else(picks), form) {
            (Some(usage @ Usage::Conditional), _) | (Some(usage), Form::Loaded) => Effect::Ends(usage),
            _ if is_move(instruction) || is_load && mnemonic == Movzx => Effect::Passes(form),
            _ => Effect::Passes(Form::Derived),
        }
    }

    /// The usage, if a condition or a mask chooses between the value and something else.
    fn choice(&self, instruction: &Instruction) -> Option<Usage> {
        use Mnemonic::*;
        // The three-operand forms only write their first operand, and have their mask in the fourth.
        let last = instruction.op_count().min(3).checked_sub(1).filter(|&last| last != 0)?;
        let other = match (self.is_value(instruction, last - 1), self.is_value(instruction, last)) {
            (true, false) => last,
            (false, true) => last - 1,
            _ => return None,
        };
        let is_conditional_move = instruction.condition_code() != iced_x86::ConditionCode::None;
        // The lanes of a masked load have been narrowed already.
        let is_masked = instruction.has_op_mask() && instruction.ip() != self.load.ip();
        match instruction.mnemonic() {
            _ if is_conditional_move || is_masked && (last == 1 || !self.is_value(instruction, 0)) => {
                Some(Usage::Conditional)
            }
            Blendvps | Blendvpd | Pblendvb | Vblendvps | Vblendvpd | Vpblendvb => Some(Usage::Conditional),
            Pandn | Andnps | Andnpd | Vpandn | Vandnps | Vandnpd if other != last => Some(Usage::Conditional),
            Pand | Andps | Andpd | Vpand | Vpandd | Vpandq | Vandps | Vandpd => {
                let mask = instruction.op_register(other);
                if let Some(compares) = self.holds_comparison(mask) {
                    return compares.then_some(Usage::Conditional);
                }
                let mask = (self.contents)(mask)?;
                let bytes = mask.iter().rev().fold(0, |bits, &byte| bits << 1 | u64::from(byte != 0));
                Some(if bytes == 0 { Usage::Conditional } else { Usage::Picked { bytes, grain: 1 } })
            }
            _ => None,
        }
    }
}

fn address(it: &Instruction) -> (Register, Register, u32, u64) {
    (it.memory_base(), it.memory_index(), it.memory_index_scale(), it.memory_displacement64())
}

fn is_move(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let scalar = matches!(instruction.mnemonic(), Mov | Movd | Movq | Movss | Movsd | Vmovd | Vmovq | Vmovss | Vmovsd);
    let float =
        matches!(instruction.mnemonic(), Movaps | Movups | Movapd | Movupd | Vmovaps | Vmovups | Vmovapd | Vmovupd);
    let integer = matches!(instruction.mnemonic(), Movdqa | Movdqu | Vmovdqa | Vmovdqu | Movntdq | Vmovntdq | Movntps);
    let wide = matches!(instruction.mnemonic(), Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64);
    scalar || float || integer || wide
}

/// Whether it compares lanes, into a vector or a mask register.
fn is_comparison(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let mnemonic = instruction.mnemonic();
    let float = matches!(mnemonic, Cmpps | Cmppd | Cmpss | Cmpsd | Vcmpps | Vcmppd | Vcmpss | Vcmpsd);
    let equal = matches!(mnemonic, Pcmpeqb | Pcmpeqw | Pcmpeqd | Pcmpeqq | Vpcmpeqb | Vpcmpeqw | Vpcmpeqd | Vpcmpeqq);
    let greater = matches!(mnemonic, Pcmpgtb | Pcmpgtw | Pcmpgtd | Pcmpgtq | Vpcmpgtb | Vpcmpgtw | Vpcmpgtd | Vpcmpgtq);
    float || equal || greater || instruction.op0_register().is_k()
}

/// The usage, if the instruction takes only a part of a vector.
fn picks(instruction: &Instruction) -> Option<Usage> {
    use Mnemonic::*;
    // `pattern` has a bit for each byte of an element of `size` bytes.
    let each = |size: usize, pattern: u64| (0..64).step_by(size).fold(0, |bytes, start| bytes | pattern << start);
    let immediate = instruction.try_immediate(instruction.op_count() - 1).ok();
    // A shift by whole bytes brings a member of a struct to the front.
    let shifted = |size: usize| {
        immediate.filter(|bits| bits % 8 == 0 && bits / 8 < size as u64).map(|bits| each(size, 1 << (bits / 8)))
    };
    let (bytes, grain) = match instruction.mnemonic() {
        // A reversal keeps every lane.
        Pshufd | Vpshufd | Shufps | Vshufps | Vpermilps | Vpermq | Vpermpd if immediate == Some(0x1b) => return None,
        Shufps | Vshufps if immediate == Some(0x88) => (each(8, 0x0f), 4),
        Shufps | Vshufps if immediate == Some(0xdd) => (each(8, 0xf0), 4),
        Unpcklpd | Vunpcklpd | Punpcklqdq | Vpunpcklqdq => (each(16, 0x00ff), 4),
        Unpckhpd | Vunpckhpd | Punpckhqdq | Vpunpckhqdq => (each(16, 0xff00), 4),
        Vpmovqd | Movsldup | Vmovsldup => (each(8, 0x0f), 4),
        Movshdup | Vmovshdup => (each(8, 0xf0), 4),
        Vpmovqw => (each(8, 0b11), 1),
        Vpmovqb => (each(8, 0b1), 1),
        Vpmovdw => (each(4, 0b11), 1),
        Vpmovdb => (each(4, 0b1), 1),
        Vpmovwb => (each(2, 0b1), 1),
        Psrlw | Psraw | Vpsrlw | Vpsraw => (shifted(2)?, 1),
        Psrld | Psrad | Vpsrld | Vpsrad => (shifted(4)?, 1),
        Psrlq | Vpsrlq | Vpsraq => (shifted(8)?, 1),
        Pslld | Vpslld if matches!(immediate, Some(16 | 24)) => (each(4, 0b1), 1),
        Psllq | Vpsllq if matches!(immediate, Some(32 | 48 | 56)) => (each(8, 0b1), 1),
        Pshufb | Vpshufb | Vpermb | Vpermt2b | Vpermi2b => (0, 1),
        Pshuflw | Pshufhw | Vpshuflw | Vpshufhw | Pblendw | Vpblendw | Vpermw | Vpermt2w | Vpermi2w => (0, 2),
        Shufps | Shufpd | Pshufd | Unpcklps | Unpckhps | Punpckldq | Punpckhdq | Movlhps | Movhlps | Blendps
        | Blendpd | Palignr | Insertps | Vshufps | Vshufpd | Vpshufd | Vunpcklps | Vunpckhps | Vpunpckldq
        | Vpunpckhdq | Vmovlhps | Vmovhlps | Vblendps | Vblendpd | Vpblendd | Vpalignr | Vinsertps | Vpermps
        | Vpermpd | Vpermd | Vpermq | Vpermilps | Vpermilpd | Vperm2f128 | Vperm2i128 | Vinsertf128 | Vinserti128
        | Vpermt2ps | Vpermt2pd | Vpermt2d | Vpermt2q | Vpermi2ps | Vpermi2pd | Vpermi2d | Vpermi2q | Valignd
        | Valignq => (0, 4),
        _ => return None,
    };
    Some(Usage::Picked { bytes, grain })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::memory::address_of;

    const EVEN_WORDS: Usage = Usage::Picked { bytes: 0x0f0f_0f0f_0f0f_0f0f, grain: 4 };

    /// `code` is in hexadecimal. Every vector register holds 0xff in each word of four bytes.
    fn usage(code: &[&str]) -> Usage {
        let digits = code.concat();
        let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
        let code: Vec<_> = bytes.chain([0xc3; 16]).collect();
        let contents = |_| Some([0xff, 0, 0, 0].repeat(4));
        of_load(
            Code::IN_PLACE,
            &Code::IN_PLACE.instruction_at(address_of(code.as_ptr())),
            &mut InstructionInfoFactory::new(),
            &contents,
        )
    }

    #[test]
    fn a_vector_is_classed_by_what_follows_its_load() {
        let [load, pass_on, store, add, reverse] = ["0f1007", "0f28c8", "0f110e", "0f58d0", "660f70c01b"];
        let [even, odd, and, compare_others] = ["0fc6c288", "0fc6cadd", "660fdbc3", "660f76dc"];
        assert_eq!(usage(&[load, pass_on, store]), Usage::Copied);
        assert_eq!(usage(&[load, pass_on, store, add]), Usage::Computed);
        assert_eq!(usage(&[load, even, add]), EVEN_WORDS);
        assert_eq!(usage(&[load, reverse, add]), Usage::Computed);
        assert_eq!(usage(&[load, pass_on, even, odd]), Usage::Picked { bytes: u64::MAX, grain: 4 });
        assert_eq!(usage(&[load, and, add]), Usage::Picked { bytes: 0x1111, grain: 1 });
        assert_eq!(usage(&[load, compare_others, and, add]), Usage::Conditional);
    }

    #[test]
    fn clearing_the_upper_halves_neither_uses_a_value_nor_loses_it() {
        let [load, store, clear, add] = ["c5fe6f06", "c5fe7f07", "c5f877", "0f58d0"];
        assert_eq!(usage(&[load, store, clear]), Usage::Copied);
        assert_eq!(usage(&[load, store, clear, add]), Usage::Computed);
    }

    #[test]
    fn an_arm_of_a_choice_is_not_used_unless_it_decides() {
        let [load, increment, test_other, test_it] = ["8b06", "ffc0", "85d2", "85c0"];
        let [choose, pass_on, store] = ["0f44d0", "89c2", "8916"];
        assert_eq!(usage(&[load, increment, test_other, choose, store]), Usage::Conditional);
        assert_eq!(usage(&[load, increment, choose, store]), Usage::Computed);
        assert_eq!(usage(&[load, test_it, choose, store]), Usage::Computed);
        assert_eq!(usage(&[load, pass_on, increment, "85c9", choose, store]), Usage::Computed);
    }

    #[test]
    fn a_patch_goes_back_where_it_came_from() {
        let [load, and, or, store_back, store_elsewhere] = ["8b06", "21f8", "09c8", "8906", "8902"];
        assert_eq!(usage(&["800f01"]), Usage::Patched);
        assert_eq!(usage(&[load, and, or, store_back]), Usage::Patched);
        assert_eq!(usage(&[load, and, or, store_elsewhere]), Usage::Computed);
        assert_eq!(usage(&[load, and, store_back]), Usage::Computed);
        let [load, and, or, blend, store_back] = ["0f1006", "660fdbc1", "660febc2", "660f3a0ec303", "0f1106"];
        assert_eq!(usage(&[load, and, or, blend, store_back]), Usage::Patched);
    }

    #[test]
    fn padding_and_unpicked_lanes_are_not_used() {
        let (vector, second_word) = (Span::new(32, 16), |byte| (36..40).contains(&byte));
        assert_eq!(Usage::Computed.undefined_value(vector, second_word), Some(36));
        assert_eq!(Usage::Copied.undefined_value(vector, second_word), None);
        assert_eq!(Usage::Copied.undefined_value(Span::new(36, 4), second_word), Some(36));
        assert_eq!(EVEN_WORDS.stale_byte(vector, second_word), None);
        assert_eq!(EVEN_WORDS.stale_byte(vector, |byte| byte == 41), Some(41));
        assert_eq!(Usage::Picked { bytes: 0, grain: 4 }.stale_byte(vector, |byte| byte % 4 == 0), Some(32));
        assert_eq!(Usage::Picked { bytes: 0, grain: 1 }.stale_byte(vector, |byte| byte % 4 == 0), None);
    }
}
