//! Finds the statements in which the host uses an array, which no event tells of.

use std::collections::HashMap;

use super::effect::{Effect, Procedures};
use super::mention::{Names, last_word};
use crate::source::{Kind, Statement, arguments, words};

/// A statement before which the host's copy must be up to date, or after which the device's may not be.
#[derive(Debug, PartialEq, Eq)]
pub struct HostUse {
    pub line: u32,
    /// Of a branch that has no room for a directive.
    pub condition: Option<String>,
    pub is_in_branch: bool,
    pub is_labelled: bool,
}

#[derive(Default)]
pub struct Found {
    /// By their first lines.
    pub reads: Vec<HostUse>,
    /// By their last lines: statements under a condition that may write. The data does not show that on the last pass.
    pub escapes: Vec<HostUse>,
    /// Of all statements. It `reads` only if the program's own updates do not serve.
    pub effect: Effect,
    /// Whether one of those updates has no place.
    pub is_unplaced: bool,
    /// Whether the array is given to a procedure that offloads, in a call that has not been seen to map it.
    pub has_other_calls: bool,
}

/// Why the host's copy is up to date.
#[derive(Clone, Copy)]
enum Fresh {
    /// An update is to be added, under this [conditional](crate::source::Layout::conditional).
    Added(u32),
    /// The program has an update of its own, which may be of a section.
    Fetched { conditional: u32, is_whole: bool },
}

pub struct Search<'a> {
    pub(super) procedures: &'a Procedures<'a>,
    pub(super) file: &'a str,
    pub(super) names: Names,
    /// Whether the procedures that are called may use those names too.
    pub(super) is_global: bool,
    /// How many calls have been followed to get here.
    pub(super) depth: usize,
    /// The lines that lead to the array's directives, and whether the procedures on the way get searches of their own.
    pub own_lines: HashMap<u32, bool>,
    conditional: u32,
    fresh: Option<Fresh>,
    found: Found,
}

impl<'a> Search<'a> {
    pub fn new(procedures: &'a Procedures<'a>, file: &'a str, names: Names, is_global: bool) -> Self {
        let (own_lines, found) = Default::default();
        Self { procedures, file, names, is_global, depth: 0, own_lines, conditional: 0, fresh: None, found }
    }

    /// Those of `procedure`. A lambda that reads the array counts as one.
    pub fn add_aliases(&mut self, procedure: &Statement, is_taken: &dyn Fn(&str) -> bool) {
        self.names.add_aliases(procedure, is_taken);
        for statement in procedure.all().filter(|it| it.kind == Kind::Plain && !it.children.is_empty()) {
            if let Some((left, _)) = statement.text.split_once('=').filter(|it| it.1.trim_start().starts_with('['))
                && !self.procedures.offloads(self.file, statement)
                && self.whole_effect(statement).reads
            {
                self.names.all.push(last_word(left.trim_end()).into());
            }
        }
    }

    /// Of a loop or a procedure.
    pub fn run(mut self, scope: &Statement) -> Found {
        self.conditional = scope.layout.conditional;
        match scope.kind {
            Kind::Loop => self.offloading_loop(scope, false),
            _ => self.list(&scope.children, false),
        }
        self.found
    }

    fn list(&mut self, statements: &[Statement], is_in_branch: bool) {
        let mut may_be_skipped = false;
        for statement in statements {
            may_be_skipped &= !statement.layout.is_labelled;
            self.statement(statement, is_in_branch || may_be_skipped);
            let skips = ["goto", "go", if self.names.is_fortran { "cycle" } else { "continue" }];
            may_be_skipped |= statement.kind == Kind::Branch && skips.iter().any(|it| statement.has_word(it));
        }
    }

    fn statement(&mut self, statement: &Statement, is_in_branch: bool) {
        let layout = &statement.layout;
        // An update counts unless a jump or the preprocessor may have skipped it.
        let counts = |&(Fresh::Added(conditional) | Fresh::Fetched { conditional, .. }): &Fresh| {
            !layout.is_labelled && [0, self.conditional, layout.conditional].contains(&conditional)
        };
        self.fresh = self.fresh.filter(counts);
        let is_in_branch = is_in_branch || layout.conditional != self.conditional;
        let offloads = self.procedures.offloads(self.file, statement);
        match statement.kind {
            _ if statement.is_kernel() => self.fresh = None,
            _ if statement.is_target() && words(&statement.text).nth(1) == Some("update") => self.update(statement),
            Kind::Block => self.list(&statement.children, is_in_branch),
            Kind::Loop if offloads => self.offloading_loop(statement, is_in_branch),
            Kind::Branch if offloads && self.guards_other_call(statement) => {
                let effect = Effect { escapes: false, ..self.whole_effect(statement) };
                self.record(statement, effect, is_in_branch, self.condition(statement));
                self.found.has_other_calls |= statement.any(&mut |it| self.names.mentions(&it.text).count() != 0);
                self.fresh = None;
            }
            Kind::Branch if offloads => {
                self.offloading_text(statement, is_in_branch);
                self.arms(statement);
                self.fresh = None;
            }
            _ if offloads => {
                self.offloading_text(statement, is_in_branch);
                self.fresh = None;
                self.list(&statement.children, is_in_branch);
                self.fresh = None;
            }
            Kind::Branch if self.fits_in_arms(statement) => {}
            _ => self.record(statement, self.whole_effect(statement), is_in_branch, self.condition(statement)),
        }
    }

