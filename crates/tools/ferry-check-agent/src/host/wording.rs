//! The text of the findings that need no mapping's history. The others are in `advice`.

#![forbid(unsafe_code)]

use ferry_check_wire::{Kind, Note, Place, Pointer, Position, Report, Site, Span};

use super::blocks::{FreedObject, Object, Owner, Stray};
use crate::heap;

/// Who touches memory, and how.
pub struct Touch {
    /// Such as "the kernel".
    pub actor: &'static str,
    pub writes: bool,
    pub span: Span,
    pub place: Place,
}

impl Touch {
    pub fn verb(&self) -> String {
        format!("{} {}", self.actor, if self.writes { "writes" } else { "reads" })
    }

    fn within(&self, object: &Object) -> Note {
        self.note(&object.offset(self.span.begin))
    }

    pub fn note(&self, whereabouts: &str) -> Note {
        let verb = if self.writes { "writes" } else { "reads" };
        note(self.place.clone(), format!("{verb} {} {whereabouts}", bytes(self.span.len())))
    }
}

pub fn bytes(count: usize) -> String {
    if count == 1 { "1 byte".into() } else { format!("{count} bytes") }
}

pub fn note(place: Place, text: impl Into<String>) -> Note {
    Note { place, text: text.into() }
}

pub fn directive(at: &Option<Position>, text: impl Into<String>) -> Note {
    note(Place::Directive(at.clone()), text)
}

pub fn mapped_by(site: &Site) -> Note {
    directive(&site.at, format!("mapped by `{}`", site.clause))
}

pub fn quoted(site: &Site) -> String {
    site.variable().map_or_else(|| "mapped data".into(), |name| format!("`{name}`"))
}

pub fn section(site: &Site) -> &str {
    site.expression.as_deref().unwrap_or("...")
}

pub fn about(kind: Kind, site: &Site, summary: String, notes: Vec<Note>, help: impl Into<String>) -> Report {
    Report { kind, variable: site.variable().map(Into::into), summary, notes, help: help.into() }
}

impl Object {
    fn title(&self) -> String {
        match &self.owner {
            Owner::Mapping(names) => quoted(&names.site),
            Owner::Routine(_) => "a block from omp_target_alloc".into(),
            Owner::Private => "a firstprivate item".into(),
        }
    }

    /// The object's origin is the last note.
    fn report(&self, kind: Kind, summary: String, mut notes: Vec<Note>, help: impl Into<String>) -> Report {
        let len = bytes(self.span.len());
        let mut variable = None;
        match &self.owner {
            Owner::Mapping(names) => {
                let site = &names.site;
                variable = site.variable().map(Into::into);
                notes.push(directive(&site.at, format!("{len} mapped by `{}`", site.clause)));
            }
            Owner::Routine(place) => notes.push(note(place.clone(), format!("{len} allocated here"))),
            Owner::Private => {}
        }
        Report { kind, variable, summary, notes, help: help.into() }
    }

    fn offset(&self, address: usize) -> String {
        format!("at offset {}", address.wrapping_sub(self.span.begin) as isize)
    }
}

pub fn out_of_bounds(touch: Touch, object: &Object) -> Report {
    let side = if touch.span.begin < object.span.begin { "before the start" } else { "past the end" };
    let summary = format!("{} {side} of {}", touch.verb(), object.title());
    let help = match &object.owner {
        Owner::Mapping(names) => {
            format!("correct the index, or extend `{}` to every element that the kernel uses", names.site.clause)
        }
        _ => "correct the index or the length, or allocate more; these routines count bytes".into(),
    };
    object.report(Kind::OutOfBounds, summary, vec![touch.within(object)], help)
}

pub fn outside_host_block(touch: Touch, block: Span) -> Report {
    let summary = format!("{} outside a heap block of the host", touch.verb());
    let offset = touch.span.begin.wrapping_sub(block.begin) as isize;
    let notes = vec![touch.note(&format!("at offset {offset} of {}", bytes(block.len())))];
    let help = "correct the offset or the length, or allocate more; these routines count bytes".into();
    Report { kind: Kind::OutOfBounds, variable: None, summary, notes, help }
}

/// For a write that was found by what it left behind.
pub fn found_overrun(address: usize, object: &Object, kernel: &Option<Position>) -> Report {
    let place = Place::Directive(kernel.clone());
    let mut report =
        out_of_bounds(Touch { actor: "a kernel", writes: true, span: Span::new(address, 1), place }, object);
    report.notes[0].text = format!("this kernel, or an earlier one, has written {}", object.offset(address));
    report
}

fn use_after_free(touch: Touch, freed: &FreedObject) -> Report {
    let (object, ended) = (&freed.object, freed.ended.clone());
    let (event, ended, help) = match object.owner {
        Owner::Routine(_) => ("it was freed", note(ended, "freed here"), "free the block after its last use"),
        _ => (
            "its mapping has ended",
            note(ended, "the mapping ended here"),
            "keep the data mapped while a device pointer leads to it",
        ),
    };
    let summary = format!("{} {} after {event}", touch.verb(), object.title());
    object.report(Kind::UseAfterFree, summary, vec![touch.within(object), ended], help)
}

