//! Finds the `declare target` variables of files in which GCC has not listed them.
//!
//! A region is passed the address of every other variable. So they are the ones that its code, or code that it calls,
//! refers to directly. Finding too many does no harm, since one that is not certain is copied as its clauses say.

use ferry_model::HostAddr;
use foldhash::{HashMap, HashSet};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::elf::symbol_at;
use super::{Object, Variable};

/// Their second argument is a region's function.
const LAUNCHES: [&[u8]; 2] = [b"GOMP_target_ext", b"GOACC_parallel_keyed"];
const VARIABLE_SECTIONS: [&str; 4] = [".data", ".bss", ".ldata", ".lbss"];
/// The only form of the unwinder's index that linkers write: 32-bit offsets from its start.
const INDEX_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

/// One file's code. Addresses are those in memory.
struct Code<'a> {
    object: &'a Object,
    /// The starts of its functions, in order.
    functions: Vec<usize>,
    imports: HashMap<usize, &'a [u8]>,
}

/// Fails with the path of a file that has such variables, and no symbols for them.
pub fn variables(objects: &mut [Object]) -> Result<Vec<Variable>, String> {
    let is_unlisted = |object: &Object| !object.has_tables() && object.has_offload_code();
    if !objects.iter().any(is_unlisted) {
        return Ok(Vec::new());
    }
    // The executable comes first, and may hold a library's variable.
    let is_searched = |index: usize, object: &Object| index == 0 || object.has_offload_code();
    for (_, object) in objects.iter_mut().enumerate().filter(|(index, object)| is_searched(*index, object)) {
        object.symbols = object.elf.symbols();
    }
    let searched = objects.iter().enumerate().filter(|(index, object)| is_searched(*index, object));
    let files = Vec::from_iter(searched.map(|(_, object)| Code::of(object)));
    let mut exports = HashMap::default();
    for Code { object, .. } in files.iter().rev() {
        exports.extend(object.elf.exports().map(|symbol| (symbol.name, object.in_memory(symbol.range).begin.0)));
    }

    // Each address is certain if a region itself has it. A function that it calls may also name a `link` variable.
    let mut pending = Vec::from_iter(files.iter().filter(|it| is_unlisted(it.object)).flat_map(Code::regions));
    let (mut visited, mut found) = (HashSet::default(), Vec::new());
    while let Some((address, is_certain)) = pending.pop() {
        let Some(code) = files.iter().find(|code| code.object.extent.holds(HostAddr(address))) else { continue };
        if !visited.insert((address, is_certain)) {
            continue;
        }
        if let Some(name) = code.import_at(address) {
            pending.extend(exports.get(name).map(|&address| (address, is_certain)));
        } else if code.is_function(address) {
            for instruction in code.function(address) {
                let target = Some(instruction.near_branch_target() as usize).filter(|&it| it != 0);
                pending.extend(target.filter(|&it| code.is_entry(it) && it != address).map(|it| (it, false)));
                pending.extend(code.operands(&instruction).map(|it| (it, is_certain)));
            }
        } else {
            code.add_variables(address, is_certain, &mut found)?;
        }
    }
    Ok(found)
}

