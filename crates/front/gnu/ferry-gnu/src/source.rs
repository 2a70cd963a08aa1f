//! Names and lines. GCC passes neither, so they come from the stack and the program's DWARF, and only on demand.
//!
//! A name's text is a letter for the language and its expression. A location's is that letter, the line, the function and
//! the file, with a line break after each.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use ferry_model::{HostAddr, Item, Location, Name, Notation, Position, Retainer, Role};
use ferry_symbols::dwarf::Lines;
use ferry_symbols::variables::{Content, Machine, Variable};
use ferry_sys::files::MappedFiles;
use ferry_sys::{stack, unpoisoned};
use foldhash::HashMap;

use crate::clauses::Clauses;
use crate::program;

const FORTRAN: char = 'F';
const C: char = 'C';
/// How many callers are asked for a variable that the optimiser has left no trace of.
const MOST_FRAMES: usize = 24;
const MOST_NAMES: usize = 1 << 16;

pub static NOTATION: Notation = Notation {
    position: |text, _| {
        let [_, line, function, file] = text.to_str().ok()?.splitn(4, '\n').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Position { file: file.into(), function: function.into(), line: line.parse().ok()?, column: 0 })
    },
    location_is_fortran: is_fortran,
    expression: |text| Some(text.to_str().ok()?.get(1..)?.into()),
    name_is_fortran: is_fortran,
    ..Notation::PLAIN
};

/// That of the symbols of declared variables.
pub static SYMBOLS: Notation = Notation {
    expression: |text| Some(ferry_symbols::unqualified(text.to_str().ok()?)).filter(|name| !name.is_empty()),
    name_is_fortran: |text| text.to_str().is_ok_and(ferry_symbols::is_fortran),
    ..Notation::PLAIN
};

fn is_fortran(text: &CStr) -> bool {
    text.to_bytes().first() == Some(&(FORTRAN as u8))
}

#[derive(Default)]
struct Known {
    /// The file of each return address, and its offset there.
    code: HashMap<usize, Option<(PathBuf, usize)>>,
    files: HashMap<PathBuf, Option<Lines>>,
    locations: HashMap<usize, &'static CStr>,
    /// By return address, and the item's index and length.
    names: HashMap<(usize, u32, usize), Name>,
    texts: Retainer,
}

static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);

/// Must follow the unloading of a library, whose addresses another may get.
pub fn forget() {
    let Known { code, files, locations, names, .. } = &mut *unpoisoned(KNOWN.lock());
    (*code, *files, *locations, *names) = Default::default();
}

/// Gives a construct the place of the program's call, and its items the names of the variables that they stand for.
pub fn describe(clauses: &mut Clauses) {
    let call = ferry_process::caller::caller().0;
    let function = || program::current().name_of(HostAddr(call)).unwrap_or_default();
    let function = (!unpoisoned(KNOWN.lock()).locations.contains_key(&call)).then(function);
    let mut known = unpoisoned(KNOWN.lock());
    let location = known.location(call, &function.unwrap_or_default());
    // SAFETY: the retainer never frees a text.
    clauses.location = unsafe { Location::new(location.as_ptr(), &NOTATION) };

    let (language, mut variables) = (if is_fortran(location) { FORTRAN } else { C }, None);
    for item in clauses.items.iter_mut().filter(|item| item.role != Role::Literal) {
        let key = (call, item.index, item.len);
        if !known.names.contains_key(&key) {
            let variables = variables.get_or_insert_with(|| known.variables(call));
            let name = expression(item, variables, language).map(|text| known.keep(format!("{language}{text}")));
            if known.names.len() == MOST_NAMES {
                known.names.clear();
            }
            known.names.insert(key, name.map_or_else(Name::default, |text| Name::from_static(text, &NOTATION)));
        }
        item.name = known.names[&key];
    }
}

