//! What clauses name: variables, their members and their sections.

use std::fmt;

use ferry_abi::MapType;

use crate::types::End;
use crate::{Expr, Order};

/// A variable or a part of one, such as `x`, `p[2:n]` or `grid%cells(:, 1:m)`.
///
/// It may pass through one pointer or allocatable, and only in its last step. A pointer alone stands for the pointer
/// itself, and an allocatable alone for all of its elements.
#[derive(Debug, Clone)]
#[must_use]
pub struct Item {
    pub(crate) variable: String,
    pub(crate) steps: Vec<Step>,
}

#[derive(Debug, Clone)]
pub(crate) enum Step {
    Member(String),
    /// With the kind of array that its brackets were meant for, if it was read from text.
    Subscript(Subscript, Option<Order>),
}

impl Item {
    /// The whole of a parameter or global.
    pub fn new(variable: impl Into<String>) -> Self {
        Self { variable: variable.into(), steps: Vec::new() }
    }

    /// A member of this struct.
    pub fn member(mut self, name: impl Into<String>) -> Self {
        self.steps.push(Step::Member(name.into()));
        self
    }

    /// An element or a section of this array or pointer. A row-major array may leave out its last subscripts.
    pub fn section(mut self, subscripts: impl IntoIterator<Item = Subscript>) -> Self {
        self.steps.extend(subscripts.into_iter().map(|subscript| Step::Subscript(subscript, None)));
        self
    }
}

/// What a section takes from one dimension.
#[derive(Debug, Clone)]
#[must_use]
pub struct Subscript {
    /// `None` is the dimension's lower bound.
    pub(crate) first: Option<Expr>,
    /// `None` for a single index.
    pub(crate) end: Option<End>,
    pub(crate) step: Option<Expr>,
}

impl Subscript {
    /// One element.
    pub fn index(index: impl Into<Expr>) -> Self {
        Self { first: Some(index.into()), end: None, step: None }
    }

    /// The whole dimension.
    pub fn all() -> Self {
        Self { first: None, end: Some(End::Open), step: None }
    }

    /// From `first` to the end of the dimension.
    pub fn onwards(first: impl Into<Expr>) -> Self {
        Self { first: Some(first.into()), ..Self::all() }
    }

    /// `length` elements, as in C's `[first:length]`.
    pub fn span(first: impl Into<Expr>, length: impl Into<Expr>) -> Self {
        Self { end: Some(End::Length(length.into())), ..Self::index(first) }
    }

    /// Up to and with `last`, as in Fortran's `(first:last)`. It is empty if `last` is the smaller.
    pub fn range(first: impl Into<Expr>, last: impl Into<Expr>) -> Self {
        Self { end: Some(End::Last(last.into())), ..Self::index(first) }
    }

    /// Takes every `step`th element. The step must be positive, and only an update may leave gaps.
    pub fn step(self, step: impl Into<Expr>) -> Self {
        Self { step: Some(step.into()), ..self }
    }
}

impl fmt::Display for Subscript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.iter().try_for_each(|first| write!(f, "{first}"))?;
        match &self.end {
            None => return Ok(()),
            Some(End::Open) => f.write_str(":")?,
            Some(End::Length(end) | End::Last(end)) => write!(f, ":{end}")?,
        }
        self.step.iter().try_for_each(|step| write!(f, ":{step}"))
    }
}

/// OpenMP's map types. An update takes `To` and `From`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Motion {
    /// Copied to the device when it is first mapped.
    To,
    /// Copied to the host when its last mapping ends.
    From,
    /// Both.
    ToFrom,
    /// Mapped, and not copied.
    Alloc,
    /// Unmapped once, and not copied.
    Release,
    /// Unmapped however often it was mapped, and not copied.
    Delete,
}

impl Motion {
    pub(crate) const ALL: [Self; 6] = [Self::To, Self::From, Self::ToFrom, Self::Alloc, Self::Release, Self::Delete];

    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::To => "to",
            Self::From => "from",
            Self::ToFrom => "tofrom",
            Self::Alloc => "alloc",
            Self::Release => "release",
            Self::Delete => "delete",
        }
    }
}

/// One item of a `map` clause, or of an update's `to` or `from`.
#[derive(Debug, Clone)]
#[must_use]
pub struct Map {
    pub(crate) motion: Motion,
    pub(crate) modifiers: MapType,
    pub(crate) item: Item,
}

impl Map {
    /// With no modifiers.
    pub fn new(motion: Motion, item: Item) -> Self {
        Self { motion, modifiers: MapType::empty(), item }
    }

    /// Copies even if the item stays mapped.
    pub fn always(self) -> Self {
        Self { modifiers: self.modifiers | MapType::ALWAYS, ..self }
    }

    /// Asks for a device copy even under unified shared memory.
    pub fn close(self) -> Self {
        Self { modifiers: self.modifiers | MapType::CLOSE, ..self }
    }

    /// Stops the program unless the item is mapped already.
    pub fn present(self) -> Self {
        Self { modifiers: self.modifiers | MapType::PRESENT, ..self }
    }

    pub(crate) fn flags(&self) -> MapType {
        self.modifiers
            | match self.motion {
                Motion::To => MapType::TO,
                Motion::From => MapType::FROM,
                Motion::ToFrom => MapType::TO | MapType::FROM,
                Motion::Alloc | Motion::Release => MapType::empty(),
                Motion::Delete => MapType::DELETE,
            }
    }
}
