//! LLVM IR text: values, the body of a function, and constants.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::error::Result;
use crate::expr::Operator;

/// A 64-bit integer. Equal ones are known to be equal at run time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Int {
    Constant(i64),
    Register(Register),
}

impl Int {
    pub const ZERO: Self = Self::Constant(0);
    pub const ONE: Self = Self::Constant(1);

    pub fn constant(self) -> Option<i64> {
        if let Self::Constant(value) = self { Some(value) } else { None }
    }
}

impl fmt::Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(value) => value.fmt(f),
            Self::Register(register) => register.fmt(f),
        }
    }
}

/// Like every name that the lowering makes up, it starts with a dot, which no name in a description does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Register(u32);

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%.{}", self.0)
    }
}

/// An operand of the type `ptr`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Address(pub String);

impl Address {
    pub fn null() -> Self {
        Self("null".into())
    }

    pub fn typed(&self) -> String {
        format!("ptr {self}")
    }
}

impl From<Register> for Address {
    fn from(register: Register) -> Self {
        Self(register.to_string())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The instructions of one function. Constants are folded, and within a block no value is worked out twice.
#[derive(Default)]
pub struct Body {
    text: String,
    known: HashMap<String, Register>,
    registers: u32,
}

impl Body {
    pub fn finish(self, head: &str) -> String {
        format!("\ndefine {head} {{\n{}}}\n", self.text)
    }

    pub fn statement(&mut self, instruction: impl fmt::Display) {
        let _ = writeln!(self.text, "  {instruction}");
    }

    pub fn label(&mut self, label: &str) {
        self.known.clear();
        let _ = writeln!(self.text, ".{label}:");
    }

    /// Goes to the label `zero` if `value`, of the type `ty`, is 0, and otherwise to `other`.
    pub fn branch(&mut self, ty: &str, value: Int, zero: &str, other: &str) {
        let is_zero = self.value(format!("icmp eq {ty} {value}, 0"));
        self.statement(format_args!("br i1 {is_zero}, label %.{zero}, label %.{other}"));
    }

    /// The result of an instruction that must run each time.
    pub fn effect(&mut self, instruction: impl fmt::Display) -> Register {
        self.registers += 1;
        let register = Register(self.registers);
        self.statement(format_args!("{register} = {instruction}"));
        register
    }

    /// The result of an instruction that always gives the same. So do loads of the program's variables, all of which
    /// come before the runtime is called.
    pub fn value(&mut self, instruction: String) -> Register {
        if let Some(&register) = self.known.get(&instruction) {
            return register;
        }
        let register = self.effect(&instruction);
        self.known.insert(instruction, register);
        register
    }

    pub fn int(&mut self, instruction: String) -> Int {
        Int::Register(self.value(instruction))
    }

    pub fn arithmetic(&mut self, operator: Operator, left: Int, right: Int) -> Result<Int> {
        let opcode = match (operator, left, right) {
            (_, Int::Constant(left), Int::Constant(right)) => return operator.apply(left, right).map(Int::Constant),
            (Operator::Divide, _, Int::ZERO) => return operator.apply(0, 0).map(Int::Constant),
            (Operator::Add | Operator::Subtract, same, Int::ZERO)
            | (Operator::Multiply | Operator::Divide, same, Int::ONE)
            | (Operator::Add, Int::ZERO, same)
            | (Operator::Multiply, Int::ONE, same) => return Ok(same),
            (Operator::Multiply, Int::ZERO, _) | (Operator::Multiply, _, Int::ZERO) => return Ok(Int::ZERO),
            (Operator::Subtract, ..) if left == right => return Ok(Int::ZERO),
            (Operator::Add, ..) => "add",
            (Operator::Subtract, ..) => "sub",
            (Operator::Multiply, ..) => "mul",
            (Operator::Divide, ..) => "sdiv",
        };
        Ok(self.int(format!("{opcode} i64 {left}, {right}")))
    }

    pub fn add(&mut self, left: Int, right: Int) -> Result<Int> {
        self.arithmetic(Operator::Add, left, right)
    }

    pub fn subtract(&mut self, left: Int, right: Int) -> Result<Int> {
        self.arithmetic(Operator::Subtract, left, right)
    }

    pub fn multiply(&mut self, left: Int, right: Int) -> Result<Int> {
        self.arithmetic(Operator::Multiply, left, right)
    }

    /// `left` if it compares with `right` as `predicate` says, or else `right`.
    fn choose(&mut self, predicate: &str, left: Int, right: Int) -> Int {
        let test = self.value(format!("icmp {predicate} i64 {left}, {right}"));
        self.int(format!("select i1 {test}, i64 {left}, i64 {right}"))
    }

    pub fn min(&mut self, left: Int, right: Int) -> Int {
        match left.constant().zip(right.constant()) {
            Some((left, right)) => Int::Constant(left.min(right)),
            None => self.choose("slt", left, right),
        }
    }

    pub fn max(&mut self, left: Int, right: Int) -> Int {
        match left.constant().zip(right.constant()) {
            Some((left, right)) => Int::Constant(left.max(right)),
            None => self.choose("sgt", left, right),
        }
    }

    /// `value` as an operand of the type `i32`. What is too large becomes the largest.
    pub fn narrow(&mut self, value: Int) -> String {
        let value = self.min(value, Int::Constant(i32::MAX.into()));
        let narrow = if value.constant().is_some() { value } else { self.int(format!("trunc i64 {value} to i32")) };
        format!("i32 {narrow}")
    }

    pub fn offset(&mut self, address: &Address, bytes: Int) -> Address {
        match bytes {
            Int::ZERO => address.clone(),
            _ => self.value(format!("getelementptr i8, ptr {address}, i64 {bytes}")).into(),
        }
    }

    pub fn load_pointer(&mut self, address: &Address) -> Address {
        self.value(format!("load ptr, ptr {address}")).into()
    }

    pub fn load_int(&mut self, address: &Address, bytes: i64, signed: bool) -> Int {
        let bits = bytes * 8;
        let value = self.int(format!("load i{bits}, ptr {address}"));
        match bits {
            64 => value,
            _ => self.int(format!("{} i{bits} {value} to i64", if signed { "sext" } else { "zext" })),
        }
    }

    /// `operand` starts with its type.
    pub fn store(&mut self, operand: &str, address: &Address, offset: usize) {
        let address = self.offset(address, Int::Constant(offset as i64));
        self.statement(format_args!("store {operand}, ptr {address}"));
    }

    /// Puts 64-bit operands, each with its type, in an array on the stack.
    pub fn array(&mut self, operands: &[String]) -> Address {
        let array = self.effect(format_args!("alloca [{} x i64], align 8", operands.len())).into();
        operands.iter().enumerate().for_each(|(index, operand)| self.store(operand, &array, index * 8));
        array
    }
}

/// A field of a C structure, at its offset.
pub enum Field<'a> {
    Int { offset: usize, bytes: usize, value: u64 },
    Pointer { offset: usize, value: &'a Address },
}

/// A constant structure. It prints as its type and its value.
pub struct Record {
    pub ty: String,
    value: String,
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ty, self.value)
    }
}

