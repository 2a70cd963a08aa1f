//! What is known of the construct that the calling thread runs.

use std::cell::RefCell;
use std::ffi::CString;
use std::mem::ManuallyDrop;

use ferry_check_wire::{Directive, Launch, Names, Pointer, Position, Region, Site, Span};
use ferry_core::{Clause, ConstructKind, MappingView, Subject};
use ferry_model::{HostRange, Item, Location, MapFlags, Name, Role};

/// How many members name a struct that is mapped by its members.
const NAMED_MEMBERS: usize = 3;
/// How many members of one mapping are told apart.
const MOST_MEMBERS: usize = 64;
/// How far back in a list of items the one that goes with another is sought.
const NEIGHBOURS: usize = 8;
/// The smallest descriptor of a Fortran pointer or allocatable.
const DESCRIPTOR: usize = 24;
/// How much of a `firstprivate` item is searched for pointers.
const SEARCHED: usize = 512;

pub struct Construct {
    pub kind: ConstructKind,
    location: Location,
    pub at: Option<Position>,
    is_fortran: bool,
    items: Vec<Item>,
    /// The indices of the items that have bytes, by address.
    storage: Vec<usize>,
    /// Until the kernel starts.
    pub launch: Option<Launch>,
}

thread_local! {
    /// It has no destructor, since a thread may offload as it ends.
    static CURRENT: ManuallyDrop<RefCell<Option<Construct>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

pub fn set(construct: Option<Construct>) {
    CURRENT.with(|current| current.replace(construct));
}

pub fn with<T>(body: impl FnOnce(&mut Construct) -> T) -> Option<T> {
    CURRENT.with(|current| current.borrow_mut().as_mut().map(body))
}

fn position(position: ferry_model::Position) -> Position {
    Position { file: position.file, line: position.line, column: position.column }
}

pub fn span(range: HostRange) -> Span {
    Span::new(range.begin.0, range.len())
}

pub fn site(subject: &Subject, fortran: bool) -> Site {
    // An address would tell the repeats of one clause apart.
    let clause = Subject { name: subject.name.clone().or_else(|| Some("...".into())), ..subject.clone() }.to_string();
    let (directive, flags) = match subject.clause {
        Clause::Of(kind, flags) => (directive(kind), flags),
        _ => (Directive::Declare, MapFlags::empty()),
    };
    let (copies_to, copies_from) = (flags.contains(MapFlags::TO), flags.contains(MapFlags::FROM));
    let (expression, at) = (subject.name.clone(), subject.position.clone().map(position));
    Site { directive, clause, expression, copies_to, copies_from, at, fortran }
}

fn directive(kind: ConstructKind) -> Directive {
    match kind {
        ConstructKind::Target => Directive::Target,
        ConstructKind::Enter => Directive::Enter,
        ConstructKind::Exit => Directive::Exit,
        ConstructKind::Update => Directive::Update,
    }
}

impl Construct {
    pub fn new(kind: ConstructKind, items: &[Item], location: Location) -> Self {
        let mut storage: Vec<_> = (0..items.len()).filter(|&index| items[index].role == Role::Storage).collect();
        storage.sort_by_key(|&index| items[index].begin);
        let is_fortran = location.is_fortran() || items.iter().any(|item| item.name.is_fortran());
        let mut positions =
            items.iter().map(|item| item.name).chain([Name::default()]).filter_map(|it| location.position_of(it));
        // Flang's directives do not know their file, and only some of their items do.
        let at = positions.find(|at| !at.file.starts_with('<')).or_else(|| location.position()).map(position);
        // `is_device_ptr` and `firstprivate` pass a pointer as it is, and nothing tells it from a number.
        let literals = items.iter().filter(|item| item.role == Role::Literal && !item.base.is_null());
        let pointers = literals.filter_map(pointer).chain(items.iter().flat_map(members)).collect();
        let launch = Some(Launch { pointers, ..Launch::default() });
        Self { kind, location, at, is_fortran, items: items.into(), storage, launch }
    }

    pub fn note_kernel(&mut self, name: &str) {
        let variables = self.items.iter().map(|item| item.name);
        let named = || ferry_model::Position::of_kernel(&CString::new(name).ok()?, variables).map(position);
        self.at = self.at.take().or_else(named);
    }

    fn site(&self, subject: &Subject) -> Site {
        Site { at: self.at.clone(), ..site(subject, self.is_fortran) }
    }

    pub fn note_absent(&mut self, item: &Item) {
        self.launch.iter_mut().for_each(|launch| launch.pointers.extend(pointer(item)));
    }

    pub fn site_of_item(&self, item: &Item) -> Site {
        self.site(&Subject { name: self.expression(item), ..Subject::of_item(item, self.kind, self.location) })
    }

    /// The item as the program would write it here.
    fn expression(&self, item: &Item) -> Option<String> {
        let first = self.items.partition_point(|other| other.index < item.index);
        let Some(own) = item.name.expression() else {
            // Flang may name only the descriptor, which comes just before the pointer to the data.
            let before = self.items[..first].iter().rev().take(NEIGHBOURS);
            let pointer = before.clone().next().filter(|it| it.len == size_of::<usize>() && self.is_descriptor(it));
            let descriptor = if self.is_descriptor(item) { item.begin } else { pointer?.begin };
            return before.filter(|it| it.begin == descriptor).find_map(|it| it.name.expression());
        };
        // A mapper's variable is not in scope where the mapper is used.
        let user = self.items.get(first).filter(|user| item.from_mapper && user.role == Role::Mapped);
        let Some(user) = user.and_then(|user| user.name.expression()) else { return Some(own) };
        let user = Site { expression: Some(user), fortran: self.is_fortran, ..Site::default() };
        let index = match (user.variable() == user.expression.as_deref(), self.is_fortran) {
            (true, _) => "",
            (false, false) => "[i]",
            (false, true) => "(i)",
        };
        Some(replace_first_name(&own, &format!("{}{index}", user.variable()?)))
    }

    /// Flang lists a descriptor, and also the pointer at its start.
    pub fn is_descriptor(&self, item: &Item) -> bool {
        let same = || self.within(item.range()).take_while(|other| other.begin == item.begin).take(NEIGHBOURS);
        self.is_fortran && same().any(|it| it.len >= DESCRIPTOR) && same().any(|it| it.len == size_of::<usize>())
    }

    /// The narrowest item that holds `address`.
    fn item_at(&self, address: usize) -> Option<&Item> {
        let end = self.storage.partition_point(|&index| self.items[index].begin.0 <= address);
        let before = self.storage[..end].iter().rev().take(NEIGHBOURS).map(|&index| &self.items[index]);
        before.filter(|item| span(item.range()).holds(address)).min_by_key(|item| item.len)
    }

    /// The item that has asked for a copy, unless that is the one which has made the mapping.
    pub fn site_of_copy(&self, host: Span) -> Option<Site> {
        let has_own_items = matches!(self.kind, ConstructKind::Update | ConstructKind::Exit);
        Some(self.site_of_item(has_own_items.then(|| self.item_at(host.begin))??))
    }

    /// The item that ends the mapping of `host`.
    pub fn ending(&self, host: HostRange) -> Site {
        let item = (self.kind == ConstructKind::Exit).then(|| self.within(host).next()).flatten();
        let unnamed = || Site { directive: directive(self.kind), at: self.at.clone(), ..Site::default() };
        item.map_or_else(unnamed, |item| self.site_of_item(item))
    }

    /// `None` unless the construct takes scalars by value.
    pub fn region(&self) -> Option<Region> {
        let mut scalars = self.items.iter().filter(|item| item.role == Role::Literal).peekable();
        scalars.peek()?;
        let scalars = (!self.is_fortran).then(|| scalars.filter_map(|item| item.name.expression()).collect());
        Some(Region { at: self.at.clone()?, scalars })
    }

    fn within(&self, range: HostRange) -> impl Iterator<Item = &Item> + Clone {
        let first = self.storage.partition_point(|&index| self.items[index].begin < range.begin);
        let items = self.storage[first..].iter().map(|&index| &self.items[index]);
        items.take_while(move |item| item.begin < range.end)
    }

    /// The clauses that have made a new mapping. The item that spans a struct's members has no name of its own.
    pub fn names_of_mapping(&self, mapping: &MappingView) -> Names {
        let (items, mut subject) = (self.within(mapping.host), Subject::of_mapping(mapping));
        let shown = MapFlags::TO | MapFlags::FROM | MapFlags::ALWAYS | MapFlags::HOLD;
        let mut flags = items.clone().fold(MapFlags::empty(), |flags, item| flags | item.flags & shown);
        flags.set(MapFlags::IMPLICIT, items.clone().all(|item| item.flags.contains(MapFlags::IMPLICIT)));
        subject.clause = Clause::Of(self.kind, flags);

        let whole = items.clone().filter(|item| item.range() == mapping.host);
        let named = whole.take(NEIGHBOURS).find_map(|item| Some((item, self.expression(item)?)));
        let parts = items.clone().filter(|item| item.range() != mapping.host);
        let listed = parts.clone().map(|item| span(item.range())).reduce(Span::hull).filter(|_| named.is_none());
        let members = parts.take(MOST_MEMBERS).map(|item| (span(item.range()), self.site_of_item(item)));
        let is_member =
            |site: &Site| site.expression.is_some() && site.expression.as_ref() != named.as_ref().map(|it| &it.1);
        let members: Vec<_> = members.filter(|(_, site)| is_member(site)).collect();
        let names = members.iter().filter_map(|(_, site)| site.expression.as_deref());
        let joined = Some(Vec::from_iter(names.take(NAMED_MEMBERS)).join(", ")).filter(|it| !it.is_empty());
        subject.name = named.as_ref().map(|(_, name)| name.clone()).or(joined).or(subject.name);

        let site = self.site(&subject);
        let holder = match (&named, members.first()) {
            (Some((item, _)), _) if site.variable() == site.expression.as_deref() => {
                site.variable().zip(Some(item.begin.0))
            }
            (Some((item, _)), _) => site.variable().zip(Some(item.base.0)),
            (None, member) => {
                let root = member.and_then(|(_, it)| it.expression.as_deref()?.split(['.', '-', '%']).next());
                root.zip(items.clone().max_by_key(|item| item.len).map(|item| item.base.0))
            }
        };
        let holder = holder.map(|(name, base)| (name.into(), base));
        let is_hull = named.is_none() && members.len() < MOST_MEMBERS;
        Names { site, members, holder, is_hull, listed: listed.unwrap_or(span(mapping.host)) }
    }

    /// At the construct's end: its items, if it was to map some and has mapped none.
    pub fn rejected(&self) -> Vec<(HostRange, Site)> {
        let enters = matches!(self.kind, ConstructKind::Target | ConstructKind::Enter);
        let has_failed = enters && self.launch.as_ref().is_some_and(|launch| launch.mappings.is_empty());
        let items = self.storage.iter().take_while(|_| has_failed).map(|&index| &self.items[index]);
        items.map(|item| (item.range(), self.site_of_item(item))).collect()
    }

    /// The first two items that the program has written, and that share bytes.
    pub fn aliased(&self) -> Option<(Site, Site)> {
        let is_written = |item: &&Item| {
            !(item.is_member() || item.from_mapper || item.flags.contains(MapFlags::IMPLICIT) || item.is_null())
                && item.name.expression().is_some()
        };
        let mut items = self.storage.iter().map(|&index| &self.items[index]).filter(is_written);
        let mut widest = items.next().filter(|_| self.kind != ConstructKind::Update)?;
        for item in items {
            // A `target` takes back what it has counted, so one item in two clauses comes to the same everywhere.
            let is_repeat = self.kind == ConstructKind::Target && item.name.expression() == widest.name.expression();
            if item.begin < widest.range().end && !is_repeat {
                return Some((self.site_of_item(widest), self.site_of_item(item)));
            }
            widest = std::cmp::max_by_key(widest, item, |item| item.range().end);
        }
        None
    }
}

/// Replaces the name that `expression` starts with, wherever it stands for a variable.
fn replace_first_name(expression: &str, new: &str) -> String {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let old = expression.split(|letter| !is_in_name(letter)).next().unwrap_or_default();
    let (mut result, mut rest) = (String::new(), expression);
    while let Some(first) = rest.chars().next() {
        let len = rest.find(|letter| !is_in_name(letter)).unwrap_or(rest.len()).max(first.len_utf8());
        let is_variable = &rest[..len] == old && !result.ends_with(['.', '>', '%']);
        result.push_str(if is_variable { new } else { &rest[..len] });
        rest = &rest[len..];
    }
    result
}

fn pointer(item: &Item) -> Option<Pointer> {
    let site = Site { expression: item.name.expression(), ..Site::default() };
    Some(Pointer { name: site.variable()?.into(), is_member: false, value: item.base.0 })
}

/// The words of a `firstprivate` struct or lambda that could be pointers.
fn members(item: &Item) -> Vec<Pointer> {
    let is_copied = item.role == Role::Private && item.flags.contains(MapFlags::TO) && !item.is_null();
    let Some(whole) = is_copied.then(|| pointer(item)).flatten() else { return Vec::new() };
    // SAFETY: the construct is about to copy these bytes.
    let words = (0..item.len.min(SEARCHED) / 8).map(|index| unsafe { (item.begin + 8 * index).read_pointer() }.0);
    words.filter(|&value| value != 0).map(|value| Pointer { is_member: true, value, ..whole.clone() }).collect()
}

#[test]
fn a_mappers_variable_gives_way_to_its_users() {
    assert_eq!(replace_first_name("v.data[0:v.len * vv.v]", "grid.row"), "grid.row.data[0:grid.row.len * vv.v]");
}
