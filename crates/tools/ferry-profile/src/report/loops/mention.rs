//! Finds an array's names in the text of one statement, and says what the text around each does with it.

use ferry_symbols::variables::GETTERS;

use crate::source::{Kind, Statement, arguments, bracketed, is_in_word, words};

/// These do not look at an array's values.
const INQUIRIES: [&str; 9] = ["size", "sizeof", "shape", "lbound", "ubound", "allocated", "associated", "swap", "kind"];

/// All that some statements may call one array.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Names {
    pub all: Vec<String>,
    pub is_fortran: bool,
    pub is_container: bool,
}

/// Of the array, or of an object that holds it.
pub struct Mention<'a> {
    pub before: &'a str,
    pub after: &'a str,
    /// What leads from the object to the array, such as `%u`.
    pub path: &'a str,
    /// The object's member that follows in place of the path, if it may be a procedure.
    pub method: Option<&'a str>,
    names: &'a Names,
}

/// An open bracket.
pub struct Call<'a> {
    /// The word before it.
    pub name: &'a str,
    /// Which argument is being written, and its text so far.
    pub index: usize,
    pub start: &'a str,
}

pub fn first_word(text: &str) -> &str {
    &text[..text.find(|it| !is_in_word(it)).unwrap_or(text.len())]
}

pub fn last_word(text: &str) -> &str {
    &text[text.trim_end_matches(is_in_word).len()..]
}

fn without_subscripts(mut text: &str) -> &str {
    while text.starts_with(['(', '[']) {
        text = text[bracketed(text)..].trim_start();
    }
    text
}

/// Whether the text starts with an operator that changes what stands before it.
fn assigns(text: &str) -> bool {
    let operator = text.trim_start_matches(['+', '-', '*', '/']);
    text.starts_with("++")
        || text.starts_with("--")
        || operator.strip_prefix('=').is_some_and(|it| !it.starts_with(['=', '>']))
}

