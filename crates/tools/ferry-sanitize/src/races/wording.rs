//! A race in the user's terms: the variable, who uses it, and the usual fix.

#![forbid(unsafe_code)]

use std::ops::Range;

use ferry_check_wire::{Kind, Note, Place, Report};
use ferry_model::HostAddr;
use ferry_sys::sanitizer::host_thread_name;

use crate::mappings::{self, Mapping};

/// The longest mapping that is taken for a scalar.
const SCALAR: usize = 16;

pub struct Race {
    /// The sanitizer's name for this kind of report.
    pub what: String,
    /// The latest first.
    pub accesses: Vec<Access>,
    /// The two innermost frames of the calls that take its locks or start its thread.
    pub calls: Vec<[usize; 2]>,
    /// The static variable that it is about.
    pub global: Option<String>,
    pub is_thread_local: bool,
}

pub struct Access {
    /// The sanitizer's number. The main thread has zero.
    pub thread: i32,
    pub system_id: u64,
    /// Such as `target task 2, team 3, thread 1`.
    pub fiber: Option<String>,
    pub address: usize,
    pub len: i32,
    pub writes: bool,
    pub is_copy: bool,
    /// Whether it is the host's side of the copy at the start or end of a mapping.
    pub is_atomic_copy: bool,
    pub place: Place,
}

/// Where the ways of two accesses part.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Parties {
    HostThreads,
    TargetTasks,
    TargetTaskAndHost,
    Teams,
    Threads,
    Tasks,
}

impl Parties {
    fn of(one: Option<&str>, other: Option<&str>) -> Self {
        let [mut one, mut other] = [one, other].map(|name| name.into_iter().flat_map(|name| name.split(", ")));
        let mut pairs = std::iter::from_fn(|| Some([one.next(), other.next()]).filter(|pair| *pair != [None; 2]));
        let parts = pairs.find(|[one, other]| one != other).unwrap_or_default();
        let count = |role: &str| parts.iter().flatten().filter(|part| part.starts_with(role)).count();
        if count("host thread") != 0 {
            return Self::HostThreads;
        }
        match ["target task", "team", "task", "thread"].map(count) {
            [2, ..] => Self::TargetTasks,
            [1, ..] => Self::TargetTaskAndHost,
            [_, 2, ..] => Self::Teams,
            [_, 0, 1 | 2, _] => Self::Tasks,
            [_, 0, _, 1 | 2] => Self::Threads,
            _ => Self::HostThreads,
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::HostThreads => "two threads of the host",
            Self::TargetTasks => "two `nowait` constructs",
            Self::TargetTaskAndHost => "a `nowait` construct and the code beside it",
            Self::Teams => "two teams",
            Self::Threads => "two threads",
            Self::Tasks => "a task and the code beside it",
        }
    }

    fn help(self, name: Option<&str>, mapping: Option<&Mapping>) -> String {
        let clause = |head: &str, modifier: &str, item: Option<&str>| {
            item.map_or_else(|| format!("a `{head}` clause"), |item| format!("`{head}({modifier}{item})`"))
        };
        let section = mapping.and_then(Mapping::expression).or(name);
        let depend = clause("depend", "inout: ", section);
        // `private` on the pointer of a section would leave it pointing nowhere.
        let shared = if section != name || mapping.is_some_and(|it| it.is_allocated() || it.device.len() > SCALAR) {
            "if iterations update the same element, use `atomic` or a `reduction`; if one reads what another writes, \
             write to a second array; if it is scratch space, declare it inside the loop"
                .into()
        } else {
            format!(
                "if it accumulates a result, add {} or make the update `atomic`; if it is a temporary, {}",
                clause("reduction", "+: ", name),
                name.map_or("declare it inside the loop".into(), |name| format!("add `private({name})`"))
            )
        };
        match self {
            Self::HostThreads => "order the two with a `barrier`, or give each thread its own data".into(),
            Self::TargetTasks => format!("give both {depend}, or put a `taskwait` between them"),
            Self::TargetTaskAndHost => {
                format!("put a `taskwait` between the two; if both are constructs, {depend} will do")
            }
            Self::Tasks => {
                format!(
                    "give the tasks {}, add a `taskwait`, or make the update `atomic`",
                    clause("depend", "inout: ", name)
                )
            }
            Self::Teams => shared + ". Barriers, `critical` and locks do not order teams",
            Self::Threads => shared,
        }
    }
}

impl Access {
    /// A thread of the host has a name only as the start of the `other`'s.
    fn name_beside(&self, other: &Self) -> Option<String> {
        let is_parent = |own: &String| other.fiber.as_ref().is_some_and(|name| name.starts_with(own));
        self.fiber.clone().or_else(|| Some(host_thread_name(self.system_id)).filter(is_parent))
    }

