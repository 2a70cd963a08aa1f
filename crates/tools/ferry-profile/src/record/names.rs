//! Numbers the program's places, variables and kernels, and copies their texts, which `dlclose` may take away.

use std::hash::Hash;
use std::ops::Index;
use std::path::PathBuf;

use ferry_core::ConstructKind;
use ferry_model::{HostAddr, Location, Name, Position};
use foldhash::HashMap;

/// Gives equal values one number.
pub struct Numbered<T> {
    values: Vec<T>,
    numbers: HashMap<T, u32>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { values: Vec::new(), numbers: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbered<T> {
    pub fn number(&mut self, value: T) -> u32 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }

    pub fn all(&self) -> &[T] {
        &self.values
    }
}

impl<T> Index<u32> for Numbered<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.values[number as usize]
    }
}

/// The entry for `number` in a list that grows on demand.
pub fn entry<T: Default>(list: &mut Vec<T>, number: u32) -> &mut T {
    if list.len() <= number as usize {
        list.resize_with(number as usize + 1, T::default);
    }
    &mut list[number as usize]
}

pub type SiteId = u32;
pub type VariableId = u32;
pub type SubjectId = u32;

/// A directive, or a call of a routine.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Site {
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Without a file: the return address, as a binary and an offset from its start.
    pub code: Option<(PathBuf, usize)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Variable {
    /// All sections of one array are one variable. The line of its declaration tells it from its namesakes.
    Named { name: String, declared: Option<Position> },
    /// Known only by the place that mapped, allocated or copied it, and its index among that directive's items.
    Unnamed { site: SiteId, item: Option<u32> },
}

/// One list item of one directive, or the memory that one call names. Waste is charged to these.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Subject {
    pub site: SiteId,
    /// `None` for a routine.
    pub construct: Option<ConstructKind>,
    pub variable: VariableId,
    pub expression: Option<u32>,
    pub implicit: bool,
    pub private: bool,
    pub always: bool,
}

#[derive(Default)]
pub struct Names {
    pub sites: Numbered<Site>,
    pub variables: Numbered<Variable>,
    pub expressions: Numbered<String>,
    pub subjects: Numbered<Subject>,
    /// The names that debug information has given to the items of directives, by index and, if it matters, address.
    pub found: HashMap<(SiteId, u32, HostAddr), Option<(VariableId, u32)>>,
    known_locations: HashMap<Location, Option<SiteId>>,
    known_callers: HashMap<HostAddr, SiteId>,
    known_names: HashMap<Name, Option<(VariableId, u32)>>,
}

impl Names {
    pub fn site(&mut self, location: Location, caller: fn() -> HostAddr) -> SiteId {
        let located = *self.known_locations.entry(location).or_insert_with(|| {
            let Position { file, line, .. } = location.position()?;
            // Flang gives a directive no file, and `<procedure>` stands in its place.
            let file = Some(file).filter(|file| !(location.is_fortran() && file.starts_with('<')));
            let code = file.is_none().then(|| code_at(caller())).flatten();
            Some(self.sites.number(Site { file, line: Some(line), code }))
        });
        located.unwrap_or_else(|| {
            let new = |&address: &HostAddr| self.sites.number(Site { file: None, line: None, code: code_at(address) });
            *self.known_callers.entry(caller()).or_insert_with_key(new)
        })
    }

    /// The variable and the expression of a list item.
    pub fn item(&mut self, name: Name) -> Option<(VariableId, u32)> {
        if let Some(&named) = self.known_names.get(&name) {
            return named;
        }
        let named = name.expression().map(|expression| self.named(expression, name.declaration()));
        *self.known_names.entry(name).or_insert(named)
    }

    pub fn named(&mut self, expression: String, declared: Option<Position>) -> (VariableId, u32) {
        let declared = declared.map(|position| Position { column: 0, ..position });
        let variable = Variable::Named { name: without_section(&expression).into(), declared };
        (self.variables.number(variable), self.expressions.number(expression))
    }

    /// A library has gone, and another may take its addresses.
    pub fn forget_addresses(&mut self) {
        self.known_locations.clear();
        self.known_callers.clear();
        self.known_names.clear();
    }
}

/// `grid.cells[first[0]:n][:]` is a section of `grid.cells`, and Fortran's `u(:,2:n)` of `u`.
pub fn without_section(expression: &str) -> &str {
    let mut depth = 0;
    let is_outside = |&(_, character): &(usize, char)| {
        match character {
            ']' | ')' => depth += 1,
            '[' | '(' => depth -= 1,
            _ => return depth == 0,
        }
        false
    };
    match expression.char_indices().rev().find(is_outside) {
        Some((index, last)) if last.is_alphanumeric() || last == '_' => &expression[..index + last.len_utf8()],
        _ => expression,
    }
}

fn code_at(address: HostAddr) -> Option<(PathBuf, usize)> {
    ferry_sys::files::MappedFiles::read().locate(address.0).map(|(path, offset)| (path.into(), offset))
}

#[test]
fn sections_are_dropped_from_names() {
    let cases = [
        ("a[0:n]", "a"),
        ("g.cells[f[0]:n][:]", "g.cells"),
        ("s[i].p[0:2]", "s[i].p"),
        ("é", "é"),
        ("[]", "[]"),
        ("g%u(:,f(1):n)", "g%u"),
        ("(*p)[0:n]", "(*p)[0:n]"),
        ("*(p + 1)", "*(p + 1)"),
    ];
    for (expression, name) in cases {
        assert_eq!(without_section(expression), name);
    }
}
