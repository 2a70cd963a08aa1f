//! The variables of a running program, and the storage that each of them stands for.
//!
//! A Fortran array with a descriptor stands for its data. Members are listed as `grid%u` or `grid->u`.

use std::cell::RefCell;

use gimli::{AttributeValue, EvaluationResult, Expression, Location, UnitOffset, UnitRef, Value};

use crate::KERNEL_PREFIX;
use crate::dwarf::{Globals, Lines, Reader};
use crate::entries::{self, Entry, children, follow, members, name, number, size, type_of};

/// How far members are followed, and into how many elements of an array of structs.
const DEPTH: usize = 5;
const ELEMENTS: usize = 16;
/// Of one scope. Linked structures would yield more without end.
const MOST: usize = 20_000;

/// A struct that the optimiser has taken apart is put together again at this address, where no memory can be.
const ASSEMBLED: usize = 1 << 62;
const MAX_ASSEMBLED: usize = 4096;

/// How C++'s containers and smart pointers give their data.
pub const GETTERS: [&str; 2] = [DATA, GET];
const DATA: &str = ".data()";
const GET: &str = ".get()";

/// As people write it: `solver->u` for `solver.get()->u`.
pub fn without_get(expression: &str) -> String {
    expression.replace(".get()->", "->")
}

/// The state of one call.
pub struct Machine<'a> {
    /// Where the file starts in memory.
    pub start: usize,
    /// By DWARF number, for those that a call preserves.
    pub register: &'a dyn Fn(u16) -> Option<usize>,
    /// The canonical frame address.
    pub frame: usize,
    /// Reads up to a word. Any address may be given.
    pub read: &'a dyn Fn(usize, usize) -> Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variable {
    pub expression: String,
    /// Of its declaration.
    pub line: u32,
    pub module: Option<String>,
    pub access: Access,
    pub content: Content,
}

/// Who else may name a variable of C++.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Plain,
    /// It lies in `this`, so the other member functions call it the same.
    Own,
    /// It lies in a member of another object that is not public.
    Private,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// The length of an explicit-shape dummy array is not known.
    Object {
        begin: usize,
        len: Option<usize>,
    },
    Pointer {
        value: usize,
        element: usize,
    },
    /// A container of the standard library holds this pointer.
    Inside(usize),
    /// The same, for one that has one of the [`GETTERS`].
    Elements {
        value: usize,
        element: usize,
        count: Option<usize>,
        getter: &'static str,
    },
    Integer(usize),
    /// It has been optimised away.
    Unknown,
}

/// A call of a function, which may have been inlined.
#[derive(Debug, Clone, Default)]
pub struct Call {
    pub position: Option<(String, u32)>,
    pub variables: Vec<Variable>,
}