/// A constant `T`. `fields` are in order, and the bytes between them are zero.
pub fn record<T>(fields: &[Field<'_>]) -> Record {
    let (mut parts, mut reached) = (Vec::new(), 0);
    let gap = |bytes: usize| (bytes > 0).then(|| (format!("[{bytes} x i8]"), "zeroinitializer".to_owned()));
    for field in fields {
        let (offset, bytes, part) = match *field {
            Field::Int { offset, bytes, value } => (offset, bytes, (format!("i{}", bytes * 8), value.to_string())),
            Field::Pointer { offset, value } => (offset, 8, ("ptr".into(), value.to_string())),
        };
        parts.extend(gap(offset - reached).into_iter().chain([part]));
        reached = offset + bytes;
    }
    parts.extend(gap(size_of::<T>() - reached));
    let types: Vec<_> = parts.iter().map(|(ty, _)| ty.as_str()).collect();
    let values: Vec<_> = parts.iter().map(|(ty, value)| format!("{ty} {value}")).collect();
    Record { ty: format!("<{{ {} }}>", types.join(", ")), value: format!("<{{ {} }}>", values.join(", ")) }
}

/// A constant array of bytes, with its type.
pub fn bytes(bytes: &[u8]) -> String {
    let mut text = format!("[{} x i8] c\"", bytes.len());
    for &byte in bytes {
        match byte {
            b' '..=b'~' if !matches!(byte, b'"' | b'\\') => text.push(byte.into()),
            _ => _ = write!(text, "\\{byte:02X}"),
        }
    }
    text + "\""
}
