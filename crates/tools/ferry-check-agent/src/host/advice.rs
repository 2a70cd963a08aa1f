//! The findings about a mapping's data. Its history tells which directive is missing, too short or the wrong way round.

#![forbid(unsafe_code)]

use ferry_check_wire::{Directive, Kind, Member, Message, Note, Place, Report, Site, Span};

use super::losses::{Cause, Lost};
use super::mappings::{Inheritance, Mapping, Transfer};
use super::wording::{self, Touch, about, bytes, directive, note, quoted, section};
use crate::reporter;

/// One byte of a mapping, and how the source names it.
pub struct Subject<'a> {
    mapping: &'a Mapping,
    /// On the host.
    byte: usize,
    /// The clause that has mapped the byte, with the narrowest expression that is known.
    site: Site,
    /// The member, if it has no clause of its own.
    member: Option<Member>,
}

impl<'a> Subject<'a> {
    /// `place` is where the byte is used.
    pub fn new(mapping: &'a Mapping, byte: usize, place: &Place) -> Self {
        let names = &mapping.names;
        let listed = names.members.iter().filter(|(span, _)| span.holds(byte)).min_by_key(|(span, _)| span.len());
        let mut site = listed.map_or(&names.site, |(_, site)| site).clone();
        site.at = site.at.or_else(|| names.site.at.clone());
        let holder = names.holder.as_ref().filter(|_| listed.is_none());
        let member = holder.and_then(|(expression, base)| {
            let offset = byte.checked_sub(*base)?;
            reporter::ask::<Member>(&Message::Member { place: place.clone(), expression: expression.clone(), offset })
        });
        // All elements of an array need the same directive, so that keeps its own name.
        if let Some(member) = member.as_ref().filter(|member| !member.expression.ends_with(']') && !is_array(&site)) {
            site.expression = Some(member.expression.clone());
        }
        Self { mapping, byte, site, member }
    }

    /// Where an access of either side starts in the mapping.
    fn offset_of(&self, touch: &Touch) -> String {
        let start = if touch.span.holds(self.byte) { self.mapping.host.begin } else { self.mapping.address };
        format!("at offset {}", touch.span.begin.wrapping_sub(start) as isize)
    }

    fn whereabouts(&self) -> String {
        format!("at offset {}", self.byte.saturating_sub(self.mapping.host.begin))
    }

    fn report(
        &self,
        kind: Kind,
        summary: String,
        touch: &Touch,
        notes: impl IntoIterator<Item = Note>,
        help: String,
    ) -> Report {
        let origin = format!("{} mapped by `{}`", bytes(self.mapping.host.len()), self.site.clause);
        let notes =
            [touch.note(&self.offset_of(touch))].into_iter().chain(notes).chain([directive(&self.site.at, origin)]);
        about(kind, &self.site, summary, notes.collect(), help)
    }

    /// Whether it is a member of a struct whose clauses name only others.
    fn is_left_out(&self) -> bool {
        let members = &self.mapping.names.members;
        !members.is_empty() && self.mapping.names.is_hull && !members.iter().any(|(span, _)| span.holds(self.byte))
    }

    /// The advice for an update that has stopped short of the byte.
    fn short(&self, transfer: &Option<Transfer>, word: &str) -> Option<(Note, String)> {
        let Transfer { site, host } = transfer.as_ref().filter(|it| !it.host.holds(self.byte))?;
        let text = format!("`{}` copies only {} of {}", site.clause, host.len(), bytes(self.mapping.host.len()));
        let help = match site.variable() == self.site.variable() {
            true => replace(site, &format!("{word}({})", section(&self.site))),
            false => format!("add `{word}({})` to that update", section(&self.site)),
        };
        (site.directive == Directive::Update).then(|| (directive(&site.at, text), help))
    }
}

fn is_array(site: &Site) -> bool {
    site.variable() != site.expression.as_deref()
}

fn replace(site: &Site, clause: &str) -> String {
    match site.clause.strip_prefix("implicit ") {
        Some(_) => format!("add `{clause}` to the construct"),
        None => format!("replace `{}` with `{clause}`", site.clause),
    }
}

fn written_by_kernel(writer: Option<Place>, mapping: &Mapping) -> Vec<Note> {
    match writer {
        Some(Place::Code { process, stack, .. }) => {
            let kernel = note(Place::KernelOf { process, code: stack[0] }, "in this kernel");
            vec![
                note(Place::Code { process, stack, directive: None }, "the device's copy was last written here"),
                kernel,
            ]
        }
        _ => Vec::from_iter(
            mapping.last_kernel.is_some().then(|| directive(&mapping.last_kernel, "the last kernel that used it")),
        ),
    }
}