impl Lines {
    /// The calls that return to `offset` from the file's start in memory, outermost first.
    pub fn calls(&self, offset: usize, machine: Option<&Machine<'_>>) -> Vec<Call> {
        let code = (self.start + offset as u64).saturating_sub(1);
        let Ok(mut frames) = self.context.find_frames(code).skip_all_loads() else { return Vec::new() };
        let call = |frame: addr2line::Frame<'_, Reader>| {
            let position = frame.location.and_then(|it| Some((it.file?.into(), it.line.filter(|&line| line != 0)?)));
            Call { position, variables: Vec::new() }
        };
        let mut calls = Vec::from_iter(std::iter::from_fn(|| frames.next().ok()?).map(call));
        calls.reverse();
        if let Some(innermost) = calls.last_mut().filter(|call| call.position.is_none()) {
            innermost.position = self.of_call(offset);
        }
        if let (Some(machine), Some(unit)) = (machine, self.context.find_dwarf_and_unit(code).skip_all_loads())
            && let Ok(root) = unit.entry(unit.header.root_offset())
        {
            let mut search = Search::new(self, unit, machine, code);
            search.scope(&root, None, &mut calls);
        }
        calls
    }

    /// The variables of modules, namespaces, files and Fortran's main program, which other procedures can use.
    pub fn globals(&self, machine: &Machine<'_>) -> Vec<Variable> {
        let mut found = Vec::new();
        for Globals { unit, entries } in self.globals.get_or_init(|| self.index_globals()) {
            let Ok(unit) = self.dwarf.unit(unit.clone()) else { continue };
            let mut search = Search::new(self, unit.unit_ref(&self.dwarf), machine, 0);
            for (offset, module) in entries {
                search.module = module.clone().filter(|_| search.fortran);
                unit.entry(*offset).iter().for_each(|entry| search.variable(entry));
                if let Some(namespace) = module.as_ref().filter(|_| !search.fortran) {
                    search.found.iter_mut().for_each(|it| it.expression = format!("{namespace}::{}", it.expression));
                }
                found.append(&mut search.found);
            }
        }
        found
    }

    fn index_globals(&self) -> Vec<Globals> {
        fn visit(
            unit: UnitRef<'_, Reader>,
            scope: &Entry,
            module: Option<&str>,
            found: &mut Vec<(UnitOffset, Option<String>)>,
        ) {
            for entry in children(unit, scope) {
                match entry.tag() {
                    gimli::DW_TAG_variable if entry.attr(gimli::DW_AT_location).is_some() => {
                        found.push((entry.offset(), module.map(String::from)));
                    }
                    gimli::DW_TAG_module => visit(unit, &entry, name(unit, &entry).as_deref(), found),
                    gimli::DW_TAG_common_block => visit(unit, &entry, None, found),
                    gimli::DW_TAG_namespace => match name(unit, &entry) {
                        Some(name) if name == "std" || name.starts_with("__") => {}
                        Some(name) => {
                            visit(unit, &entry, Some(&module.map_or(name.clone(), |it| format!("{it}::{name}"))), found)
                        }
                        None => visit(unit, &entry, module, found),
                    },
                    _ if entry.attr(gimli::DW_AT_main_subprogram).is_some() => visit(unit, &entry, None, found),
                    _ => {}
                }
            }
        }
        let mut headers = self.dwarf.units();
        let index = |header: gimli::UnitHeader<Reader>| {
            let (unit, mut entries) = (self.dwarf.unit(header.clone()).ok()?, Vec::new());
            visit(unit.unit_ref(&self.dwarf), &unit.entry(header.root_offset()).ok()?, None, &mut entries);
            (!entries.is_empty()).then_some(Globals { unit: header, entries })
        };
        std::iter::from_fn(|| headers.next().ok()?).filter_map(index).collect()
    }
}

/// Where a variable is.
#[derive(Clone, Copy)]
enum Place {
    Memory(usize),
    Value(usize),
}

struct Search<'a> {
    unit: UnitRef<'a, Reader>,
    machine: &'a Machine<'a>,
    /// From an address in the file to one in memory.
    shift: u64,
    /// The address in the file of the running instruction, or zero.
    code: u64,
    base: Option<usize>,
    fortran: bool,
    module: Option<String>,
    line: u32,
    access: Access,
    found: Vec<Variable>,
    /// The bytes at [`ASSEMBLED`], where they are known.
    assembled: RefCell<Vec<Option<u8>>>,
}

impl<'a> Search<'a> {
    fn new(file: &Lines, unit: UnitRef<'a, Reader>, machine: &'a Machine<'a>, code: u64) -> Self {
        let (shift, fortran) = ((machine.start as u64).wrapping_sub(file.start), entries::is_fortran(unit));
        Self {
            unit,
            machine,
            shift,
            code,
            base: None,
            fortran,
            module: None,
            line: 0,
            access: Access::Plain,
            found: Vec::new(),
            assembled: RefCell::default(),
        }
    }

    /// `level` counts the inlined calls that the scope lies in.
    fn scope(&mut self, scope: &Entry, level: Option<usize>, calls: &mut [Call]) {
        for entry in children(self.unit, scope) {
            match entry.tag() {
                gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter => {
                    if let Some(call) = level.and_then(|level| calls.get_mut(level)) {
                        self.variable(&entry);
                        call.variables.append(&mut self.found);
                    }
                }
                gimli::DW_TAG_namespace | gimli::DW_TAG_module => self.scope(&entry, None, calls),
                gimli::DW_TAG_common_block => self.scope(&entry, level, calls),
                gimli::DW_TAG_subprogram if self.is_running(&entry) => {
                    self.base = self.word(&entry, gimli::DW_AT_frame_base, None);
                    self.function(&entry, 0, calls);
                }
                // Fortran's internal procedures lie in their host.
                gimli::DW_TAG_subprogram if self.fortran => self.scope(&entry, None, calls),
                gimli::DW_TAG_lexical_block if self.is_running(&entry) => self.scope(&entry, level, calls),
                gimli::DW_TAG_inlined_subroutine if self.is_running(&entry) => {
                    level.iter().for_each(|level| self.function(&entry, level + 1, calls));
                }
                _ => {}
            }
        }
    }

