//! Decodes a function. A vector access or a split of a register becomes one instruction for each part.

#![forbid(unsafe_code)]

use std::collections::HashMap;

use super::arithmetic::{self, Type};
use super::link::{Source, Symbols};
use super::services::Service;
use super::tokens::{self, Cursor};
use super::{Action, Address, Formula, Function, Instruction, Register, Slot, Special, Value, WarpOperation};
use crate::error::misuse;

const ZERO: Value = Value::Constant(0);

enum Operand {
    Value(Value),
    Vector(Vec<Value>),
    Address(Address),
}

struct Decoder<'a, 'b, 'c> {
    file: usize,
    symbols: &'b mut Symbols<'c>,
    function: Function,
    /// Registers and shared variables. A later declaration hides an earlier one.
    names: HashMap<&'a str, Value>,
    slots: HashMap<&'a str, Slot>,
    /// The frame bytes that are in use, in each scope that is open.
    scopes: Vec<usize>,
    labels: HashMap<&'a str, usize>,
    jumps: Vec<(usize, &'a str)>,
}

pub fn decode(source: &Source<'_>, symbols: &mut Symbols<'_>) -> Function {
    let (names, slots, labels, jumps) = Default::default();
    let function = Function { is_kernel: source.is_kernel, ..Function::default() };
    let mut decoder = Decoder { file: source.file, symbols, function, names, slots, scopes: vec![0], labels, jumps };
    decoder.head(source.head);
    let mut body = source.body;
    while body.peek().is_some() {
        decoder.statement(&mut body);
    }
    let Decoder { mut function, labels, jumps, .. } = decoder;
    function.code.push(Instruction { guard: None, action: Action::Return });
    for (index, label) in jumps {
        function.code[index].action = Action::Jump(*labels.get(label).unwrap_or_else(|| misuse!("no label {label}")));
    }
    function
}

