//! Finds the statements in which the host uses an array, which no event tells of.

use std::collections::HashSet;

use ferry_symbols::variables::GETTERS;

use crate::source::{Kind, Sources, Statement, arguments, bracketed, words};

/// These do not look at an array's values.
const INQUIRIES: [&str; 9] = ["size", "sizeof", "shape", "lbound", "ubound", "allocated", "associated", "swap", "kind"];
/// How far calls are followed, for a variable that the callee can name too.
const CALLS: usize = 3;

/// A place before which the host's copy must be up to date.
#[derive(Debug, PartialEq, Eq)]
pub struct Read {
    pub line: u32,
    /// Of a branch that has no room for a directive.
    pub condition: Option<String>,
    pub is_in_branch: bool,
}

pub struct Search<'a> {
    /// All that the statements may call it.
    pub names: &'a [String],
    pub is_fortran: bool,
    /// Whether the procedures that they call may use those names too.
    pub is_global: bool,
    pub is_container: bool,
    pub sources: &'a Sources,
    /// The lines of this file that hold a directive, or a call that leads to one.
    pub offloading: &'a HashSet<u32>,
    /// The procedures that hold such lines. The optimiser merges calls of them, and keeps the line of only one.
    pub offloaders: &'a HashSet<String>,
    pub reads: Vec<Read>,
    pub assigns: bool,
    /// Whether the program's own `update`, or one of `reads`, has come since the latest kernel.
    pub is_fresh: bool,
}

