//! What the text of one statement, and the procedures that it calls, may do to an array on the host.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::BitOrAssign;

use super::host_use::Search;
use super::mention::{Call, Mention, Names, first_word, last_word};
use crate::source::{Kind, Sources, Statement, arguments, words};

/// What stands before a bracket in C, and changes no array.
const HARMLESS: [&str; 16] = [
    "if", "for", "while", "switch", "return", "sizeof", "printf", "fprintf", "puts", "fwrite", "fflush", "fabs",
    "sqrt", "size", "data", "get",
];
/// How deep calls are followed.
const DEEPEST: usize = 16;

/// The program's procedures, and which of them lead to directives.
pub struct Procedures<'a> {
    by_name: HashMap<&'a str, Vec<(&'a str, &'a Statement)>>,
    /// By file: the lines that hold a directive that has run, or a call that has led to one.
    offloading: HashMap<&'a str, HashSet<u32>>,
    /// The procedures that hold such lines or a kernel. The optimiser merges calls, and keeps the line of only one.
    offloaders: HashSet<&'a str>,
    effects: RefCell<HashMap<(String, Names, bool), Effect>>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Effect {
    pub reads: bool,
    /// Whether it may read after a kernel that the same statement launches.
    pub reads_late: bool,
    pub writes: bool,
    /// Whether it may write: it gives the array to a procedure whose source is not known, or takes an iterator.
    pub escapes: bool,
    /// Whether it calls such a procedure at all, or a macro.
    pub is_opaque: bool,
}

const READS: Effect = Effect { reads: true, reads_late: false, writes: false, escapes: false, is_opaque: false };

impl BitOrAssign for Effect {
    fn bitor_assign(&mut self, other: Self) {
        self.reads |= other.reads;
        self.reads_late |= other.reads_late;
        self.writes |= other.writes;
        self.escapes |= other.escapes;
        self.is_opaque |= other.is_opaque;
    }
}

impl<'a> Procedures<'a> {
    pub fn new(sources: &'a Sources, calls: impl Iterator<Item = (&'a str, u32)>) -> Self {
        let (mut by_name, mut offloading) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, HashSet<_>>::new());
        for (file, source) in sources.all() {
            for (name, procedure) in source.statements.iter().filter_map(|it| Some((it.name()?, it))) {
                by_name.entry(name).or_default().push((file, procedure));
            }
        }
        // A kernel whose arrays are all present is in no array's history.
        let has_kernel = |all: &[(&str, &Statement)]| all.iter().any(|(_, it)| it.any(&mut Statement::is_kernel));
        let mut offloaders = HashSet::from_iter(by_name.iter().filter(|it| has_kernel(it.1)).map(|it| *it.0));
        for (file, line) in calls {
            let Some(source) = sources.get(file) else { continue };
            // Flang gives the `main` that it generates the line of some procedure's `end`.
            let is_statement = source.around(line).last().is_some_and(|it| it.kind != Kind::Procedure);
            if is_statement && offloading.entry(file).or_default().insert(line) {
                offloaders.extend(source.procedure_around(line).and_then(Statement::name));
            }
        }
        Self { by_name, offloading, offloaders, effects: RefCell::default() }
    }

    pub fn has_run(&self, file: &str, statement: &Statement) -> bool {
        self.offloading.get(file).into_iter().flatten().any(|line| statement.lines.contains(line))
    }

    pub fn offloads(&self, file: &str, statement: &Statement) -> bool {
        self.has_run(file, statement) || statement.any(&mut |it| it.is_target() || self.names_offloader(&it.text))
    }

    pub fn names_offloader(&self, text: &str) -> bool {
        words(text).any(|word| self.offloaders.contains(word))
    }
}

