//! Sends what has been found to `ferry check`, if that has started the program, and otherwise prints it.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use ferry_check_wire::{MAILBOX_VARIABLE, Mailbox, Message, Place, Report, encode};
use ferry_sys::sanitizer::Sanitizer;

static MAILBOX: OnceLock<&Mailbox> = OnceLock::new();
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

pub fn connect(sanitizer: Sanitizer) {
    match std::env::var(MAILBOX_VARIABLE).map(|address| Mailbox::open(&address)) {
        Ok(Ok(mailbox)) => _ = MAILBOX.set(mailbox),
        Ok(Err(error)) => ferry_inspect::print(format_args!(
            "warning: cannot reach `ferry check`, so {} prints its own reports: {error}",
            sanitizer.name()
        )),
        Err(_) => {}
    }
}

/// Says whether `ferry check` has got it.
pub fn tell(message: &Message) -> bool {
    let send = |mailbox: &&Mailbox| mailbox.send(&encode(&(std::process::id(), message)));
    MAILBOX.get().and_then(send).is_some()
}

pub fn send(report: Report) -> bool {
    static REPORTS: AtomicUsize = AtomicUsize::new(0);
    tell(&Message::Report { id: REPORTS.fetch_add(1, Relaxed), occasion: 0, report })
}

/// Follows the sanitizer's own report, which has the lines of the accesses.
pub fn print(report: &Report) {
    let mut text = format!("{}: {}", report.kind.name(), report.summary);
    for note in &report.notes {
        _ = match &note.place {
            Place::Directive(Some(at)) => write!(text, "\n  note: {} at {}:{}", note.text, at.file, at.line),
            _ => write!(text, "\n  note: {}", note.text),
        };
    }
    ferry_inspect::print(format_args!("{text}\n  help: {}", report.help));
}

/// `returns` are return addresses, innermost first.
pub fn code(returns: impl IntoIterator<Item = usize>) -> Place {
    let mut stack: Vec<_> = returns.into_iter().filter_map(|address| address.checked_sub(1)).collect();
    // A sanitizer lists an address once for each function that is inlined there.
    stack.dedup();
    Place::Code { process: std::process::id(), stack, directive: None }
}

pub fn note_device_in_use(sanitizer: Sanitizer) {
    static NOTED: Once = Once::new();
    extern "C" fn at_exit() {
        HAS_ENDED.store(true, Relaxed);
        tell(&Message::Ended);
    }
    NOTED.call_once(|| {
        let unseen = match sanitizer {
            Sanitizer::Thread => "overruns",
            Sanitizer::Address => "missing waits",
        };
        let note = format!(
            "{} has judged this run, so ferry's own checks were off: stale and uninitialised data, unmapped pointers, \
             {unseen}, and the warnings; check a build without -fsanitize for those",
            sanitizer.name()
        );
        if tell(&Message::Checking) && tell(&Message::Note(note)) {
            // SAFETY: the handler is never unloaded.
            unsafe { libc::atexit(at_exit) };
        }
    });
}

/// Whether `ferry check` has been told that the program has come to its end.
pub fn has_ended() -> bool {
    HAS_ENDED.load(Relaxed)
}

/// Something keeps the sanitizer from seeing a part of the run.
pub fn note_gap(what: &str, help: &str) {
    if !tell(&Message::Unchecked(format!("{what}; {help}"))) {
        ferry_inspect::print(format_args!("warning: {what}\n  help: {help}"));
    }
}

pub fn note_plain_kernels(sanitizer: Sanitizer) {
    static NOTED: Once = Once::new();
    NOTED.call_once(|| {
        let what = format!("some kernels are not instrumented, so {} sees only their copies", sanitizer.name());
        let option = sanitizer.option();
        note_gap(
            &what,
            &format!("compile every file with $(ferry flags --sanitize {option}); Flang has no sanitizers"),
        );
    });
}

pub fn note_zero_copy() {
    static NOTED: Once = Once::new();
    let what =
        "sections have no margins under zero copy, so AddressSanitizer misses overruns that stay in the host's array";
    NOTED.call_once(|| note_gap(what, "run without --zero-copy and FERRY_ZERO_COPY"));
}

/// For a region that runs on the host for want of a device.
pub fn note_host_fallback() {
    static NOTED: Once = Once::new();
    let why = "target regions have run on the host; they must be built for x86_64-pc-linux-gnu, and OMP_TARGET_OFFLOAD \
               must allow them a device";
    NOTED.call_once(|| _ = tell(&Message::Unchecked(why.into())));
}