impl Search<'_> {
    pub fn list(&mut self, statements: &[Statement], is_in_branch: bool) {
        for statement in statements {
            self.statement(statement, is_in_branch);
        }
    }

    fn statement(&mut self, statement: &Statement, is_in_branch: bool) {
        let offloads = self.offloading.iter().any(|line| statement.lines.contains(line))
            || statement.any(&mut |it| words(&it.text).any(|word| self.offloaders.contains(word)));
        let has_room = statement.children.iter().all(|child| child.kind == Kind::Block);
        let mut read = Read { line: statement.first(), condition: None, is_in_branch };
        let uses = match statement.kind {
            _ if statement.is_target() => {
                let is_update = words(&statement.text).nth(1) == Some("update");
                let fetches = statement.text.split_once("from").is_some_and(|(_, list)| self.places(list).count() != 0);
                self.is_fresh = is_update && (fetches || self.is_fresh);
                false
            }
            Kind::Block => return self.list(&statement.children, is_in_branch),
            Kind::Plain if offloads && statement.children.is_empty() => return self.is_fresh = false,
            Kind::Branch if !self.uses(&statement.text, CALLS) && (has_room || offloads) => {
                let was_fresh = self.is_fresh;
                for branch in &statement.children {
                    self.is_fresh = was_fresh;
                    self.statement(branch, true);
                }
                return self.is_fresh = was_fresh && !offloads;
            }
            _ if offloads || statement.any(&mut Statement::is_target) => {
                if statement.kind != Kind::Directive && self.uses(&statement.text, 0) && !self.is_fresh {
                    self.reads.push(read);
                }
                self.is_fresh = false;
                self.list(&statement.children, is_in_branch);
                return self.is_fresh = false;
            }
            _ => {
                read.condition = self.condition(statement);
                self.assigns |= statement.any(&mut |it| self.is_assigned(&it.text));
                statement.any(&mut |it| it.kind != Kind::Directive && self.uses(&it.text, CALLS))
            }
        };
        if uses && !self.is_fresh {
            self.is_fresh = read.condition.is_none();
            self.reads.push(read);
        }
    }

    /// The condition of `if (...) statement`, if it can be evaluated twice.
    fn condition(&self, statement: &Statement) -> Option<String> {
        let text = statement.text.strip_prefix("if").filter(|_| statement.children.len() == 1)?.trim();
        let inside = text.get(1..bracketed(text).checked_sub(1)?)?;
        let plain = inside.replace("mod(", "(").replace("==", "").replace("!=", "").replace("<=", "").replace(">=", "");
        let plain = plain.replace("/=", "");
        let calls = plain.split('(').rev().skip(1).any(|it| it.trim_end().ends_with(char::is_alphanumeric));
        let is_pure = !calls && !["++", "--", "=", "''", "\"\""].iter().any(|sign| plain.contains(sign));
        (is_pure && !self.uses(inside, 0)).then(|| inside.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// The text before and after each mention of the array, or of the struct that it is a member of.
    fn places<'t>(&self, text: &'t str) -> impl Iterator<Item = (&'t str, &'t str)> {
        self.names.iter().flat_map(move |name| Self::places_of(name, text))
    }

    fn places_of<'t>(name: &str, text: &'t str) -> impl Iterator<Item = (&'t str, &'t str)> {
        let root = words(name).next().unwrap_or(name);
        let (member, is_word) = (name.get(root.len()..).unwrap_or(""), |it: char| it.is_alphanumeric() || it == '_');
        let around = text.match_indices(root).map(move |(at, _)| (&text[..at], &text[at + root.len()..]));
        let last = words(member).last();
        around.filter_map(move |(before, after)| {
            let is_apart = !before.ends_with(is_word) && !after.starts_with(is_word);
            let is_member = before.ends_with("->") || before.ends_with(['%', '.']) && !before.ends_with("and.");
            let chain = after.find([',', ')', ';', '=', ' ']).map_or(after, |end| &after[..end]);
            let after = match (after.strip_prefix(member), last) {
                (Some(after), _) if !after.starts_with(is_word) => after,
                (_, Some(last)) if chain.is_empty() || after.contains(last) && chain.starts_with(['(', '[']) => after,
                _ => return None,
            };
            (is_apart && (!is_member || before.ends_with("this->"))).then_some((before.trim_end(), after.trim_start()))
        })
    }

    fn uses(&self, text: &str, calls: usize) -> bool {
        let looks = |(before, after): (&str, &str)| {
            let is_inquiry = before.ends_with('(') && words(before).last().is_some_and(|it| INQUIRIES.contains(&it))
                || after.starts_with(".size");
            let is_swap = words(text).any(|word| word == "swap");
            // C may pass a pointer on without looking at its target.
            let is_pointer = !self.is_fortran && !self.is_container || GETTERS.iter().any(|it| after.starts_with(it));
            let after = GETTERS.iter().find_map(|it| after.strip_prefix(it)).unwrap_or(after);
            let is_argument = before.matches('(').count() > before.matches(')').count();
            let is_declared = after.starts_with('=') && !after.starts_with("==") && words(before).next().is_some();
            let is_followed = before.ends_with('*') || after.starts_with('[');
            let only_points = is_pointer && !is_argument && !is_followed || is_declared && !self.is_fortran;
            !is_inquiry && !is_swap && !only_points && !text.starts_with("use ")
        };
        let is_passed_on = self.is_global && calls != 0;
        self.places(text).any(looks)
            || is_passed_on && words(text).any(|word| self.is_used_in(word, calls - 1) == Some(true))
            || self.names.iter().any(|name| self.is_used_by_method(name, text, calls))
    }

    /// `None` if the procedure's source is not known.
    fn is_used_in(&self, procedure: &str, calls: usize) -> Option<bool> {
        let mut callees = self.sources.all().flat_map(|source| source.procedures_named(procedure)).peekable();
        callees.peek()?;
        let mut uses = |it: &Statement| it.kind != Kind::Directive && self.uses(&it.text, calls);
        let is_hidden = |callee: &Statement| self.places(&callee.text).count() != 0;
        Some(callees.any(|callee| !is_hidden(callee) && callee.children.iter().any(|child| child.any(&mut uses))))
    }

    /// Whether `text` calls a procedure of an object that holds the member `name`, and that one may use it.
    fn is_used_by_method(&self, name: &str, text: &str, calls: usize) -> bool {
        let mut joints = ["->", ".", "%"].into_iter().flat_map(|joint| name.match_indices(joint));
        joints.any(|(at, joint)| {
            let (object, member) = name.split_at(at + joint.len());
            let names = &[member.into()];
            let inside = Search { names, is_global: true, reads: Vec::new(), ..*self };
            let is_apart = |at: usize| !text[..at].ends_with(|it: char| it.is_alphanumeric() || it == '_');
            text.match_indices(object).filter(|&(at, _)| is_apart(at)).any(|(at, _)| {
                let rest = &text[at + object.len()..];
                let method = words(rest).next().unwrap_or("");
                let arguments = rest.trim_start().get(method.len()..).unwrap_or("").trim_start();
                // Fortran's procedure has a name of its own for the object, and its call looks like an array's element.
                if self.is_fortran {
                    let is_known = || inside.is_used_in(method, 0).is_some();
                    return text[..at].ends_with("call ") || arguments.starts_with("()") || is_known();
                }
                arguments.starts_with('(')
                    && calls.checked_sub(1).and_then(|it| inside.is_used_in(method, it)) != Some(false)
            })
        })
    }

    fn is_assigned(&self, text: &str) -> bool {
        self.places(text).any(|(before, mut after)| {
            let has_subscript = after.starts_with(['(', '[']);
            while after.starts_with(['(', '[']) {
                after = after[bracketed(after)..].trim_start();
            }
            let operator = after.trim_start_matches(['+', '-', '*', '/']);
            let assigns = operator.starts_with('=') && !operator.starts_with("==") && !operator.starts_with("=>");
            before.is_empty() && assigns && (has_subscript || self.is_fortran)
        })
    }

    /// The other names that the array takes in a statement, where pointers or containers are swapped or assigned.
    pub fn partners(&self, statement: &Statement) -> Vec<String> {
        let mut pairs = Vec::new();
        statement.any(&mut |it| {
            let text = it.text.trim_end_matches(';');
            let swapped = || match &arguments(text, "swap")?[..] {
                [one, other] => Some([one.clone(), other.clone()]),
                [other] => Some([text.split_once(".swap")?.0.into(), other.clone()]),
                _ => None,
            };
            let assigned = || {
                let (left, right) = text.split_once(if self.is_fortran { "=>" } else { "=" })?;
                Some([left.trim().rsplit([' ', '*']).next()?.into(), right.trim().into()])
            };
            pairs.extend(swapped().or_else(assigned).filter(|_| it.kind == Kind::Plain));
            false
        });
        let is_name = |text: &String| !text.contains(['(', '[', ' ']) && text.starts_with(char::is_alphabetic);
        let mut names = self.names.to_vec();
        while let Some(new) = pairs.iter().find_map(|[one, other]| {
            let new = [(one, other), (other, one)].into_iter().find(|it| names.contains(it.0) && !names.contains(it.1));
            new.map(|(_, new)| new.clone()).filter(is_name)
        }) {
            names.push(new);
        }
        names.split_off(self.names.len())
    }

    /// Whether a statement gives the array new storage.
    pub fn is_allocated(&self, statement: &Statement) -> bool {
        let allocators =
            ["allocate", "deallocate", "move_alloc", "malloc", "calloc", "realloc", "new", "free", "delete"];
        let allocates = |text: &str| words(text).any(|word| allocators.contains(&word));
        statement.any(&mut |it| it.kind == Kind::Plain && allocates(&it.text) && self.places(&it.text).count() != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of the body of a loop whose first line calls a kernel: the reads, and whether it assigns.
    fn found(file: &str, name: &str, body: &str) -> (Vec<(u32, Option<String>)>, bool) {
        let source =
            crate::source::Source::parse(file, &if file == "a.c" { format!("f() {{{body}}}") } else { body.into() });
        let (sources, offloading) = (&Sources::default(), &HashSet::from([1]));
        let (is_fortran, reads) = (source.is_fortran, Vec::new());
        let mut search = Search {
            names: &[name.into()],
            is_fortran,
            is_global: false,
            is_container: false,
            sources,
            offloading,
            offloaders: &HashSet::new(),
            reads,
            assigns: false,
            is_fresh: false,
        };
        search.list(if is_fortran { &source.statements } else { &source.statements[0].children }, false);
        (search.reads.into_iter().map(|read| (read.line, read.condition)).collect(), search.assigns)
    }

    #[test]
    fn reads_are_found_once_and_outside_host_loops() {
        let c = |body| found("a.c", "a", body);
        assert_eq!(c("run(a);\nt = a; a = b;\nn = sizeof(a) + s.a[0] + aa[0];"), (vec![], false));
        assert_eq!(c("run(a);\nfor (;;)\n s += a[i];\nshow(a);"), (vec![(2, None)], false));
        assert_eq!(c("run(a);\nif (k % 9 == 0)\n show(a);"), (vec![(2, Some("k % 9 == 0".into()))], false));
        assert_eq!(c("run(a);\nif (due())\n a[0] += 1;"), (vec![(2, None)], true));
        assert_eq!(c("run(a);\nif (k) {\n show(a);\n}\nshow(a);"), (vec![(3, None), (5, None)], false));
        assert_eq!(c("run(a);\n#pragma omp target update from(a[0:n])\nshow(a);"), (vec![], false));
        assert_eq!(c("run(a);\ndouble *p = f(), *a = p;\n*a = 1;"), (vec![(3, None)], false));
        assert_eq!(found("a.c", "s.u", "run(s);\nt.save(); n = s.n;\ns.save();"), (vec![(3, None)], false));
        let fortran = |body: &str| found("a.f90", "g%u", body);
        assert_eq!(fortran("call run(g)\nx = g%v(1) + size(g%u) + g%up"), (vec![], false));
        for read in ["call save(g)", "call g%save", "x = g%norm()"] {
            assert_eq!(fortran(&format!("call run(g)\n{read}")), (vec![(2, None)], false), "{read}");
        }
        assert_eq!(
            fortran("call run(g)\nif (mod(k, 5) == 0) g%u = 0"),
            (vec![(2, Some("mod(k, 5) == 0".into()))], true)
        );
    }
}
