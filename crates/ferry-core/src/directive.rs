//! A construct as the compiler passes it, and as it is once decoded.

use ferry_abi::{Clauses, Direction, Item, Items, Location};

use crate::{Error, Result, Subject};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ConstructKind {
    Target,
    /// `target enter data`, or the start of `target data`.
    Enter,
    /// `target exit data`, or the end of `target data`.
    Exit,
    Update,
}

impl std::fmt::Display for ConstructKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Target => "target",
            Self::Enter => "enter data",
            Self::Exit => "exit data",
            Self::Update => "update",
        })
    }
}

/// A construct whose list items are still in the compiler's arrays.
#[derive(Clone, Copy)]
pub struct Directive {
    pub clauses: Clauses,
    pub location: Location,
    pub nowait: bool,
}

/// A decoded construct: all that deciding needs to know besides the table.
#[derive(Clone, Copy)]
pub struct Construct<'a> {
    pub kind: ConstructKind,
    pub items: &'a Items,
    pub location: Location,
    pub nowait: bool,
}

impl Directive {
    /// Decodes the list items into `items`, running their mappers.
    ///
    /// # Safety
    /// The clauses must be what a compiler passed for a construct of this `kind`.
    #[inline(always)]
    pub(crate) unsafe fn decode<'a>(&self, kind: ConstructKind, items: &'a mut Items) -> Result<Construct<'a>> {
        let direction = match kind {
            ConstructKind::Target | ConstructKind::Enter => Direction::Enter,
            ConstructKind::Exit => Direction::Exit,
            ConstructKind::Update => Direction::Update,
        };
        // SAFETY: the caller's promise.
        unsafe { items.decode(&self.clauses, direction, self.location) }
            .map_err(|error| Error::from(error).at(self.location))?;
        Ok(Construct { kind, items, location: self.location, nowait: self.nowait })
    }
}

impl Construct<'_> {
    /// How a message speaks of one of this construct's items.
    #[cold]
    pub(crate) fn subject(&self, item: &Item) -> Subject {
        let subject = Subject::of_item(item, self.kind, self.location);
        Subject { name: subject.name.or_else(|| self.names_of_members(item)), ..subject }
    }

    /// The items that the compiler has listed under `span`, the item that spans several members of a struct.
    pub(crate) fn members(&self, span: &Item) -> impl Iterator<Item = &Item> {
        // A mapper's items have no positions of their own, and searching for each of them would be quadratic.
        let listed: &[Item] = if span.from_mapper { &[] } else { self.items };
        listed.iter().filter(|item| !item.from_mapper && item.flags.parent() == Some(span.index as usize))
    }

    /// The item that spans members often has no name of its own.
    fn names_of_members(&self, span: &Item) -> Option<String> {
        let names: Vec<_> = self.members(span).filter_map(|member| member.name.expression()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }
}
