//! How a message names a list item or a mapping.

use std::fmt;

use ferry_abi::{HostRange, Item, Location, MapType, Position, Role};

use crate::{ConstructKind, Lifetime, MappingView};

/// How a list item was written, or what else made a mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause {
    Of(ConstructKind, MapType),
    DeclareTarget,
    Associated,
}

/// A range of host memory that a message speaks of.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subject {
    pub clause: Clause,
    pub name: Option<String>,
    pub range: HostRange,
    pub position: Option<Position>,
}

impl Subject {
    pub fn of_item(item: &Item, kind: ConstructKind, location: Location) -> Self {
        let range = if item.role == Role::Strided { HostRange::new(item.begin, 0) } else { item.range() };
        Self {
            clause: Clause::Of(kind, item.flags),
            name: item.name.expression(),
            range,
            position: location.position_of(item.name),
        }
    }

    pub fn of_mapping(mapping: &MappingView) -> Self {
        let clause = match mapping.lifetime {
            Lifetime::Region | Lifetime::Data => Clause::Of(ConstructKind::Enter, mapping.motion),
            Lifetime::Global => Clause::DeclareTarget,
            Lifetime::Associated => Clause::Associated,
        };
        Self {
            clause,
            name: mapping.name.expression(),
            range: mapping.host,
            position: mapping.location.position_of(mapping.name),
        }
    }
}

/// The clause as it would be written, such as `map(always, to: a[0:n])`.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.clone().unwrap_or_else(|| self.range.begin.to_string());
        let (kind, flags) = match self.clause {
            Clause::Of(kind, flags) => (kind, flags),
            Clause::DeclareTarget => return write!(f, "declare target({name})"),
            Clause::Associated => return write!(f, "omp_target_associate_ptr({name})"),
        };
        let motion = match (flags.contains(MapType::TO), flags.contains(MapType::FROM)) {
            _ if flags.contains(MapType::DELETE) => "delete",
            (true, true) => "tofrom",
            (true, false) => "to",
            (false, true) => "from",
            (false, false) if kind == ConstructKind::Exit => "release",
            (false, false) => "alloc",
        };
        if flags.contains(MapType::PRIVATE) {
            return write!(f, "{}private({name})", if flags.contains(MapType::TO) { "first" } else { "" });
        }
        if kind == ConstructKind::Update {
            return write!(f, "{motion}({}{name})", if flags.contains(MapType::PRESENT) { "present: " } else { "" });
        }
        f.write_str(if flags.contains(MapType::IMPLICIT) { "implicit map(" } else { "map(" })?;
        let modifiers = [(MapType::OMPX_HOLD, "ompx_hold"), (MapType::ALWAYS, "always"), (MapType::PRESENT, "present")];
        for (_, modifier) in modifiers.iter().filter(|(flag, _)| flags.contains(*flag)) {
            write!(f, "{modifier}, ")?;
        }
        write!(f, "{motion}: {name})")
    }
}