    fn condition(&self, statement: &Statement) -> Option<String> {
        statement.pure_condition().filter(|_| !self.effect(statement, false).reads)
    }

    /// Whether it is `if (...) call`, with a call that has not led to the array's directives.
    fn guards_other_call(&self, branch: &Statement) -> bool {
        matches!(&branch.children[..], [only] if only.kind == Kind::Plain)
            && self.own_lines.keys().all(|line| !branch.lines.contains(line))
    }

    fn whole_effect(&self, statement: &Statement) -> Effect {
        let mut effect = Effect::default();
        statement.all().for_each(|it| effect |= self.effect(it, false));
        effect
    }

    fn update(&mut self, statement: &Statement) {
        let items = arguments(&statement.text, "from").unwrap_or_default();
        let listed = |item: &String| {
            let after = self.names.mentions(item).next()?.after;
            Some(after.starts_with("[0:") || after.starts_with("[:") || words(after).next().is_none())
        };
        let has_run = self.procedures.has_run(self.file, statement);
        let conditional = if has_run { 0 } else { statement.layout.conditional };
        match items.iter().filter_map(listed).max() {
            Some(is_whole) => self.fresh = Some(Fresh::Fetched { conditional, is_whole }),
            // A section serves the exchange that it is fetched for, which ends when the array is sent back.
            None if self.names.mentions(&statement.text).count() != 0 => {
                self.fresh = self.fresh.filter(|it| !matches!(it, Fresh::Fetched { is_whole: false, .. }));
            }
            None => {}
        }
    }

    fn offloading_loop(&mut self, statement: &Statement, is_in_branch: bool) {
        // Its condition is evaluated again after each pass.
        let effect = self.effect(statement, false);
        self.found.effect |= effect;
        self.found.is_unplaced |= effect.reads;
        self.fresh = None;
        self.list(&statement.children, is_in_branch);
        self.fresh = None;
    }

    /// The text of a statement that leads to a directive.
    fn offloading_text(&mut self, statement: &Statement, is_in_branch: bool) {
        let is_named = self.procedures.names_offloader(&statement.text);
        let inner = || statement.all().skip(1).filter(|it| it.kind != Kind::Block);
        let is_here =
            |line: &u32| statement.lines.contains(line) && (is_named || inner().all(|it| !it.lines.contains(line)));
        let lines = self.own_lines.iter().filter(|(line, _)| is_here(line));
        let is_followed = lines.map(|(_, &is_followed)| is_followed).min();
        let effect = Effect { escapes: false, ..self.effect(statement, is_followed == Some(true)) };
        let is_call = statement.kind == Kind::Plain && self.names.mentions(&statement.text).count() != 0;
        self.found.has_other_calls |= is_followed.is_none() && is_call;
        if is_followed.is_some_and(|is_followed| effect.reads_late || effect.reads && !is_followed) {
            self.found.effect |= effect;
            self.found.is_unplaced = true;
        } else {
            self.record(statement, effect, is_in_branch, None);
        }
        // A condition may itself launch a kernel.
        self.fresh = self.fresh.filter(|_| is_followed.is_none());
    }

    fn arms(&mut self, statement: &Statement) {
        let fresh = self.fresh;
        for arm in &statement.children {
            self.statement(arm, true);
            self.fresh = fresh;
        }
    }

    /// Puts the updates into the arms of a branch on the host, if all have a place there.
    fn fits_in_arms(&mut self, statement: &Statement) -> bool {
        let effect = self.effect(statement, false);
        if effect.reads {
            return false;
        }
        let outer = std::mem::take(&mut self.found);
        self.arms(statement);
        let inner = std::mem::replace(&mut self.found, outer);
        if !inner.is_unplaced {
            self.found.reads.extend(inner.reads);
            self.found.escapes.extend(inner.escapes);
            self.found.effect |= inner.effect;
            self.found.effect |= effect;
        }
        !inner.is_unplaced
    }

    fn record(&mut self, statement: &Statement, effect: Effect, is_in_branch: bool, condition: Option<String>) {
        let (layout, found) = (&statement.layout, &mut self.found);
        let is_fetched = matches!(self.fresh, Some(Fresh::Fetched { .. }));
        found.effect |= Effect { reads: effect.reads && !is_fetched, escapes: effect.escapes && !is_fetched, ..effect };
        let at = |line| HostUse { line, condition: condition.clone(), is_in_branch, is_labelled: layout.is_labelled };
        if effect.escapes && !is_fetched && (is_in_branch || statement.kind == Kind::Branch) {
            found.is_unplaced |= !layout.has_room_after() || layout.is_split;
            found.escapes.push(at(statement.last()));
        }
        if effect.reads && self.fresh.is_none() {
            found.is_unplaced |= !layout.has_room_before() || layout.is_split;
            found.reads.push(at(statement.first()));
            self.fresh = condition.is_none().then_some(Fresh::Added(layout.conditional));
        }
    }
}