impl Search<'_> {
    /// Without its children. The procedures that lead to the array's own directives are left out if `is_followed`.
    pub(super) fn effect(&self, statement: &Statement, is_followed: bool) -> Effect {
        let (text, mut effect) = (&*statement.text, Effect::default());
        if statement.kind == Kind::Directive {
            return effect;
        }
        // A call through a pointer or a generic name does not show its procedure.
        let has_run = statement.children.is_empty() && self.procedures.has_run(self.file, statement);
        let is_named = self.procedures.names_offloader(text);
        let offloads = |name: &str| {
            self.procedures.offloaders.contains(name) || has_run && !is_named && self.callees(text).next() == Some(name)
        };
        let enter = |name: &str, is_global: bool, names: &dyn Fn(&Statement) -> Option<Vec<String>>| {
            if is_followed && offloads(name) { Some(Effect::default()) } else { self.enter(name, is_global, names) }
        };
        let unknown = |name: &str, may_write: bool| Effect { escapes: may_write && !HARMLESS.contains(&name), ..READS };
        let is_fortran = self.names.is_fortran;
        for mention in self.names.mentions(text) {
            let mut own = Effect::default();
            if let Some(method) = mention.method {
                let is_call = !is_fortran || mention.before == "call";
                match enter(method, !is_fortran, &|callee| self.as_object(callee, &mention)) {
                    Some(inner) => own = Effect { reads: inner.reads || is_fortran && !offloads(method), ..inner },
                    None if is_call || mention.after.starts_with("()") => own = unknown(method, is_call),
                    None => {}
                }
            } else if !mention.looks() {
                continue;
            } else if let Some(call) = mention.receiver() {
                let is_call = !is_fortran || first_word(text) == "call" && mention.calls().count() == 1;
                let inner = enter(call.name, false, &|callee| self.as_parameter(callee, &call, &mention));
                own = inner.unwrap_or(unknown(call.name, is_call));
                own.escapes |= call.name == "for" && call.start.contains('&') && !call.start.contains("const");
                own.reads |= !offloads(call.name) || mention.is_element();
            } else {
                // Of C's ways to reach an element, only the subscript is understood.
                let is_plain = is_fortran || mention.after.starts_with('[') || text.contains("printf");
                own = Effect { writes: mention.is_assigned(), escapes: !is_plain, ..READS };
            }
            effect |= Effect { reads_late: own.reads && !mention.calls().any(|it| offloads(it.name)), ..own };
        }
        for name in self.callees(text) {
            let visible = |callee: &Statement| {
                let is_visible =
                    |name: &&String| self.is_global && !words(&callee.text).any(|it| it == first_word(name));
                Some(self.names.all.iter().filter(is_visible).cloned().collect())
            };
            let is_opaque = !HARMLESS.contains(&name);
            effect |= enter(name, self.is_global, &visible).unwrap_or(Effect { is_opaque, ..Effect::default() });
        }
        effect
    }

    /// In Fortran, an unknown name before a bracket is taken for an array or an intrinsic.
    fn callees<'t>(&self, text: &'t str) -> impl Iterator<Item = &'t str> {
        let is_fortran = self.names.is_fortran;
        let called = text.strip_prefix("call ").filter(|_| is_fortran).map(|it| {
            let last =
                it.rsplit_once('%').filter(|(object, _)| object.matches('(').count() == object.matches(')').count());
            first_word(last.map_or(it, |it| it.1).trim_start())
        });
        let heads = text.match_indices('(').map(|(at, _)| last_word(text[..at].trim_end()));
        let is_procedure =
            move |name: &&str| !name.is_empty() && (!is_fortran || self.procedures.by_name.contains_key(name));
        called.into_iter().chain(heads.filter(is_procedure))
    }

    fn parameters(&self, callee: &Statement) -> Option<Vec<String>> {
        // Spaces would be lost, and with them the end of a type.
        let list = arguments(&callee.text.replace([' ', '\n', '\t'], "@").replace("@(", "("), callee.name()?)?;
        Some(
            list.iter()
                .map(|it| words(it.split(['[', '=', ')']).next().unwrap_or("")).last().unwrap_or("").into())
                .collect(),
        )
    }

    fn as_parameter(&self, callee: &Statement, call: &Call<'_>, mention: &Mention<'_>) -> Option<Vec<String>> {
        let parameters = self.parameters(callee)?;
        // A type-bound procedure's object is its first argument.
        let index = call.index + usize::from(mention.before.contains(&format!("%{}", call.name)));
        let keyword = call.start.strip_suffix('=').filter(|_| self.names.is_fortran).map(str::trim);
        Some(vec![format!("{}{}", keyword.or(parameters.get(index).map(|it| &**it))?, mention.path)])
    }

    fn as_object(&self, callee: &Statement, mention: &Mention<'_>) -> Option<Vec<String>> {
        Some(vec![match self.names.is_fortran {
            true => format!("{}{}", self.parameters(callee)?.first()?, mention.path),
            false => mention.path.trim_start_matches(['.', '-', '>']).into(),
        }])
    }

    /// Of all procedures that have this name. `None` if there is none, or the array cannot be followed into one.
    fn enter(&self, name: &str, is_global: bool, names: &dyn Fn(&Statement) -> Option<Vec<String>>) -> Option<Effect> {
        let mut effect = Effect::default();
        for &(file, callee) in self.procedures.by_name.get(name).filter(|_| self.depth < DEEPEST)? {
            let names = Names { all: names(callee)?, ..self.names.clone() };
            let key = (format!("{file}:{}", callee.first()), names.clone(), is_global);
            let known = self.procedures.effects.borrow().get(&key).copied();
            effect |= known.unwrap_or_else(|| {
                // A recursive call adds nothing.
                self.procedures.effects.borrow_mut().insert(key.clone(), Effect::default());
                let mut search = Search::new(self.procedures, file, names, is_global);
                search.depth = self.depth + 1;
                search.add_aliases(callee, &|_| false);
                let inner = search.run(callee).effect;
                self.procedures.effects.borrow_mut().insert(key, inner);
                inner
            });
        }
        Some(Effect { reads_late: false, ..effect })
    }
}
