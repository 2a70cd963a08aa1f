//! What deciding depends on, and the one rule that says whether a copy happens.

use ferry_model::MapFlags;

use crate::error::Error;

/// How often a construct counts a mapping that several of its items touch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Refcount {
    /// Once, as OpenMP says.
    #[default]
    PerConstruct,
    /// Once for each item that is not a struct member.
    PerItem,
}

/// What deciding depends on, besides the construct and the table.
#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub refcount: Refcount,
    pub always_attach: bool,
    /// Unified shared memory: an item without a mapping uses its host address.
    pub unified: bool,
    /// New mappings use the host's storage.
    pub zero_copy: bool,
    /// Whether the queue has a use for hints.
    pub hints: bool,
    /// The highest cost of copies that is paid while the table's lock is held. With `None`, even no copy is too much.
    pub max_locked_cost: Option<usize>,
    /// Whether observers want to hear the decisions.
    pub listening: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Motion {
    ToDevice,
    FromDevice,
}

impl Motion {
    /// Whether an item moves this way. `at_edge` says that its mapping is new or at its end, whichever applies. An
    /// update is always at the edge.
    #[inline(always)]
    pub fn applies(self, flags: MapFlags, at_edge: bool) -> bool {
        let way = if self == Self::ToDevice { MapFlags::TO } else { MapFlags::FROM };
        flags.contains(way) && (at_edge || flags.contains(MapFlags::ALWAYS))
    }
}

/// Why an attempt at a construct ended early. It has changed nothing.
pub enum Stop {
    /// Another thread's transfer is in the way.
    Busy,
    /// The attempt can be repeated at once: the table changed between two locks, or the write lock is needed.
    Again,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    #[cold]
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}
