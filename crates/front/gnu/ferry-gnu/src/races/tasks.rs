//! Tasks under ThreadSanitizer. Each runs at once, so libgomp needs no order of its own, and on a fiber if it is deferred.

use std::alloc::Layout;
use std::cell::Cell;
use std::ffi::c_uint;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferry_model::HostAddr;
use ferry_sys::sanitizer::seeks_races;
use ferry_teams::Dependence;
use ferry_teams::races::TaskKind;

use super::running::{end_group, follow_children, run_child, start_group};
use crate::libgomp::{self, Depend, Original, Words};

// libgomp's flags of a task.
const HAS_DEPEND: usize = 1 << 3;
const IS_DEFERRED: usize = 1 << 10;
const HAS_NO_GROUP: usize = 1 << 11;
const HAS_DETACH: usize = 1 << 13;

/// A task that has `detach` may wait for its creator, and so may all that come after it. They are left to libgomp.
static HAS_DETACHED: AtomicBool = AtomicBool::new(false);

/// Runs `job` as a target task, which is ordered with the program's other tasks.
///
/// # Safety
/// `depend` must be null, or in libgomp's encoding. What `job` uses must last until the task has run.
pub unsafe fn target_task(flags: c_uint, depend: Depend, job: impl FnOnce()) {
    // SAFETY: the same arguments.
    unsafe {
        match (seeks_races(), flags & libgomp::NOWAIT != 0) {
            (false, _) => libgomp::task(flags, depend, job),
            (true, true) => run_child(TaskKind::Target, dependences(depend), || ferry_sanitize::as_deferred(job)),
            (true, false) => {
                follow_children(dependences(depend));
                job();
            }
        }
    }
}

/// Whether a task that is deferred now could overlap with its creator.
fn can_overlap() -> bool {
    libgomp::team_size() > 1 && libgomp::in_final() == 0
}

/// # Safety
/// The words must be those of a call of `GOMP_task`.
pub unsafe fn task(mut words: Words, call: Original<'_>) -> usize {
    let [_, data, copy, len, align, condition, flags, depend, ..] = words;
    let depend = if flags & HAS_DEPEND == 0 { HostAddr::NULL } else { HostAddr(depend) };
    // SAFETY: the flag says that the word is a list of dependences.
    let dependences = unsafe { dependences(depend.as_ptr()) };
    let detaches = flags & HAS_DETACH != 0;
    let is_libgomps = HAS_DETACHED.fetch_or(detaches, Relaxed) || detaches;
    words[5] = if is_libgomps { condition } else { 0 };
    let layout = Layout::from_size_align(len, align.max(1));
    let (Ok(layout), true) = (layout, !is_libgomps && condition as u8 != 0 && can_overlap()) else {
        follow_children(dependences);
        return call(words);
    };
    // SAFETY: these are the task's data and the function that copies it.
    unsafe {
        run_with_own_data(data, copy, layout, dependences, |own| {
            [words[1], words[2]] = [own, 0];
            call(words);
        });
    }
    0
}

/// The creator's `data` ends before a deferred task does.
///
/// # Safety
/// `copy` must be the task's function for its `data`, or zero if that has the `layout` and is copied as bytes.
unsafe fn run_with_own_data(
    data: usize,
    copy: usize,
    layout: Layout,
    dependences: Vec<Dependence>,
    body: impl FnOnce(usize),
) {
    let room = if layout.size() == 0 { Layout::new::<u8>() } else { layout };
    // SAFETY: the block has the task's length and alignment, and gets its data as libgomp would give it.
    unsafe {
        let own = std::alloc::alloc(room);
        match copy {
            _ if own.is_null() => std::alloc::handle_alloc_error(layout),
            0 if layout.size() == 0 => {}
            0 => own.copy_from_nonoverlapping(HostAddr(data).as_ptr(), layout.size()),
            _ => std::mem::transmute::<usize, unsafe extern "C" fn(*mut u8, usize)>(copy)(own, data),
        }
        run_child(TaskKind::Explicit, dependences, || body(HostAddr::of(own).0));
        std::alloc::dealloc(own, room);
    }
}

/// # Safety
/// The words must be those of a call of `GOMP_taskloop`.
pub unsafe fn taskloop(mut words: Words, call: Original<'_>) -> usize {
    thread_local! {
        /// The loop's body, and the layout of its data if each task needs a copy of that.
        static BODY: Cell<(usize, Option<Layout>)> = const { Cell::new((0, None)) };
    }
    unsafe extern "C" fn run(data: usize) {
        let (body, layout) = BODY.get();
        // SAFETY: libgomp calls this on the thread that has left the loop's body there, with the body's argument.
        let body = |data| unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(body)(data) };
        match layout {
            // SAFETY: the layout is given only for data that is copied as bytes.
            Some(layout) => unsafe { run_with_own_data(data, 0, layout, Vec::new(), body) },
            None => run_child(TaskKind::Explicit, Vec::new(), || body(data)),
        }
    }
    let [body, _, copy, len, align, flags, ..] = words;
    let has_group = flags & HAS_NO_GROUP == 0;
    // Without a group, the tasks' data would end before they do. What a function has built cannot be moved.
    let layout = Layout::from_size_align(len, align.max(1)).ok().filter(|_| !has_group && copy == 0);
    if flags & IS_DEFERRED != 0 && (has_group || layout.is_some()) && can_overlap() {
        words[0] = (run as *const ()).expose_provenance();
    }
    words[5] &= !IS_DEFERRED;
    let outer = BODY.replace((body, layout));
    has_group.then(start_group);
    call(words);
    has_group.then(end_group);
    BODY.set(outer);
    0
}

/// # Safety
/// The first word must be a list of dependences.
pub unsafe fn taskwait_depend(words: Words, call: Original<'_>) -> usize {
    // SAFETY: it is.
    follow_children(unsafe { dependences(HostAddr(words[0]).as_ptr()) });
    call(words)
}

/// # Safety
/// `depend` must be null, or in libgomp's encoding.
unsafe fn dependences(depend: Depend) -> Vec<Dependence> {
    const IN: usize = 1;
    let of = |address, is_in| match (address, is_in) {
        (0, _) => Dependence::AllMemory,
        (_, true) => Dependence::In(address),
        (_, false) => Dependence::Out(address),
    };
    if depend.is_null() {
        return Vec::new();
    }
    // SAFETY: the counts come first, in one of two forms. Addresses follow, the written ones first, and then pointers to
    // `omp_depend_t`, which holds an address and a kind.
    unsafe {
        let word = |index: usize| *depend.add(index);
        let (first, count, written, plain) = match word(0) {
            0 => (5, word(1), word(2) + word(3), word(2) + word(3) + word(4)),
            count => (2, count, word(1), count),
        };
        let dependence = |index| match word(first + index) {
            address if index < plain => of(address, index >= written),
            object => {
                let [address, kind] = *HostAddr(object).as_ptr::<[usize; 2]>();
                of(address, kind == IN)
            }
        };
        (0..count).map(dependence).collect()
    }
}