/// What would have brought all of the mapping of `site` back, where `ending` has ended it.
fn copy_back(site: &Site, ending: Option<&Site>) -> (Option<Note>, String) {
    let whole = section(site);
    let Some(ending) = ending.filter(|ending| ending.at != site.at && ending.directive == Directive::Exit) else {
        let word = if site.copies_to { "tofrom" } else { "from" };
        return (None, replace(site, &format!("map({word}: {whole})")));
    };
    let text = "the mapping ended here, and these bytes were not copied back";
    let help = match ending.expression.is_some() {
        true => replace(ending, &format!("map(from: {whole})")),
        false => format!("add `target update from({whole})` before the mapping ends"),
    };
    (ending.at.is_some().then(|| directive(&ending.at, text)), help)
}

/// What would have given the mapping of `site` its values.
fn copy_in(site: &Site) -> String {
    let word = if site.copies_from { "tofrom" } else { "to" };
    replace(site, &format!("map({word}: {})", section(site)))
}

/// For a mapping that is still there.
pub fn stale_on_host(touch: Touch, subject: &Subject<'_>, writer: Option<Place>) -> Report {
    let Subject { mapping, site, .. } = subject;
    let summary = format!("the host reads an old copy of {}, which a kernel has changed", quoted(site));
    let (short, help) = subject.short(&mapping.download, "from").unzip();
    let missing = || {
        let why = "a `map` copies nothing back while the data stays present";
        format!("add `target update from({})` before the read; {why}", section(site))
    };
    let notes = written_by_kernel(writer, mapping).into_iter().chain(short);
    subject.report(Kind::StaleOnHost, summary, &touch, notes, help.unwrap_or_else(missing))
}

pub fn lost_on_host(touch: Touch, subject: &Subject<'_>, Lost { loss, writer, .. }: &Lost) -> Report {
    let (site, by) = (&subject.site, loss.by.as_ref().unwrap_or(&subject.site));
    let (cause, help) = match loss.cause {
        Cause::Pending { .. } => return wording::read_before_wait(&touch, &subject.offset_of(&touch), by),
        Cause::Unwritten => {
            let summary = format!("the host reads a part of {} that has come back without being written", quoted(site));
            let copy = (by.at != site.at)
                .then(|| directive(&by.at, format!("`{}` has overwritten the host's values", by.clause)));
            let help = format!("{}, or have a kernel write all of it", copy_in(site));
            return subject.report(Kind::UninitialisedRead, summary, &touch, copy, help);
        }
        Cause::Overwritten => {
            let text = format!("`{}` has overwritten the kernel's values with the old ones", by.clause);
            (Some(directive(&by.at, text)), replace(by, &format!("from({})", section(by))))
        }
        Cause::NotCopiedBack => copy_back(site, loss.by.as_ref()),
    };
    let summary = format!("the host reads an old copy of {}, which a kernel has changed", quoted(site));
    let notes = written_by_kernel(writer.clone(), subject.mapping).into_iter().chain(cause);
    subject.report(Kind::StaleOnHost, summary, &touch, notes, help)
}

/// Why the device lacks what the host has written.
fn not_sent(subject: &Subject<'_>) -> (Vec<Note>, String) {
    let Subject { mapping, site, byte, .. } = subject;
    let reversed = mapping.discarding.as_ref().filter(|it| it.host.holds(*byte)).map(|Transfer { site, .. }| {
        let text = format!("`{}` has overwritten the host's values with the old ones", site.clause);
        (directive(&site.at, text), replace(site, &format!("to({})", section(site))))
    });
    let (cause, help) = reversed.or_else(|| subject.short(&mapping.upload, "to")).unzip();
    let missing = || {
        let why = "a `map` copies nothing while the data is present";
        format!("add `target update to({})` after the host's change; {why}", section(site))
    };
    let write = mapping.host_write.iter().map(|(_, place)| note(place.clone(), "the host has written it here"));
    (write.chain(cause).collect(), help.unwrap_or_else(missing))
}

pub fn stale_on_device(touch: Touch, subject: &Subject<'_>) -> Report {
    let summary = format!("the kernel reads an old copy of {}, which the host has changed", quoted(&subject.site));
    let (notes, help) = not_sent(subject);
    subject.report(Kind::StaleOnDevice, summary, &touch, notes, help)
}