impl Known {
    fn keep(&mut self, text: String) -> &'static CStr {
        self.texts.keep(&CString::new(text).unwrap_or_default())
    }

    fn lines_at(&mut self, address: usize) -> Option<(&Lines, usize)> {
        let locate = || MappedFiles::read().locate(address).map(|(path, offset)| (path.to_owned(), offset));
        let (path, offset) = self.code.entry(address).or_insert_with(locate).as_ref()?;
        Some((self.files.entry(path.clone()).or_insert_with(|| Lines::read(path)).as_ref()?, *offset))
    }

    fn location(&mut self, call: usize, symbol: &CStr) -> &'static CStr {
        if let Some(known) = self.locations.get(&call) {
            return known;
        }
        let text = self.lines_at(call).and_then(|(lines, offset)| lines.of_call(offset)).map(|(file, line)| {
            let extension = file.rsplit('.').next().unwrap_or_default();
            let language = if extension.starts_with(['f', 'F']) { FORTRAN } else { C };
            format!("{language}\n{line}\n{}\n{file}", ferry_symbols::demangle(&symbol.to_string_lossy()))
        });
        let text = self.keep(text.unwrap_or_default());
        self.locations.insert(call, text);
        text
    }

    /// Those of the function that has made `call`, then its file's globals, then those of its callers.
    fn variables(&mut self, call: usize) -> Vec<Variable> {
        let (mut callers, mut found) = (Vec::new(), Vec::new());
        stack::callers(&mut callers, 2 * MOST_FRAMES);
        let frames = callers.windows(2).skip_while(|pair| pair[0].return_address != call).take(MOST_FRAMES);
        for (depth, pair) in frames.enumerate() {
            let Some((lines, offset)) = self.lines_at(pair[0].return_address) else { continue };
            let machine = Machine {
                start: pair[0].return_address - offset,
                register: &|number| pair[0].register(number),
                frame: pair[1].stack_pointer,
                read: &stack::peek,
            };
            found.extend(lines.calls(offset, Some(&machine)).into_iter().rev().flat_map(|call| call.variables));
            found.extend(if depth == 0 { lines.globals(&machine) } else { Vec::new() });
        }
        found
    }
}

/// How the program would write the item. Of the variables that fit it, the closest fit counts, and then the first.
fn expression(item: &Item, variables: &[Variable], language: char) -> Option<String> {
    let is_pointer = matches!(item.role, Role::Attach | Role::PrivatePointer);
    let (start, len) = (item.begin.0, if is_pointer { 0 } else { item.len });
    let count = |count: usize| {
        let holder = variables.iter().find(|it| count > 1 && it.content == Content::Integer(count));
        holder.map_or_else(|| count.to_string(), |it| it.expression.clone())
    };
    let fit = |variable: &Variable| match variable.content {
        Content::Object { begin, len: whole } if begin == start && (len == 0 || whole.is_none_or(|it| it == len)) => {
            Some((usize::from(whole.is_none()), 0))
        }
        Content::Object { begin, len: Some(whole) } if (begin..begin.saturating_add(whole)).contains(&start) => {
            (start - begin + len <= whole).then_some((2, whole))
        }
        Content::Pointer { value, element } if value == start && len.is_multiple_of(element.max(1)) => Some((1, 0)),
        Content::Pointer { value, element } if value < start && start - value <= len => {
            ((start - value).is_multiple_of(element) && len.is_multiple_of(element)).then_some((3, start - value))
        }
        _ => None,
    };
    let ((closeness, _), variable) =
        variables.iter().filter_map(|it| Some((fit(it)?, it))).min_by_key(|(fit, _)| *fit)?;
    Some(match variable.content {
        Content::Pointer { value, element } if len != 0 => {
            format!("{}[{}:{}]", variable.expression, (start - value) / element.max(1), count(len / element.max(1)))
        }
        // The bounds of a section are not known.
        Content::Object { .. } if closeness == 2 && len != 0 && !item.is_member() => {
            variable.expression.clone() + if language == FORTRAN { "(..:..)" } else { "[..:..]" }
        }
        _ => variable.expression.clone(),
    })
}