impl Names {
    pub fn mentions<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Mention<'a>> {
        self.all.iter().flat_map(move |name| {
            let name = name.rsplit("::").next().unwrap_or(name).trim_start_matches(['(', '*']);
            let (root, path) = name.split_at(first_word(name).len());
            let starts = text.match_indices(root).filter(move |_| !root.is_empty());
            starts.filter_map(move |(at, _)| self.mention(&text[..at], &text[at + root.len()..], path))
        })
    }

    /// What follows the sign of a member.
    fn member<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest =
            if self.is_fortran { text.strip_prefix('%') } else { text.strip_prefix('.').or(text.strip_prefix("->")) };
        rest.map(str::trim_start)
    }

    fn mention<'a>(&'a self, before: &'a str, mut after: &'a str, mut path: &'a str) -> Option<Mention<'a>> {
        (!before.ends_with(is_in_word) && !after.starts_with(is_in_word)).then_some(())?;
        let mut before = before.strip_suffix("this->").unwrap_or(before).trim_end();
        while let Some(qualified) = before.strip_suffix("::").filter(|_| !self.is_fortran) {
            before = qualified.trim_end_matches(is_in_word).trim_end();
        }
        let is_member =
            if self.is_fortran { before.ends_with('%') } else { before.ends_with('.') || before.ends_with("->") };
        let mut method = None;
        loop {
            after = after.trim_start();
            if path.starts_with(['(', '[']) && after.starts_with(['(', '[']) {
                // Any subscript but another number may be the array's.
                let ((own, rest), (other, next)) = (path.split_at(bracketed(path)), after.split_at(bracketed(after)));
                (own == other || other.trim_matches(['(', ')', '[', ']']).parse::<i64>().is_err()).then_some(())?;
                (path, after) = (rest, next);
            } else if let (Some(own), Some(other)) = (self.member(without_subscripts(path)), self.member(after)) {
                after = &other[first_word(other).len()..];
                if first_word(own) != first_word(other) {
                    let is_last = self.member(without_subscripts(after)).is_none() || !self.is_fortran;
                    method =
                        Some(first_word(other)).filter(|_| is_last && (after.starts_with('(') || before == "call"));
                    method?;
                    break;
                }
                path = &own[first_word(own).len()..];
            } else {
                break;
            }
        }
        let is_keyword = self.is_fortran && before.ends_with(['(', ',']) && after.starts_with('=') && assigns(after);
        (!is_member && !is_keyword).then_some(Mention { before, after, path, method, names: self })
    }

    /// Adds the pointers and references that `scope` sets to the array, and Fortran's other names for it.
    pub fn add_aliases(&mut self, scope: &Statement, is_taken: &dyn Fn(&str) -> bool) {
        // Twice, for an alias of one that is set further down.
        for statement in scope.all().chain(scope.all()).filter(|it| it.kind != Kind::Directive) {
            for alias in Vec::from_iter(self.mentions(&statement.text).filter_map(|it| it.alias())) {
                if !self.all.contains(&alias) && !is_taken(&alias) {
                    self.all.push(alias);
                }
            }
        }
    }

    /// The other names that the array takes in a statement, where pointers or containers are swapped or assigned.
    pub fn partners(&self, statement: &Statement) -> Vec<String> {
        let pair = |statement: &Statement| {
            let text = statement.text.trim_end_matches(';');
            let swapped = || match &arguments(text, "swap")?[..] {
                [one, other] => Some([one.clone(), other.clone()]),
                [other] => Some([text.split_once(".swap")?.0.into(), other.clone()]),
                _ => None,
            };
            let assigned = || {
                let (left, right) = text.split_once(if self.is_fortran { "=>" } else { "=" })?;
                Some([left.trim().rsplit([' ', '*']).next()?.into(), right.trim().into()])
            };
            swapped().or_else(assigned)
        };
        let pairs = Vec::from_iter(statement.all().filter(|it| it.kind == Kind::Plain).filter_map(pair));
        let is_name = |text: &String| !text.contains(['(', '[', ' ']) && text.starts_with(char::is_alphabetic);
        let mut names = self.all.clone();
        while let Some(new) = pairs.iter().find_map(|[one, other]| {
            let new = [(one, other), (other, one)].into_iter().find(|it| names.contains(it.0) && !names.contains(it.1));
            new.map(|(_, new)| new.clone()).filter(is_name)
        }) {
            names.push(new);
        }
        names.split_off(self.all.len())
    }

    /// Whether a statement gives the array new storage.
    pub fn is_allocated(&self, statement: &Statement) -> bool {
        let allocators: &[&str] = match self.is_fortran {
            true => &["allocate", "deallocate", "move_alloc"],
            false => &["malloc", "calloc", "realloc", "new", "free", "delete"],
        };
        let allocates = |text: &str| words(text).any(|word| allocators.contains(&word));
        statement.any(&mut |it| it.kind == Kind::Plain && allocates(&it.text) && self.mentions(&it.text).count() != 0)
    }

    /// For the names of C's scalars: whether a statement may change one, other than where it is declared.
    pub fn is_changed(&self, statement: &Statement) -> bool {
        let changes = |it: Mention<'_>| {
            let is_pointed_at = it.before.ends_with('&') && !it.before.ends_with("&&");
            assigns(it.after) && !it.is_declared()
                || it.before.ends_with("++")
                || it.before.ends_with("--")
                || is_pointed_at
        };
        statement.any(&mut |it| {
            it.kind != Kind::Directive && self.mentions(&it.text).filter(|it| it.path.is_empty()).any(changes)
        })
    }

    pub fn is_declared(&self, statement: &Statement) -> bool {
        statement.any(&mut |it| self.mentions(&it.text).any(|it| it.is_declared() && assigns(it.after)))
    }
}

