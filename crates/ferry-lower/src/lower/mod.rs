//! Checks a program and writes its module, in one pass.
//!
//! [`uses`] sorts the clauses by variable, [`place`] finds the bytes of each item, [`mod@list`] applies OpenMP's rules to
//! them, [`call`] writes the function of a construct, and [`registration`] adds the images. Flags and layouts are those
//! that the runtime decodes.

mod call;
mod ir;
mod list;
mod place;
mod registration;
mod uses;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use ir::{Address, Body};

use crate::error::{Result, refuse};
use crate::{Abi, Error, Program};

const HEAD: &str = "; The host side of an offload program.\ntarget triple = \"x86_64-pc-linux-gnu\"\n";
/// The functions of the C library that the module calls.
const LIBRARY_FUNCTIONS: [&str; 4] = ["abort", "atexit", "memcpy", "write"];

/// What a symbol of the description stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Symbol {
    Global,
    Defined,
    /// With the number of its arguments.
    Fallback(usize),
}

struct Module<'a> {
    program: &'a Program,
    abi: Abi,
    symbols: HashMap<String, Symbol>,
    entries: Vec<Entry>,
    kernels: HashMap<String, Address>,
    constant_count: usize,
    constants: String,
    functions: String,
    declarations: BTreeMap<String, String>,
}

/// A kernel has the size 0.
struct Entry {
    address: Address,
    name: String,
    size: u64,
}

impl Program {
    /// The module, as LLVM IR text.
    ///
    /// # Errors
    /// The first mistake in the description.
    pub fn lower(&self, abi: Abi) -> std::result::Result<String, Error> {
        module(self, abi)
    }
}

fn module(program: &Program, abi: Abi) -> Result<String> {
    let mut module = Module {
        program,
        abi,
        symbols: HashMap::new(),
        entries: Vec::new(),
        kernels: HashMap::new(),
        constant_count: 0,
        constants: String::new(),
        functions: String::new(),
        declarations: BTreeMap::new(),
    };
    for global in &program.globals {
        global.then(|it| module.global(it).map_err(|error| error.about(format_args!("the global `{}`", it.name))))?;
    }
    let globals = program.globals.iter().map(|global| (&*global.value.name, &global.value.ty)).collect();
    for construct in &program.constructs {
        construct.name.then(|name| {
            call::define(&mut module, construct, &globals).map_err(|error| error.about(format_args!("in `{name}`")))
        })?;
    }
    module.register();
    let declarations: String = module.declarations.into_values().collect();
    let Module { constants, functions, .. } = module;
    Ok(format!("{HEAD}\n{constants}{functions}\n{declarations}"))
}

/// Such names need no quoting, and cannot clash with those that the lowering makes up.
fn check_name(name: &str) -> Result<()> {
    let is_plain = name.chars().all(|it| it.is_ascii_alphanumeric() || matches!(it, '_' | '$'));
    if !is_plain || !name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
        refuse!("{name:?} is no symbol; those start with a letter or `_`, and go on with these, digits and `$`");
    }
    Ok(())
}

impl Module<'_> {
    fn claim(&mut self, name: &str, symbol: Symbol) -> Result<()> {
        check_name(name)?;
        if name.starts_with("__tgt_") || LIBRARY_FUNCTIONS.contains(&name) {
            refuse!("the symbol `{name}` belongs to the runtime; choose another");
        }
        match (self.symbols.insert(name.into(), symbol), symbol) {
            (None, _) => Ok(()),
            (Some(Symbol::Fallback(before)), Symbol::Fallback(now)) if before == now => Ok(()),
            (Some(Symbol::Fallback(before)), Symbol::Fallback(now)) => {
                refuse!("the number of arguments of `{name}` is {now} here, and {before} in an earlier construct")
            }
            _ => refuse!("the symbol `{name}` is used for two things"),
        }
    }

    fn define(&mut self, name: &str, parameters: &[String], body: Body) -> Result<()> {
        self.claim(name, Symbol::Defined)?;
        self.functions += &body.finish(&format!("void @{name}({})", parameters.join(", ")));
        Ok(())
    }

    /// The instruction that calls another module's function. Each argument starts with its type.
    fn call(&mut self, result: &str, function: &str, arguments: &[String]) -> String {
        let types: Vec<_> = arguments.iter().filter_map(|argument| argument.split(' ').next()).collect();
        self.declarations.insert(function.into(), format!("declare {result} @{function}({})\n", types.join(", ")));
        format!("call {result} @{function}({})", arguments.join(", "))
    }

    /// `value` starts with its type. The constant has an address of its own.
    fn constant(&mut self, role: &str, value: String) -> Address {
        self.constant_count += 1;
        let address = Address(format!("@.{role}.{}", self.constant_count));
        let _ = writeln!(self.constants, "{address} = private constant {value}, align 8");
        address
    }

    fn array(&mut self, role: &str, ty: &str, elements: &[String]) -> Address {
        self.constant(role, format!("[{} x {ty}] [{}]", elements.len(), elements.join(", ")))
    }

    fn text(&mut self, text: &str) -> Address {
        self.constant("text", ir::bytes(&[text.as_bytes(), &[0]].concat()))
    }
}
