//! AddressSanitizer's reports.

pub mod margins;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferry_check_wire::{Kind, Message, Note, Place, Report};
use ferry_device::Place as Side;
use ferry_sys::{sanitizer, stack};

use crate::deliver;
use crate::mappings::{self, Mapping};
use crate::queue;

/// A deeper stack is cut off.
const MOST_FRAMES: usize = 64;

thread_local! {
    /// The first byte of the side of a copy that is being reported.
    static FAULTY_SIDE: Cell<Option<Side>> = const { Cell::new(None) };
}

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

pub fn listen() {
    sanitizer!(__asan_set_error_report_callback(reported));
    sanitizer!(__sanitizer_set_death_callback(dying));
}

pub fn check_bounds(side: queue::Side) {
    let poisoned = sanitizer!(__asan_region_is_poisoned(side.address(), side.len));
    if poisoned != 0 {
        let rest = side.address() + side.len - poisoned;
        FAULTY_SIDE.set(Some(side.first));
        if side.writes {
            sanitizer!(__asan_storeN(poisoned, rest))
        } else {
            sanitizer!(__asan_loadN(poisoned, rest))
        }
        FAULTY_SIDE.set(None);
    }
}

/// LeakSanitizer has no callback. It runs after the exit handlers, and ends the program if it finds something.
extern "C" fn dying() {
    if deliver::has_ended() && !HAS_REPORTED.load(Relaxed) {
        let (summary, help) =
            ("LeakSanitizer reports memory that was never freed".into(), "see its report above".into());
        deliver::send(Report { kind: Kind::SanitizerReport, variable: None, summary, notes: Vec::new(), help });
    }
}

/// The sanitizer has printed `text`, and will end the program.
unsafe extern "C" fn reported(text: *const c_char) {
    // SAFETY: both are C strings that last for this call.
    let [text, what] = [text, sanitizer!(__asan_get_report_description())].map(|it| unsafe { CStr::from_ptr(it) });
    HAS_REPORTED.store(true, Relaxed);
    let mut returns = Vec::new();
    stack::walk(&mut |frame| {
        let (address, is_interrupted) = frame.resume_address();
        returns.push(address + usize::from(is_interrupted));
        returns.len() == MOST_FRAMES
    });
    let fault = Fault {
        what: &what.to_string_lossy(),
        address: sanitizer!(__asan_get_report_address()),
        len: sanitizer!(__asan_get_report_access_size()),
        writes: sanitizer!(__asan_get_report_access_type()) != 0,
        place: deliver::code(returns),
        copy: FAULTY_SIDE.get(),
    };
    let mapping = fault.mapping(&text.to_string_lossy());
    let report = mapping.as_ref().map_or_else(|| fault.alone(), |mapping| fault.of(mapping));
    if !deliver::send(report.clone()) && mapping.is_some() {
        deliver::print(&report);
    }
    deliver::tell(&Message::Ended);
}

struct Fault<'a> {
    /// The sanitizer's name for it.
    what: &'a str,
    address: usize,
    len: usize,
    writes: bool,
    place: Place,
    /// The first byte of the faulty side, if this is a copy.
    copy: Option<Side>,
}

/// The starts of the heap blocks or globals that a report places its address near. The routine that would tell takes a
/// lock which the report holds.
fn objects_in(text: &str) -> impl Iterator<Item = usize> {
    text.lines().filter(|line| line.contains(" is located ")).filter_map(|line| {
        let (_, start) = line.split_once(" region [0x").or_else(|| line.rsplit_once(" (0x"))?;
        usize::from_str_radix(start.split([',', ')']).next()?, 16).ok()
    })
}

