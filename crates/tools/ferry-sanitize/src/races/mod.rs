//! ThreadSanitizer's reports. Its library calls two weak functions with each, and ferry takes the place of both.

pub mod blocks;
pub mod copies;
pub mod mute;
mod sharing;
mod wording;

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferry_sys::sanitizer::ReportHandle;
use ferry_sys::{objects, sanitizer};
use wording::{Access, Race};

use crate::conceal::{look_up, rebind, without_freeing};
use crate::deliver;

/// `bool __tsan::OnReport(const ReportDesc *, bool)` decides whether a report is dropped.
const FILTER: &CStr = c"_ZN6__tsan8OnReportEPKNS_10ReportDescEb";
const PRINTED: &CStr = c"__tsan_on_report";
const MOST_FRAMES: usize = 32;
/// The starts of the names of the libraries whose locks and threads are not the program's business.
const RUNTIMES: [&str; 6] = ["libgfortran", "libgomp", "libomp", "libiomp", "libferry", "libc."];

type Filter = unsafe extern "C" fn(ReportHandle, bool) -> bool;
type Printed = unsafe extern "C" fn(ReportHandle);

/// The program may have defined its own.
static ORIGINALS: OnceLock<(Filter, Printed)> = OnceLock::new();
static IS_BOUND: AtomicBool = AtomicBool::new(false);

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
    IS_BOUND.store(is_bound, Relaxed);
    if !is_bound {
        deliver::note_gap(
            "ThreadSanitizer is linked statically, so ferry cannot read its reports",
            "link with $(ferry flags --sanitize thread)",
        );
    }
}

/// Whether a race between two ranges costs one report, which can be dropped. An older sanitizer makes one for each word.
fn drops_reports_cheaply() -> bool {
    // Every version that has this routine is new enough.
    IS_BOUND.load(Relaxed) && sanitizer::__sanitizer_get_allocated_begin().is_some()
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
        race.variable_bytes().into_iter().for_each(mute::soon);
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

fn is_harmless(race: &Race) -> bool {
    match &*race.what {
        // libgfortran takes its locks in both orders, and libomp joins no thread that its helpers have started.
        "lock-order-inversion" | "thread-leak" => {
            !race.calls.is_empty() && race.calls.iter().all(|it| is_by_runtime(it))
        }
        _ if race.is_data_race() && race.accesses.iter().all(|access| access.is_atomic_copy) => true,
        // Fibers take turns with the variables of the thread that runs them, such as `errno`.
        _ => race.is_thread_local && race.accesses.iter().any(|access| access.fiber.is_some()),
    }
}

/// Whether a runtime has made the call that the sanitizer has intercepted in the first frame.
fn is_by_runtime(stack: &[usize]) -> bool {
    let mut is_runtime = false;
    objects::for_each(|object| {
        let file = object.path().to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        is_runtime |= object.holds(stack[1]) && RUNTIMES.iter().any(|name| file.starts_with(name.as_bytes()));
    });
    is_runtime
}

/// The name in the source of the static variable at `address`.
fn global_at(address: usize) -> Option<String> {
    let mut name = [0; 256];
    // SAFETY: the routine writes a C string of at most that length.
    unsafe { sanitizer::__sanitizer_symbolize_global()?(address, c"%g".as_ptr(), name.as_mut_ptr(), name.len()) };
    let symbol = ferry_symbols::unqualified(CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?);
    // clang puts a local's function before it, and GCC a number behind it.
    symbol.rsplit('.').find(|part| part.starts_with(|it: char| it.is_alphabetic() || it == '_')).map(Into::into)
}

struct Thread {
    number: c_int,
    system_id: u64,
    fiber: Option<String>,
    created_by: [usize; 2],
}

/// # Safety
/// The report must be live.
unsafe fn read(report: ReportHandle) -> Race {
    let (mut what, mut stacks, mut accesses, mut locations, mut threads) = (std::ptr::null(), 0, 0, 0, 0);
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
            &mut stacks,
            &mut accesses,
            &mut locations,
            n,
            &mut threads,
            n,
            trace,
            1
        ));
        let thread = |index| {
            let (mut number, mut system_id, mut name, mut stack) = (0, 0, std::ptr::null(), [0; 2]);
            let (id, frames) = (&raw mut system_id, stack.as_mut_ptr());
            sanitizer!(__tsan_get_report_thread(report, index, &mut number, id, n, &mut name, n, frames, stack.len()));
            // A real thread may have a name too.
            Thread { number, system_id, fiber: text(name).filter(|_| system_id == 0), created_by: stack }
        };
        let threads = Vec::from_iter((0..threads as usize).map(thread));
        let access = |index| {
            let (mut thread, mut address, mut len, mut writes, mut stack) = (0, 0, 0, 0, [0; MOST_FRAMES]);
            let mut is_atomic = 0;
            sanitizer!(__tsan_get_report_mop(
                report,
                index,
                &mut thread,
                &mut address,
                &mut len,
                &mut writes,
                &mut is_atomic,
                stack.as_mut_ptr(),
                MOST_FRAMES
            ));
            let known = threads.iter().find(|it| it.number == thread);
            // The only accesses of ferry's own that the sanitizer sees are copies. GCC's also reports an access whose
            // stack it has forgotten, as happens with a long copy.
            let is_copy = objects::own_code().contains(&stack[0]) || stack[0] == 0 && is_atomic != 0;
            Access {
                thread,
                system_id: known.map_or(0, |it| it.system_id),
                fiber: known.and_then(|it| it.fiber.clone()),
                address,
                len,
                writes: writes != 0,
                is_copy,
                is_atomic_copy: is_copy && is_atomic != 0 || stack[0] == copies::range_mark(),
                place: deliver::code(stack),
            }
        };
        let accesses = Vec::from_iter((0..accesses as usize).map(access));
        let lies_in = |wanted: &str| {
            (0..locations as usize).any(|index| {
                let mut kind = std::ptr::null();
                sanitizer!(__tsan_get_report_loc(report, index, &mut kind, w, w, w, n, n, n, trace, 1));
                text(kind).is_some_and(|kind| kind == wanted)
            })
        };
        let stack = |index| {
            let mut stack = [0; 2];
            sanitizer!(__tsan_get_report_stack(report, index, stack.as_mut_ptr(), stack.len()));
            stack
        };
        let what = text(what).unwrap_or_default();
        let calls = match &*what {
            "thread-leak" => threads.iter().map(|it| it.created_by).collect(),
            _ => (0..stacks as usize).map(stack).collect(),
        };
        let global = accesses.first().filter(|_| lies_in("global")).and_then(|it| global_at(it.address));
        Race { what, accesses, calls, global, is_thread_local: lies_in("tls") }
    }
}