impl<'a> Decoder<'a, '_, '_> {
    fn head(&mut self, mut head: Cursor<'a>) {
        let mut parameters = |head: &mut Cursor<'a>| match head.takes("(") {
            true => head.list(")", |parameter| self.place_in_frame(parameter)),
            false => Vec::new(),
        };
        let (result, name) = (parameters(&mut head).pop(), head.next().into());
        self.function.parameters = parameters(&mut head);
        (self.function.result, self.function.name) = (result, name);
        while head.peek().is_some() {
            if head.next() == ".maxntid" {
                let mut threads = head.number();
                while head.takes(",") {
                    threads *= head.number();
                }
                self.function.max_threads = Some(threads as u32);
            }
        }
    }

    /// Takes a `.param` or a `.local` declaration.
    fn place_in_frame(&mut self, cursor: &mut Cursor<'a>) -> Slot {
        cursor.next();
        let variable = cursor.declaration();
        let used = self.scopes.last_mut().expect("the function's own scope is open");
        let slot = Slot { offset: used.next_multiple_of(variable.align), len: variable.len };
        *used = slot.offset + slot.len;
        self.function.frame_bytes = self.function.frame_bytes.max(used.next_multiple_of(16));
        self.slots.insert(variable.name, slot);
        slot
    }

    fn statement(&mut self, body: &mut Cursor<'a>) {
        match *body.0 {
            ["{", ..] => {
                body.next();
                self.scopes.extend(self.scopes.last().copied());
            }
            ["}", ..] => {
                body.next();
                self.scopes.pop();
            }
            [_, ":", ".callprototype", ..] => _ = body.until(";"),
            [label, ":", ..] => {
                body.until(":");
                self.labels.insert(label, self.function.code.len());
            }
            [".param" | ".local", ..] => _ = self.place_in_frame(&mut body.until(";")),
            [".reg", _, name, ..] => {
                body.until(";");
                self.register(name);
            }
            [".shared", ..] => {
                body.next();
                let variable = body.until(";").declaration();
                self.names.insert(variable.name, Value::Constant(self.symbols.place_shared(&variable)));
            }
            _ => self.instruction(body),
        }
    }

    fn register(&mut self, name: &'a str) -> Value {
        let count = &mut self.function.registers;
        *self.names.entry(name).or_insert_with(|| Value::Register(std::mem::replace(count, *count + 1)))
    }

    fn value(&mut self, cursor: &mut Cursor<'a>) -> Value {
        if cursor.peek().is_some_and(|word| word == "-" || tokens::literal(word).is_some()) {
            return Value::Constant(cursor.number());
        }
        let name = cursor.next();
        let axis = |axis| "xyz".find(axis).unwrap_or_else(|| misuse!("the stand-in lacks {name}"));
        Value::Special(match name.split_once('.').unwrap_or((name, "")) {
            ("%tid", rest) => Special::Thread(axis(rest)),
            ("%ntid", rest) => Special::Threads(axis(rest)),
            ("%ctaid", rest) => Special::Block(axis(rest)),
            ("%nctaid", rest) => Special::Blocks(axis(rest)),
            ("%laneid", _) => Special::Lane,
            ("%dynamic_smem_size", _) => Special::DynamicSharedBytes,
            _ => return self.named(name),
        })
    }

    fn named(&mut self, name: &'a str) -> Value {
        // `.reg .b32 %r<9>` has declared `%r`, which stands for all of them.
        let family = name.trim_end_matches(|it: char| it.is_ascii_digit());
        match self.slots.get(name) {
            Some(slot) => Value::Frame(slot.offset),
            None if name == "_" || self.names.contains_key(name) => self.register(name),
            None if name.starts_with('%') && self.names.contains_key(family) => self.register(name),
            None => Value::Constant(self.symbols.address(self.file, name)),
        }
    }

    fn operand(&mut self, cursor: &mut Cursor<'a>) -> Operand {
        if cursor.takes("{") {
            Operand::Vector(cursor.list("}", |cursor| self.value(cursor)))
        } else if cursor.takes("[") {
            let address = Address { base: self.value(cursor), offset: cursor.offset() };
            cursor.expect("]");
            Operand::Address(address)
        } else {
            Operand::Value(self.value(cursor))
        }
    }

    fn instruction(&mut self, body: &mut Cursor<'a>) {
        let whole = *body;
        let guard = body.takes("@").then(|| (!body.takes("!"), self.value(body)));
        let guard = guard.map(|(wanted, predicate)| (register(predicate).unwrap_or_else(|| whole.refuse()), wanted));
        let words: Vec<_> = body.next().split('.').collect();
        let actions = match words[0] {
            "call" => Some(vec![self.call(body.until(";"))]),
            "bra" => {
                self.jumps.push((self.function.code.len(), body.until(";").next()));
                Some(vec![Action::Jump(0)])
            }
            _ => actions(&words, &body.list(";", |cursor| self.operand(cursor))),
        };
        let actions = actions.unwrap_or_else(|| whole.refuse());
        self.function.code.extend(actions.into_iter().map(|action| Instruction { guard, action }));
    }

    /// `(result), function, (arguments)`, of which only the function is always there.
    fn call(&mut self, mut call: Cursor<'a>) -> Action {
        let slots = |call: &mut Cursor<'a>, known: &HashMap<&str, Slot>| {
            let slot = |it: &mut Cursor<'a>| *known.get(it.next()).unwrap_or_else(|| it.refuse());
            if call.takes("(") { call.list(")", slot) } else { Vec::new() }
        };
        let result = slots(&mut call, &self.slots).pop();
        call.takes(",");
        let function = self.value(&mut call);
        call.takes(",");
        Action::Call { function, arguments: slots(&mut call, &self.slots), result }
    }
}

fn register(value: Value) -> Option<Register> {
    if let Value::Register(register) = value { Some(register) } else { None }
}

fn padded<const N: usize>(operands: &[Operand]) -> Option<[Value; N]> {
    let mut values = [ZERO; N];
    for (index, operand) in operands.iter().enumerate() {
        let Operand::Value(value) = operand else { return None };
        *values.get_mut(index)? = *value;
    }
    Some(values)
}

/// The parts of a vector, or a lone value, each with its address.
fn elements(operand: &Operand, first: Address, len: usize) -> Vec<(Value, Address)> {
    let values = match operand {
        Operand::Vector(values) => values,
        Operand::Value(value) => std::slice::from_ref(value),
        Operand::Address(_) => &[],
    };
    let address = |index: usize| Address { offset: first.offset.wrapping_add((index * len) as u64), ..first };
    values.iter().enumerate().map(|(index, &value)| (value, address(index))).collect()
}