impl Fault<'_> {
    fn mapping(&self, text: &str) -> Option<Mapping> {
        if let Some(Side::Host(first)) = self.copy {
            return mappings::find(|it| it.host.holds(first));
        }
        let holder = |object: usize| mappings::find(|it| it.block.unwrap_or(it.device.start) == object);
        let distance = |it: &Mapping| self.address.abs_diff(self.address.clamp(it.device.start, it.device.end));
        objects_in(text).filter_map(holder).min_by_key(distance)
    }

    fn is_after_free(&self) -> bool {
        self.what.contains("use-after-free")
    }

    fn label(&self, offset: Option<usize>) -> Note {
        let at = offset.map_or_else(String::new, |offset| format!(" at offset {}", offset as isize));
        let text = format!("{} {} bytes{at}", if self.writes { "writes" } else { "reads" }, self.len);
        Note { place: self.place.clone(), text: if self.len == 0 { "here".into() } else { text } }
    }

    fn of(&self, mapping: &Mapping) -> Report {
        let (name, section) = (mapping.name(), mapping.expression().map(|it| format!("`{it}`")));
        let is_on_host = matches!(self.copy, Some(Side::Host(_)));
        let offset = self.address.wrapping_sub(if is_on_host { mapping.host.begin.0 } else { mapping.device.start });
        let mut notes = vec![self.label(Some(offset))];
        let who = if self.copy.is_some() { "a copy" } else { "the kernel" };
        let (kind, summary, help) = match (is_on_host, self.is_after_free()) {
            (true, true) => (
                Kind::FreedWhileMapped,
                format!("{name} is copied after the host has freed it"),
                "end the mapping before the storage".into(),
            ),
            (true, false) => (
                Kind::SectionTooLong,
                format!("{} reaches beyond the host's storage", section.as_deref().unwrap_or("a section")),
                "shorten the section; its second number is a count of elements in C and C++".into(),
            ),
            (false, true) if mapping.is_allocated() => {
                (Kind::UseAfterFree, format!("{who} uses {name} after it was freed"), "free it later".into())
            }
            (false, true) => {
                notes.push(Note {
                    place: Place::Directive(mapping.ended_at.clone()),
                    text: "its mapping has ended".into(),
                });
                let help = "keep the data mapped for as long as its device address is used, or map it again";
                (Kind::UseAfterFree, format!("{who} uses {name} after its mapping has ended"), help.into())
            }
            (false, false) => {
                let side = if (offset as isize) < 0 { "before the start" } else { "past the end" };
                let more = if mapping.is_mapped() {
                    section.map_or("map a longer section".into(), |it| format!("map a longer section than {it}"))
                } else {
                    "make it longer".into()
                };
                (Kind::OutOfBounds, format!("{who} goes {side} of {name}"), more + ", or correct the index")
            }
        };
        notes.push(mapping.origin());
        Report { kind, variable: mapping.variable().map(Into::into), summary, notes, help }
    }

    /// No mapping is involved.
    fn alone(&self) -> Report {
        let kind = match self.what {
            _ if self.is_after_free() => Kind::UseAfterFree,
            "stack-overflow" => Kind::StackOverflow,
            what if what.contains("buffer-") => Kind::OutOfBounds,
            _ => Kind::SanitizerReport,
        };
        let summary = format!("AddressSanitizer reports {}", self.what);
        Report { kind, variable: None, summary, notes: vec![self.label(None)], help: "see its report above".into() }
    }
}

#[test]
fn the_object_is_found_in_the_wording_of_llvm_and_of_gcc() {
    for line in [
        "0x7d1 is located 0 bytes after 8000-byte region [0x7c0,0x7d1)",
        "0x7d1 is located 0 bytes to the right of 8000-byte region [0x7c0,0x7d1)",
        "0x7d1 is located 0 bytes after global variable 'table' defined in 'a (0x1).c:6' (0x7c0) of size 40",
    ] {
        assert_eq!(objects_in(&format!("READ of size 8\n{line}\nallocated by")).next(), Some(0x7c0), "{line}");
    }
    assert_eq!(objects_in("Address 0x7d1 is located in stack of thread T0 at offset 72 in frame").next(), None);
}
