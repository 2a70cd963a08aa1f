//! The description file. `docs/lowering.md` defines its format.

mod syntax;
mod value;

use std::collections::HashMap;
use std::path::Path;

use syntax::{Parser, parse};
use toml::de::DeTable;
use value::{Table, Value};

use crate::construct::Variable;
use crate::error::{Marked, Position, Result, Source, listing, refuse};
use crate::types::MAX_DEPTH;
use crate::{Construct, Directive, Error, Expr, Motion, Program, Scalar, Type};

const VERSION: i64 = 1;
const TOP_KEYS: [&str; 6] = ["version", "images", "structs", "globals", "variables", "constructs"];
const CONSTRUCT_KEYS: [&str; 19] = [
    "directive",
    "source",
    "parameters",
    "arguments",
    "kernel",
    "fallback",
    "map",
    "to",
    "from",
    "firstprivate",
    "is_device_ptr",
    "use_device_ptr",
    "if",
    "device",
    "num_teams",
    "thread_limit",
    "num_threads",
    "trip_count",
    "wait",
];
const SCALARS: [(&str, Scalar); 10] = [
    ("i8", Scalar::I8),
    ("i16", Scalar::I16),
    ("i32", Scalar::I32),
    ("i64", Scalar::I64),
    ("u8", Scalar::U8),
    ("u16", Scalar::U16),
    ("u32", Scalar::U32),
    ("u64", Scalar::U64),
    ("f32", Scalar::F32),
    ("f64", Scalar::F64),
];

impl Program {
    /// Reads a description file, and the images that it names.
    ///
    /// # Errors
    /// If a file cannot be read, or the description is malformed. Others of its mistakes show when it is lowered.
    pub fn read(path: impl AsRef<Path>) -> std::result::Result<Self, Error> {
        read(path.as_ref())
    }
}

fn read(path: &Path) -> Result<Program> {
    let bytes = std::fs::read(path).map_err(|error| Error::new(format!("cannot read {}: {error}", path.display())))?;
    let source = Source::new(path.display().to_string(), String::from_utf8_lossy(&bytes).into_owned());
    if let Err(error) = str::from_utf8(&bytes) {
        return Err(
            Error::new("this is not UTF-8; save the file in that encoding").at(&source.mark(error.valid_up_to()))
        );
    }
    let document = DeTable::parse(&source.text)
        .map_err(|error| Error::new(error.message()).at(&source.mark(error.span().map_or(0, |span| span.start))))?;
    let top = Table::new(&source, document.get_ref());
    check_version(&top).map_err(|error| error.at(&source.mark(0)))?;
    top.allow(&TOP_KEYS)?;

    let mut program = Program::new();
    for name in top.strings("images")? {
        name.then(|name| {
            let image = path.with_file_name("").join(name);
            let bytes = std::fs::read(&image).map_err(|error| Error::new(error.to_string()));
            bytes.and_then(|bytes| program.image(bytes)).map(drop).map_err(|error| error.about(image.display()))
        })?;
    }
    let mut types = Types::new(top.entries("structs")?)?;
    program.globals = types.variables(top.entries("globals")?)?;
    let variables = types.variables(top.entries("variables")?)?;
    let variables = variables.iter().map(|variable| (&*variable.value.name, &variable.value)).collect();
    for entry in top.entries("constructs")? {
        program.constructs.push(entry.key().then(|_| construct(entry, &variables))?);
    }
    if program.constructs.is_empty() && program.globals.is_empty() {
        return Err(Error::new("there is nothing to lower; add a table `[constructs.NAME]`").at(&source.mark(0)));
    }
    Ok(program)
}

fn check_version(top: &Table<'_>) -> Result<()> {
    let Some(version) = top.get("version") else { refuse!("the file must start with `version = {VERSION}`") };
    version.mark().on(version.integer()).then(|number| match *number {
        Some(VERSION) => Ok(()),
        Some(other) => refuse!("the file has version {other}, and this ferry reads version {VERSION}"),
        None => version.mismatch("an integer"),
    })
}

/// The named types. A struct is laid out when it is first needed, so their order in the file does not matter.
struct Types<'a> {
    known: HashMap<&'a str, Type>,
    structs: HashMap<&'a str, Value<'a>>,
    /// The structs that are being laid out, outermost first.
    open: Vec<&'a str>,
}

impl<'a> Types<'a> {
    fn new(structs: Vec<Value<'a>>) -> Result<Self> {
        let known: HashMap<_, _> = SCALARS.iter().map(|&(name, scalar)| (name, scalar.into())).collect();
        if let Some(name) = structs.iter().map(Value::key).find(|name| known.contains_key(name.value)) {
            return name.then(|name| refuse!("`{name}` is a type already"));
        }
        let by_name = structs.iter().map(|entry| (entry.key().value, *entry)).collect();
        let mut types = Self { known, structs: by_name, open: Vec::new() };
        structs.iter().try_for_each(|entry| entry.key().then(|name| types.named(name).map(drop)))?;
        Ok(types)
    }

