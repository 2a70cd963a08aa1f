//! What is known of the construct that the calling thread runs.

use std::cell::RefCell;
use std::ffi::CString;
use std::mem::ManuallyDrop;

use ferry_check_wire::{Launch, Pointer, Position, Site};
use ferry_core::{Clause, ConstructKind, MappingView, Subject};
use ferry_model::{HostRange, Item, Location, MapFlags, Name, Role};

/// How many members name a struct that is mapped by its members.
const NAMED_MEMBERS: usize = 3;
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

pub fn site(subject: &Subject, fortran: bool) -> Site {
    // An address would tell the repeats of one clause apart.
    let clause = Subject { name: subject.name.clone().or_else(|| Some("...".into())), ..subject.clone() }.to_string();
    Site { clause, expression: subject.name.clone(), at: subject.position.clone().map(position), fortran }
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
        self.site(&Subject::of_item(item, self.kind, self.location))
    }

    fn within(&self, range: HostRange) -> impl Iterator<Item = &Item> + Clone {
        let first = self.storage.partition_point(|&index| self.items[index].begin < range.begin);
        let items = self.storage[first..].iter().map(|&index| &self.items[index]);
        items.take_while(move |item| item.begin < range.end)
    }

    /// The clause that has made a new mapping. The item that spans a struct's members has no name of its own.
    pub fn site_of_mapping(&self, mapping: &MappingView) -> Site {
        let (items, mut subject) = (self.within(mapping.host), Subject::of_mapping(mapping));
        let shown = MapFlags::TO | MapFlags::FROM | MapFlags::ALWAYS | MapFlags::HOLD;
        let mut flags = items.clone().fold(MapFlags::empty(), |flags, item| flags | item.flags & shown);
        flags.set(MapFlags::IMPLICIT, items.clone().all(|item| item.flags.contains(MapFlags::IMPLICIT)));
        subject.clause = Clause::Of(self.kind, flags);
        if subject.name.is_none() {
            let mut names: Vec<_> = items.clone().filter_map(|it| it.name.expression()).take(NAMED_MEMBERS).collect();
            names.dedup();
            subject.name = (!names.is_empty()).then(|| names.join(", "));
        }
        self.site(&subject)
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