    fn note(&self, parties: Parties, mapping: Option<&Mapping>, is_earlier: bool) -> Note {
        let mut who = match (&self.fiber, self.thread) {
            (Some(name), _) => name.clone(),
            (None, _) if parties == Parties::Threads => String::new(),
            (None, 0) => "the main thread".into(),
            (None, number) => format!("the host's thread T{number}"),
        };
        // A team's first thread goes on under the name of whoever has forked it.
        if parties == Parties::Threads && !who.rsplit(", ").take(1).any(|last| last.starts_with("thread")) {
            who += if who.is_empty() { "thread 0" } else { ", thread 0" };
        }
        let side = mapping.and_then(|it| it.side_of(self.address));
        let verbs = match mapping.is_some() && side.is_none() {
            // A token does not show which way its copy goes.
            true => ["uses", "has used"],
            false if self.writes => ["writes", "has written"],
            false => ["reads", "has read"],
        };
        let verb = verbs[usize::from(is_earlier)];
        let at = side.map_or_else(String::new, |side| format!(" at offset {}", self.address - side.start));
        let text = match self.is_copy {
            true => format!("a copy by {who} {verb} the data{at}"),
            false => format!("{who} {verb} {} bytes{at}", self.len),
        };
        Note { place: self.place.clone(), text }
    }
}

impl Race {
    pub fn is_data_race(&self) -> bool {
        self.what.starts_with("data-race") && self.accesses.len() == 2
    }

    pub fn concerns_device(&self) -> bool {
        self.accesses.iter().any(|access| access.fiber.is_some() || access.is_copy) || self.mapping().is_some()
    }

    /// The host's bytes belong to a mapping only as far as a copy is involved.
    fn mapping(&self) -> Option<Mapping> {
        let (address, has_copy) = (self.accesses.first()?.address, self.accesses.iter().any(|it| it.is_copy));
        let is_copied = |it: &Mapping| it.host.holds(HostAddr(address)) || it.tokens.contains(&address);
        mappings::find(|it| it.device.contains(&address) || has_copy && is_copied(it))
    }

    /// The mapping that it is about, on the side that it is on, or else the bytes of the access.
    pub fn variable_bytes(&self) -> Option<Range<usize>> {
        let Access { address, len, .. } =
            *self.accesses.first().filter(|_| self.is_data_race() && self.concerns_device())?;
        self.mapping().map_or(Some(address..address + len as usize), |it| it.side_of(address))
    }

    pub fn report(&self) -> Report {
        let mapping = self.mapping();
        let (mapping, name) =
            (mapping.as_ref(), |one: usize| self.accesses.get(one)?.name_beside(self.accesses.get(1 - one)?));
        let parties = Parties::of(name(0).as_deref(), name(1).as_deref());
        let notes = self.accesses.iter().enumerate().map(|(index, access)| access.note(parties, mapping, index != 0));
        let notes = notes.chain(mapping.map(Mapping::origin)).collect();
        let variable = mapping.map_or(self.global.as_deref(), Mapping::variable).map(String::from);
        if !self.is_data_race() {
            let summary = format!("ThreadSanitizer reports {}", self.what);
            return Report {
                kind: Kind::SanitizerReport,
                variable,
                summary,
                notes,
                help: "see its report above".into(),
            };
        }
        let unmapped = || variable.as_ref().map_or("a variable".into(), |name| format!("`{name}`"));
        let summary = format!(
            "{} use {}, and nothing orders them",
            parties.words(),
            mapping.map_or_else(unmapped, Mapping::name)
        );
        let help = parties.help(variable.as_deref(), mapping);
        Report { kind: Kind::DataRace, variable, summary, notes, help }
    }
}

#[test]
fn the_first_difference_between_two_names_says_who_races() {
    for (one, other, parties) in [
        ("team 1, thread 1", "team 2", Parties::Teams),
        ("team 1, thread 1", "team 1", Parties::Threads),
        ("thread 3", "", Parties::Threads),
        ("team 1, task 4", "team 1, thread 1", Parties::Tasks),
        ("target task 1, team 2", "target task 2, team 2", Parties::TargetTasks),
        ("target task 1, team 2", "team 2", Parties::TargetTaskAndHost),
        ("team 2", "team 2", Parties::HostThreads),
        ("host thread 1, team 2", "target task 1", Parties::HostThreads),
        ("team 2", "", Parties::HostThreads),
    ] {
        let [one, other] = [one, other].map(|name| Some(name).filter(|name| !name.is_empty()));
        assert_eq!((Parties::of(one, other), Parties::of(other, one)), (parties, parties), "{one:?}, {other:?}");
    }
}