impl<'a> Code<'a> {
    fn of(object: &'a Object) -> Self {
        let start = object.elf.segments(|it| it.p_type == libc::PT_GNU_EH_FRAME).next().unwrap_or_default();
        let index = object.elf.bytes_at(start.start).and_then(|bytes| bytes.get(..start.len()));
        let pairs = index.filter(|index| index.starts_with(&INDEX_HEADER)).and_then(|index| index.get(12..));
        let origin = object.in_memory(start).begin.0;
        let function =
            |&[a, b, c, d, ..]: &[u8; 8]| origin.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize);
        let functions = pairs.unwrap_or_default().as_chunks().0.iter().map(function).collect();
        let slots = object.elf.references().into_iter().map(|it| (it.slot.wrapping_add(object.bias), it.name));
        let got = [".got", ".got.plt"].map(|name| object.in_memory(object.elf.section(name).unwrap_or_default()));
        let imports = slots.filter(|(slot, _)| got.iter().any(|table| table.holds(HostAddr(*slot)))).collect();
        Self { object, functions, imports }
    }

    fn is_function(&self, address: usize) -> bool {
        self.functions.binary_search(&address).is_ok()
    }

    fn is_entry(&self, address: usize) -> bool {
        self.is_function(address) || self.import_at(address).is_some()
    }

    fn decode(&self, address: usize, len: usize) -> impl Iterator<Item = Instruction> + use<> {
        let bytes = self.object.elf.bytes_at(address.wrapping_sub(self.object.bias)).unwrap_or_default();
        Decoder::with_ip(64, &bytes[..len.min(bytes.len())], address as u64, DecoderOptions::NONE).into_iter()
    }

    fn function(&self, start: usize) -> impl Iterator<Item = Instruction> + use<> {
        let next = self.functions.get(self.functions.partition_point(|&other| other <= start));
        self.decode(start, next.map_or(usize::MAX, |next| next - start))
    }

    /// The symbol that `address` is the slot of, or the stub.
    fn import_at(&self, address: usize) -> Option<&'a [u8]> {
        let stub = || {
            let jump = self.decode(address, 16).find(|it| it.mnemonic() != Mnemonic::Endbr64)?;
            let is_stub = jump.flow_control() == FlowControl::IndirectBranch && jump.is_ip_rel_memory_operand();
            self.imports.get(&(jump.ip_rel_memory_address() as usize)).filter(|_| is_stub)
        };
        self.imports.get(&address).or_else(stub).copied()
    }

    /// The addresses that an instruction holds, other than that of a direct jump or call.
    fn operands(&self, instruction: &Instruction) -> impl Iterator<Item = usize> {
        let is_fixed = self.object.elf.is_fixed();
        (0..instruction.op_count()).filter_map(move |index| match instruction.op_kind(index) {
            OpKind::Memory if is_fixed || instruction.is_ip_rel_memory_operand() => {
                Some(instruction.memory_displacement64() as usize)
            }
            OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64 if is_fixed => {
                Some(instruction.immediate(index) as usize)
            }
            _ => None,
        })
    }

    /// The functions of its regions. Where the argument of a launch cannot be followed, all that its caller names.
    fn regions(&self) -> Vec<(usize, bool)> {
        let (mut regions, mut is_launch) = (Vec::new(), HashMap::default());
        for &start in &self.functions {
            let (mut registers, mut named, mut is_unclear) = (HashMap::default(), Vec::new(), false);
            for instruction in self.function(start) {
                let function = self.operands(&instruction).find(|&address| self.is_function(address));
                named.extend(function);
                if instruction.flow_control() != FlowControl::Next {
                    let target =
                        self.operands(&instruction).next().unwrap_or(instruction.near_branch_target() as usize);
                    let launches = || self.import_at(target).is_some_and(|name| LAUNCHES.contains(&name));
                    if *is_launch.entry(target).or_insert_with(launches) {
                        let region = registers.get(&Register::RSI).copied().flatten();
                        regions.extend(region.map(|region| (region, true)));
                        is_unclear |= region.is_none();
                    }
                    // Only straight code is followed.
                    registers.clear();
                } else if instruction.op0_kind() == OpKind::Register {
                    let is_move = instruction.mnemonic() == Mnemonic::Mov;
                    let moved = registers.get(&instruction.op1_register().full_register()).filter(|_| is_move);
                    registers.insert(instruction.op0_register().full_register(), function.or(moved.copied().flatten()));
                }
            }
            regions.extend(named.into_iter().filter(|_| is_unclear).map(|function| (function, false)));
        }
        regions
    }

    /// An address that is not a variable's start may also be that of the next one, less a lower bound.
    fn add_variables(&self, address: usize, is_certain: bool, found: &mut Vec<Variable>) -> Result<(), String> {
        let Object { elf, symbols, bias, path, .. } = self.object;
        let address = address.wrapping_sub(*bias);
        let mut sections = VARIABLE_SECTIONS.iter().filter_map(|name| elf.section(name));
        let Some(section) = sections.find(|section| section.contains(&address)) else { return Ok(()) };
        let own = symbol_at(symbols, address);
        let is_start = own.is_some_and(|own| own.range.start == address);
        let next = symbols.get(symbols.partition_point(|symbol| symbol.range.start <= address));
        let next = next.filter(|next| !is_start && section.contains(&next.range.start));
        if own.is_none() && elf.section(".symtab").is_none() {
            return Err(path.clone());
        }
        let range = |symbol: &super::Symbol<'_>| self.object.in_memory(symbol.range.clone());
        found.extend(
            own.into_iter().chain(next).map(|it| Variable { range: range(it), is_linked: !(is_certain && is_start) }),
        );
        Ok(())
    }
}
