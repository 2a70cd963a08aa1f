//! How a message names a list item or a mapping.

use std::fmt;

use ferry_model::{Construct, ConstructKind, HostRange, Item, Location, MapFlags, Position, Role};

use crate::table::{Lifetime, MappingView};

/// How a list item was written, or what else made a mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause {
    Of(ConstructKind, MapFlags),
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

    /// As [`of_item`](Self::of_item). An item that spans a struct's members and has no name is named after them.
    #[cold]
    pub fn in_construct(item: &Item, construct: &Construct<'_>) -> Self {
        let mut subject = Self::of_item(item, construct.kind, construct.location);
        if subject.name.is_none() && !item.is_member() {
            let names: Vec<_> = construct.members(item).filter_map(|member| member.name.expression()).collect();
            subject.name = (!names.is_empty()).then(|| names.join(", "));
        }
        subject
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
        let motion = match (flags.contains(MapFlags::TO), flags.contains(MapFlags::FROM)) {
            _ if flags.contains(MapFlags::DELETE) => "delete",
            (true, true) => "tofrom",
            (true, false) => "to",
            (false, true) => "from",
            (false, false) if kind == ConstructKind::Exit => "release",
            (false, false) => "alloc",
        };
        if flags.contains(MapFlags::PRIVATE) {
            return write!(f, "{}private({name})", if flags.contains(MapFlags::TO) { "first" } else { "" });
        }
        if kind == ConstructKind::Update {
            return write!(f, "{motion}({}{name})", if flags.contains(MapFlags::PRESENT) { "present: " } else { "" });
        }
        f.write_str(if flags.contains(MapFlags::IMPLICIT) { "implicit map(" } else { "map(" })?;
        let modifiers = [(MapFlags::HOLD, "ompx_hold"), (MapFlags::ALWAYS, "always"), (MapFlags::PRESENT, "present")];
        for (_, modifier) in modifiers.iter().filter(|(flag, _)| flags.contains(*flag)) {
            write!(f, "{modifier}, ")?;
        }
        write!(f, "{motion}: {name})")
    }
}