pub fn stray(touch: Touch, stray: &Stray<'_>) -> Report {
    match stray {
        Stray::Beside(object) => out_of_bounds(touch, object),
        Stray::Ended(freed) => use_after_free(touch, freed),
    }
}

/// For device memory that is in no block that the checker still remembers.
pub fn not_allocated(touch: Touch) -> Report {
    let summary = format!("{} device memory that is not allocated", touch.verb());
    let notes = vec![touch.note(&format!("at {:#x}", touch.span.begin))];
    let help = "it was freed long ago, or the index is far out of range".into();
    Report { kind: Kind::UseAfterFree, variable: None, summary, notes, help }
}

pub fn double_free(place: Place, freed: &FreedObject) -> Report {
    let notes = vec![note(place, "freed again here"), note(freed.ended.clone(), "first freed here")];
    freed.object.report(
        Kind::UseAfterFree,
        format!("{} is freed twice", freed.object.title()),
        notes,
        "free each block once",
    )
}

fn side(device: Option<usize>) -> String {
    device.map_or_else(|| "the host".into(), |device| format!("device {device}"))
}

/// `None` is the host.
pub fn swapped(
    actor: &str,
    place: Place,
    taken_for: Option<usize>,
    owner: Option<usize>,
    object: Option<&Object>,
) -> Report {
    let (taken_for, owner) = (side(taken_for), side(owner));
    let summary = format!("{actor} takes memory of {owner} for memory of {taken_for}");
    let notes = vec![note(place, format!("the address is not valid on {taken_for}"))];
    let help = "use an address only on its own device; the copy routines take the destination, and its device, first";
    match object {
        Some(object) => object.report(Kind::SwappedDevices, summary, notes, help),
        None => Report { kind: Kind::SwappedDevices, variable: None, summary, notes, help: help.into() },
    }
}

/// `argument` is the pointer that the address has come from, if that is known.
pub fn unmapped_pointer(touch: Touch, is_null: bool, argument: Option<&Pointer>, kernel: &Option<Position>) -> Report {
    let (kind, verb, what) = (Kind::UnmappedPointer, touch.verb(), bad_pointer(is_null));
    let mut notes = vec![touch.note(&format!("at {:#x}", touch.span.begin))];
    let (variable, summary, help) = match argument {
        Some(Pointer { name, is_member: true, .. }) => {
            notes.push(directive(kernel, format!("`{name}` is copied here, with its pointers as they are")));
            (Some(name.clone()), format!("{verb} through {what}, in `{name}`"), "map what the pointer points to".into())
        }
        Some(Pointer { name, .. }) => {
            notes.push(directive(kernel, format!("nothing that `{name}` points to is mapped here")));
            let help = match is_null {
                true => format!("allocate `{name}` before the region, and map a section of it"),
                false => format!("map what it points to, as in `map({name}[0:n])`"),
            };
            (Some(name.into()), format!("{verb} through `{name}`, {what}"), help)
        }
        None => {
            notes.push(directive(kernel, "the kernel of this construct"));
            (None, format!("{verb} through {what}"), "map what the pointer points to, or set it on the device".into())
        }
    };
    // The kernel may know the data only as a parameter, and this line has its own name.
    let origin = heap::origin(argument.map_or(touch.span.begin, |pointer| pointer.value));
    notes
        .extend(origin.map(|stack| {
            note(Place::Allocation { process: std::process::id(), stack }, "the data was allocated here")
        }));
    Report { kind, variable, summary, notes, help }
}

pub fn bad_pointer(is_null: bool) -> &'static str {
    if is_null { "a null pointer" } else { "a host pointer that was never mapped" }
}

pub fn host_function(place: Place, kernel: &Option<Position>) -> Report {
    Report {
        kind: Kind::UnmappedPointer,
        variable: None,
        summary: "the kernel calls through a pointer that is null, or that leads to a host function".into(),
        notes: vec![note(place, "called here"), directive(kernel, "the kernel of this construct")],
        help: "take the function's address inside a target region, or make it `declare target indirect`".into(),
    }
}

/// For an object that is no mapping.
pub fn uninitialised(touch: Touch, object: &Object) -> Report {
    let summary = format!("the kernel reads {}, which has no value on the device", object.title());
    let help = "copy into the block, or write it before it is read";
    object.report(Kind::UninitialisedRead, summary, vec![touch.within(object)], help)
}