    fn function(&mut self, entry: &Entry, level: usize, calls: &mut [Call]) {
        self.scope(entry, Some(level), calls);
        if self.fortran && level + 1 == calls.len() {
            self.host_version(entry, level, calls);
        }
        // An inlined copy leaves out the variables that it has no trace of.
        let origin = follow(self.unit, entry, gimli::DW_AT_abstract_origin);
        let Some((origin, call)) = origin.zip(calls.get_mut(level)) else { return };
        let unit = self.unit;
        for name in children(unit, &origin).iter().filter_map(|child| name(unit, child)) {
            self.add(&name, Content::Unknown);
        }
        call.variables.append(&mut self.found);
    }

    /// A launch is followed by the region's version for the host, whose arguments are known where the originals are not.
    fn host_version(&mut self, function: &Entry, level: usize, calls: &mut [Call]) -> Option<()> {
        let start = |entry: Entry| {
            let origin = follow(self.unit, &entry, gimli::DW_AT_abstract_origin)?;
            name(self.unit, &origin).filter(|name| name.starts_with(KERNEL_PREFIX))?;
            Some((self.unit.die_ranges(&entry).ok()?.next().ok()??.begin, entry))
        };
        let later = children(self.unit, function).into_iter().filter_map(start).filter(|it| it.0 > self.code);
        let (code, region) = later.min_by_key(|it| it.0)?;
        let running = std::mem::replace(&mut self.code, code);
        self.scope(&region, Some(level), calls);
        self.code = running;
        Some(())
    }

    fn is_running(&self, entry: &Entry) -> bool {
        let Ok(mut ranges) = self.unit.die_ranges(entry) else { return false };
        std::iter::from_fn(|| ranges.next().ok()?).any(|range| (range.begin..range.end).contains(&self.code))
    }

    fn variable(&mut self, entry: &Entry) {
        let origin = follow(self.unit, entry, gimli::DW_AT_abstract_origin);
        let declaration = origin.as_ref().unwrap_or(entry);
        let Some(name) = name(self.unit, declaration).filter(|name| !name.starts_with('.')) else { return };
        self.line = number(declaration, gimli::DW_AT_decl_line).unwrap_or(0) as u32;
        self.access = if name == "this" && !self.fortran { Access::Own } else { Access::Plain };
        let place = match number(entry, gimli::DW_AT_const_value) {
            Some(value) => Some(Place::Value(value)),
            None => self.place(entry, gimli::DW_AT_location, None),
        };
        match (place, type_of(self.unit, declaration)) {
            (Some(place), Some(kind)) => self.describe(&name, place, &kind, 0),
            _ => self.add(&name, Content::Unknown),
        }
    }

    fn add(&mut self, expression: &str, content: Content) {
        let (expression, module) = (expression.into(), self.module.clone());
        self.found.push(Variable { expression, line: self.line, module, access: self.access, content });
    }

    fn describe(&mut self, expression: &str, place: Place, kind: &Entry, depth: usize) {
        if depth > DEPTH || self.found.len() >= MOST {
            return;
        }
        let value = |len: usize| match place {
            Place::Memory(address) => self.read(address, len.min(8)),
            Place::Value(value) => Some(value & (usize::MAX >> (64 - 8 * len.clamp(1, 8)))),
        };
        let inner = type_of(self.unit, kind);
        match (kind.tag(), place) {
            (gimli::DW_TAG_base_type, _) => {
                let len = size(self.unit, kind);
                let integers = [gimli::DW_ATE_signed, gimli::DW_ATE_unsigned].map(AttributeValue::Encoding);
                let is_integer = kind.attr_value(gimli::DW_AT_encoding).is_some_and(|it| integers.contains(&it));
                let value = len.filter(|_| is_integer).and_then(value);
                if let Place::Memory(begin) = place {
                    self.add(expression, Content::Object { begin, len });
                }
                self.add(expression, value.map_or(Content::Unknown, Content::Integer));
            }
            (gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type, _) => {
                let (Some(value), Some(inner)) = (value(8).filter(|&value| value != 0), inner) else {
                    return self.add(expression, Content::Unknown);
                };
                if self.fortran || kind.tag() == gimli::DW_TAG_reference_type {
                    return self.describe(expression, Place::Memory(value), &inner, depth + 1);
                }
                let element = size(self.unit, &inner).unwrap_or(0);
                self.add(expression, Content::Pointer { value, element });
                let prefix = if expression == "this" { String::new() } else { format!("{expression}->") };
                self.members(&prefix, value, &inner, depth + 1);
            }
            (gimli::DW_TAG_array_type, Place::Memory(address)) => _ = self.array(expression, address, kind, depth),
            (_, Place::Memory(begin)) => {
                self.owned(expression, begin, kind, depth);
                self.members(&format!("{expression}{}", if self.fortran { "%" } else { "." }), begin, kind, depth);
                self.add(expression, Content::Object { begin, len: size(self.unit, kind) });
            }
            _ => {}
        }
    }

