//! Asks the program's debug information where a construct was called from, and what its callers call some storage.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ferry_model::{HostAddr, HostRange};
use ferry_symbols::dwarf::Lines;
use ferry_symbols::variables::{Access, Call, Content, GETTERS, Machine, Variable, without_get};
use ferry_sys::files::MappedFiles;
use ferry_sys::stack::{Caller, peek};
use foldhash::HashMap;

use crate::source::{Sources, arguments, is_fortran, words};

/// How often the variables of a whole stack are read in one run.
const MAX_VIEWS: u32 = 2000;

#[derive(Default)]
pub struct Program {
    files: HashMap<PathBuf, Option<Lines>>,
    /// By return address: its file, and its distance from that one's start.
    code: HashMap<usize, Option<(PathBuf, usize)>>,
    views: u32,
    sources: Sources,
}

/// The variables of one stack at one moment.
#[derive(Default)]
pub struct View {
    /// Outermost first. Code without debug information is left out.
    pub calls: Vec<Call>,
    globals: Vec<Variable>,
}

/// What one function calls some storage.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    /// The first is that of `item`. The others are pointers into it, or its container.
    pub names: Vec<String>,
    /// As a clause would list it, if a clause could call a container's `data()` or `get()`.
    pub item: String,
    /// Of elements, if `item` is a section.
    pub count: Option<usize>,
    /// Of its declaration, if that is in the function.
    pub line: Option<u32>,
    pub module: Option<String>,
    pub access: Access,
    /// Whether a name is that of a container, whose assignment copies the values.
    pub has_container: bool,
}

impl Program {
    pub fn lines(&mut self, file: &Path) -> Option<&Lines> {
        self.files.entry(file.into()).or_insert_with(|| Lines::read(file)).as_ref()
    }

    /// A library has gone, and another may take its addresses or its path.
    pub fn forget(&mut self) {
        self.code.clear();
        self.files.clear();
    }

    pub fn view(&mut self, callers: &[Caller]) -> Option<View> {
        self.views = Some(self.views + 1).filter(|&views| views <= MAX_VIEWS)?;
        let (mut view, mut mapped, mut seen) = (View::default(), None, Vec::new());
        for (index, caller) in callers.iter().enumerate().rev() {
            let locate = |&address: &usize| {
                mapped.get_or_insert_with(MappedFiles::read).locate(address).map(|(path, offset)| (path.into(), offset))
            };
            let code = self.code.entry(caller.return_address).or_insert_with_key(locate).clone();
            let Some((file, offset)) = code else { continue };
            let Some(lines) = self.lines(&file) else { continue };
            let machine = Machine {
                start: caller.return_address - offset,
                register: &|number| caller.register(number),
                frame: callers.get(index + 1).map_or(0, |outer| outer.stack_pointer),
                read: &peek,
            };
            view.calls.extend(lines.calls(offset, Some(&machine)));
            if !seen.contains(&file) {
                view.globals.extend(lines.globals(&machine));
                seen.push(file);
            }
        }
        (1..view.calls.len()).for_each(|depth| _ = self.associate(&mut view, depth));
        (1..view.calls.len()).rev().for_each(|depth| _ = self.recover(&mut view, depth));
        Some(view)
    }