impl<'a> Mention<'a> {
    /// The brackets that it stands in, innermost first.
    pub fn calls(&self) -> impl Iterator<Item = Call<'a>> {
        let (before, mut depth, mut index, mut comma) = (self.before, 0, 0, None);
        before.char_indices().rev().filter_map(move |(at, letter)| {
            match letter {
                ')' | ']' => depth += 1,
                '(' | '[' if depth > 0 => depth -= 1,
                ',' if depth == 0 => (index, comma) = (index + 1, comma.or(Some(at))),
                '(' => {
                    let head = before[..at].trim_end();
                    let head = head.strip_suffix('>').and_then(|it| it.rsplit_once('<')).map_or(head, |it| it.0);
                    let start = before[comma.take().unwrap_or(at) + 1..].trim();
                    return Some(Call { name: last_word(head), index: std::mem::take(&mut index), start });
                }
                _ => {}
            }
            None
        })
    }

    fn is_declared(&self) -> bool {
        self.before.ends_with(is_in_word) && !["else", "do", "return"].contains(&last_word(self.before))
    }

    /// Whether C's text stands for an address, and not for a value that is found there.
    fn is_address(&self) -> bool {
        let after = GETTERS.iter().find_map(|it| self.after.strip_prefix(it)).unwrap_or(self.after);
        let is_followed =
            self.before.ends_with('*') || after.starts_with(['[', '(']) || self.names.member(after).is_some();
        !is_followed || self.before.ends_with('&') && !self.before.ends_with("&&")
    }

    /// Whether it may need the array's values.
    pub fn looks(&self) -> bool {
        let Self { before, after, names, .. } = *self;
        let call = self.calls().next();
        let is_inquiry =
            call.as_ref().is_some_and(|it| INQUIRIES.contains(&it.name) && (it.start.is_empty() || it.name == "swap"));
        if is_inquiry || after.starts_with(".size") || after.starts_with(".swap") {
            return false;
        }
        if names.is_fortran {
            let points = before.ends_with("=>") || without_subscripts(after).starts_with("=>");
            return !points && !before.starts_with("use ");
        }
        // C may pass a pointer on without looking at its target.
        let is_pointer = !names.is_container || GETTERS.iter().any(|it| after.starts_with(it));
        let is_set = after.starts_with('=') && assigns(after) && words(before).next().is_some();
        let is_bound = before
            .strip_suffix('=')
            .is_some_and(|it| it.trim_end().trim_end_matches(is_in_word).trim_end().ends_with('&'));
        !is_set && !((is_pointer || is_bound) && call.is_none() && self.is_address())
    }

    /// The call that is given the storage itself, and not a value that has been worked out from it.
    pub fn receiver(&self) -> Option<Call<'a>> {
        let call = self.calls().next().filter(|it| !it.name.is_empty())?;
        let is_whole = match self.names.is_fortran {
            true => {
                (call.start.is_empty() || call.start.ends_with('='))
                    && without_subscripts(self.after).starts_with([',', ')'])
            }
            false => self.is_address(),
        };
        is_whole.then_some(call)
    }

    /// Whether it is one element of a Fortran array, which a callee may take as a scalar.
    pub fn is_element(&self) -> bool {
        self.names.is_fortran && self.after.starts_with('(') && !self.after[..bracketed(self.after)].contains(':')
    }

    pub fn is_assigned(&self) -> bool {
        let mut after = without_subscripts(self.after);
        while let Some(member) = self.names.member(after) {
            after = without_subscripts(member[first_word(member).len()..].trim_start());
        }
        match self.names.is_fortran {
            true if self.calls().next().is_some() => false,
            false if self.before.ends_with("++") || self.before.ends_with("--") => after.len() != self.after.len(),
            true => assigns(after) || first_word(self.before) == "read",
            false => {
                assigns(after) && after.len() != self.after.len() && !self.is_declared() && !self.before.ends_with('*')
            }
        }
    }

    /// The name that it is given to.
    fn alias(&self) -> Option<String> {
        let left = match self.names.is_fortran {
            true => self.before.strip_suffix("=>")?.trim_end(),
            false => {
                let (left, between) = self.before.rsplit_once('=')?;
                let is_cast =
                    between.trim_matches([' ', '&']).is_empty() || between.contains("*)") || between.contains("*>(");
                let is_reference = left.trim_end().trim_end_matches(is_in_word).trim_end().ends_with('&');
                (is_cast && (self.is_address() || is_reference)).then_some(left.trim_end())?
            }
        };
        // Fortran's pointer may have new bounds.
        let left = if self.names.is_fortran && left.ends_with(')') { left.rsplit_once('(')?.0 } else { left };
        let name = &left[left.trim_end_matches(|it| is_in_word(it) || ".%->".contains(it)).len()..];
        let is_name = name.starts_with(|it: char| it.is_alphabetic() || it == '_') && self.method.is_none();
        is_name.then(|| format!("{name}{}", self.path))
    }
}