    fn members(&mut self, prefix: &str, begin: usize, holder: &Entry, depth: usize) {
        for member in members(self.unit, holder) {
            let offset = number(&member, gimli::DW_AT_data_member_location);
            let (Some(offset), Some(kind)) = (offset, type_of(self.unit, &member)) else { continue };
            let (address, outer) = (begin.wrapping_add(offset), self.access);
            if !self.fortran && !prefix.is_empty() && !entries::is_public(holder, &member) {
                self.access = Access::Private;
            }
            match name(self.unit, &member) {
                // Such names are the standard library's own, and cannot be written in a clause.
                Some(name) if name.starts_with("_M_") || name.starts_with("__") => {
                    for value in self.pointers(address, &kind, 0).into_iter().filter_map(|(value, _)| value) {
                        self.add(prefix.trim_end_matches(['.', '-', '>']), Content::Inside(value));
                    }
                }
                Some(name) => self.describe(&format!("{prefix}{name}"), Place::Memory(address), &kind, depth + 1),
                None => self.members(prefix, address, &kind, depth),
            }
            self.access = outer;
        }
    }

    /// What a `std::vector` or a smart pointer owns. In libstdc++ and libc++, its first pointer leads there.
    fn owned(&mut self, expression: &str, begin: usize, kind: &Entry, depth: usize) -> Option<()> {
        let getter = match name(self.unit, kind)?.split_once('<')?.0 {
            "vector" => DATA,
            "unique_ptr" | "shared_ptr" => GET,
            _ => return None,
        };
        let pointers = self.pointers(begin, kind, 0);
        let Some((value, inner)) = pointers.first().and_then(|(value, kind)| value.zip(type_of(self.unit, kind)))
        else {
            self.add(expression, Content::Unknown);
            return None;
        };
        let element = size(self.unit, &inner).filter(|_| value != 0)?;
        let end = pointers.get(1).and_then(|(end, _)| *end).filter(|_| getter == DATA);
        let count = end.and_then(|end| end.checked_sub(value)?.checked_div(element));
        self.add(expression, Content::Elements { value, element, count, getter });
        if getter == GET {
            self.members(&format!("{expression}{GET}->"), value, &inner, depth + 1);
        }
        Some(())
    }

    /// Each pointer in an object, with its type.
    fn pointers(&self, address: usize, kind: &Entry, depth: usize) -> Vec<(Option<usize>, Entry)> {
        if kind.tag() == gimli::DW_TAG_pointer_type {
            return vec![(self.read(address, 8), kind.clone())];
        }
        let inside = |member: &Entry| {
            let offset = number(member, gimli::DW_AT_data_member_location).filter(|_| depth < entries::DEEPEST)?;
            Some(self.pointers(address.wrapping_add(offset), &type_of(self.unit, member)?, depth + 1))
        };
        members(self.unit, kind).iter().filter_map(inside).flatten().collect()
    }

    fn array(&mut self, expression: &str, address: usize, kind: &Entry, depth: usize) -> Option<()> {
        let begin = match kind.attr(gimli::DW_AT_data_location) {
            Some(_) => self.word(kind, gimli::DW_AT_data_location, Some(address)).filter(|&data| data != 0)?,
            None => address,
        };
        let (inner, dimensions) = (type_of(self.unit, kind)?, children(self.unit, kind));
        let bound = |dimension: &Entry, attribute| {
            number(dimension, attribute).or_else(|| self.word(dimension, attribute, Some(address)))
        };
        // GCC gives the last index, and leaves out the language's usual first.
        let extent = |it: &Entry| {
            let signed = |attribute| match it.attr_value(attribute)? {
                AttributeValue::Sdata(value) => Some(value as usize),
                _ => bound(it, attribute),
            };
            let first = match it.attr(gimli::DW_AT_lower_bound) {
                Some(_) => signed(gimli::DW_AT_lower_bound)?,
                None => self.fortran.into(),
            };
            Some(signed(gimli::DW_AT_upper_bound)?.wrapping_sub(first).wrapping_add(1))
        };
        let count = (dimensions.iter())
            .try_fold(1_usize, |count, it| count.checked_mul(bound(it, gimli::DW_AT_count).or_else(|| extent(it))?));
        let (element, first) = (size(self.unit, &inner), bound(dimensions.first()?, gimli::DW_AT_lower_bound));
        let len = count.zip(element).and_then(|(count, element)| count.checked_mul(element));
        self.add(expression, Content::Object { begin, len });
        if dimensions.len() == 1 && inner.tag() != gimli::DW_TAG_base_type {
            for index in 0..count?.min(ELEMENTS) {
                let text = match self.fortran {
                    true => format!("{expression}({})", first.unwrap_or(1).wrapping_add(index) as isize),
                    false => format!("{expression}[{index}]"),
                };
                self.describe(&text, Place::Memory(begin.wrapping_add(index * element?)), &inner, depth + 1);
            }
        }
        Some(())
    }