    /// A C variable that has been optimised away still has its value in a parameter that the callee leaves alone.
    fn recover(&mut self, view: &mut View, depth: usize) -> Option<()> {
        let [caller, callee] = &mut view.calls[depth - 1..=depth] else { return None };
        let ((outer, call_line), (inner, line)) = (caller.position.as_ref()?, callee.position.as_ref()?);
        let has_lost = caller.variables.iter().any(|it| it.content == Content::Unknown);
        (has_lost && !is_fortran(outer)).then(|| [outer, inner].map(|file| self.sources.read(file)))?;
        let procedure = self.sources.get(inner)?.procedure_around(*line)?;
        let actuals = arguments(&self.sources.get(outer)?.around(*call_line).last()?.text, procedure.name()?)?;
        let list = procedure.text.split_once('(')?.1.split(')').next()?;
        let parameters = Vec::from_iter(list.split(',').filter_map(|it| words(it.split('[').next()?).last()));
        for (parameter, actual) in parameters.iter().zip(&actuals).filter(|_| parameters.len() == actuals.len()) {
            let changes = |text: &str| {
                let mut rests = text.split(parameter).skip(1).map(str::trim_start);
                let assigns =
                    |rest: &str| ["=", "+=", "-=", "*=", "/=", "++", "--"].iter().any(|it| rest.starts_with(it));
                rests.any(assigns)
                    || ["++", "--", "&", "swap("].iter().any(|it| text.contains(&format!("{it}{parameter}")))
            };
            let known = callee.variables.iter().find(|it| it.expression == *parameter).map(|it| it.content);
            let container = GETTERS.into_iter().find_map(|getter| Some((actual.strip_suffix(getter)?, getter)));
            let name = container.map_or(&**actual, |(name, _)| name);
            let lost = caller.variables.iter_mut().find(|it| it.expression == name && it.content == Content::Unknown);
            if let (Some(content @ (Content::Pointer { .. } | Content::Integer(_))), Some(lost)) = (known, lost)
                && !procedure.children.iter().any(|child| child.any(&mut |it| changes(&it.text)))
            {
                lost.content = match (content, container) {
                    (Content::Pointer { value, element }, Some((_, getter))) => {
                        Content::Elements { value, element, count: None, getter }
                    }
                    _ => content,
                };
            }
        }
        Some(())
    }

    /// Flang loses track of many dummy arguments. The call's text says which of the caller's variables each one is.
    fn associate(&mut self, view: &mut View, depth: usize) -> Option<()> {
        let [caller, callee] = &mut view.calls[depth - 1..=depth] else { return None };
        let ((outer, call_line), (inner, line)) = (caller.position.as_ref()?, callee.position.as_ref()?);
        (is_fortran(outer) && is_fortran(inner)).then(|| [outer, inner].map(|file| self.sources.read(file)))?;
        let procedure = self.sources.get(inner)?.procedure_around(*line)?;
        let dummies = arguments(&procedure.text, procedure.name()?)?;
        let actuals = arguments(&self.sources.get(outer)?.around(*call_line).last()?.text, procedure.name()?)?;
        for (dummy, actual) in dummies.iter().zip(&actuals) {
            let (dummy, actual) = actual.split_once('=').unwrap_or((dummy, actual));
            let is_lost = |it: &&Variable| it.expression == dummy && it.content == Content::Unknown;
            let Some(line) = callee.variables.iter().find(is_lost).map(|it| it.line) else { continue };
            let renamed = |it: &Variable| {
                let member =
                    it.expression.strip_prefix(actual).filter(|it| it.is_empty() || it.starts_with(['%', '(']))?;
                Some(Variable { expression: format!("{dummy}{member}"), line, module: None, ..*it })
            };
            callee.variables.extend(caller.variables.iter().chain(&view.globals).filter_map(renamed));
        }
        Some(())
    }
}

impl View {
    /// The variable that is exactly `range`: the innermost function's, or else a global or a caller's.
    /// The flag says whether the directive could have named it.
    pub fn owner(&self, range: HostRange) -> Option<(&Variable, bool)> {
        let mut scopes = self.calls.iter().rev().map(|call| &call.variables);
        let scopes = scopes.next().into_iter().chain([&self.globals]).chain(scopes);
        let own = scopes.zip(0..).find_map(|(variables, depth)| Some((whole(variables, range)?, depth)));
        own.map(|(variable, depth)| (variable, depth == 0))
    }