/// `None` if the stand-in lacks the instruction.
fn actions(words: &[&str], operands: &[Operand]) -> Option<Vec<Action>> {
    use Operand::{Address as At, Value as One, Vector};
    let kind = Type::named(words.last()?);
    let compute = |to, formula: Formula, inputs| Some(Action::Compute { to: register(to)?, formula, inputs });
    let in_warp = |to, operation, inputs| Some(Action::InWarp { to: Some(register(to)?), operation, inputs });
    let action = match (words, operands) {
        // Up to LLVM 22, the GPU C library counts on a warp being in step when it signals the host.
        (["membar" | "fence", .., "sys"], []) => {
            Action::InWarp { to: None, operation: WarpOperation::Sync, inputs: [ZERO; 3] }
        }
        // One thread runs at a time, so every order of memory holds already.
        (["membar" | "fence", ..], []) => return Some(Vec::new()),
        (["ld", ..], [to, At(from)]) => {
            let load = |(to, from)| Some(Action::Load { to: register(to)?, from, kind: kind? });
            return elements(to, *from, kind?.len()).into_iter().map(load).collect();
        }
        (["st", ..], [At(to), values]) => {
            let len = kind?.len();
            let stores = elements(values, *to, len).into_iter().map(|(value, to)| Action::Store { to, value, len });
            return Some(stores.collect());
        }
        (["mov", "b64"], [Vector(halves), One(whole)]) if halves.len() == 2 => {
            let half = |(&to, shift): (_, u32)| compute(to, Box::new(move |[a, ..]| a >> shift), [*whole, ZERO, ZERO]);
            return halves.iter().zip([0, 32]).map(half).collect();
        }
        (["mov", "b64"], [One(to), Vector(halves)]) if halves.len() == 2 => {
            compute(*to, Box::new(|[low, high, _]| low as u32 as u64 | high << 32), [halves[0], halves[1], ZERO])?
        }
        (["atom", ..], [One(to), At(at), inputs @ ..]) => {
            let formula = arithmetic::atomic(words)?;
            Action::Atomic { to: register(*to)?, at: *at, formula, inputs: padded(inputs)?, len: kind?.len() }
        }
        (["ret", ..], []) => Action::Return,
        (["exit"], []) => Action::Exit,
        (["trap"], []) => Action::Trap,
        (["bar" | "barrier", "sync", ..], [One(number), threads @ ..]) => Action::Barrier {
            number: *number,
            threads: padded::<1>(threads).filter(|_| !threads.is_empty()).map(|[it]| it),
        },
        (["shfl", "sync", "down", "b32"], [One(to), One(value), One(distance), One(Value::Constant(31)), _]) => {
            in_warp(*to, WarpOperation::ShuffleDown, [*value, *distance, ZERO])?
        }
        (["shfl", "sync", "idx", "b32"], [One(to), One(value), One(lane), One(Value::Constant(31)), One(members)]) => {
            in_warp(*to, WarpOperation::ShuffleFrom, [*value, *lane, *members])?
        }
        (["vote", "sync", "ballot", "b32"], [One(to), One(vote), One(members)]) => {
            in_warp(*to, WarpOperation::Ballot, [*vote, ZERO, *members])?
        }
        (["activemask", "b32"], [One(to)]) => in_warp(*to, WarpOperation::ActiveMask, [ZERO; 3])?,
        (["bar", "warp", "sync"], [One(members)]) => {
            Action::InWarp { to: None, operation: WarpOperation::Sync, inputs: [ZERO, ZERO, *members] }
        }
        (["nanosleep", _], [One(time)]) => Action::Sleep(*time),
        (["service", name], [One(to), inputs @ ..]) => {
            Action::Service { to: register(*to)?, service: Service::named(name)?, inputs: padded(inputs)? }
        }
        (_, [One(to), inputs @ ..]) => compute(*to, arithmetic::formula(words)?, padded(inputs)?)?,
        _ => return None,
    };
    Some(vec![action])
}
