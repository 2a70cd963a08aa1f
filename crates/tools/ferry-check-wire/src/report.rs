//! From an agent to the command.

use serde::{Deserialize, Serialize};

use crate::site::{Place, Position};
use crate::span::Span;

macro_rules! kinds {
    ($($kind:ident $name:literal $is_error:literal $meaning:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$kind),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            pub fn is_error(self) -> bool {
                [$($is_error),*][self as usize]
            }

            pub fn meaning(self) -> &'static str {
                [$($meaning),*][self as usize]
            }
        }
    };
}

kinds! {
    UnmappedPointer "unmapped pointer" true "A kernel uses a null pointer, or a host pointer that was never mapped.",
    OutOfBounds "out of bounds" true "A kernel or a copy routine goes outside a mapped section or an allocated block.",
    UninitialisedRead "uninitialised read" true "Device storage that nothing has written is read, there or on the host.",
    StaleOnDevice "stale on device" true "The host has changed the data, and a kernel reads the old copy.",
    StaleOnHost "stale on host" true "A kernel has changed the data, and the host reads the old copy.",
    MissingWait "missing wait" true "The host reads or frees the data of a nowait construct before it has waited for it.",
    SectionTooLong "section too long" true "A section does not fit in its heap block, static variable or local array.",
    PartlyMapped "partly mapped" true "A construct maps storage of which a part is mapped already.",
    FreedWhileMapped "freed while mapped" true "Host storage ends before its mapping does.",
    UseAfterFree "use after free" true "A device address is used after omp_target_free, or after its mapping has ended.",
    SwappedDevices "swapped devices" true "An address of one device, or of the host, is used as that of another.",
    StackOverflow "stack overflow" true "A kernel needs more stack than its thread has.",
    DataRace "data race" true "Two teams, threads, tasks or copies use the same bytes with nothing to order them, and one writes.",
    SanitizerReport "sanitizer report" true "A sanitizer reports a defect of another kind.",
    LostResult "lost result" false "What a kernel has written is dropped, and the program goes on with the old value.",
    NeverReleased "never released" false "A mapping is still there when the program ends.",
    UpdateNotMapped "update of unmapped data" false "All or a part of a target update has no effect.",
    AliasedItems "aliased items" false "Two items of one construct share storage, which runtimes count differently.",
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Note {
    pub place: Place,
    pub text: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub kind: Kind,
    pub variable: Option<String>,
    pub summary: String,
    /// The place of the fault, then the places that explain it, and last the origin of its data.
    pub notes: Vec<Note>,
    pub help: String,
}

/// The registers that locate the variables of one call.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Frame {
    pub code: usize,
    /// From the stack pointer up to and with the return address.
    pub stack: Span,
    pub rbp: usize,
    pub rbx: usize,
}

/// A member of a struct, as the source would name it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Member {
    pub expression: String,
    pub is_pointer: bool,
}

/// A `target` construct that takes scalars by value.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Region {
    pub at: Position,
    /// The names of those scalars. Flang gives none.
    pub scalars: Option<Vec<String>>,
}

/// It travels behind the sender's process ID. The sender waits for the answer, so its memory map can be looked at.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The process has used a checked device.
    Checking,
    /// That process has come to an end of its own.
    Ended,
    /// `id` is unique in the process. Sightings that fold into one finding count once for each `occasion`.
    Report {
        id: usize,
        occasion: u64,
        report: Report,
    },
    Again {
        id: usize,
        occasion: u64,
    },
    /// A part of the run goes unchecked.
    Unchecked(String),
    /// Something that the reader of the findings should know.
    Note(String),
    /// The construct has run for the first time.
    Region(Region),
    /// Which static variable, or which variable of `frame`, holds `address`? Answered by an `Option<(Span, String)>`.
    Extent {
        address: usize,
        frame: Option<Frame>,
    },
    /// Which member lies at `offset` in what `expression` names at `place`? Answered by an `Option<Member>`.
    Member {
        place: Place,
        expression: String,
        offset: usize,
    },
    /// Does the statement there wait for a value to change? Answered by an `Option<bool>`.
    IsPolling(Place),
}
