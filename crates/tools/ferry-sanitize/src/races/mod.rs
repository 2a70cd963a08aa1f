//! ThreadSanitizer's reports. Its library calls two weak functions with each, and ferry takes the place of both.

pub mod mute;
mod wording;

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use ferry_sys::sanitizer::ReportHandle;
use ferry_sys::{objects, sanitizer};
use wording::{Access, Race};

use crate::conceal::{look_up, rebind, without_freeing};
use crate::deliver;

/// `bool __tsan::OnReport(const ReportDesc *, bool)` decides whether a report is dropped.
const FILTER: &CStr = c"_ZN6__tsan8OnReportEPKNS_10ReportDescEb";
const PRINTED: &CStr = c"__tsan_on_report";
const MOST_FRAMES: usize = 32;

type Filter = unsafe extern "C" fn(ReportHandle, bool) -> bool;
type Printed = unsafe extern "C" fn(ReportHandle);

/// The program may have defined its own.
static ORIGINALS: OnceLock<(Filter, Printed)> = OnceLock::new();

pub fn listen() {
    let [filter, printed, library] = [FILTER, PRINTED, c"__tsan_init"].map(|name| look_up(libc::RTLD_DEFAULT, name));
    let replacement = |name: &CStr| {
        let function = [(FILTER, is_dropped as *const ()), (PRINTED, explain as *const ())];
        function.iter().find(|(known, _)| *known == name).map(|(_, function)| function.addr())
    };
    // SAFETY: the functions have these types, and each replacement calls its original.
    let is_bound = filter.zip(printed).zip(library).is_some_and(|((filter, printed), library)| unsafe {
        ORIGINALS.get_or_init(|| {
            (std::mem::transmute::<usize, Filter>(filter), std::mem::transmute::<usize, Printed>(printed))
        });
        rebind(library, replacement)
    });
    if !is_bound {
        deliver::note_gap(
            "ThreadSanitizer is linked statically, so ferry cannot read its reports",
            "link with $(ferry flags --sanitize thread)",
        );
    }
}

unsafe extern "C" fn is_dropped(report: ReportHandle, is_suppressed: bool) -> bool {
    // SAFETY: the report is live during the call, and the original takes the same arguments.
    without_freeing(|| unsafe {
        if ORIGINALS.get().map_or(is_suppressed, |(filter, _)| filter(report, is_suppressed)) {
            return true;
        }
        let race = read(report);
        if is_harmless(&race) {
            return true;
        }
        race.array().into_iter().for_each(mute::soon);
        // Other kinds have more to say than a finding holds.
        deliver::send(race.report()) && race.is_data_race()
    })
}

unsafe extern "C" fn explain(report: ReportHandle) {
    // SAFETY: as in `is_dropped`.
    without_freeing(|| unsafe {
        let race = read(report);
        if race.is_data_race() && race.concerns_device() {
            deliver::print(&race.report());
        }
        ORIGINALS.get().inspect(|(_, printed)| printed(report));
    })
}

/// Fibers take turns with the variables of the thread that runs them, such as `errno`.
fn is_harmless(race: &Race) -> bool {
    race.is_thread_local && race.accesses.iter().any(|access| access.fiber.is_some())
}

/// # Safety
/// The report must be live.
unsafe fn read(report: ReportHandle) -> Race {
    let (mut what, mut accesses, mut locations, mut threads) = (std::ptr::null(), 0, 0, 0);
    // The results that are of no use here.
    let (mut number, mut word, mut trace) = (0, 0, [0; 1]);
    let (n, w, trace) = (&raw mut number, &raw mut word, trace.as_mut_ptr());
    // SAFETY: each index is below the count that the report gives, and each text lives as long as the report.
    unsafe {
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        sanitizer!(__tsan_get_report_data(
            report,
            &mut what,
            n,
            n,
            &mut accesses,
            &mut locations,
            n,
            &mut threads,
            n,
            trace,
            1
        ));
        let name_of = |wanted: c_int| {
            (0..threads as usize).find_map(|index| {
                let (mut thread, mut system_id, mut name) = (0, 0, std::ptr::null());
                sanitizer!(__tsan_get_report_thread(
                    report,
                    index,
                    &mut thread,
                    &mut system_id,
                    n,
                    &mut name,
                    n,
                    trace,
                    1
                ));
                // A real thread may have a name too.
                (thread == wanted && system_id == 0).then(|| text(name))?
            })
        };
        let access = |index| {
            let (mut thread, mut address, mut len, mut writes, mut stack) = (0, 0, 0, 0, [0; MOST_FRAMES]);
            sanitizer!(__tsan_get_report_mop(
                report,
                index,
                &mut thread,
                &mut address,
                &mut len,
                &mut writes,
                n,
                stack.as_mut_ptr(),
                MOST_FRAMES
            ));
            // The only accesses of ferry's own that the sanitizer sees are copies.
            let (fiber, is_copy, place) =
                (name_of(thread), objects::own_code().contains(&stack[0]), deliver::code(stack));
            Access { thread, fiber, address, len, writes: writes != 0, is_copy, place }
        };
        let is_thread_local = (0..locations as usize).any(|index| {
            let mut kind = std::ptr::null();
            sanitizer!(__tsan_get_report_loc(report, index, &mut kind, w, w, w, n, n, n, trace, 1));
            text(kind).is_some_and(|kind| kind == "tls")
        });
        Race {
            what: text(what).unwrap_or_default(),
            accesses: (0..accesses as usize).map(access).collect(),
            is_thread_local,
        }
    }
}