pub fn stack_overflow(place: Place, stack_len: usize, kernel: &Option<Position>) -> Report {
    Report {
        kind: Kind::StackOverflow,
        variable: None,
        summary: format!("the kernel needs more than the {} KiB of stack that its thread has", stack_len >> 10),
        notes: vec![note(place, "the stack is full here"), directive(kernel, "the kernel of this construct")],
        help: "keep large arrays out of the kernel's locals and `private` clauses, and map scratch space instead; a \
               GPU thread has far less stack"
            .into(),
    }
}

fn may_be_running(site: &Site) -> Note {
    directive(&site.at, format!("`{}` is `nowait`, and may still be running", site.clause))
}

pub fn read_before_wait(touch: &Touch, whereabouts: &str, site: &Site) -> Report {
    let summary = format!("the host reads {} before it has waited for the construct that writes it", quoted(site));
    let notes = vec![touch.note(whereabouts), may_be_running(site)];
    about(Kind::MissingWait, site, summary, notes, "add `taskwait` before the read")
}

pub fn freed_before_wait(place: Place, site: &Site) -> Report {
    let summary = format!("the host frees {} before it has waited for a construct that copies it", quoted(site));
    let notes = vec![note(place, "freed here"), may_be_running(site)];
    about(Kind::MissingWait, site, summary, notes, "add `taskwait` before the storage is freed")
}

pub fn returned_before_wait(place: Place, site: &Site) -> Report {
    let summary =
        format!("a `nowait` construct copies {}, whose function has returned or whose block has ended", quoted(site));
    let notes = vec![note(place, "the first wait is only here"), may_be_running(site)];
    let help = match site.fortran {
        true => "add `taskwait` before the return; Flang copies even a `private` array to the device and back",
        false => "add `taskwait` before the return",
    };
    about(Kind::MissingWait, site, summary, notes.into_iter().rev().collect(), help)
}

/// `storage` is the allocation or variable that the section is a part of, if there is one.
pub fn section_too_long(place: Place, site: &Site, section: Span, storage: Option<Span>) -> Report {
    let summary = format!("the section of {} does not fit in its host storage", quoted(site));
    let excess = match storage {
        Some(storage) if section.begin < storage.begin => {
            format!("and starts {} before storage of {}", bytes(storage.begin - section.begin), bytes(storage.len()))
        }
        Some(storage) => {
            format!("and ends {} past storage of {}", bytes(section.end - storage.end), bytes(storage.len()))
        }
        None => "and runs into addresses that are not in use".into(),
    };
    let notes = vec![note(place, format!("`{}` has {}, {excess}", site.clause, bytes(section.len())))];
    let help = match site.fortran {
        true => "keep the section within the array's bounds",
        false => "a section is `[first:length]`, and both count elements, not bytes",
    };
    about(Kind::SectionTooLong, site, summary, notes, help)
}

pub fn freed_while_mapped(place: Place, site: &Site) -> Report {
    let summary = format!("the host storage of {} is freed, and its mapping has not ended", quoted(site));
    let help = format!("add `target exit data map(delete: {})` before the storage is freed", section(site));
    about(Kind::FreedWhileMapped, site, summary, vec![note(place, "freed here"), mapped_by(site)], help)
}

pub fn outlived_its_function(at: &Option<Position>, site: &Site) -> Report {
    let summary = format!("{} is still mapped, and the function that it was local to has returned", quoted(site));
    let notes = vec![directive(at, "this construct finds the old mapping"), mapped_by(site)];
    let help = format!("add `target exit data map(delete: {})` before the return", section(site));
    about(Kind::FreedWhileMapped, site, summary, notes, help)
}

pub fn never_released(site: &Site) -> Report {
    let summary = format!("{} is still mapped when the program ends", quoted(site));
    let help = format!("add `target exit data map(release: {})` after its last use", section(site));
    about(Kind::NeverReleased, site, summary, vec![mapped_by(site)], help)
}

pub fn update_not_mapped(item: &Site, mapped: Option<&Site>) -> Report {
    let (state, effect) = match mapped {
        Some(_) => ("is only partly mapped", "copies only the mapped part"),
        None => ("is not mapped", "copies nothing"),
    };
    let notes = [directive(&item.at, format!("`{}` {effect}", item.clause))].into_iter().chain(mapped.map(mapped_by));
    let summary = format!("`target update` names `{}`, which {state}", section(item));
    let help = match mapped {
        Some(mapped) => format!("extend `{}` to all of `{}`", mapped.clause, section(item)),
        None => format!("add `target enter data map(alloc: {})` before the update, on the same device", section(item)),
    };
    about(Kind::UpdateNotMapped, item, summary, notes.collect(), help)
}

pub fn aliased(first: &Site, second: &Site) -> Report {
    let summary = format!("`{}` and `{}` share storage in one construct", section(first), section(second));
    let text = format!("ferry counts `{}` and `{}` once, and LLVM's runtime counts each", first.clause, second.clause);
    let help = "list the storage once; FERRY_REFCOUNT=llvm counts as LLVM does";
    about(Kind::AliasedItems, first, summary, vec![directive(&first.at, text)], help)
}