    /// For each call. `section` is what the directive lists, if it is known.
    pub fn holders(&self, range: HostRange, section: Option<&str>) -> Vec<Option<Holder>> {
        let holder = |call: &Call| {
            let find = |variables: &[Variable], is_local: bool| {
                let sections = variables.iter().filter_map(|it| Some((it, self.section_of(it, range, section, call)?)));
                let pointer = || sections.min_by_key(|(it, _)| (it.access == Access::Private, is_container(it)));
                let (variable, item) =
                    whole(variables, range).map(|it| (it, it.expression.clone())).or_else(pointer)?;
                let is_alias = |other: &&Variable| match other.content {
                    Content::Pointer { value, .. } | Content::Inside(value) | Content::Elements { value, .. } => {
                        range.holds(HostAddr(value))
                    }
                    Content::Object { begin, len } => {
                        begin == range.begin.0 && len.is_none_or(|len| len <= range.len())
                    }
                    _ => false,
                };
                let others = call.variables.iter().chain(&self.globals).filter(is_alias);
                let (mut names, module) = (vec![without_get(&variable.expression)], variable.module.clone());
                names.extend(BTreeSet::from_iter(others.clone().map(|it| without_get(&it.expression))));
                let (line, has_container) = (is_local.then_some(variable.line), others.into_iter().any(is_container));
                let count = match variable.content {
                    Content::Pointer { element, .. } | Content::Elements { element, .. } => {
                        range.len().checked_div(element)
                    }
                    _ => None,
                };
                Some(Holder { names, item, count, line, module, access: variable.access, has_container })
            };
            let is_hidden = |global: &Holder| call.variables.iter().any(|local| local.expression == global.names[0]);
            find(&call.variables, true).or_else(|| find(&self.globals, false).filter(|global| !is_hidden(global)))
        };
        self.calls.iter().map(holder).collect()
    }

    /// `pointer[0:n]`, with a length that `call` can write.
    fn section_of(&self, pointer: &Variable, range: HostRange, listed: Option<&str>, call: &Call) -> Option<String> {
        let name = &pointer.expression;
        let (value, element, base, size) = match pointer.content {
            Content::Pointer { value, element } => (value, element, name.clone(), None),
            Content::Elements { value, element, count, getter } => (value, element, format!("{name}{getter}"), count),
            _ => return None,
        };
        if value != range.begin.0 || element != 0 && !range.len().is_multiple_of(element) {
            return None;
        }
        // A pointer to rows of variable length has no size, and can only take the directive's bounds.
        let count = range.len().checked_div(element);
        if size.is_some() && size == count {
            return Some(format!("{base}[0:{name}.size()]"));
        }
        let value_in = |call: &Call, word: &str| {
            // An integer is listed as storage first.
            let contents = call.variables.iter().filter(|it| it.expression == word).map(|it| it.content);
            contents.min_by_key(|it| !matches!(it, Content::Integer(_)))
        };
        let means_the_same = |word: &str| match (value_in(self.calls.last()?, word), value_in(call, word)) {
            (None, None) => Some(()),
            _ if std::ptr::eq(self.calls.last()?, call) => Some(()),
            (Some(Content::Integer(inner)), Some(Content::Integer(outer))) => (inner == outer).then_some(()),
            (Some(Content::Unknown | Content::Integer(_)), Some(Content::Unknown | Content::Integer(_))) => None,
            (inner, outer) => (inner == outer).then_some(()),
        };
        let bounds = listed.and_then(|listed| listed.get(super::names::without_section(listed).len()..));
        let bounds = bounds.filter(|bounds| bounds.starts_with("[0:") || bounds.starts_with("[:"));
        let has_same_rows =
            || self.calls.last().is_some_and(|it| it.variables.iter().any(|it| it.content == pointer.content));
        let bounds = bounds.filter(|_| count.is_some() || has_same_rows());
        if let Some(bounds) = bounds.filter(|bounds| words(bounds).all(|word| means_the_same(word).is_some())) {
            return Some(format!("{base}{bounds}"));
        }
        let count = count?;
        // Where the array is in reach, its length must be too.
        let is_length =
            |it: &&Variable| it.content == Content::Integer(count) && it.access <= pointer.access.max(Access::Own);
        let length = call.variables.iter().chain(&self.globals).find(is_length);
        Some(format!("{base}[0:{}]", length.map_or(count.to_string(), |it| it.expression.clone())))
    }
}

fn is_container(variable: &Variable) -> bool {
    matches!(variable.content, Content::Inside(_) | Content::Elements { .. })
}

fn whole(variables: &[Variable], range: HostRange) -> Option<&Variable> {
    let with = |len| variables.iter().find(|it| it.content == Content::Object { begin: range.begin.0, len });
    with(Some(range.len())).or_else(|| with(None))
}