/// The kernel reads what the host had before an earlier kernel's changes.
pub fn lost_result(touch: Touch, subject: &Subject<'_>, earlier: &Inheritance) -> Report {
    let summary = format!("the kernel reads {} without the changes of an earlier kernel", quoted(&earlier.site));
    let (ending, help) = copy_back(&earlier.site, earlier.ending.as_ref());
    let writer = earlier.writer.clone().map(|place| note(place, "the changes were made here"));
    let origin = directive(&earlier.site.at, format!("`{}` has not copied them back", earlier.site.clause));
    let notes = [touch.note(&subject.offset_of(&touch))].into_iter().chain(writer).chain(ending).chain([origin]);
    about(Kind::LostResult, &earlier.site, summary, notes.collect(), help)
}

pub fn uninitialised(touch: Touch, subject: &Subject<'_>, host_has_written: bool) -> Report {
    let site = &subject.site;
    if subject.is_left_out() {
        let (name, clause) = match &subject.member {
            Some(Member { expression, is_pointer: true }) => {
                (format!("`{expression}`"), format!("`map(to: {expression}[0:n])`"))
            }
            Some(Member { expression, .. }) => (format!("`{expression}`"), format!("`map(to: {expression})`")),
            None => ("a member".into(), "a clause for it".into()),
        };
        let summary = format!("the kernel reads {name}, which lies between mapped members and is not mapped itself");
        return subject.report(Kind::UninitialisedRead, summary, &touch, [], format!("add {clause} beside the others"));
    }
    let (notes, help) = match &subject.mapping.inheritance {
        _ if host_has_written => not_sent(subject),
        Some(earlier) => {
            let text = format!("`{}` has brought these bytes to the host without a value", earlier.site.clause);
            (
                vec![directive(&earlier.site.at, text)],
                format!("{}, or have its kernel write all of it", copy_in(&earlier.site)),
            )
        }
        None => match subject.short(&subject.mapping.upload, "to") {
            Some((note, help)) => (vec![note], help),
            None => (Vec::new(), format!("{}, or write it before it is read", copy_in(site))),
        },
    };
    let summary = format!("the kernel reads {}, which has no value on the device", quoted(site));
    subject.report(Kind::UninitialisedRead, summary, &touch, notes, help)
}

/// The subject is a pointer that leads to the host, or nowhere.
pub fn unmapped_member(touch: Touch, subject: &Subject<'_>, is_null: bool, is_virtual: bool) -> Report {
    let (site, verb, what) = (&subject.mapping.names.site, touch.verb(), wording::bad_pointer(is_null));
    let place = format!("{} in {}", subject.whereabouts(), quoted(site));
    let listed = (subject.site.expression != site.expression).then_some(subject.site.expression.as_ref()).flatten();
    let member = subject.member.as_ref().map(|member| &member.expression).or(listed);
    let (summary, help) = match member {
        _ if is_virtual => (
            format!("the kernel makes a virtual call on {}, which was constructed on the host", quoted(site)),
            "construct the object inside a target region, or call the function by its qualified name".into(),
        ),
        _ if site.fortran && is_null => {
            (format!("{verb} through {what}, {place}"), "allocate or associate the array before the region".into())
        }
        _ if site.fortran => (
            format!("{verb} through {what}, {place}"),
            format!("add `target enter data map(to: {})` once it is allocated", member.map_or(section(site), |it| it)),
        ),
        Some(member) => (
            format!("{verb} through `{member}`, {what}, {place}"),
            format!(
                "add `map({member}[0:n])`, or declare a mapper; a struct's pointers are copied, and not what they point to"
            ),
        ),
        None => (
            format!("{verb} through {what}, {place}"),
            "mapping a struct or an array copies its pointers, and not what they point to; map a section of the \
             pointer too, or declare a mapper"
                .into(),
        ),
    };
    let mut report = subject.report(Kind::UnmappedPointer, summary, &touch, [], help);
    report.notes[0] = touch.note(&format!("at {:#x}", touch.span.begin));
    report
}

pub fn partly_mapped(item: &Site, host: Span, mapping: &Mapping) -> Report {
    let site = mapping.site();
    let named = if item.expression.is_some() { item } else { site };
    let summary = format!("a construct needs more of {} than is mapped", quoted(named));
    let notes = vec![
        directive(&item.at, format!("`{}` has {}", item.clause, bytes(host.len()))),
        directive(&site.at, format!("{} mapped by `{}`", bytes(mapping.host.len()), site.clause)),
    ];
    let help = format!("extend `{}` to all that later constructs use; a mapping cannot grow", site.clause);
    about(Kind::PartlyMapped, named, summary, notes, help)
}