    fn named(&mut self, name: &str) -> Result<Type> {
        if let Some(ty) = self.known.get(name) {
            return Ok(ty.clone());
        }
        let Some((&name, &entry)) = self.structs.get_key_value(name) else {
            refuse!("unknown type `{name}`; it is not under `[structs]`, nor among {}", listing(SCALARS.map(|it| it.0)))
        };
        if self.open.contains(&name) {
            refuse!("`{name}` refers to itself; describe a pointer that no clause follows as `u8*`");
        }
        if self.open.len() > MAX_DEPTH {
            refuse!("types may be nested at most {MAX_DEPTH} deep");
        }
        self.open.push(name);
        let members = each(entry.strings()?, |parser| parser.declaration(|name| self.named(name)))?;
        self.open.pop();
        let ty = entry.key().then(|_| Type::structure(members.into_iter().map(|member| member.value)))?;
        self.known.insert(name, ty.clone());
        Ok(ty)
    }

    fn variables(&mut self, entries: Vec<Value<'a>>) -> Result<Vec<Marked<Variable>>> {
        let variable = |entry: Value<'a>| {
            let ty = entry.string()?.then(|text| parse(text, |parser| parser.ty(|name| self.named(name))))?;
            Ok(entry.key().mark.on(Variable { name: entry.key().value.into(), ty }))
        };
        entries.into_iter().map(variable).collect()
    }
}

/// Parses strings that hold a list each, and joins the lists.
fn each<'a, T>(
    strings: Vec<Marked<&'a str>>,
    mut rule: impl FnMut(&mut Parser<'a>) -> Result<T>,
) -> Result<Vec<Marked<T>>> {
    let mut values = Vec::new();
    for string in strings {
        let list = string.then(|text| parse(text, |parser| parser.list(&mut rule)))?;
        values.extend(list.into_iter().map(|value| string.mark.on(value)));
    }
    Ok(values)
}

fn construct(entry: Value<'_>, variables: &HashMap<&str, &Variable>) -> Result<Construct> {
    let table = entry.table()?;
    table.allow(&CONSTRUCT_KEYS)?;
    let Some(words) = table.get("directive") else { refuse!("`{}` needs a `directive`", entry.key().value) };
    let directive = words.string()?.then(|words| directive(words))?;
    let names = |key| each(table.strings(key)?, |parser| parser.name().map(str::to_owned));
    let symbol = |key| table.get(key).map(|it| it.string().map(|text| text.mark.on(text.value.to_owned()))).transpose();
    let number = |key| table.get(key).map(expression).transpose();
    let parameter = |name: &Marked<String>| match variables.get(&*name.value) {
        Some(&variable) => Ok(name.mark.on(variable.clone())),
        None => name.then(|name| refuse!("the parameter `{name}` has no type under `[variables]`")),
    };
    let mut maps = Vec::new();
    for (key, motion) in [("map", None), ("to", Some(Motion::To)), ("from", Some(Motion::From))] {
        for string in table.strings(key)? {
            let list = string.then(|text| match (directive == Directive::Update, motion) {
                (true, None) => refuse!("an update has `to` and `from` instead of `map`"),
                (false, Some(_)) => refuse!("only an update has `{key}`; write `map = [\"{key}: ...\"]`"),
                _ => parse(text, |parser| parser.maps(motion)),
            })?;
            maps.extend(list.into_iter().map(|map| string.mark.on(map)));
        }
    }
    Ok(Construct {
        directive,
        name: entry.key().mark.on(entry.key().value.into()),
        position: table.get("source").map(|it| it.string()?.then(|text| position(text))).transpose()?,
        parameters: names("parameters")?.iter().map(parameter).collect::<Result<_>>()?,
        arguments: table.get("arguments").map(|it| names("arguments").map(|names| it.mark().on(names))).transpose()?,
        maps,
        firstprivate: names("firstprivate")?,
        is_device_ptr: names("is_device_ptr")?,
        use_device_ptr: names("use_device_ptr")?,
        condition: number("if")?,
        device: number("device")?,
        num_teams: number("num_teams")?,
        thread_limit: number("thread_limit")?,
        num_threads: number("num_threads")?,
        trip_count: number("trip_count")?,
        kernel: symbol("kernel")?,
        fallback: symbol("fallback")?,
        wait: symbol("wait")?,
    })
}

fn directive(words: &str) -> Result<Directive> {
    let plain = words.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase();
    let Some(directive) = Directive::ALL.into_iter().find(|directive| directive.words() == plain) else {
        refuse!("unknown directive `{words}`; the directives are {}", listing(Directive::ALL.map(Directive::words)))
    };
    Ok(directive)
}

fn expression(value: Value<'_>) -> Result<Marked<Expr>> {
    let expr = match value.integer() {
        Some(number) => number.into(),
        None => {
            let text = value.string().or_else(|_| value.mismatch("a 64-bit integer, or an expression in a string"))?;
            text.then(|text| parse(text, Parser::expr))?
        }
    };
    Ok(value.mark().on(expr))
}

fn position(text: &str) -> Result<Position> {
    fn split(text: &str) -> Option<(&str, u32)> {
        text.rsplit_once(':').and_then(|(before, number)| Some((before, number.trim().parse().ok()?)))
    }
    let Some((before, last)) = split(text) else { refuse!("a source is `FILE:LINE` or `FILE:LINE:COLUMN`") };
    let (file, line, column) = split(before).map_or((before, last, 1), |(file, line)| (file, line, last));
    Ok(Position { file: file.into(), line, column })
}