    fn word(&self, entry: &Entry, attribute: gimli::DwAt, object: Option<usize>) -> Option<usize> {
        self.place(entry, attribute, object).map(|(Place::Memory(word) | Place::Value(word))| word)
    }

    fn place(&self, entry: &Entry, attribute: gimli::DwAt, object: Option<usize>) -> Option<Place> {
        let value = entry.attr_value(attribute)?;
        let listed = || {
            let mut list = self.unit.attr_locations(value.clone()).ok()??;
            let covers = |it: &gimli::LocationListEntry<Reader>| (it.range.begin..it.range.end).contains(&self.code);
            std::iter::from_fn(|| list.next().ok()?).find(covers).map(|it| it.data)
        };
        self.evaluate(value.exprloc_value().or_else(listed)?, object)
    }

    fn evaluate(&self, expression: Expression<Reader>, object: Option<usize>) -> Option<Place> {
        let (machine, mut evaluation) = (self.machine, expression.evaluation(self.unit.encoding()));
        evaluation.set_max_iterations(256);
        object.iter().for_each(|&address| evaluation.set_object_address(address as u64));
        let generic = |word: usize| Value::Generic(word as u64);
        let mut step = evaluation.evaluate();
        loop {
            step = match step.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size, .. } => {
                    evaluation.resume_with_memory(generic(self.read(address as usize, size.into())?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(generic((machine.register)(register.0)?))
                }
                EvaluationResult::RequiresFrameBase => evaluation.resume_with_frame_base(self.base? as u64),
                EvaluationResult::RequiresCallFrameCfa => evaluation.resume_with_call_frame_cfa(machine.frame as u64),
                EvaluationResult::RequiresRelocatedAddress(address) => {
                    evaluation.resume_with_relocated_address(address.wrapping_add(self.shift))
                }
                EvaluationResult::RequiresIndexedAddress { index, relocate } => {
                    let shift = if relocate { self.shift } else { 0 };
                    evaluation.resume_with_indexed_address(self.unit.address(index).ok()?.wrapping_add(shift))
                }
                _ => return None,
            };
        }
        let place = |piece: &gimli::Piece<Reader>| match piece.location {
            Location::Address { address } => Some(Place::Memory(address as usize)),
            Location::Register { register } => (machine.register)(register.0).map(Place::Value),
            Location::Value { value } => Some(Place::Value(value.to_u64(u64::MAX).ok()? as usize)),
            _ => None,
        };
        let pieces = evaluation.result();
        if let [whole @ gimli::Piece { size_in_bits: None, .. }] = &pieces[..] {
            return place(whole);
        }
        let mut bytes = Vec::new();
        for piece in &pieces {
            let len = Some(piece.size_in_bits? as usize / 8).filter(|len| bytes.len() + len <= MAX_ASSEMBLED)?;
            let word = place(piece).and_then(|place| match place {
                Place::Memory(address) => self.read(address, len.min(8)),
                Place::Value(value) => Some(value),
            });
            bytes.extend((0..len).map(|index| word?.to_le_bytes().get(index).copied()));
        }
        self.assembled.replace(bytes);
        Some(Place::Memory(ASSEMBLED))
    }

    fn read(&self, address: usize, len: usize) -> Option<usize> {
        let Some(offset) = address.checked_sub(ASSEMBLED) else { return (self.machine.read)(address, len) };
        let bytes = self.assembled.borrow();
        bytes.get(offset..offset + len)?.iter().rev().try_fold(0, |word, &byte| Some(word << 8 | usize::from(byte?)))
    }
}
