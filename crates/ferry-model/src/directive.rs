//! What a front end hands the core for one construct.

use std::fmt;

use crate::{Item, Items, Location, MapFlags};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ConstructKind {
    Target,
    /// `target enter data`, or the start of `target data`.
    Enter,
    /// `target exit data`, or the end of `target data`.
    Exit,
    Update,
}

impl fmt::Display for ConstructKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Target => "target",
            Self::Enter => "enter data",
            Self::Exit => "exit data",
            Self::Update => "update",
        })
    }
}

/// A construct in its compiler's form. The core has it decoded only if it has no cached plan for it.
///
/// # Safety
/// The host bytes that the decoded items copy must be valid for as long as the construct runs, and [`matches`] may say
/// yes only if decoding would give the items that were signed, but for the values of literals.
///
/// [`matches`]: Self::matches
pub unsafe trait Directive {
    fn kind(&self) -> ConstructKind;

    fn location(&self) -> Location;

    fn nowait(&self) -> bool;

    /// Adds the list items to `items`, which is empty.
    fn decode(&self, items: &mut Items) -> Result<(), DecodeError>;

    /// A number that is the same whenever the directive comes with the same items. Its high bits should be the best.
    fn key(&self) -> u64;

    /// Notes in the empty `signature` what [`matches`](Self::matches) needs, and says whether that was possible.
    fn sign(&self, items: &Items, signature: &mut Signature) -> bool;

    /// Whether this directive has the items of the one of its kind that made `signature`.
    fn matches(&self, signature: &Signature) -> bool;

    /// The present value of the literal whose [`Item::index`] this is.
    fn literal(&self, index: u32) -> u64;
}

/// What a front end recognises a directive by. The core keeps it, and never reads it.
pub type Signature = Vec<[u64; 4]>;

/// Something that a program passed and that its front end cannot decode.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DecodeError {
    pub what: String,
    /// What the user can do about it.
    pub help: &'static str,
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)
    }
}

impl std::error::Error for DecodeError {}

/// A decoded construct: all that deciding needs to know besides the table.
#[derive(Clone, Copy)]
pub struct Construct<'a> {
    pub kind: ConstructKind,
    pub items: &'a Items,
    pub location: Location,
    pub nowait: bool,
}

impl Construct<'_> {
    /// The members of a struct that `span` spans, and the sections whose pointers it does.
    pub fn members(&self, span: &Item) -> impl Iterator<Item = &Item> {
        // Searching for the members of each of a mapper's items would be quadratic.
        let listed: &[Item] = if span.from_mapper { &[] } else { self.items };
        listed.iter().filter(|item| {
            let place = if item.slot.is_null() { item.begin } else { item.slot };
            !item.from_mapper && item.flags.contains(MapFlags::MEMBER) && span.range().holds(place)
        })
    }
}
